"""A study of the same agents on several tasks, and their aggregate score (Agarwal et al., 2021)."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from ...common.errors import InputError
from ...common.store.results import SCORES
from .runs import Group
from .statistics import aggregate_across_tasks

Grid = dict[str, dict[str, Group]]  # by task, and then by agent
SCORE_KEYS = (*reversed(SCORES), "mean_return", "mean_step_reward")  # a task's score is the first of these that it has


class Scale(NamedTuple):
    curve: str
    low: float  # the values that are normalised to 0 and 1
    high: float
    source: str


class Aggregate(NamedTuple):
    agent: str
    run_counts: list[int]  # by task
    score: float
    low: float  # the score's 95% interval; NaN with one run per task
    high: float


def build_task_grid(groups: list[Group]) -> Grid:
    """Return an empty grid unless there are several tasks and at least one agent ran on all of them."""
    by_task: dict[str, list[Group]] = defaultdict(list)
    for group in groups:
        if group.ended:
            by_task[group.task_label].append(group)
    for name_agents in (_name_by_label, _name_by_method):
        grid = {
            task: dict(zip(name_agents(task_groups), task_groups, strict=True)) for task, task_groups in by_task.items()
        }
        if (
            len(grid) > 1
            and all(len(grid[task]) == len(task_groups) for task, task_groups in by_task.items())
            and _list_common_agents(grid)
        ):
            return grid
    return {}


def _name_by_label(groups: list[Group]) -> list[str]:
    """Name each agent by its condition's label, without the words common to all conditions of the task."""
    words = [re.split("[ ,]+", group.condition.label) for group in groups]
    shared = set(words[0]).intersection(*words)
    return [
        " ".join(word for word in label_words if word not in shared) or group.method
        for group, label_words in zip(groups, words, strict=True)
    ]


def _name_by_method(groups: list[Group]) -> list[str]:
    return [group.method for group in groups]


def _list_common_agents(tasks: Grid) -> list[str]:
    return [agent for agent in next(iter(tasks.values())) if all(agent in agents for agents in tasks.values())]


def compute_scales(tasks: Grid, ranges: Sequence[str]) -> dict[str, Scale]:
    """Return each task's normalisation scale. `ranges` are TASK=LOW,HIGH; later entries override earlier ones."""
    explicit_ranges = {}
    for text in ranges:
        pattern, _, numbers = text.rpartition("=")
        try:
            low, high = map(float, numbers.split(","))
        except ValueError:
            low = high = math.nan
        if not -math.inf < low < high < math.inf:
            raise InputError(f"--range {text!r}: write TASK=LOW,HIGH, with LOW below HIGH.")
        if not (matching := [task for task in tasks if task == pattern or fnmatchcase(task, pattern)]):
            raise InputError(f"--range {text!r} matches none of the aggregated tasks: {list(tasks)}.")
        explicit_ranges |= dict.fromkeys(matching, (low, high))
    return {task: _compute_scale(list(agents.values()), explicit_ranges.get(task)) for task, agents in tasks.items()}


def _compute_scale(groups: list[Group], explicit_range: tuple[float, float] | None) -> Scale:
    key = next(key for key in SCORE_KEYS if key in groups[0].measured and not (explicit_range and key in SCORES))
    eval_curve = f"eval_{key}/task"
    curve = max((eval_curve, key), key=lambda curve: sum(len(_get_finished_finals(group, curve)) for group in groups))
    if explicit_range or key in SCORES:
        return Scale(curve, *(explicit_range or (0, 1)), "given" if explicit_range else "a share")
    finals = [value for group in groups for value in _get_finished_finals(group, curve)]
    initial_values = [run.curves[key][1][0] for group in groups for run in group.ended if key in run.curves]
    low_candidates = [*finals, float(np.mean(initial_values))] if initial_values else finals
    return Scale(curve, min(low_candidates, default=0), max(finals, default=0), "from untrained to the best run")


def _get_finished_finals(group: Group, curve: str) -> list[float]:
    return [value for run in group.select_by_status("finished") if (value := group.get_final(run, curve)) is not None]


def _normalise_scores(group: Group, scale: Scale) -> list[float]:
    """Return normalised scores by seed. A failed run scores 0, as does every run of a task whose scale has no range."""
    values = [scale.low if run.status == "failed" else group.get_final(run, scale.curve) for run in group.ended]
    return [(value - scale.low) / (scale.high - scale.low or 1) for value in values if value is not None]


def compute_aggregates(tasks: Grid, scales: dict[str, Scale]) -> list[Aggregate]:
    aggregates = []
    for agent in _list_common_agents(tasks) if tasks else []:
        scores = [_normalise_scores(agents[agent], scales[task]) for task, agents in tasks.items()]
        if all(scores):
            aggregates.append(Aggregate(agent, list(map(len, scores)), *aggregate_across_tasks(scores)))
    return aggregates


def build_aggregate_table(aggregates: list[Aggregate]) -> list[list[str]]:
    return [["Agent", "Runs a task", "Normalised IQM"]] + [
        [
            agent,
            " to ".join(map(str, sorted({min(run_counts), max(run_counts)}))),
            f"{score:.2f}" + (f" [{low:.2f}, {high:.2f}]" if max(run_counts) > 1 else ""),
        ]
        for agent, run_counts, score, low, high in aggregates
    ]


def build_scale_table(scales: dict[str, Scale]) -> list[list[str]]:
    return [["Task", "Score", "Counts as 0", "Counts as 1", "Range"]] + [
        [task, curve, f"{low:.4g}", f"{high:.4g}", source] for task, (curve, low, high, source) in scales.items()
    ]
