"""The progress display for running jobs."""

import datetime
import time
from collections.abc import Sequence
from types import TracebackType

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from curiobench.bench.terminal import stderr_console
from curiobench.bench.training.jobs import Job
from curiobench.reports.data.labels import format_seeds

LOG_INTERVAL_SECONDS = 10.0  # between progress lines when not on a terminal
SPEED_WINDOW_SECONDS = 20.0  # the displayed speed is averaged over this window


def describe_job(job: Job) -> str:
    """Return a one-line label with the algorithm, reward, task and seeds of `job`."""
    cell = job.training_spec.cell
    reward = f" {cell.reward} ({cell.bonus})" if cell.bonus else ""
    cells = f", {len(job.cell_slices)} cells" if job.cell_slices[1:] else ""
    return f"{cell.algo}{reward} on {cell.env}{cells}, seeds {format_seeds(job.seeds)}"


class ProgressView:
    """Shows live progress bars on a terminal, and otherwise prints a periodic status line."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.total_steps = sum(len(job.seeds) * job.training_spec.cell.steps for job in jobs)
        self.steps_by_job: dict[Job, int] = {}  # running jobs only
        self.completed_steps = self.trained_steps = 0  # the latter excludes steps from before a resume
        self.last_refresh_time = time.monotonic()
        self.history = [(self.last_refresh_time, 0)]
        self.live = (
            Live(console=stderr_console, transient=True, auto_refresh=False)
            if stderr_console.is_terminal
            else None
        )

    def __enter__(self) -> "ProgressView":
        if self.live:
            self.live.start()
        return self

    def __exit__(self, error_type: object, error: object, traceback: TracebackType | None) -> None:
        if self.live:
            self.live.stop()

    def update_job(self, job: Job, steps: int) -> None:
        """Record that each seed of `job` has reached `steps`, and refresh the display if it is due."""
        steps = len(job.seeds) * min(steps, job.training_spec.cell.steps)
        self.trained_steps += max(steps - self.steps_by_job.get(job, steps), 0)
        self.completed_steps += steps - self.steps_by_job.get(job, 0)
        self.steps_by_job[job] = steps
        current_time = time.monotonic()
        if current_time - self.last_refresh_time < (0.25 if self.live else LOG_INTERVAL_SECONDS):
            return
        self.last_refresh_time = current_time
        recent_points = [point for point in self.history if current_time - point[0] < SPEED_WINDOW_SECONDS]
        self.history = recent_points or self.history[-1:]
        speed = (self.trained_steps - self.history[0][1]) / (current_time - self.history[0][0])
        self.history.append((current_time, self.trained_steps))
        remaining_steps = self.total_steps - self.completed_steps
        time_left = datetime.timedelta(seconds=min(round(remaining_steps / speed), 10**9)) if speed else "?"
        fraction = self.completed_steps / self.total_steps
        status = f"{fraction:4.0%} of {self.total_steps:,} steps, {speed:,.0f} steps/s, {time_left} left"
        if self.live:
            grid = Table.grid(padding=(0, 1))
            grid.add_row(ProgressBar(self.total_steps, self.completed_steps, width=24), status)
            for running_job, job_steps in list(self.steps_by_job.items())[:16]:
                budget = len(running_job.seeds) * running_job.training_spec.cell.steps
                grid.add_row(ProgressBar(budget, job_steps, width=24), describe_job(running_job))
            self.live.update(grid, refresh=True)
        else:
            stderr_console.print(status)

    def finish_job(self, job: Job, *, retried: bool = False) -> None:
        """Count the whole step budget of `job` as completed, or none of it if the job is `retried`."""
        final_steps = 0 if retried else len(job.seeds) * job.training_spec.cell.steps
        self.completed_steps += final_steps - self.steps_by_job.pop(job, 0)
