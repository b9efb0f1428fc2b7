"""`--dry-run`: prints the cells that an experiment would train, and their estimated resource use."""

from collections.abc import Sequence
from pathlib import Path

from curiobench.bench.execution import planning
from curiobench.bench.execution.resource_estimates import estimate_resources, format_bytes
from curiobench.bench.experiment.experiment_spec import Experiment, ExperimentItem
from curiobench.bench.experiment.options import Execution
from curiobench.bench.terminal import print_table
from curiobench.reports.data import merging
from curiobench.reports.data.labels import format_pairs


def show_plan(
    experiment: Experiment,
    items: Sequence[ExperimentItem],
    results_directory: Path,
    execution: Execution,
    resources: planning.Resources,
) -> None:
    """Print a table of each item's finished seeds, largest stack, and estimated memory and disk use."""
    rows, total_disk_bytes = [], 0
    requested_runs = planning.list_requested_runs(items, (1, 1))
    jobs = []
    for device_runs, device_resources in planning.partition_by_device(requested_runs, execution, resources):
        stacks = planning.group_into_stacks(device_runs, execution, device_resources)
        jobs += planning.make_jobs(sorted(stacks, key=len), execution, device_resources, "")
    largest_job_by_cell = {cell_slice.cell.id: job for job in jobs for cell_slice in job.cell_slices}
    for item in items:
        entry, estimate = item.entry, estimate_resources(item.training_spec)
        final_seeds = set() if item.init_from else merging.find_final_seeds(results_directory, entry.cell)
        final_seed_count = len(final_seeds & set(entry.seeds))
        job = largest_job_by_cell[entry.cell.id]
        swept_settings = " ".join(format_pairs(entry.swept))
        policy_bytes = len(entry.seeds) * estimate.policy_bytes
        checkpoint_bytes = len(job.seeds) * estimate.checkpoint_bytes
        formatted_sizes = map(format_bytes, (job.memory, checkpoint_bytes, policy_bytes))
        rows.append(
            [
                entry.cell.env,
                f"{entry.arm} {swept_settings}",
                f"{entry.cell.steps:,}",
                f"{final_seed_count}/{len(entry.seeds)}",
                len(job.seeds),
                *formatted_sizes,
            ]
        )
        total_disk_bytes += policy_bytes
    size_columns = ["memory a stack", "disk a checkpoint", "disk at the end"]
    print_table(["task", "arm", "steps", "seeds done", "stack", *size_columns], rows)
    tuning_note = " Tuning then reruns each arm's best." if experiment.select else ""
    print(
        f"{len(items)} cells into {results_directory}: about {format_bytes(total_disk_bytes)} on disk,"
        f" {resources.get_for_device('cpu').slots} stacks at a time at most.{tuning_note}"
    )
