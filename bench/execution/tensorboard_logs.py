"""TensorBoard logs, one run per seed, under CleanRL's tag names so that curves overlay."""

import time
from pathlib import Path
from typing import Any

from curiobench.bench.training.jobs import Job, Row
from curiobench.reports.data.storage import check_inside, wrap_write_errors

TAGS = {
    "train_return": "charts/episodic_return",
    "episode_length": "charts/episodic_length",
    "eval_return": "eval/episodic_return",
    "policy_loss": "losses/policy_loss",
    "value_loss": "losses/value_loss",
    "entropy": "losses/entropy",
    "approx_kl": "losses/approx_kl",
    "td_loss": "losses/td_loss",
    "q_value": "losses/q_values",
}


def log_rows(results_directory: Path, job: Job, rows: list[tuple[int, Row]]) -> None:
    """Append `rows`, each paired with the index of its run in `job`, to those runs' event files."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    runs = job.runs
    for index, row in rows:
        values: dict[str, Any] = {name: value for name, value in row.items() if value is not None}
        seed, steps, seconds = values.pop("seed"), values.pop("steps"), values.pop("seconds", 0)
        event = Event(wall_time=time.time(), step=steps)
        for name, value in (values | ({"SPS": steps / seconds} if seconds else {})).items():
            event.summary.value.add(tag=TAGS.get(name, f"charts/{name}"), simple_value=value)
        # Append directly, since TensorBoard's writer would keep a thread and an open file for every seed.
        run_directory = results_directory / "tensorboard" / runs[index][0].cell.id / f"seed-{seed}"
        path = run_directory / "events.out.tfevents.curiobench"
        check_inside(path, results_directory)
        with wrap_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                RecordWriter(file).write(event.SerializeToString())
