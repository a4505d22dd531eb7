"""Exact quantities computed from a problem's tables, without sampling."""

import math

import numpy as np

from .arrays import Floats
from .problems import Problem


def compute_distances(problem: Problem) -> Floats:
    """[states, actions]: the fewest steps to success, beginning with that action, for an agent that sees the state."""
    steps = np.full(problem.reward.shape, np.inf)
    for _ in problem.observation:
        steps_via_next = 1 + steps.min(axis=1)[problem.next_state]
        steps = np.select([problem.reward > 0, problem.reward < 0], [1, np.inf], steps_via_next)
    return steps


def optimal_length(problem: Problem) -> float | None:
    """The minimum mean trial length of a deterministic policy that succeeds from every start; None if there is none.

    Branch and bound: simulate the start states in sequence, and branch at each observation that has no action yet.
    """
    steps = compute_distances(problem)
    observation, next_state = problem.observation.tolist(), problem.next_state.tolist()
    starts, shortest = problem.starts.tolist(), steps.min(axis=1)
    detour = (steps - np.where(np.isfinite(shortest), shortest, 0)[:, None]).tolist()
    best = math.inf

    def search(trial: int, state: int, visited: frozenset[int], policy: dict[int, int], bound: float) -> None:
        """`bound` is the total length of all trials if no further detour is made."""
        nonlocal best
        if state in visited:
            return
        observed, cost = observation[state], detour[state]
        for action in [policy[observed]] if observed in policy else sorted(range(len(cost)), key=cost.__getitem__):
            total, extended = bound + cost[action], {**policy, observed: action}
            if total >= best:
                break
            if problem.reward[state, action] == 0:
                search(trial, next_state[state][action], visited | {state}, extended, total)
            elif trial + 1 < len(starts):
                search(trial + 1, starts[trial + 1], frozenset(), extended, total)
            else:
                best = total

    # Without an initial bound, the search explores long chains of useless writes. A successful trial visits
    # no state twice, which limits `slack`.
    lower_bound, slack = float(shortest[starts].sum()), 1
    while slack <= 2 * len(starts) * len(observation) and math.isfinite(lower_bound):
        best = lower_bound + slack
        search(0, starts[0], frozenset(), {}, lower_bound)
        if best < lower_bound + slack:
            return best / len(starts)
        slack *= 2
    return None


def compute_expected_visits(problem: Problem, policy: Floats, limit: int) -> Floats:
    """[observations]: how often a trial of at most `limit` steps acts on each. policy: [observations, actions]."""
    state_count = len(problem.observation)
    occupancy = np.bincount(problem.starts, minlength=state_count) / len(problem.starts)
    continue_probabilities = policy[problem.observation] * (problem.reward == 0)
    visits = np.zeros(state_count)
    for _ in range(limit):
        visits += occupancy
        occupancy = np.bincount(
            problem.next_state.ravel(), (occupancy[:, None] * continue_probabilities).ravel(), state_count
        )
    return np.bincount(problem.observation, visits).astype(float)
