"""The summary statistics and the policy table of a result."""

from typing import Any

import numpy as np

from .exact import compute_expected_visits
from .training import Result, average_final_trials

# Observations with fewer expected visits per trial are barely trained, so their policy rows would mislead.
MIN_VISITS = 0.01


def summarise_result(result: Result, optimal_length: float) -> dict[str, Any]:
    lengths = result.final_lengths
    return {
        "optimal_length": optimal_length,
        "step_limit": result.limit,
        "median_length": float(np.median(lengths)),
        "mean_length": float(lengths.mean()),
        "runs_near_optimal": int((lengths <= optimal_length + 1).sum()),
        "success_rate": float(average_final_trials(result.succeeded).mean()),
        "mean_writes": float(average_final_trials(result.steps - result.moves).mean()),
        "overflowed_runs": int(np.isnan(result.policy).any(axis=(1, 2)).sum()),
        "final_lengths": lengths.tolist(),
    }


def find_median_run(result: Result) -> int:
    """The run with the median final length; of two, the worse."""
    order = np.argsort(result.final_lengths, kind="stable")
    return int(order[len(order) // 2])


def format_policy_rows(result: Result, run: int) -> list[dict[str, Any]]:
    """A row for each observation that the run's last policy reaches; none if its values overflowed."""
    problem, policy = result.problem, result.policy[run]
    visits = compute_expected_visits(problem, policy, result.limit)
    return [
        {
            "observation": name,
            "visits": float(count),
            "action": problem.action_names[probabilities.argmax()],
            "probabilities": dict(zip(problem.action_names, probabilities.tolist(), strict=True)),
        }
        for name, count, probabilities in zip(problem.observation_names, visits, policy, strict=True)
        if count >= MIN_VISITS
    ]
