"""A study's summary table, with one row per condition."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress

import numpy as np

from ...common.errors import make_unknown_name_error
from ...common.store.results import SCORES, split_curve_name
from .runs import Group
from .statistics import compute_bootstrap_interval, compute_interquartile_mean, compute_median_steps

FINAL_HEADINGS = {
    "curriculum_stage": "Last stage",
    "success_rate": "Success",
    "completed_share": "Completed",
    "mean_return": "Return",
    "mean_step_reward": "Reward per step",
    "mean_length": "Length",
}
SUMMARY_HEADINGS = {"steps": "Steps", "seconds": "Seconds"}


def list_final_curves(groups: list[Group]) -> list[str]:
    """List the training curves first, then each variant's evaluation curves."""
    names = dict.fromkeys(name for group in groups for name in group.measured)
    variants = dict.fromkeys(variant for name in names if (variant := split_curve_name(name)[1]) is not None)
    eval_curves = [f"eval_{key}/{variant}" for variant in variants for key in FINAL_HEADINGS if key != "mean_length"]
    return [name for name in [*FINAL_HEADINGS, *eval_curves] if name in names]


def build_table(groups: list[Group], column_names: Sequence[str] = ()) -> list[list[str]]:
    """Return rows of text cells, the header row first.

    `column_names` are curves such as `eval_mean_return/task`, keys of SUMMARY_HEADINGS, or those of `count_columns`.
    """
    curves, has_goal = list_final_curves(groups), any(group.has_goal for group in groups)
    has_finished = not has_goal or any(group.ended and not group.has_goal for group in groups)
    count_columns: dict[str, tuple[str, Callable[[Group], str]]] = {
        "finished": (
            "Finished",
            lambda g: f"{len(g.select_by_status('finished'))} of {len(g.ended)}{_format_notes(g)}",
        ),
        "solved": ("Solved", lambda g: _format_solved_count(g) + ("" if "finished" in names else _format_notes(g))),
        "solved_at_step": ("Median steps to solve", lambda g: _format_median_steps(g, g.has_goal, g.solved_at)),
        "completed_at_step": (
            "To 95% completed",
            lambda g: _format_median_steps(g, "completed_share" in g.scores, g.completed_at),
        ),
    }
    flags = has_finished, has_goal, has_goal, "completed_share" in curves
    names = list(column_names) or [*compress(count_columns, flags), *curves]
    all_curves = sorted({*curves, *(name for group in groups for run in group.ended for name in run.curves)})
    for name in names:
        if name not in (valid_names := [*count_columns, *SUMMARY_HEADINGS, *all_curves]):
            raise make_unknown_name_error("column", name, valid_names)
    columns = [count_columns.get(name) or (_format_heading(name), partial(_format_final_value, name)) for name in names]
    return [["Condition", *(heading for heading, _ in columns)]] + [
        [group.condition.label, *(format_cell(group) for _, format_cell in columns)] for group in groups
    ]


def _format_heading(curve: str) -> str:
    key, variant = split_curve_name(curve)
    if key not in FINAL_HEADINGS:
        return SUMMARY_HEADINGS.get(curve, curve)
    return FINAL_HEADINGS[key] + ("" if variant is None else f", {'fresh episodes' if variant == 'task' else variant}")


def _format_notes(group: Group) -> str:
    counts = {"failed": len(group.select_by_status("failed")), "not run": len(group.results) - len(group.ended)}
    notes = ", ".join(f"{count} {status}" for status, count in counts.items() if count)
    return f" ({notes})" if notes else ""


def _format_solved_count(group: Group) -> str:
    if group.ended and not group.has_goal:
        return "–"
    return f"{sum(step is not None for step in group.solved_at)} of {len(group.ended)}"


def _format_median_steps(group: Group, applies: bool, reached_at: list[int | None]) -> str:
    if not applies:
        return "–"
    median = compute_median_steps(reached_at)
    return f"{median:,.0f}" if median else "unsolved" if group.has_goal else "not reached"


def _format_final_value(curve: str, group: Group) -> str:
    """Format the interquartile mean of the final values, with its interval."""
    if curve in SUMMARY_HEADINGS:
        values = [run.summary[curve] for run in group.select_by_status("finished")]
    elif curve in group.measured or any(curve in run.curves for run in group.ended):
        values = group.get_finals(curve)
    else:
        return "–"
    if not values:
        return "–" + group.describe_coverage(0)
    if curve == "curriculum_stage":
        return " to ".join(f"{stage:.0f}" for stage in sorted({min(values), max(values)}))
    interval = [float(value) for value in compute_bootstrap_interval(compute_interquartile_mean, np.array(values))]
    if split_curve_name(curve)[0] not in (*SCORES, "mean_length"):
        centre, low, high = map(_format_return, interval)
    else:
        centre, low, high = (f"{value:.2f}" if abs(interval[0]) < 5 else f"{value:.0f}" for value in interval)
    return (f"{centre} [{low}, {high}]" if len(values) > 1 else centre) + group.describe_coverage(len(values))


def _format_return(value: float) -> str:
    """Format with at least two significant digits, since rewards can have any scale."""
    magnitude = abs(round(value, 15))  # removes the floating-point residue of returns that cancel
    return (
        "0.00" if magnitude == 0 else format(value, "#.2g" if magnitude < 0.1 else ".2f" if magnitude < 100 else ".0f")
    )
