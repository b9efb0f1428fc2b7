"""The report's tables of training results, formatted as strings."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from curiobench.reports.data import labels
from curiobench.reports.data.cell_results import CellResult
from curiobench.reports.data.grouping import group_by
from curiobench.reports.data.labels import format_seeds
from curiobench.reports.data.results import Results
from curiobench.reports.data.throughput import PHASES, format_hardware
from curiobench.reports.render import text
from curiobench.reports.render.document import Table
from curiobench.reports.sections.contrasts import MEASURES, Contrast
from curiobench.reports.statistics import sample_size
from curiobench.reports.statistics.estimates import Estimate

Summary = Mapping[Any, Any]  # a row of `Results.summary`


def make_table(name: str, caption: str, rows: Iterable[Mapping[str, str]]) -> list[Table]:
    """Return a list with the table of `rows` without its empty columns, or an empty list if there are no rows."""
    frame = pd.DataFrame(list(rows), dtype=object).fillna(text.MISSING_VALUE)
    if frame.empty:
        return []
    return [Table(name, caption, frame.loc[:, ~frame.isin([text.MISSING_VALUE, ""]).all()])]


def list_summaries(results: Results) -> list[tuple[CellResult, Summary]]:
    """Pair each cell result that counts as evidence with its row of `results.summary`."""
    rows = dict(zip(results.cell_results, results.summary.to_dict("records"), strict=True))
    return [(cell_result, rows[cell_result]) for cell_result in results.non_tuning_results]


def get_name_columns(cell_result: CellResult) -> dict[str, str]:
    """Return the columns that identify `cell_result` in a table."""
    return {"task": cell_result.task, "arm": cell_result.label}


def get_estimate(row: Summary, name: str) -> Estimate:
    """Return the column `name` of `row` with its interval."""
    return Estimate(row[name], row[f"{name}_low"], row[f"{name}_high"])


def _format_seed_count(cell_result: CellResult) -> str:
    """Format the number of runs with a result, and the number requested if it differs."""
    final_count, requested_count = len(cell_result.final_runs), len(cell_result.runs)
    return str(final_count) if final_count == requested_count else f"{final_count} of {requested_count}"


def format_final_return(cell_result: CellResult, row: Summary) -> str:
    """Format the final return in `row` with its interval, or the reason why there is none."""
    if not math.isnan(row["final_return"]):
        return text.format_interval(get_estimate(row, "final_return"))
    if any(run.status == "finished" for run in cell_result.runs):
        return "no episode ended"
    return "failed" if row["failed"] else "unfinished"


def _format_steps_to_event(
    cell_result: CellResult, row: Summary, measure: str, *, with_interval: bool
) -> str:
    """Format the capped mean of the step count `measure`, and the number of seeds that reached the event."""
    if math.isnan(row[measure]):
        return text.MISSING_VALUE
    reached_count = len(cell_result.get_scores(measure))
    mean = (
        text.format_interval(get_estimate(row, measure), text.format_count)
        if with_interval
        else text.format_count(row[measure])
    )
    is_unconfirmed = reached_count and measure == "steps_to_threshold" and cell_result.unconfirmed
    suffix = ", unconfirmed" if is_unconfirmed else ""
    return f"{mean if reached_count else 'never'} ({reached_count}/{len(cell_result.final_runs)}{suffix})"


def _format_main_columns(cell_result: CellResult, row: Summary, *, with_interval: bool) -> dict[str, str]:
    """Format the columns that the terminal table and the main table share."""
    return {
        "final return": format_final_return(cell_result, row),
        "steps to threshold": _format_steps_to_event(
            cell_result, row, "steps_to_threshold", with_interval=with_interval
        ),
        "first success": _format_steps_to_event(
            cell_result, row, "steps_to_first_success", with_interval=with_interval
        ),
        "steps/s": text.format_count(row["steps_per_second"]),
    }


def build_terminal_table(results: Results) -> pd.DataFrame:
    """Return the results table for a terminal, without intervals on step counts."""
    rows = [
        {
            "task": text.collapse_whitespace(cell_result.task),
            "arm": text.collapse_whitespace(cell_result.label),
            "seeds": _format_seed_count(cell_result),
        }
        | _format_main_columns(cell_result, row, with_interval=False)
        for cell_result, row in list_summaries(results)
    ]
    columns = ["task", "arm", "seeds", "final return", "steps to threshold", "first success", "steps/s"]
    return pd.DataFrame(rows, columns=columns)


def build_main_table(results: Results) -> list[Table]:
    """Return the table of final return, steps to threshold, steps to first success and speed."""
    rows = (
        get_name_columns(cell_result)
        | {"seeds": _format_seed_count(cell_result), "steps": text.format_count(cell_result.cell.steps)}
        | {"pre-training steps": text.format_count(cell_result.cell.pretraining_steps or math.nan)}
        | _format_main_columns(cell_result, row, with_interval=True)
        for cell_result, row in list_summaries(results)
    )
    caption = (
        "Final return is the interquartile mean over seeds. Steps to threshold and to first success are "
        "means capped at the budget, with the number of seeds that got there. Brackets hold 95% bootstrap "
        "intervals."
    )
    return make_table("results", caption, rows)


def _format_learned_count(cell_result: CellResult) -> str:
    """Format the number of runs that solved the task by bsuite's criterion, out of those that record it."""
    learned_flags = [run.learned for run in cell_result.final_runs if run.learned is not None]
    return f"{sum(learned_flags)}/{len(learned_flags)}" if learned_flags else text.MISSING_VALUE


