"""Reading a benchmark's study into one scorecard per method."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...common.store.results import RunResult, StudyDir
from ...envs.capabilities.suite import CAPABILITIES, format_condition_label, get_variant_name
from ..report.statistics import compute_bootstrap_interval

Scorecard = dict[str, Any]  # as in the JSON output


def summarise_returns(returns: Any) -> tuple[Any, Any, Any]:
    """Return the mean over the first axis, the seeds, and its 95% interval, all clipped to [0, 1]."""
    mean, low, high = np.clip(compute_bootstrap_interval(np.mean, np.asarray(returns, float)), 0, 1)
    return mean, low, high


def _get_return(run: RunResult, level: int) -> float | None:
    return (
        (run.summary.get("eval_mean_return") or {}).get(get_variant_name(level)) if run.status == "finished" else None
    )


def read_scorecards(
    study_dir: Path, version_names: Mapping[str, str], capability_names: Sequence[str]
) -> dict[str, Scorecard] | None:
    """Return None while a run is pending. One that failed, or whose evaluation did, scores 0."""
    directory, scorecards = StudyDir(study_dir), {}
    conditions = {condition.label: condition for condition in directory.read_plan().conditions}
    trials = [(name, trial) for name in capability_names for trial in CAPABILITIES[name].trials]
    for method, version_name in version_names.items():
        returns, summaries, failed_count = {name: {} for name in capability_names}, [], 0
        for name, trial in trials:
            condition = conditions.get(format_condition_label(version_name, name, trial))
            runs = (
                [run for seed in condition.seeds if (run := directory.read_result(condition, seed))]
                if condition
                else []
            )
            if not condition or len(runs) < len(condition.seeds):
                return None
            returns[name] |= {
                str(level): [_get_return(run, level) or 0.0 for run in runs] for level in trial.evaluation_levels
            }
            failed_count += sum(
                any(_get_return(run, level) is None for level in trial.evaluation_levels) for run in runs
            )
            summaries += [run.summary for run in runs if run.summary.get("seconds")]
        scorecards[method] = _build_scorecard(returns, summaries) | {"failed_runs": failed_count}
    return scorecards


def _build_scorecard(returns: dict[str, dict[str, list[float]]], summaries: list[dict[str, Any]]) -> Scorecard:
    """`returns` has one value per seed, by capability and difficulty."""
    statistics = {
        name: summarise_returns(np.mean(list(by_level.values()), axis=0)) for name, by_level in returns.items()
    }
    scores = {name: round(float(mean), 4) for name, (mean, _, _) in statistics.items()}
    step_count, seconds = (sum(summary[key] for summary in summaries) for key in ("steps", "seconds"))
    return {
        "scores": scores,
        "mean": round(float(np.mean(list(scores.values()))), 4),
        "intervals": {
            name: None if np.isnan(low) else np.round([low, high], 4).tolist()
            for name, (_, low, high) in statistics.items()
        },
        "returns": {
            name: {level: np.round(values, 4).tolist() for level, values in by_level.items()}
            for name, by_level in returns.items()
        },
        "steps_per_second": round(step_count / seconds) if seconds else None,
    }


def build_table(scorecards: Mapping[str, Scorecard], has_intervals: bool = True) -> list[list[str]]:
    """Return rows of text, with one column per method."""

    def format_score(card: Scorecard, name: str) -> str:
        interval = card["intervals"][name] if has_intervals else None
        return f"{card['scores'][name]:.2f}" + (" [{:.2f}, {:.2f}]".format(*interval) if interval else "")

    cards = list(scorecards.values())
    rows = [[name, *(format_score(card, name) for card in cards)] for name in cards[0]["scores"]]
    rows.append(["mean", *(f"{card['mean']:.2f}" for card in cards)])
    rows.append(["steps a second", *(f"{card['steps_per_second'] or 0:,}" for card in cards)])
    if any(card["failed_runs"] for card in cards):
        rows.append(["failed runs", *(str(card["failed_runs"]) for card in cards)])
    return [["capability", *scorecards], *rows]
