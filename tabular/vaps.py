"""VAPS(β): stochastic gradient descent on E Σ_t [(1 − β) e_SARSA(t) + β e_policy(t)].

e_policy(t) = −γ^(moves before t) r_t, so VAPS(1) maximises the expected return. e_SARSA(t) = ½ (E δ_t)², where δ_t is
the SARSA error of step t and the expectation is over what follows that step.
"""

from typing import NamedTuple

import numpy as np

from .arrays import Flags, Floats, Indices
from .boltzmann import ActionSampler, compute_probabilities
from .settings import Parameters
from .trial import Trial


class History(NamedTuple):
    """Each [steps, runs]."""

    observation: Indices
    action: Indices
    reward: Floats
    live: Flags  # the run's trial had not ended before this step


def compute_counter_trace(counts: Floats, policy: Floats, temperature: Floats) -> Floats:
    """Φ(o, a) = [N(o, a) − N(o) P(a | o)] / c: the gradient of the log-probability of the counted choices.

    counts, policy: [runs, observations, actions]. temperature: [runs].
    """
    return (counts - counts.sum(axis=2, keepdims=True) * policy) / temperature[:, None, None]


def learn(q: Floats, trial: Trial, sample_action: ActionSampler, parameters: Parameters) -> None:
    """Play `trial` with q, [runs, observations, actions], held fixed, then take one gradient descent step.

    The gradient is Σ_t [∇e_t + e_t Φ_t]. Φ is linear in the counts, so Σ_t e_t Φ_t is one trace, of counts in
    which each visit is weighted by the sum of the errors from that step on.
    """
    history = _play_trial(q, trial, sample_action)
    discount = np.where(trial.problem.discounted[history.action], parameters.discount, 1)
    discount_before = np.vstack([np.ones(len(q)), discount[:-1].cumprod(axis=0)])
    error = -parameters.beta * discount_before * history.reward
    direct_gradient, counts = 0, 0
    if (parameters.beta < 1).any():
        sarsa_error, direct_gradient, counts = _compute_sarsa_terms(
            q, history, discount, 1 - parameters.beta, sample_action
        )
        error += sarsa_error
    counts = counts + _sum_visit_weights(q, history.observation, history.action, error[::-1].cumsum(axis=0)[::-1])
    policy = compute_probabilities(q, parameters.temperature[:, None, None])
    q -= parameters.step_size[:, None, None] * (
        direct_gradient + compute_counter_trace(counts, policy, parameters.temperature)
    )


def _play_trial(q: Floats, trial: Trial, sample_action: ActionSampler) -> History:
    run = np.arange(len(q))
    steps = []
    while trial.live.any():
        observation, live = trial.observation, trial.live
        action = sample_action(q[run, observation])
        steps.append((observation, action, trial.step(action), live))
    return History._make(np.array(column) for column in zip(*steps, strict=True))


def _compute_sarsa_terms(
    q: Floats, history: History, discount: Floats, weight: Floats, sample_action: ActionSampler
) -> tuple[Floats, Floats, Floats]:
    """Unbiased estimates of `weight` e_SARSA, [steps, runs], and of its gradient at a fixed history.

    A squared expectation needs two independent samples of each transition: δ from the trial, and δ' drawn here.
    Actions have one outcome, so the two differ only in the next action. With (o', a') from the second sample,

        e = ½ δ δ',    ∇e = δ [γ ∇Q(o', a') − ∇Q(o, a)] + δ δ' ∇ln P(a' | o').

    The last term is returned separately, as weighted counts for `compute_counter_trace`.
    """
    run = np.arange(len(q))
    observation, action, reward, live = history
    # Rolling wraps around only at the last step, where no run continues and `next_discount` is 0.
    next_observation, next_action = np.roll(observation, -1, axis=0), np.roll(action, -1, axis=0)
    next_discount = discount * (live & (reward == 0))
    second_action = np.array([sample_action(q[run, observed]) for observed in next_observation])
    partial_error = live * (reward - q[run, observation, action])
    first_error = weight * (partial_error + next_discount * q[run, next_observation, next_action])
    second_error = partial_error + next_discount * q[run, next_observation, second_action]
    direct_gradient = _sum_visit_weights(
        q, next_observation, second_action, first_error * next_discount
    ) - _sum_visit_weights(q, observation, action, first_error)
    return (
        first_error * second_error / 2,
        direct_gradient,
        _sum_visit_weights(q, next_observation, second_action, first_error * second_error * (next_discount > 0)),
    )


def _sum_visit_weights(q: Floats, observation: Indices, action: Indices, weight: Floats) -> Floats:
    """A table shaped like q with the sum of the weights of each entry's visits. Other arguments: [steps, runs]."""
    runs, observations, actions = q.shape
    entry = (np.arange(runs) * observations + observation) * actions + action
    return np.bincount(entry.ravel(), weight.ravel(), q.size).astype(float, copy=False).reshape(q.shape)
