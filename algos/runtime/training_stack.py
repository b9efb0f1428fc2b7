"""The implementation of `Stack`, which connects an algorithm to the collector, the compiler and checkpoints."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor, nn

from curiobench.algos.rollout import Act, Batch, Recurrent
from curiobench.algos.runtime.checkpoint import CheckpointRegistry
from curiobench.algos.runtime.collector import Collector
from curiobench.algos.runtime.compiler import Compiler
from curiobench.algos.runtime.rollout_buffer import RolloutBuffer
from curiobench.algos.runtime.rollout_context import Recurrence, RolloutContext
from curiobench.algos.runtime.timer import Timer
from curiobench.algos.stack import Function, Metrics, RewardProvider, Stack
from curiobench.algos.state import Tree
from curiobench.envs.contract import Envs, Spaces
from curiobench.envs.episode_statistics import EpisodeStatistics
from curiobench.envs.streams import Stream, derive_keys
from curiobench.envs.tasks.task import Task
from curiobench.envs.tracing import UntraceableError, is_tracing

Value = TypeVar("Value")


def get_saved_steps(saved_tensors: Mapping[str, Tensor] | None) -> int:
    """Return the steps that each seed had taken at a checkpoint, or 0 without one."""
    return int(saved_tensors["episode_statistics.steps"]) if saved_tensors else 0


class _RunVariable(Generic[Value]):
    """An attribute whose value must not be read while a function is traced."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> Value:
        if is_tracing():
            raise UntraceableError(f"it reads stack.{self.name}, a Python value; stack.schedule is a tensor")
        return cast(Value, vars(instance)[self.name])

    def __set__(self, instance: object, value: Value) -> None:
        vars(instance)[self.name] = value


class _Seeds(tuple[int, ...]):
    """A stack's seeds. A traced function may read their number, but not their values."""

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __iter__(self) -> Iterator[int]:
        if is_tracing():
            raise UntraceableError("it reads the values of stack.seeds")
        return super().__iter__()


class TrainingStack(Stack):
    """`make_rewards` builds the reward provider on this stack. `saved_tensors` is a checkpoint to resume from."""

    untraced_attributes = (
        "task",
        "env_groups",
        "encoder",
        "compiler",
        "timer",
        "checkpoint_registry",
        "bonus_metrics",
    )
    # Programs serve runs that differ in these, so they cannot be compiled in.
    steps, budget = _RunVariable[int](), _RunVariable[int]()

    def __init__(
        self,
        task: Task,
        seeds: Sequence[int],
        env_groups: Sequence[Envs],
        budget: int,
        *,
        make_rewards: Callable[[Stack], RewardProvider] = lambda _: RewardProvider(),
        encoder: Callable[[Spaces], nn.Module] | None = None,
        compiler: Compiler | None = None,
        precision: torch.dtype = torch.float32,
        saved_tensors: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.task, self.seeds, self.env_groups, self.budget = task, _Seeds(seeds), env_groups, budget
        self.encoder, self.precision = encoder, precision
        self.device = env_groups[0].obs.device
        self.num_envs = sum(envs.obs.shape[1] for envs in env_groups)
        self.spaces = replace(env_groups[0].spaces, num_envs=self.num_envs)
        # As a tensor it is an input of compiled code, which then serves any budget.
        self.budget_tensor = torch.tensor(float(budget), device=self.device)
        self.compiler, self.timer = compiler or Compiler(), Timer(self.device)
        self.checkpoint_registry = CheckpointRegistry(saved_tensors)
        self.episode_statistics = self.keep(
            "episode_statistics", EpisodeStatistics(task, len(seeds), self.device)
        )
        self.steps = get_saved_steps(saved_tensors)
        self.on_device = env_groups[0].simulator.on_device
        if self.on_device:  # a host simulator's state cannot be saved
            self.keep("envs", env_groups)
        self.rewards = self.keep("rewards", make_rewards(self))
        self.extrinsic = self.rewards.extrinsic
        self.bonus_metrics: Metrics = {}  # an episodic bonus's, from the latest rollout

    def keep(self, name: str, tree: Tree) -> Tree:
        return self.checkpoint_registry.add(name, tree)

    def random(self, purpose: str) -> Stream:
        return self.keep(
            f"random.{purpose}", Stream(derive_keys(self.seeds, purpose, 1)[:, 0].to(self.device))
        )

    def schedule(self, start: Tensor | float, end: Tensor | float, fraction: Tensor | float = 1.0) -> Tensor:
        duration = fraction * self.budget_tensor + 1e-9  # a `fraction` of 0 must not give NaN at step 0
        return start + (end - start) * (self.episode_statistics.steps / duration).clamp(max=1)

    def compile(self, function: Function) -> Function:
        return self.compiler(function, self.device)

    def capture(self, function: Function) -> Function:
        return self.compiler.capture(function) if self.compiler.use_cuda_graphs else function

    def rollout(
        self,
        act: Act,
        steps: int,
        inputs: Callable[[int], Tensor] | None = None,
        memory: Recurrent | None = None,
        then: Callable[[Batch], None] | None = None,
        outputs: Mapping[str, Sequence[int]] | None = None,
    ) -> Callable[[], Batch]:
        noise, rewards = self.random("actions"), self.rewards
        context = RolloutContext(
            self.env_groups,
            act,
            inputs or (lambda step_count: noise.uniform(step_count, self.num_envs, self.spaces.noise)),
            Recurrence(memory.step, self.keep("memory", memory.blank(self.num_envs))) if memory else None,
            RolloutBuffer(self.env_groups, steps, outputs or {}),
            self.episode_statistics,
        )

        def process_batch(batch: Batch) -> tuple[Tensor | None, Metrics]:
            bonus, metrics = rewards.observe(batch)
            if then:
                then(batch._replace(bonus=bonus))
            return bonus, metrics

        callback = process_batch if then or rewards.needs_rollouts else None
        collector = Collector(context, callback, self.compiler, self.timer)

        def collect() -> Batch:
            self.checkpoint_registry.start_training()
            self.steps += steps * self.num_envs
            batch, callback_result = collector()
            if not rewards.needs_rollouts:
                return batch
            bonus, self.bonus_metrics = callback_result
            return batch._replace(bonus=bonus)

        return collect
