"""Scores of a set of weights: ranking two scores, and detecting a significant gap between them."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from .episodes import Episodes

# In order of priority. The wrapped return only breaks ties, for a task whose whole reward comes from a wrapper.
KEYS = ("success_rate", "completed_share", "mean_return", "mean_wrapped_return")
MIN_GAP = 0.15  # absolute for a rate, otherwise relative to the larger return's magnitude
MIN_STANDARD_ERRORS = 2.5


@dataclass(frozen=True)
class Score:
    means: dict[str, float]  # keyed by the KEYS that the task reports
    standard_errors: dict[str, float] = field(default_factory=dict)
    # For an evaluation: the cumulative reward divided by the episode count, after 1, 2, 4, ... steps of its pool.
    partial_returns: list[float] = field(default_factory=list)
    is_complete: bool = True  # false if it timed out or was cut off; unfinished episodes then count as failures

    @staticmethod
    def from_episodes(episodes: Episodes) -> "Score":
        """`episodes` must be non-empty, with missing scores filled in by `Episodes.fill_missing_scores`."""
        columns = episodes.successes, episodes.completed, episodes.returns, episodes.wrapped_returns
        reported_columns = {key: column for key, column in zip(KEYS, columns, strict=True) if not math.isnan(column[0])}
        means = {key: float(column.mean()) for key, column in reported_columns.items()}
        return Score(means, {key: float(column.std()) / len(column) ** 0.5 for key, column in reported_columns.items()})

    def ranks_above(self, other: "Score") -> bool:
        first, second = ([score.means.get(key, 0) for key in KEYS] for score in _truncate_to_same_horizon(self, other))
        return first > second

    def find_gap(self, other: "Score", min_gap: float = MIN_GAP) -> str | None:
        """The first key in which this score is much higher than `other`, unless it is much lower in an earlier one."""
        first, second = _truncate_to_same_horizon(self, other)
        for key in (key for key in KEYS[:3] if key in first.means and key in second.means):
            difference = first.means[key] - second.means[key]
            scale = max(abs(first.means[key]), abs(second.means[key])) if key == "mean_return" else 1
            standard_error = math.hypot(first.standard_errors.get(key, 0), second.standard_errors.get(key, 0))
            if abs(difference) > max(max(min_gap, 1e-9) * scale, MIN_STANDARD_ERRORS * standard_error):
                return key if difference > 0 else None
        return None

    def format_value(self, key: str) -> str:
        value, suffix = self.means[key], "" if self.is_complete else " before the cut-off"
        return {"success_rate": f"success {value:.0%}", "completed_share": f"completed {value:.0%}"}.get(
            key, f"return {value:.4g}{suffix}"
        )


def _truncate_to_same_horizon(first: Score, second: Score) -> tuple[Score, Score]:
    """If either evaluation timed out, both returns are taken after the same number of steps."""
    lengths = [len(score.partial_returns) for score in (first, second) if not score.is_complete]
    if not lengths:
        return first, second

    def truncate_score(score: Score) -> Score:
        value = [*score.partial_returns[min(lengths) - 1 :], score.means["mean_return"]][0]
        return replace(score, means=score.means | {"mean_return": value, "mean_wrapped_return": 0})

    return truncate_score(first), truncate_score(second)


@dataclass(frozen=True)
class ScoredWeights:
    """The scores of the weights at `step`."""

    step: int
    evaluation: Score | None = None
    training: Score | None = None

    @staticmethod
    def parse(fields: dict[str, Any]) -> "ScoredWeights":
        """Inverse of `asdict` followed by a JSON round trip."""
        return ScoredWeights(
            fields["step"], *(fields[key] and Score(**fields[key]) for key in ("evaluation", "training"))
        )


def describe_regression(last: ScoredWeights, best: ScoredWeights | None) -> str | None:
    """A warning if `last` is much worse than `best`. Scores of the same kind are compared if both have one."""
    if best is None:
        return None
    if last.evaluation:
        best_score, last_score = best.evaluation or best.training, last.evaluation
    else:
        best_score, last_score = best.training or best.evaluation, last.training
    if not (best_score and last_score and (key := best_score.find_gap(last_score))):
        return None
    return (
        f"The last weights (step {last.step:,}: {last_score.format_value(key)}) are much worse than the best "
        f"(step {best.step:,}: {best_score.format_value(key)}). Use --checkpoint best."
    )


def describe_evaluation_gap(evaluation: Score | None, training: Score | None, is_stateful: bool) -> str | None:
    """A warning if an evaluation on new instances may not represent the training episodes."""
    if not (evaluation and evaluation.is_complete):
        return None
    if training and (key := evaluation.find_gap(training) or training.find_gap(evaluation)):
        return (
            f"This figure ({evaluation.format_value(key)}) comes from new instances of the environment, and is far "
            f"from training's ({training.format_value(key)}). It misleads if the environment keeps state between "
            "episodes, as a curriculum does. Otherwise the weights have changed faster than training's figure."
        )
    if is_stateful:
        return (
            "The environment keeps state between episodes. This figure comes from a new instance, which ran its "
            "first episodes in order, and may differ from the episodes that training has reached."
        )
    return None
