"""Trains one stack, from its checkpoint if it has one, until it finishes or a stop is requested."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import msgspec
import psutil
import torch
from torch import Tensor

from curiobench.algos import state
from curiobench.bench import machine
from curiobench.bench.experiment.runtime_inputs import list_inputs, trace_user_code
from curiobench.bench.plugins.input_tracing import InputTracer, notify_variable_read
from curiobench.bench.training.agent import Agent, convert_to_arrays, convert_to_tensors
from curiobench.bench.training.compile_cache import get_program_prefix
from curiobench.bench.training.evaluation import (
    CURVE_EPISODES,
    FINAL_POSITION,
    confirm_crossings,
    evaluate_snapshots,
    validate_policy,
)
from curiobench.bench.training.job_attempts import run_attempts
from curiobench.bench.training.jobs import Job, Progress, Row
from curiobench.bench.training.precompilation import build_programs
from curiobench.bench.training.training_log import TrainingLog, round_significant_digits
from curiobench.bench.training.training_timer import TrainingTimer
from curiobench.reports.data import archives, records, storage
from curiobench.reports.data.records import EVALUATION_POINTS, LOG_POINTS

CHECKPOINT_SECONDS = 30.0
HEARTBEAT_SECONDS = 0.25


def train_stack(job: Job, results_directory: Path, should_stop: Callable[[], bool]) -> Iterator[Progress]:
    """Train and evaluate `job`, yielding progress. If `should_stop()` is true, save a checkpoint and return."""

    def train(job: Job) -> Iterator[Progress]:
        with trace_user_code(job.training_spec.user_code, job.variable_digests) as tracer:
            yield from Training(job, results_directory, tracer).run(should_stop)

    return run_attempts(job, train)


def prepare_process(job: Job) -> None:
    """Configure torch and build the compiled programs for `job`, overriding the settings of any earlier job."""
    torch.set_num_threads(job.threads if job.training_spec.task.pixels and job.device == "cpu" else 1)
    torch.set_flush_denormal(True)  # Adam's moments for dead units decay to denormals, which are very slow
    if job.compile != "off" and not get_program_prefix(job):
        torch.compiler.reset()  # otherwise each new stack counts towards the recompilation limit
        torch.compiler.assume_constant_result(notify_variable_read)
    build_programs(job)
    if job.device == "cuda":
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False  # TF32 would give a float32 run a 10-bit mantissa
        torch.cuda.reset_peak_memory_stats()


def get_memory_usage(job: Job) -> int:
    """Return the peak bytes allocated on the GPU for a CUDA job, or else this process's resident bytes."""
    return torch.cuda.max_memory_allocated() if job.device == "cuda" else psutil.Process().memory_info().rss


def describe_machine(job: Job) -> records.Machine:
    return machine.describe_hardware(torch.cuda.get_device_name() if job.device == "cuda" else None)