def build_efficiency_table(results: Results) -> list[Table]:
    """Return the table of sample efficiency and exploration measures."""
    rows = (
        get_name_columns(cell_result)
        | {
            "read from": "evaluation" if cell_result.cell.curve == "eval_return" else "training episodes",
            "share solved": text.format_interval(get_estimate(row, "share_solved"), text.format_percent)
            + ", unconfirmed" * bool(cell_result.unconfirmed and row["share_solved"]),
            "area under curve": text.format_interval(get_estimate(row, "auc")),
            "episodes to threshold": text.format_number(row["median_episodes_to_threshold"]),
            "episodes to first success": text.format_number(row["median_episodes_to_first_success"]),
            "solved by bsuite's measure": _format_learned_count(cell_result),
            "episodes to that": text.format_number(row["median_episodes_to_learn"]),
            "coverage": text.format_percent(row["coverage"]),
            "furthest position": text.format_number(row["max_position"]),
        }
        for cell_result, row in list_summaries(results)
        if cell_result.final_runs
    )
    caption = (
        "Sample efficiency and exploration. The area is normalised: 0 is the random agent and 1 is the "
        "reference score throughout. Episodes are medians, which exist once most seeds get there."
    )
    return make_table("efficiency", caption, rows)


def build_comparison_table(contrasts: Sequence[Contrast]) -> list[Table]:
    """Return the table of `contrasts`, with their differences and p-values."""
    rows = (
        get_name_columns(contrast.cell_result)
        | {
            "against": contrast.baseline.label,
            "measure": MEASURES[contrast.measure],
            "seeds": "{}, {}".format(*contrast.seed_counts),
            "difference": text.format_interval(
                contrast.difference,
                text.format_number if contrast.measure == "final_return" else text.format_count,
            ),
            "p": text.format_p_value(contrast.p_value),
            "Holm p": text.format_p_value(contrast.adjusted_p),
            "verdict": contrast.outcome,
        }
        for contrast in contrasts
    )
    caption = (
        "Every comparison behind the findings: the difference in means with its uncorrected 95% interval. "
        "Steps are capped at the smaller budget of the two, and tested at the precision with which they were measured."
    )
    return make_table("comparisons", caption, rows)


def format_cost_columns(row: Summary) -> dict[str, str]:
    """Format the time and memory columns of a row of `Results.summary` or `Results.speed`."""
    return {
        "start-up (s)": text.format_number(row["startup_seconds"]),
        "warm-up (s)": text.format_number(row["warmup_seconds"]),
        **{phase.replace("_", " "): text.format_percent(row[f"{phase}_share"]) for phase in PHASES},
        "peak memory (MB)": text.format_number(row["peak_memory_bytes"] / 1e6),
    }


def build_throughput_table(results: Results) -> list[Table]:
    """Return the table of each cell's training speed and timing conditions."""
    rows = (
        get_name_columns(cell_result)
        | {
            "steps/s": text.format_count(row["steps_per_second"]),
            "end to end": text.format_count(row["end_to_end_steps_per_second"]),
            "seconds to threshold": text.format_number(row["median_seconds_to_threshold"]),
            **format_cost_columns(row),
            "stack size": row["stack_size"],
            "jobs at once": row["concurrent_jobs"],
            "threads": row["threads"],
            **{name: row[name] for name in ("device", "compiled", "precision")},
            "hardware": row["hardware"] if results.summary["hardware"].nunique() > 1 else "",
        }
        for cell_result, row in list_summaries(results)
        if row["hardware"]
    )
    caption = (
        "Steps per second over all of a cell's seeds, after warm-up and end to end. Seconds to threshold are "
        "medians. Compare rows only where hardware, stack size and jobs at once match."
    )
    return make_table("throughput", caption, rows)


