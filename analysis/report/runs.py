"""A study's results grouped by condition, and the final values of each run."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from ...common.config import TaskSection
from ...common.store.results import SCORES, Condition, RunResult, StudyDir, fill_missing_scores, split_curve_name


@dataclass(frozen=True)
class Group:
    condition: Condition
    results: dict[int, RunResult | None]  # by seed; None for a run that has not ended
    scores: frozenset[str]  # those of SCORES that the condition's task reports

    @property
    def ended(self) -> list[RunResult]:
        return [run for run in self.results.values() if run]

    def select_by_status(self, status: str) -> list[RunResult]:
        return [run for run in self.ended if run.status == status]

    @property
    def has_success(self) -> bool:
        return "success_rate" in self.scores

    @property
    def has_goal(self) -> bool:
        """Whether a run can count as solved."""
        return self.has_success or any(_has_return_goal(run) for run in self.ended)

    @property
    def task(self) -> TaskSection | None:
        """The task's name and options, once a run has ended."""
        return next((TaskSection.model_validate(run.config.get("task", {})) for run in self.ended), None)

    @property
    def task_label(self) -> str:
        task = self.task or TaskSection(name="")
        options = [f"{key}={value}" for key, value in sorted(task.options.items())]
        name = " + ".join(task.mixture_labels) or task.name
        last_stage = [f"up to {key}={value}" for stage in task.curriculum[-1:] for key, value in stage.options.items()]
        return ", ".join([name, *options, *task.wrappers, *last_stage])

    @property
    def method(self) -> str:
        return next((run.config.get("agent", {}).get("method", "") for run in self.ended), "")

    @cached_property
    def measured(self) -> list[str]:
        """The names of the episode curves expected of each run, even if no run has them."""
        variants = dict.fromkeys(variant for run in self.ended for variant in _list_variants(run))
        keys = [*(key for key in SCORES if key in self.scores), "mean_return", "mean_length"] if self.ended else []
        curves = {name for run in self.ended for name in run.curves}
        if "mean_step_reward" in curves and not curves & {"mean_return", "eval_mean_return/task"}:  # no episode ends
            keys = ["mean_step_reward"]
        stage = ["curriculum_stage"] if "curriculum_stage" in curves else []
        return stage + keys + [f"eval_{key}/{variant}" for variant in variants for key in keys]

    @property
    def solved_at(self) -> list[int | None]:
        """The step at which each ended run was solved; None for an unsolved or failed run."""
        return [run.summary["solved_at_step"] for run in self.select_by_status("finished")] + [None] * len(
            self.select_by_status("failed")
        )

    @property
    def completed_at(self) -> list[int | None]:
        """As `solved_at`, for the first point of each run's curve at which 95% of the task is completed."""
        curves = [run.curves.get("completed_share", ([], [])) for run in self.select_by_status("finished")]
        reached = [
            next((step for step, fraction in zip(*curve, strict=True) if fraction >= 0.95), None) for curve in curves
        ]
        return reached + [None] * len(self.select_by_status("failed"))

    def get_final(self, run: RunResult, curve: str) -> float | None:
        """Return the curve's value at the run's end, or None. A failed run has 0 for scores, and no other values."""
        if run.status == "failed":
            return 0.0 if split_curve_name(curve)[0] in SCORES and curve in self.measured else None
        if curve not in run.curves:
            return None
        steps, values = run.curves[curve]
        must_reach_end = curve.startswith("eval_") or "curriculum_stage" in run.curves
        return None if must_reach_end and steps[-1] != run.summary.get("steps") else values[-1]

    def get_finals(self, curve: str) -> list[float]:
        """Return the final values of the runs that have one, failed runs last."""
        runs = self.select_by_status("finished") + self.select_by_status("failed")
        return [value for run in runs if (value := self.get_final(run, curve)) is not None]

    def describe_coverage(self, count: int) -> str:
        """Return a label suffix for a statistic that covers only `count` of the ended runs."""
        return f" ({count} of {len(self.ended)} runs)" if count < len(self.ended) else ""


def read_groups(directory: StudyDir) -> list[Group]:
    """Read the results. Some tasks report a score only if nonzero, so a score in one run applies to all of its task."""
    condition_results = [
        (c, {seed: directory.read_result(c, seed) for seed in c.seeds}) for c in directory.read_plan().conditions
    ]
    reported: dict[str, set[str]] = defaultdict(set)
    for _, results in condition_results:
        for run in filter(None, results.values()):
            reported[_get_task_name(run)] |= _get_reported_scores(run)
    groups = []
    for condition, results in condition_results:
        ended = [run for run in results.values() if run]
        scores = frozenset(score for run in ended for score in reported[_get_task_name(run)])
        for run in ended:
            run.curves = fill_missing_scores(run.curves, scores)
        groups.append(Group(condition, results, scores))
    return groups


def _has_return_goal(run: RunResult) -> bool:
    return run.config.get("run", {}).get("stop_at_return") is not None


def _get_task_name(run: RunResult) -> str:
    return run.config.get("task", {}).get("name", "")


def _get_reported_scores(run: RunResult) -> set[str]:
    keys = {split_curve_name(curve)[0] for curve in run.curves} | {
        key for key, value in run.summary.items() if value is not None
    }
    return keys.intersection(SCORES) | (
        {"success_rate"} if "solved_at_step" in keys and not _has_return_goal(run) else set()
    )


def _list_variants(run: RunResult) -> list[str]:
    settings = run.config.get("eval", {})
    configured = ["task", *settings.get("variants", {})] if settings.get("every") else []
    return configured + [variant for curve in run.curves if (variant := split_curve_name(curve)[1]) is not None]
