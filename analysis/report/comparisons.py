"""Pairwise comparisons of a study's conditions: by steps to solve, or by return if the task reports no success."""

import itertools
import math
from collections.abc import Iterator

from .runs import Group
from .statistics import compare_solve_steps, compare_values

MAX_COMPARED = 30
RETURN_CURVES = {"eval_mean_return/task": "fresh episodes", "mean_return": "training episodes"}
STEP_REWARD_CURVES = {"eval_mean_step_reward/task": "fresh steps", "mean_step_reward": "training steps"}


def compare_by_solve_steps(groups: list[Group]) -> list[list[str]]:
    """Return the header and a row per pair, faster condition first: the probability of solving sooner, and p."""
    rows = [["Condition", "Compared with", "Solves sooner", "p"]]
    for first, second in _iterate_pairs(groups, has_goal=True):
        labels = [first.condition.label, second.condition.label]
        rows.append(_format_row(labels, *compare_solve_steps(first.solved_at, second.solved_at)))
    return rows


def compare_by_return(groups: list[Group]) -> list[list[str]]:
    """As `compare_by_solve_steps`, for the final return of conditions with the same task and options."""
    rows = [["Condition", "Compared with", "Higher return", "p", "Measured on"]]
    for pair in _iterate_pairs(groups, has_goal=False):
        if pair[0].task != pair[1].task:
            continue
        curves = STEP_REWARD_CURVES if any("mean_step_reward" in group.measured for group in pair) else RETURN_CURVES
        counts = {curve: sum(len(group.get_finals(curve)) for group in pair) for curve in curves}
        curve = max(counts, key=counts.__getitem__)  # the first, if both cover equally many runs
        returns = [group.get_finals(curve) + [-math.inf] * len(group.select_by_status("failed")) for group in pair]
        labels = [
            group.condition.label + group.describe_coverage(len(values))
            for group, values in zip(pair, returns, strict=True)
        ]
        has_values = counts[curve] and all(returns)
        rows.append(
            [*_format_row(labels, *compare_values(*returns)), curves[curve]] if has_values else [*labels, "–", "–", "–"]
        )
    return rows


def _iterate_pairs(groups: list[Group], has_goal: bool) -> Iterator[tuple[Group, Group]]:
    return itertools.combinations([g for g in groups[:MAX_COMPARED] if g.ended and g.has_goal == has_goal], 2)


def _format_row(labels: list[str], probability: float, p: float) -> list[str]:
    p_value = "–" if math.isnan(p) else "< 0.001" if p < 0.001 else f"{p:.3f}"
    return [*labels[:: 1 if probability >= 0.5 else -1], f"{max(probability, 1 - probability):.0%}", p_value]
