"""SARSA(λ)."""

import numpy as np

from .arrays import Floats
from .boltzmann import ActionSampler
from .settings import Parameters
from .trial import Trial


def learn(q: Floats, trial: Trial, sample_action: ActionSampler, parameters: Parameters) -> None:
    """Play `trial`, changing q, [runs, observations, actions], after every step.

    δ = r + γ Q(o', a') − Q(o, a);  N(o, a) += 1;  Q += α δ N;  N *= γ λ,  with γ = 1 for a write.
    """
    run = np.arange(len(q))
    trace = np.zeros_like(q)
    action = sample_action(q[run, trial.observation])
    while trial.live.any():
        entry, live = (run, trial.observation, action), trial.live
        discount = np.where(trial.problem.discounted[action], parameters.discount, 1)
        reward = trial.step(action)
        action = sample_action(q[run, trial.observation])
        error = live * (reward + trial.live * discount * q[run, trial.observation, action] - q[entry])
        trace[entry] = 1 + (1 - parameters.replacing) * trace[entry]
        q += (parameters.step_size * error)[:, None, None] * trace
        trace *= (discount * parameters.trace_decay)[:, None, None]
