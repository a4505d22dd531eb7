"""A study's directory: the plan, and a small result file for each run, which are all that a report needs.

study.json                  the title, and each condition with its seeds
results/CONDITION.N.json    for seed N: status, configuration, summary and curves
runs/CONDITION.N/           the run itself
"""

import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from ..config import Config
from ..errors import InputError
from ..files import write_atomically
from ..metrics import METRICS, iterate_samples
from .formats import FORMAT, migrate_config
from .run_dir import RunDir

CURVE_POINTS = 60
CURVE_GROUPS = ("task", "memory", "novelty", "ppo", "evaluation")
SCORES = ("success_rate", "completed_share")  # a task may lack them, or report them only when nonzero

Curve = tuple[list[int], list[float]]  # steps and values


class Condition(BaseModel):
    label: str
    name: str = Field(pattern=r"^[\w=+-][\w=+.,-]*$")  # used in file names
    seeds: list[int]


class StudyPlan(BaseModel):
    format: int = Field(default=FORMAT, ge=1, le=FORMAT)
    title: str
    conditions: list[Condition]


class RunResult(BaseModel):
    format: int = Field(default=FORMAT, ge=1, le=FORMAT)
    status: Literal["finished", "failed"]
    error: str | None = None
    config: dict[str, Any]
    summary: dict[str, Any]
    curves: dict[str, Curve]  # by `metric` or `metric/label`


class StudyDir:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.plan_file = self.path / "study.json"

    def get_run_dir(self, condition: Condition, seed: int) -> Path:
        return self.path / "runs" / f"{condition.name}.{seed}"

    def get_result_file(self, condition: Condition, seed: int) -> Path:
        return self.path / "results" / f"{condition.name}.{seed}.json"

    def read_plan(self) -> StudyPlan:
        try:
            return StudyPlan.model_validate_json(self.plan_file.read_bytes())
        except OSError as error:
            raise InputError(
                f"Cannot read {self.plan_file}: {error.strerror}. Give a directory of `vsmm study`."
            ) from None
        except ValidationError:
            raise InputError(f"{self.plan_file} is damaged, or from a newer vsmm. `vsmm study` rewrites it.") from None

    def write_plan(self, plan: StudyPlan) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_atomically(self.plan_file, plan.model_dump_json(indent=1).encode() + b"\n", is_only_writer=False)
        (self.path / "results").mkdir(exist_ok=True)

    def read_result(self, condition: Condition, seed: int) -> RunResult | None:
        path = self.get_result_file(condition, seed)
        try:
            result = RunResult.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:
            raise InputError(f"{path} is damaged, or from a newer vsmm. Remove it, and run the study again.") from None
        return result.model_copy(update={"config": migrate_config(result.config, result.format)})

    def read_config(self, condition: Condition, seed: int) -> Config | None:
        """Return the recorded configuration, or None if the run has not started."""
        result, run = self.read_result(condition, seed), RunDir(self.get_run_dir(condition, seed))
        return Config.model_validate(result.config) if result else run.read_config() if run.exists else None

    def write_result(self, condition: Condition, seed: int, result: RunResult) -> None:
        text = json.dumps(result.model_dump(), separators=(",", ":"), allow_nan=False)
        write_atomically(self.get_result_file(condition, seed), text.encode() + b"\n")


def extract_curves(lines: list[dict[str, Any]]) -> dict[str, Curve]:
    """Each metric at evenly spaced steps, always with its first and last."""
    points: dict[str, dict[int, float]] = defaultdict(dict)
    for line in lines:
        for metric, label, value in iterate_samples(line):
            if metric.group in CURVE_GROUPS or metric.key == "steps_per_second":
                points[metric.key if label is None else f"{metric.key}/{label}"][line["step"]] = value
    for name in points:  # before downsampling, after which missing and dropped points are indistinguishable
        if split_curve_name(name)[0] in SCORES:
            points[name] = (
                dict.fromkeys(points.get(_get_sibling_curve_name(name, "mean_return"), ()), 0.0) | points[name]
            )
    curves = {}
    for name, series in points.items():
        selected_steps = _select_evenly_spaced_steps(sorted(series))
        curves[name] = selected_steps, [float(f"{series[step]:.4g}") for step in selected_steps]
    return curves


def _select_evenly_spaced_steps(steps: list[int]) -> list[int]:
    if len(steps) <= CURVE_POINTS:
        return steps
    selected_steps = set()
    for index in range(CURVE_POINTS):
        target_step = steps[0] + index * (steps[-1] - steps[0]) / (CURVE_POINTS - 1)
        next_index = bisect_left(steps, target_step, 1, len(steps) - 1)
        selected_steps.add(
            steps[next_index]
            if steps[next_index] - target_step < target_step - steps[next_index - 1]
            else steps[next_index - 1]
        )
    return sorted(selected_steps)


def fill_missing_scores(stored_curves: dict[str, Curve], scores: Iterable[str]) -> dict[str, Curve]:
    """A result's curves, with a 0 for each of `scores` at each step that has a return but lacks that score."""
    filled_curves, return_curve_names = (
        dict(stored_curves),
        [name for name in stored_curves if split_curve_name(name)[0] == "mean_return"],
    )
    for name, score in product(return_curve_names, scores):
        steps, values = stored_curves.get(_get_sibling_curve_name(name, score), ([], []))
        # A curve of CURVE_POINTS points may be downsampled, so a missing interior point does not imply 0.
        missing_steps = [
            step for step in stored_curves[name][0] if len(steps) < CURVE_POINTS or not steps[0] <= step <= steps[-1]
        ]
        points = dict.fromkeys(missing_steps, 0.0) | dict(zip(steps, values, strict=True))
        filled_curves[_get_sibling_curve_name(name, score)] = sorted(points), [points[step] for step in sorted(points)]
    return filled_curves


def split_curve_name(curve: str) -> tuple[str, str | None]:
    """`eval_mean_return/longer` is the metric `mean_return` on the variant `longer`. Training has no variant."""
    key, _, label = curve.partition("/")
    return (key.removeprefix("eval_"), label) if key in METRICS and METRICS[key].label == "variant" else (key, None)


def _get_sibling_curve_name(curve: str, key: str) -> str:
    """The curve name of the metric `key` over the same episodes as `curve`."""
    variant = split_curve_name(curve)[1]
    return key if variant is None else f"eval_{key}/{variant}"
