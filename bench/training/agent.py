"""Builds a job's stack, policy and reward provider."""

import contextlib
import inspect
import itertools
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor, nn

from curiobench.algos import state
from curiobench.algos.adapters.single_seed import GlobalRngState, find_modules, is_single_seed
from curiobench.algos.layers.kernels import WIDE_INPUT_SIZE
from curiobench.algos.protocols import AlgorithmFile, BonusFile, Config
from curiobench.algos.runtime import bonus_rewards
from curiobench.algos.runtime.compiler import Compiler
from curiobench.algos.runtime.module_bonus_selection import make_module_bonus
from curiobench.algos.runtime.normalized_rewards import NormalizedRewards
from curiobench.algos.runtime.per_seed_tensor import PerSeedTensor
from curiobench.algos.runtime.training_stack import TrainingStack, get_saved_steps
from curiobench.algos.stack import Metrics, RewardProvider, Stack
from curiobench.bench.experiment.settings import Settings, build_config, find_per_seed_fields
from curiobench.bench.experiment.training_spec import get_bonus_setting_names
from curiobench.bench.plugins import loader
from curiobench.bench.plugins.metadata import extract_metadata
from curiobench.bench.plugins.user_code import make_importable
from curiobench.bench.training.compile_cache import get_program_prefix
from curiobench.bench.training.jobs import Job, OneSeedOnlyError
from curiobench.bench.training.policy_migration import pad_input_features
from curiobench.envs.backends.factory import make_envs
from curiobench.envs.contract import Envs
from curiobench.envs.streams import derive_environment_keys
from curiobench.reports.data import archives
from curiobench.reports.data.archives import Arrays