def build_tuning_table(results: Results) -> list[Table]:
    """Return the table of each tuned arm's tuning budget and selected settings."""
    groups = group_by(results.cell_results, lambda cell_result: (cell_result.task, cell_result.entry.arm))
    tuning_groups = group_by(
        results.tuning_trials, lambda each: (each.cell_result.task, each.cell_result.entry.arm)
    )
    rows = [
        {
            "task": task,
            "arm": arm,
            "settings tried": str(len(tuning_trials)),
            "tuning seeds": format_seeds(
                seed for each in tuning_trials for seed in each.cell_result.entry.seeds
            ),
            "tuning steps": text.format_count(sum(each.steps for each in tuning_trials)),
            "selected": "; ".join(
                ", ".join(labels.format_pairs(cell_result.entry.swept))
                for cell_result in cell_results
                if cell_result.entry.role == "selected"
            ),
        }
        for (task, arm), cell_results in groups.items()
        if (tuning_trials := tuning_groups.get((task, arm)))
    ]
    return make_table(
        "tuning", "Each arm's tuning budget, and the settings that were rerun on fresh seeds.", rows
    )


def build_settings_table(results: Results) -> list[Table]:
    """Return the table of every cell's resolved settings, including tuning cells whose runs were removed."""
    removed_results = [each.cell_result for each in results.tuning_trials if not each.cell_result.runs]
    rows = (
        get_name_columns(cell_result)
        | {
            "algorithm": cell_result.cell.algo,
            "reward": labels.append_details(
                cell_result.cell.reward, [cell_result.cell.bonus] if cell_result.cell.bonus else []
            ),
            "steps": f"{cell_result.cell.steps:,}",
            "seeds": format_seeds(cell_result.entry.seeds),
            "settings": ", ".join(labels.format_pairs(cell_result.cell.settings)),
            "cell": cell_result.cell.id,
            "source": cell_result.cell.source,
        }
        for cell_result in (*removed_results, *results.cell_results)
    )
    return make_table("settings", "The resolved settings of every cell.", rows)


def build_protocol_table(results: Results) -> list[Table]:
    """Return the table of each task's back end, reference scores and protocol."""
    rows = (
        {
            "task": task,
            "back end": cell.backend,
            **{
                name: text.MISSING_VALUE if (score := getattr(cell.scores, name)) is None else f"{score:.10g}"
                for name in ("threshold", "worst", "random", "reference")
            },
            "protocol": ", ".join(labels.format_pairs(cell.protocol)),
        }
        for task, cell in {cell_result.task: cell_result.cell for cell_result in results.cell_results}.items()
    )
    return make_table("tasks", "How each task is presented and scored.", rows)


def build_machine_table(results: Results) -> list[Table]:
    """Return the table of the distinct hardware and software configurations in `results`."""
    machines = [
        stack.machine for cell_result in results.cell_results for stack in cell_result.stacks if stack.machine
    ]
    distinct = dict.fromkeys(
        (
            format_hardware(machine),
            machine.system,
            ", ".join(map(" ".join, machine.versions.items())),
            machine.commit or text.MISSING_VALUE,
        )
        for machine in [*machines, *(record.machine for record in results.speed_records)]
    )
    rows = (dict(zip(("hardware", "system", "versions", "commit"), row, strict=True)) for row in distinct)
    return make_table("machines", "Hardware and software.", rows)


def build_incident_table(results: Results) -> list[Table]:
    """Return the table of runs that failed, did not finish or were resumed."""
    rows = []
    for cell_result in results.cell_results:
        seeds_by_incident: dict[tuple[str, str], list[int]] = {}
        for run in cell_result.runs:
            if run.status != "finished":
                # The last line of a traceback is its cause; runs.csv has the rest.
                cause = text.truncate_middle((run.error or "").strip().rpartition("\n")[2], 300)
                status = (
                    "diverged" if run.diverged else run.status if run.steps or run.error else "not started"
                )
                seeds_by_incident.setdefault((status, cause), []).append(run.seed)
        for stack in cell_result.stacks:
            if stack.resumed_at:
                detail = f"at step {text.join_with_conjunction([f'{step:,}' for step in stack.resumed_at])}"
                detail += "; open episodes restarted" if stack.episodes_restarted else ""
                seeds_by_incident.setdefault(("resumed", detail), []).extend(run.seed for run in stack.runs)
        rows += [
            get_name_columns(cell_result) | {"seeds": format_seeds(seeds), "status": status, "detail": detail}
            for (status, detail), seeds in seeds_by_incident.items()
        ]
    return make_table("incidents", "Runs that failed, did not finish, or were resumed.", rows)


METHOD = (
    "Differences are between means over seeds, with steps capped at the smaller budget. One counts as clear "
    f"when a permutation test gives p of at most {sample_size.ALPHA} after Holm's correction for all the tests on "
    "its task."
)
