"""Values in units of the returns' running deviation (PopArt: van Hasselt et al., 2016).

Rewards are not rescaled, so an intrinsic reward's β is in the task's own units.
"""

import numpy as np
import torch
from torch import Tensor, nn

from .core import CoreOutput
from .layers import initialise_layer

UPDATE_RATE = 0.05  # per batch
MIN_DEVIATION = 0.1  # in reward sizes; a solved task's returns barely vary, and their noise must not be amplified
TOLERANCE = 4  # factor by which the rewards may differ from the reward size before that changes
CLOCK_GAIN = 3
MIN_REWARD_COUNT = 16  # informative rewards in one measurement of their size


def get_informative_magnitudes(rewards: np.ndarray, terminated: np.ndarray) -> np.ndarray:
    """Select rewards that differ from the batch median, and those of terminal steps if that median is nonzero."""
    median = np.median(rewards)
    return np.maximum(np.abs(rewards[(rewards != median) | (terminated & (median != 0))]), abs(median))


class ValueNetwork(nn.Module):
    """A term of the value with hidden layers of its own, over the core's input, its features and the episode's step.

    No gradient of it reaches the policy, and the policy's much noisier gradient does not reach it. A value that cannot
    tell how near an episode's end is would use the memory, or the policy's own mistakes, as a clock.
    """

    frequencies: Tensor

    def __init__(self, input_size: int, feature_size: int, hidden_size: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", 2 ** -torch.arange(1, 9, 0.5), persistent=False)
        clock_size = 2 * len(self.frequencies)
        first_layer = initialise_layer(nn.Linear(input_size + feature_size + clock_size, hidden_size))
        second_layer = initialise_layer(nn.Linear(hidden_size, hidden_size))
        self.layers = nn.Sequential(first_layer, nn.ReLU(), second_layer, nn.ReLU())
        self.weight = nn.Parameter(torch.zeros(hidden_size + clock_size))

    def forward(self, output: CoreOutput, episode_steps: Tensor) -> Tensor:
        assert output.inputs is not None
        phases = episode_steps[:, None] * self.frequencies
        clock = torch.cat([phases.sin(), phases.cos()], dim=1)
        hidden = self.layers(torch.cat([output.inputs.detach(), output.features.detach(), clock], dim=1))
        return torch.cat([hidden, CLOCK_GAIN * clock], dim=1) @ self.weight


class ValueScale(nn.Module):
    statistics: Tensor  # the returns' mean and deviation, and the reward size, which is 0 until the first reward

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("statistics", torch.tensor([0.0, 1.0, 0.0]))
        self._magnitude_sum, self._magnitude_count = 0.0, 0  # of the informative rewards since the last measurement

    @property
    def reward_size(self) -> Tensor:
        return torch.where(self.statistics[2] > 0, self.statistics[2], 1)

    @torch.no_grad()
    def observe(
        self, rewards: np.ndarray, terminated: np.ndarray, normalise: bool, weights: list[Tensor], bias: Tensor
    ) -> None:
        """Keep the reward size within a factor of TOLERANCE of the mean magnitude of recent informative rewards.

        `weights` and `bias` belong to the value head's last layer.
        """
        mean, deviation, size = self.statistics.tolist()
        if not size:
            if rewards.any():
                size = float(np.abs(rewards[rewards != 0]).mean())
                self.statistics.copy_(torch.tensor([0, size if normalise else 1, size]))
            return
        magnitudes = get_informative_magnitudes(rewards, terminated)
        self._magnitude_sum += float(magnitudes.sum(dtype=np.float64))
        self._magnitude_count += len(magnitudes)
        if self._magnitude_count < MIN_REWARD_COUNT:
            return
        measured_size = self._magnitude_sum / self._magnitude_count
        self._magnitude_sum, self._magnitude_count = 0.0, 0
        is_jump = not TOLERANCE**-2 < measured_size / size < TOLERANCE**2
        new_size = measured_size if is_jump else min(max(size, measured_size / TOLERANCE), measured_size * TOLERANCE)
        self.statistics[2] = new_size
        if normalise and new_size < size:
            # `update_moments` grows the deviation within a batch, but needs hundreds of batches to shrink it. Values
            # are preserved only up to `max_norm`: errors at the old scale would dominate the new rewards.
            max_norm = max(1.0, float(torch.cat([*weights, bias[None]]).norm()))
            self._set_moments(mean * new_size / size, deviation * new_size / size, weights, bias)
            factor = (max_norm / torch.cat([*weights, bias[None]]).norm()).clamp(max=1)
            for tensor in (*weights, bias):
                tensor.mul_(factor)

    def denormalise(self, values: Tensor) -> Tensor:
        return values * self.statistics[1] + self.statistics[0]

    def normalise(self, returns: Tensor) -> Tensor:
        return (returns - self.statistics[0]) / self.statistics[1]

    @torch.no_grad()
    def update_moments(self, returns: np.ndarray, weights: list[Tensor], bias: Tensor) -> None:
        """Update the moments from a batch's `returns`, and rescale `weights` and `bias` to preserve the values."""
        mean, deviation, size = self.statistics.tolist()
        if size:
            errors = returns.astype(np.float64) - mean
            new_mean = mean + UPDATE_RATE * float(errors.mean())
            variance = (1 - UPDATE_RATE) * deviation**2 + UPDATE_RATE * float(np.square(errors).mean())
            self._set_moments(new_mean, max(variance**0.5, MIN_DEVIATION * size), weights, bias)

    def _set_moments(self, new_mean: float, new_deviation: float, weights: list[Tensor], bias: Tensor) -> None:
        mean, deviation, size = self.statistics.tolist()
        for weight in weights:
            weight.mul_(deviation / new_deviation)
        bias.mul_(deviation / new_deviation).add_((mean - new_mean) / new_deviation)
        self.statistics.copy_(torch.tensor([new_mean, new_deviation, size]))