class Agent:
    """A job's algorithm with its stack and policy, restored from a checkpoint's `saved_tensors` if given.

    The algorithm's own state is created when `iterate_updates` is first advanced.
    """

    def __init__(
        self, job: Job, saved_tensors: Mapping[str, Tensor] | None = None, precompile_only: bool = False
    ) -> None:
        training_spec, cell = job.training_spec, job.training_spec.cell
        module = loader.load_plugin(training_spec.algorithm)
        self.algorithm, algorithm_metadata = cast(AlgorithmFile, module), extract_metadata(module)
        self.config: Config = _build_stack_config(algorithm_metadata.config, job, training_spec.algorithm)
        bonus = loader.load_plugin(training_spec.bonus) if training_spec.bonus else None

        def make_rewards(stack: Stack) -> RewardProvider:
            provider = make_unnormalized_rewards(stack)
            should_normalize = provider.extrinsic and getattr(self.config, "normalize_reward", False)
            return NormalizedRewards(stack, provider) if should_normalize else provider

        def make_unnormalized_rewards(stack: Stack) -> RewardProvider:
            if bonus is None:
                return RewardProvider()
            bonus_metadata = extract_metadata(bonus)
            config: Config = _build_stack_config(
                bonus_metadata.config,
                job,
                training_spec.bonus,
                get_bonus_setting_names(bonus_metadata, algorithm_metadata),
            )
            episodic = (
                bonus_metadata.episodic(config)
                if callable(bonus_metadata.episodic)
                else bonus_metadata.episodic
            )
            coded = bonus_metadata.coded_obs
            stacked_bonus = (
                make_module_bonus(
                    bonus.Bonus,
                    lambda: _reload_bonus(job, bonus),
                    config,
                    stack,
                    episodic=episodic,
                    coded=coded,
                )
                if _is_module_bonus(bonus)
                else cast(BonusFile, bonus).Bonus(config, stack)
            )
            return bonus_rewards.BonusRewards(
                _build_stack_config(bonus_rewards.Config, job),
                stack,
                stacked_bonus,
                hybrid=cell.reward == "hybrid",
                shuffled=cell.shuffled,
                episodic=episodic,
                coded=coded,
            )

        has_user_module = training_spec.encoder or (bonus and _is_module_bonus(bonus))
        # Only ahead-of-time compilation, which is for a CPU, can leave a single function eager.
        must_run_eagerly = has_user_module and job.device != "cpu"
        self.stack = TrainingStack(
            training_spec.task,
            job.seeds,
            _make_env_groups(job, getattr(self.config, "num_envs", 1), saved_tensors),
            cell.steps,
            make_rewards=make_rewards,
            encoder=loader.load_plugin(training_spec.encoder).Encoder if training_spec.encoder else None,
            compiler=Compiler() if must_run_eagerly else _make_compiler(job, precompile_only),
            precision=getattr(torch, cell.settings.get("precision", "float32")),
            saved_tensors=saved_tensors,
        )
        self.policy = self.stack.keep("policy", self.algorithm.Policy(self.config, self.stack))
        self.is_single_seed = not training_spec.algorithm.built_in and is_single_seed(
            self.policy, len(job.seeds)
        )
        if self.is_single_seed:
            if job.seeds[1:]:
                raise OneSeedOnlyError
            self.stack.compiler, self.saved_tensors = Compiler(), saved_tensors
            for network in find_modules(self.policy):
                network.to(self.stack.device)
            if job.device == "cuda":
                torch.cuda.manual_seed(job.seeds[0])
            self.stack.keep("generators", GlobalRngState(self.stack.device))

    def iterate_updates(self) -> Iterator[Metrics]:
        """Run the algorithm's `train`, yielding the metrics of each update together with those of the bonus."""
        updates = self.algorithm.train(self.config, self.stack, self.policy)
        for metrics in self._iterate_single_seed_updates(updates) if self.is_single_seed else updates:
            yield self.stack.bonus_metrics | metrics

    def _iterate_single_seed_updates(self, updates: Any) -> Iterator[Metrics]:
        """Yield the metrics of a single-seed algorithm's generator `updates` as scalar tensors.

        To resume, the generator is advanced to its first `yield` and restored there, where it was saved.
        """
        stack, restored_steps = self.stack, self.stack.steps
        stack.checkpoint_registry.get_variables = lambda: inspect.getgeneratorlocals(updates)
        first_updates = [next(updates)]
        stack.checkpoint_registry.register_late_variables()
        if self.saved_tensors:
            stack.episode_statistics.flush_deferred_steps()
            stack.checkpoint_registry.restore(self.saved_tensors)
            stack.steps, self.saved_tensors, first_updates = restored_steps, None, []
        for metrics in itertools.chain(
            first_updates, updates
        ):  # values may be numbers or tensors of any shape
            yield {name: torch.as_tensor(x).detach().float().mean() for name, x in (metrics or {}).items()}

    def load_start_policies(self, policy_files: Collection[tuple[int, Path]]) -> None:
        """Load each seed's saved policy from `policy_files`, keeping this cell's values of `PerSeed` settings."""
        tensors, weights = (
            state.tensors(self.policy),
            convert_to_tensors(archives.read_policies(policy_files)),
        )
        if self.is_single_seed:
            weights = {name: tensor[0] for name, tensor in weights.items()}
        if archives.read_format_version(next(iter(policy_files))[1]) < 3:
            weights = pad_input_features(weights, tensors, self.stack.task)
        setting_ids = {id(tensor) for tensor in state.tensors(self.config).values()}
        # The bonus is reinitialised, so its critic is not loaded either.
        retained_tensors = {
            path: x for path, x in tensors.items() if id(x) in setting_ids or path.startswith("bonus_critic.")
        }
        state.load(self.policy, weights | retained_tensors)

    def take_snapshot(self) -> dict[str, Tensor]:
        """Return a copy of the policy's tensors by path. A single-seed policy's tensors gain a seed axis."""
        return {
            name: (x[None] if self.is_single_seed else x).detach().clone()
            for name, x in state.tensors(self.policy).items()
        }


