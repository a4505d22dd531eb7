"""Boltzmann exploration and its temperature schedule."""

from collections.abc import Callable

import numpy as np

from .arrays import Floats, Indices

# Samples one action per run from that run's action values, [runs, actions].
ActionSampler = Callable[[Floats], Indices]


def compute_temperatures(first: Floats, last: Floats, trials: int) -> Floats:
    """[trials, runs]: from `first` to `last`, by the factor (last / first)^(1 / (trials - 1)) per trial."""
    return np.geomspace(first, last, trials)


def compute_probabilities(q: Floats, temperature: Floats | float) -> Floats:
    """P(a) ∝ exp(q[..., a] / temperature)."""
    weights = np.exp((q - q.max(axis=-1, keepdims=True)) / temperature)
    return weights / weights.sum(axis=-1, keepdims=True)


def make_action_sampler(temperature: Floats, rng: np.random.Generator) -> ActionSampler:
    """Sample from `compute_probabilities` by the Gumbel-max trick, which needs no normalising. temperature: [runs]."""
    return lambda q: (q - temperature[:, None] * np.log(rng.standard_exponential(q.shape))).argmax(axis=1)
