"""Summaries over the runs of a condition."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from scipy.stats import PermutationMethod, bootstrap, mannwhitneyu

RESAMPLES = 2000


def compute_interquartile_mean(values: np.ndarray, axis: int = 0) -> np.ndarray:
    """The mean without the lowest and the highest quarter, rounded down to whole runs."""
    count = values.shape[axis]
    return np.asarray(np.sort(values, axis).take(range(count // 4, count - count // 4), axis).mean(axis))


def compute_bootstrap_interval(
    statistic: Callable[..., np.ndarray], values: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The statistic over the first axis, the runs, and its 95% percentile bootstrap interval (NaN for a single run)."""
    centre = statistic(values, axis=0)
    if len(values) < 2:
        return centre, centre * np.nan, centre * np.nan
    result = bootstrap((values,), statistic, n_resamples=RESAMPLES, method="percentile", rng=0)
    return centre, *result.confidence_interval


@cache
def _get_distinct_resamples(run_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each distinct resample's weights of the runs, and its probability. Few runs have few distinct ones."""
    counts = np.random.default_rng(0).multinomial(run_count, np.full(run_count, 1 / run_count), RESAMPLES)
    distinct_counts, frequencies = np.unique(counts, axis=0, return_counts=True)
    return distinct_counts / run_count, frequencies / RESAMPLES


def compute_mean_band(values: np.ndarray) -> np.ndarray:
    """[runs, steps] -> [3, steps]: the mean and its 95% percentile bootstrap interval (NaN for a single run)."""
    weights, probabilities = _get_distinct_resamples(len(values))
    means = values.T @ weights.T
    order, steps = means.argsort(1), np.arange(len(means))
    cumulative = probabilities[order].cumsum(1)
    bounds = [means[steps, order[steps, (cumulative >= level).argmax(1)]] for level in (0.025, 0.975)]
    return np.vstack([values.mean(0), np.where(len(values) > 1, bounds, np.nan)])


def aggregate_across_tasks(scores: Sequence[Sequence[float]]) -> tuple[float, float, float]:
    """Return the interquartile mean of `scores` (a sequence per task) and its 95% interval, resampling within tasks.

    A run's weight is 1 / its task's run count, so every run is included and all tasks have equal weight.
    """
    weights = np.concatenate([np.full(len(runs), 1 / len(runs) / len(scores)) for runs in scores])
    trimmed_weight = len(weights) // 4 / len(weights)  # at each end, as `compute_interquartile_mean` rounds

    def compute_mean(values: np.ndarray) -> np.ndarray:
        """Compute the weighted trimmed mean over the last axis."""
        order = np.argsort(values)
        cumulative = weights[order].cumsum(-1).clip(trimmed_weight, 1 - trimmed_weight)
        kept_weights = np.diff(cumulative, prepend=trimmed_weight)
        return np.average(np.take_along_axis(values, order, -1), -1, kept_weights)

    centre = float(compute_mean(np.concatenate(scores)))
    if max(map(len, scores)) < 2:
        return centre, math.nan, math.nan
    rng = np.random.default_rng(0)
    resamples = np.concatenate([rng.choice(runs, (RESAMPLES, len(runs))) for runs in scores], axis=1)
    low, high = np.percentile(compute_mean(resamples), [2.5, 97.5]).tolist()
    return centre, low, high


def _replace_unsolved_with_inf(solved_at: Sequence[int | None]) -> list[float]:
    return [math.inf if step is None else step for step in solved_at]


def compute_median_steps(solved_at: Sequence[int | None]) -> float | None:
    """An unsolved run counts as infinitely long, so the median is None unless more than half are solved."""
    median = float(np.median(_replace_unsolved_with_inf(solved_at)))
    return median if math.isfinite(median) else None


def compare_values(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """Return the probability that a value of `first` exceeds one of `second`, ties counting half, and the p-value.

    The test is a two-sided Mann-Whitney. Values may tie, so it uses permutations, exhaustively for small samples.
    """
    is_too_small = min(len(first), len(second)) < 2
    method: Any = "asymptotic" if is_too_small else PermutationMethod(rng=0)
    test: Any = mannwhitneyu(first, second, method=method)
    return float(test.statistic) / (len(first) * len(second)), math.nan if is_too_small else float(test.pvalue)


def compare_solve_steps(first: Sequence[int | None], second: Sequence[int | None]) -> tuple[float, float]:
    """As `compare_values`, for a run of `first` solving before one of `second`. Unsolved runs tie."""
    probability, p = compare_values(_replace_unsolved_with_inf(first), _replace_unsolved_with_inf(second))
    return 1 - probability, p