def _build_stack_config(
    config_class: type[Settings],
    job: Job,
    plugin: loader.Plugin | None = None,
    setting_names: Mapping[str, str] = {},
) -> Settings:
    """Build `config_class` from the job's settings, with a tensor `[seeds]` in each `PerSeed` field."""
    settings = job.training_spec.cell.settings
    # An encoder file name is not a valid value of the learner's `encoder` setting.
    valid_settings = {
        name: value
        for name, value in settings.items()
        if not (name == "encoder" and job.training_spec.encoder)
    }
    config = build_config(config_class, valid_settings, setting_names)
    for field in find_per_seed_fields(config_class):
        values = [
            training_spec.cell.settings.get(setting_names.get(field, field), getattr(config, field))
            for training_spec, _ in job.runs
        ]
        tensor = torch.tensor(values, dtype=torch.float32, device=job.device)
        # Built-in plugins call `per_seed`, and avoid the cost of subclass dispatch.
        if plugin and not plugin.built_in:
            tensor = PerSeedTensor.from_tensor(tensor)
        object.__setattr__(config, field, tensor)  # the dataclass is frozen
    return config


def _is_module_bonus(bonus: ModuleType) -> bool:
    """Return whether the `Bonus` of the file `bonus` is an `nn.Module` subclass, which has no seed axis."""
    bonus_class = getattr(bonus.Bonus, "func", bonus.Bonus)  # unwrap a `functools.partial`
    return inspect.isclass(bonus_class) and issubclass(bonus_class, nn.Module)


@contextlib.contextmanager
def _reload_bonus(job: Job, bonus: ModuleType) -> Iterator[Any]:
    """Yield the `Bonus` of the file `bonus` from a new import of it and of the user's modules that it uses."""
    assert job.training_spec.bonus
    try:
        with make_importable(*job.training_spec.user_code):
            yield loader.load_plugin(job.training_spec.bonus).Bonus
    finally:
        sys.modules[bonus.__name__] = bonus


def _make_env_groups(job: Job, num_envs: int, saved_tensors: Mapping[str, Tensor] | None) -> list[Envs]:
    """Create the training environments: one group, or two if simulation can overlap with GPU inference."""
    task, backend = job.training_spec.task, job.training_spec.cell.backend
    # Host simulators cannot be checkpointed, so a resumed run resets them with new seeds.
    position = get_saved_steps(saved_tensors) if backend != "tensor" else 0
    keys = derive_environment_keys(job.seeds, num_envs, evaluation=False, position=position).to(job.device)
    should_overlap = job.device == "cuda" and task.slow_simulator and num_envs % 2 == 0
    # With one step per rollout, neither group has a next step to simulate while the other acts.
    should_overlap &= job.training_spec.workload.rollout_steps > 1
    return [
        make_envs(task, backend, group_keys.contiguous(), job.threads, coded=job.training_spec.coded_obs)
        for group_keys in keys.tensor_split(1 + should_overlap, 1)
    ]


def _make_compiler(job: Job, precompile_only: bool) -> Compiler:
    # A user's code may depend on Python values that change, which a replayed CUDA graph would ignore.
    use_cuda_graphs = job.device == "cuda" and (job.training_spec.built_in or job.compile == "on")
    task = job.training_spec.task
    has_wide_input = not task.pixels and task.obs_shape[0] >= WIDE_INPUT_SIZE
    return Compiler(
        is_compiling=job.compile != "off",
        use_cuda_graphs=use_cuda_graphs,
        program_prefix=get_program_prefix(job),
        precompile_only=precompile_only,
        use_onednn=has_wide_input,
        reuse_buffers=job.training_spec.built_in,
        # The checks take up to 15% of a small stack's time, and built-in code changes no Python value.
        check_calls=not job.training_spec.built_in,
        thread_count=job.threads,
    )


def convert_to_arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    return {name: tensor.numpy(force=True) for name, tensor in tensors.items()}


def convert_to_tensors(arrays: Arrays) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