class Training:
    """The training of one job in this process, from its start or checkpoint to its result files."""

    def __init__(self, job: Job, results_directory: Path, tracer: InputTracer | None = None) -> None:
        self.tracer = tracer
        self.earlier_inputs: list[records.Input] = []  # read before the checkpoint, and perhaps not again
        self.start_time = self.last_save_time = self.last_heartbeat_time = time.perf_counter()
        self.results_directory, self.files = results_directory, job.get_files(results_directory)
        self.training_log, saved_tensors = TrainingLog(), None
        self.snapshots: dict[int, dict[str, Tensor]] = {}
        self.metrics: dict[str, Tensor] = {}  # the latest values, as not every step has an update
        if self.files.checkpoint.exists():
            saved_tensors = self._read_checkpoint()
            if job.compile == "try" and not self.training_log.compiled:
                job = replace(job, compile="off")
        prepare_process(job)
        self.job, self.agent = job, Agent(job, saved_tensors)
        self.stack = self.agent.stack
        task = job.training_spec.task
        self.imposed_time_limit = task.time_limit if getattr(task, "time_limit_imposed", False) else None
        if saved_tensors:
            self.training_log.resumed_at.append(self.stack.steps)
            earlier_record = storage.read_record(self.files.record, records.StackRecord)
            self.training_log.earlier_conditions.append(earlier_record.conditions)
            self.earlier_inputs = earlier_record.inputs
        elif job.training_spec.start_policies:
            self.agent.load_start_policies(
                [(seed, job.training_spec.start_policies[seed]) for seed in job.seeds]
            )
        if not job.training_spec.algorithm.built_in:
            validate_policy(job, self.agent.policy, self.agent.take_snapshot())
        if not saved_tensors:
            self.training_log.first_weights = self._compute_weight_sums()
        self.solved_at: dict[int, int] = {}  # by seed index
        self.training_log.compiled = self.stack.compiler.is_compiling
        self.earlier_seconds = self.training_log.timings.total
        self.training_log.timings.startup += time.perf_counter() - self.start_time
        self.checkpoint_interval = CHECKPOINT_SECONDS
        self.timer = TrainingTimer(self.stack, self.training_log.timings)

    def run(self, should_stop: Callable[[], bool]) -> Iterator[Progress]:
        """Train, evaluate and write the results, yielding progress and saving periodic checkpoints."""
        is_forced_eager = self.job.compile != "off" and not self.stack.compiler.is_compiling
        yield Progress(self.stack.steps, note="a plain nn.Module runs eagerly" if is_forced_eager else None)
        scores: dict[int, list[float]] = {}
        for phase in (self._train(), self._record_truncation(self._evaluate(scores))):
            for progress in phase:
                while self.stack.compiler.eager_notes:
                    yield Progress(self.stack.steps, note=self.stack.compiler.eager_notes.pop(0))
                current_time = time.perf_counter()
                if progress or current_time - self.last_heartbeat_time > HEARTBEAT_SECONDS:
                    self.last_heartbeat_time = current_time
                    yield progress or Progress(self.stack.steps)
                stop_requested = should_stop()
                if stop_requested or current_time - self.last_save_time > self.checkpoint_interval:
                    yield Progress(self.stack.steps, phase="saving")
                    note = self._save_checkpoint()
                    yield Progress(self.stack.steps, phase="saved", note=note)
                if stop_requested:
                    return

        evaluated_rows = [(index, row) for index, row in self.training_log.rows if row["steps"] in scores]
        for index, row in evaluated_rows:
            row["eval_return"] = round_significant_digits(scores[row["steps"]][index])  # type: ignore[index]
        policy_arrays = convert_to_arrays(self.agent.take_snapshot())
        for cell_slice in self.job.cell_slices:
            cell_arrays = {name: array[cell_slice.rows] for name, array in policy_arrays.items()}
            metadata = {"cell": cell_slice.cell.id, "seeds": cell_slice.seeds}
            archives.write_archive(cell_slice.get_files(self.results_directory).policy, metadata, cell_arrays)
        self._write_records(scores[FINAL_POSITION])
        self.files.checkpoint.unlink(missing_ok=True)
        new_rows = [
            (index, {name: row[name] for name in ("seed", "steps", "eval_return")})
            for index, row in evaluated_rows
        ]
        yield Progress(self.stack.steps, new_rows, phase="saved")

    def _train(self) -> Iterator[Progress | None]:
        """Run updates until the budget is reached or all seeds diverge, yielding progress at log points, else None."""
        stack, training_log, updates = self.stack, self.training_log, self.agent.iterate_updates()
        while stack.steps < stack.budget and len(training_log.diverged_at) < len(stack.seeds):
            with self._detect_truncation():
                self.metrics |= self.timer.run_update(updates)
            if not training_log.has_passed_point(stack, LOG_POINTS):
                yield None
                continue
            snapshot = self.agent.take_snapshot()
            is_evaluation_due = (
                training_log.has_passed_point(stack, EVALUATION_POINTS) and stack.steps < stack.budget
            )
            training_log.peak_memory = max(training_log.peak_memory, get_memory_usage(self.job))
            rows = training_log.append_rows(stack, snapshot, self.metrics, self.timer.read_training_seconds())
            # Pixel tasks are too slow to evaluate at every point, so keep only snapshots that may solve the task.
            has_eval_curve = self.job.training_spec.cell.curve == "eval_return"
            if is_evaluation_due and (has_eval_curve or self._has_train_return_reached_threshold()):
                self.snapshots[stack.steps] = snapshot
            yield Progress(stack.steps, rows)

    def _evaluate(self, scores: dict[int, list[float]]) -> Iterator[int]:
        """Fill `scores` with mean returns by snapshot and set `solved_at`, yielding the episode length at each step."""
        start_time, policy = time.perf_counter(), self.agent.policy
        episode_count = self.job.training_spec.cell.protocol["eval_episodes"]
        cell, final_snapshot = self.job.training_spec.cell, self.agent.take_snapshot()
        if cell.curve == "eval_return":
            yield from evaluate_snapshots(
                self.job, policy, self.snapshots, min(CURVE_EPISODES, episode_count), scores
            )
        yield from evaluate_snapshots(
            self.job, policy, {FINAL_POSITION: final_snapshot}, episode_count, scores
        )
        scores[self.stack.steps] = scores[FINAL_POSITION]
        if (threshold := cell.scores.threshold) is not None:
            snapshots = self.snapshots | {self.stack.steps: final_snapshot}
            crossings = {
                index: [step for step in snapshots if step not in scores or scores[step][index] >= threshold]
                for index in range(len(self.job.seeds))
                if index not in self.training_log.diverged_at
            }
            self.solved_at = yield from confirm_crossings(self.job, policy, snapshots, crossings, threshold)
        self.training_log.timings.evaluation += time.perf_counter() - start_time

    def _record_truncation(self, episode_lengths: Iterator[int]) -> Iterator[None]:
        """Record whether an evaluation episode reaches a time limit that the task does not declare."""
        for episode_length in episode_lengths:
            if episode_length == self.imposed_time_limit:
                self.training_log.truncated_at = episode_length
            yield

    @contextlib.contextmanager
    def _detect_truncation(self) -> Iterator[None]:
        """Record whether a training episode reaches `imposed_time_limit` within the block."""
        if self.imposed_time_limit is None or self.training_log.truncated_at:
            yield
            return
        stack = self.stack
        start_steps, start_lengths = stack.steps, torch.cat([envs.length for envs in stack.env_groups], 1)
        yield
        steps_per_env = (stack.steps - start_steps) // start_lengths.shape[1]
        steps_after_limit = start_lengths + (steps_per_env - self.imposed_time_limit)
        if (torch.cat([envs.length for envs in stack.env_groups], 1) <= steps_after_limit).any():
            self.training_log.truncated_at = self.imposed_time_limit

    def _has_train_return_reached_threshold(self) -> bool:
        """Return whether the latest `train_return` of any seed is at least the cell's threshold."""
        threshold = self.job.training_spec.cell.scores.threshold
        latest_returns = {
            index: score
            for index, row in self.training_log.rows
            if (score := row["train_return"]) is not None
        }
        return threshold is not None and any(score >= threshold for score in latest_returns.values())

    def _compute_weight_sums(self) -> list[float]:
        """Return each seed's sum of absolute weights, which any gradient step changes, or [] without parameters."""
        sums = [
            weights.detach().double().abs().reshape(len(self.job.seeds), -1).sum(1)
            for weights in state.list_parameters(self.agent.policy)
        ]
        return torch.stack(sums).sum(0).tolist() if sums else []

    def _save_checkpoint(self) -> str | None:
        """Write the records and the checkpoint. Return a warning if some state cannot be checkpointed.

        The records are written first, since the next command finds the checkpoint through them.
        """
        start_time = time.perf_counter()
        self.timer.read_training_seconds()
        self._write_records(None)
        if unsaved_path := self.stack.checkpoint_registry.find_unsaved_state():
            self.files.checkpoint.unlink(missing_ok=True)
        else:
            tensors = self.stack.checkpoint_registry.collect_tensors() | state.tensors(
                {"snapshot": self.snapshots, "metric": self.metrics}
            )
            metadata = {"logbook": msgspec.to_builtins(self.training_log), "snapshots": list(self.snapshots)}
            archives.write_archive(self.files.checkpoint, metadata, convert_to_arrays(tensors))
        self.timer.resume_timing()
        self.last_save_time = time.perf_counter()
        # A large replay buffer is slow to save, so it is saved less often.
        self.checkpoint_interval = max(CHECKPOINT_SECONDS, 10 * (self.last_save_time - start_time))
        return (
            unsaved_path
            and f"{unsaved_path} changes but is not a tensor, so an interrupted run will start again from step 0"
        )

    def _read_checkpoint(self) -> dict[str, Tensor]:
        """Restore the training log, snapshots and metrics from the checkpoint, and return all of its tensors."""
        metadata, arrays = archives.read_archive(self.files.checkpoint)
        saved_tensors = convert_to_tensors(arrays)

        def select_by_prefix(prefix: str) -> dict[str, Tensor]:
            return {
                name.removeprefix(prefix): x for name, x in saved_tensors.items() if name.startswith(prefix)
            }

        self.training_log = msgspec.convert(metadata["logbook"], TrainingLog, strict=False)
        self.snapshots = {step: select_by_prefix(f"snapshot.{step}.") for step in metadata["snapshots"]}
        self.metrics = select_by_prefix("metric.")
        return saved_tensors

    def _write_records(self, final_returns: list[float] | None) -> None:
        """Write each cell's record and curves. `final_returns` is None while the runs are unfinished."""
        job, training_log = self.job, self.training_log
        training_log.timings.total = self.earlier_seconds + time.perf_counter() - self.start_time
        runs = training_log.build_runs(self.stack, final_returns)
        is_unchanged = [
            initial == current
            for initial, current in zip(training_log.first_weights, self._compute_weight_sums(), strict=True)
        ]
        for index, run in enumerate(runs):
            if run.status == "finished":
                run.threshold = job.training_spec.cell.scores.threshold
                run.solved_at = self.solved_at.get(index)
                run.untrained = bool(is_unchanged) and is_unchanged[index]
        inputs = list_inputs(self.tracer, job.training_spec.user_code) if self.tracer else []
        seeds_by_cell = {cell_slice.cell.id: list(cell_slice.seeds) for cell_slice in job.cell_slices}
        record = records.StackRecord(
            cell=job.training_spec.cell,
            runs=[],
            command=job.command,
            updated=time.time(),
            machine=describe_machine(job),
            device=job.device,
            compiled=training_log.compiled,
            precision=str(self.stack.precision).removeprefix("torch."),
            threads=job.threads,
            concurrent_jobs=job.concurrency,
            shared_with=seeds_by_cell if len(job.cell_slices) > 1 else {},
            timings=training_log.timings,
            peak_memory_bytes=training_log.peak_memory,
            resumed_at=training_log.resumed_at,
            earlier_conditions=training_log.earlier_conditions,
            episodes_restarted=bool(training_log.resumed_at) and not self.stack.on_device,
            inputs=list(dict.fromkeys([*self.earlier_inputs, *inputs])),
            truncated_at=training_log.truncated_at,
        )
        curves: dict[int, list[Row]] = {cell_slice.rows.start: [] for cell_slice in job.cell_slices}
        slice_starts = [cell_slice.rows.start for cell_slice in job.cell_slices for _ in cell_slice.seeds]
        for index, row in training_log.rows:
            curves[slice_starts[index]].append(row)
        for cell_slice in job.cell_slices:
            cell_record = msgspec.structs.replace(record, cell=cell_slice.cell, runs=runs[cell_slice.rows])
            record_path = cell_slice.get_files(self.results_directory).record
            storage.write_stack(record_path, cell_record, curves[cell_slice.rows.start])
