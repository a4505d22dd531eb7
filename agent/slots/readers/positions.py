"""Learned attention logits for a slot's position relative to each of several clocks.

    logit = Σ_clocks Σ_frequencies a · cos(ω (slot's step − clock)) + b · sin(ω (slot's step − clock))

One clock is the current step, which gives a bias by age. The others are speed × rewards so far, so that "read the next
one after each reward" is learned once, forwards or backwards. By the angle addition formulas the sum is one dot product
of a rotated query with the sinusoids of the slot's step, as in rotary embeddings (Su et al., 2021).
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ....common.compute.tensors import take_rows
from ..interfaces import SlotContext

FREQUENCY_COUNT = 32  # spaced geometrically, with wavelengths from about 2 steps to 1,024
PERIOD = 4096  # of every sinusoid, so that one table serves episodes of any length
MAX_REWARD_COUNT = 127  # the clocks stop after this many rewards
GAIN = 2  # on the weights, since Adam moves each by about the step size


def _rotate(weights: Tensor) -> Tensor:
    """[..., 2] -> [..., 2, 2]: the matrix of a complex product with `weights`, for a row vector (cos, sin)."""
    real, imaginary = weights.unbind(-1)
    return torch.stack([weights, torch.stack([-imaginary, real], dim=-1)], dim=-2)


class RelativePositions(nn.Module):
    sinusoids: Tensor  # [PERIOD, 2 × frequencies]: the cosines, and then the sines
    reward_sinusoids: Tensor  # [frequencies, MAX_REWARD_COUNT + 1, speeds × 2]

    def __init__(self, recencies: Sequence[float], speeds: Sequence[int]) -> None:
        """A head's logits start at about −recency × log(age)."""
        super().__init__()
        if not isinstance(speeds, Sequence) or any(speed != int(speed) for speed in speeds):
            raise ValueError(f"speeds must be a list of whole numbers, and is {speeds!r}.")
        harmonics = (PERIOD / 2 * 2 ** -torch.linspace(0.1, 9, FREQUENCY_COUNT)).round().long()
        phases = torch.arange(PERIOD)[:, None] * harmonics % PERIOD * (2 * math.pi / PERIOD)
        self.register_buffer("sinusoids", torch.cat([phases.cos(), phases.sin()], dim=1), persistent=False)
        clocks = torch.arange(MAX_REWARD_COUNT + 1)[:, None] * torch.tensor(speeds, dtype=torch.int64)
        reward_sinusoids = GAIN * self.sinusoids[clocks % PERIOD].unflatten(-1, (2, -1))
        reward_sinusoids[0] /= max(1, len(speeds))  # all speeds agree there, and would learn that many times as fast
        self.register_buffer(
            "reward_sinusoids", reward_sinusoids.flatten(1, 2).permute(2, 0, 1).contiguous(), persistent=False
        )
        self.age_weights = nn.Parameter(torch.zeros(2, len(recencies), 1, FREQUENCY_COUNT))
        self.reward_weights = nn.Parameter(torch.zeros(FREQUENCY_COUNT, len(speeds), len(recencies), 2))
        with torch.no_grad():
            self.age_weights[0] += torch.tensor(recencies)[:, None, None] * 6 / FREQUENCY_COUNT / GAIN

    def forward(self, slot_steps: Tensor, context: SlotContext) -> Tensor:
        """[N, heads, T, S]"""
        cos, sin = take_rows(self.sinusoids, context.episode_step % PERIOD)[:, None].chunk(2, dim=-1)
        real, imaginary = GAIN * self.age_weights
        age_queries = torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=-1)

        rotations = _rotate(self.reward_weights).transpose(2, 3).flatten(3).flatten(1, 2)
        by_reward_count = (self.reward_sinusoids @ rotations).permute(1, 2, 0).contiguous()
        reward_queries = take_rows(by_reward_count, context.reward_count.clamp(0, MAX_REWARD_COUNT))
        queries = age_queries + reward_queries.unflatten(2, (-1, 2)).flatten(3).transpose(1, 2)
        keys = take_rows(self.sinusoids, slot_steps % PERIOD)
        return (queries.flatten(1, 2) @ keys.mT).unflatten(1, queries.shape[1:3])
