"""Synthetic results directories, written in the real format."""

import hashlib
from pathlib import Path

import numpy as np
import pytest

from curiobench.reports.data import records, storage
from curiobench.reports.data.records import Axis, Cell, Entry, Machine, Run, Scores, Span, SpeedRow, Timings

MACHINE = Machine(cpu="Test CPU", cores=2, gpu=None, system="Linux", versions={"torch": "2"}, commit="abc123")
SCORES = Scores(threshold=90.0, worst=0.0, random=10.0, reference=110.0)


class ResultsBuilder:
    """Writes synthetic manifests, stacks and speed records to the results directory `path`."""

    machine = MACHINE

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: list[Entry] = []

    def add_cell(self, arm, env="Task-v0", seeds=(), swept=None, role="main", focus=False, **fields) -> Cell:
        """Add a cell to the manifest, without any runs, and return it."""
        fields = {
            "algo": "a2c",
            "env": env,
            "family": "classic",
            "backend": "envpool",
            "reward": "extrinsic",
            "bonus": None,
            "steps": 1000,
            "settings": dict(swept or {}),
            "protocol": {},
            "source": "source",
            "curve": "eval_return",
            "scores": SCORES,
        } | fields
        fields.setdefault("id", hashlib.sha256(repr((arm, fields)).encode()).hexdigest()[:12])
        cell = Cell(**fields)
        self.entries.append(
            Entry(arm=arm, cell=cell, seeds=list(seeds), swept=swept or {}, role=role, focus=focus)
        )
        manifest = records.Manifest(
            name="test", command="curiobench run test", created=1, entries=self.entries
        )
        storage.write_record(self.path / "experiments" / "test.json", manifest)
        return cell

    def write_stack(self, cell, runs, rows, name="stack", **fields) -> Path:
        """Write a stack of `runs` with the curve `rows`, adding any finished run's missing last row."""
        missing_end_points = {(run.seed, run.steps) for run in runs if run.status == "finished"}
        missing_end_points -= {(row["seed"], row["steps"]) for row in rows}
        rows = [
            *rows,
            *({"seed": seed, "steps": steps, "seconds": 2} for seed, steps in sorted(missing_end_points)),
        ]
        timings = Timings(total=4, spans=[Span(100, 102, sum(run.steps for run in runs))])
        fields = {"updated": 103.0, "machine": MACHINE, "timings": timings} | fields
        path = storage.get_cell_directory(self.path, cell) / f"{name}.json"
        storage.write_stack(path, records.StackRecord(cell=cell, runs=runs, command="c", **fields), rows)
        return path

    def add_finished_cell(
        self,
        arm,
        final_returns,
        env="Task-v0",
        first_seed=0,
        first_success_steps=None,
        confirmed=True,
        **fields,
    ) -> Cell:
        """Add a finished cell whose curves rise linearly, over four points, to `final_returns`."""
        seeds = range(first_seed, first_seed + len(final_returns))
        cell = self.add_cell(arm, env, seeds, **fields)
        runs = [
            Run(
                seed=seed,
                status="finished",
                steps=cell.steps,
                final_return=float(final_return),
                steps_to_first_success=success_step,
                threshold=cell.scores.threshold if confirmed else None,
            )
            for seed, final_return, success_step in zip(
                seeds, final_returns, first_success_steps or [None] * len(final_returns), strict=True
            )
        ]
        rows = [
            row
            for run in runs
            for row in self.make_curve_rows(run.seed, run.final_return * np.arange(1, 5) / 4, cell.steps // 4)
        ]
        for run in runs:
            crossing_rows = (
                row
                for row in rows
                if row["seed"] == run.seed and row["eval_return"] >= (run.threshold or np.inf)
            )
            run.solved_at = next((row["steps"] for row in crossing_rows), None)
        self.write_stack(cell, runs, rows, name=f"from-{first_seed}")
        return cell

    @staticmethod
    def make_curve_rows(seed, returns, step_interval=250, column="eval_return"):
        return [
            {"seed": seed, "steps": step_interval * i, "seconds": i / 2, "episodes": 3 * i, column: value}
            for i, value in enumerate(returns, 1)
        ]

    def write_speed_record(self, *rows, machine=MACHINE, created=1.0) -> None:
        defaults = {
            "work": "training",
            "algo": "a2c",
            "reward": "extrinsic",
            "env": "Task-v0",
            "backend": "envpool",
            "seeds": 4,
            "num_envs": 16,
            "compiled": False,
            "precision": "float32",
            "workers": 1,
            "startup_seconds": 0.5,
            "warmup_seconds": 0.25,
            "split": {"simulate": 0.25, "act": 0.25, "learn": 0.5},
            "peak_memory_bytes": 300_000_000,
        }
        speed_rows = [SpeedRow(**defaults | row) for row in rows]
        record = records.SpeedRecord(
            command="curiobench speed", created=created, machine=machine, rows=speed_rows
        )
        storage.write_record(self.path / "speed" / f"{created}.json", record)

    def add_realistic_cell(self, arm, env, seed_count=8, stack_size=8, speed_factor=1.0, **fields) -> Cell:
        """Add a finished cell with as many curve points and columns as the harness writes."""
        has_coverage = env.startswith("MountainCar")
        axes = [Axis("position", -1.2, 0.6, 20), Axis("velocity", -0.07, 0.07, 20)] if has_coverage else []
        cell = self.add_cell(
            arm, env, range(seed_count), **{"steps": 100_000, "coverage_axes": axes} | fields
        )
        rng = np.random.default_rng(int(cell.id, 16))
        metrics = {"dqn": ["td_loss", "q_value", "epsilon"], "random_search": ["best_return"]}.get(
            cell.algo, ["policy_loss", "value_loss", "entropy"]
        )
        metrics += ["extrinsic_reward", "episode_length"] + ["coverage", "max_position"] * has_coverage
        if cell.bonus:
            metrics += ["intrinsic_reward", "raw_bonus", "forward_loss", "inverse_loss", "inverse_accuracy"]
            metrics += ["feature_spread"]
        progress = np.arange(1, 101) / 100
        radius = np.hypot(*np.meshgrid(*[np.linspace(-1, 1, 20)] * 2)).ravel()
        for first_seed in range(0, seed_count, stack_size):
            runs, rows = [], []
            for seed in range(first_seed, min(seed_count, first_seed + stack_size)):
                speed = speed_factor * rng.lognormal(0, 0.25)
                returns = 10 + 100 * np.tanh(2 * speed * progress) + rng.normal(0, 3, 100)
                columns = {
                    "steps": progress * cell.steps,
                    "seconds": progress * 5 * speed_factor,
                    "episodes": progress * 400,
                    "train_return": returns - 5,
                    **{name: np.exp(-speed * progress) + rng.normal(0, 0.02, 100) for name in metrics},
                }
                for i, values in enumerate(np.array(list(columns.values())).T.round(4).tolist()):
                    evaluation_columns = {"eval_return": returns[i]} if i % 5 == 4 else {}
                    row = dict(zip(columns, values, strict=True))
                    rows.append({"seed": seed, **row, "steps": round(row["steps"]), **evaluation_columns})
                run = Run(seed=seed, status="finished", steps=cell.steps, final_return=float(returns[-1]))
                if has_coverage:
                    run.steps_to_first_success = int(2e4 / speed)
                    run.episodes_to_first_success = int(99 / speed)
                    run.visited = "".join("01"[int(is_visited)] for is_visited in radius < speed * 0.6)
                    run.coverage, run.max_position = run.visited.count("1") / 400, 0.5
                runs.append(run)
            span = Span(100, 100 + 5 * speed_factor, len(runs) * cell.steps)
            timings = Timings(
                startup=0.4,
                warmup=0.1,
                total=6 * speed_factor,
                spans=[span],
                split={"simulate": 1, "act": 1, "learn": 3},
            )
            self.write_stack(
                cell, runs, rows, f"from-{first_seed}", timings=timings, peak_memory_bytes=4 * 10**8
            )
        return cell

    def add_quickstart_cells(self) -> None:
        """Add cells with the arms and tasks of the quickstart suite."""
        hybrid = {"reward": "hybrid", "bonus": "icm"}
        for i, algo in enumerate(["random", "random_search", "reinforce", "dqn", "a2c"]):
            self.add_realistic_cell(algo, "CartPole-v1", speed_factor=0.1 + 0.4 * i, algo=algo)
        self.add_realistic_cell("icm", "CartPole-v1", speed_factor=1.5, **hybrid)
        self.add_realistic_cell("a2c", "MountainCar-v0", speed_factor=0.6)
        self.add_realistic_cell(
            "intrinsic", "MountainCar-v0", speed_factor=0.4, reward="intrinsic", bonus="icm"
        )
        self.add_realistic_cell("icm", "MountainCar-v0", speed_factor=1.4, **hybrid)
        self.add_realistic_cell(
            "shuffled", "MountainCar-v0", speed_factor=0.6, reward="hybrid", bonus="shuffled"
        )


@pytest.fixture
def make_builder(tmp_path):
    return lambda name: ResultsBuilder(tmp_path / name)


@pytest.fixture
def builder(make_builder):
    return make_builder("results")
