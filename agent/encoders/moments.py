"""Running statistics of inputs. They are buffers, so they are serialised with the weights."""

import numpy as np
import torch
from torch import Tensor, nn

from ..layers import symlog
from .chunks import CACHE_BYTES

MIN_CHUNK_ROWS, MAX_CHUNK_VALUES = 16, 2**21


class Moments(nn.Module):
    """Computes symlog((x − mean) / deviation) per entry of the last axis, with the moments of all observed values.

    An entry whose deviation is within `resolution` × |mean|, its rounding error, has been constant. It maps to 0 for
    any value, since the network has learned nothing about it and any change would be divided by almost 0.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor
    resolution: Tensor

    def __init__(self, size: int, resolution: np.ndarray | float = 2**-23) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(size, dtype=torch.float64))
        self.register_buffer("resolution", torch.tensor(resolution, dtype=torch.float64), persistent=False)

    def observe(self, values: Tensor) -> None:
        for chunk in values.flatten(0, -2).split(max(MIN_CHUNK_ROWS, MAX_CHUNK_VALUES // values.shape[-1])):
            self._merge_rows(chunk.to(torch.float64, copy=True))

    def _merge_rows(self, rows: Tensor) -> None:
        """Overwrites `rows`. They are shifted by their first row, so that a constant's variance is exactly 0."""
        origin = rows[0].clone()
        offset = rows.sub_(origin).mean(0)
        variance, mean = (
            rows.sub_(offset).square_().mean(0).to(self.mean.device),
            (origin + offset).to(self.mean.device),
        )
        self.count += len(rows)
        fraction, shift = len(rows) / self.count, mean - self.mean
        self.variance.copy_((1 - fraction) * self.variance + fraction * variance + fraction * (1 - fraction) * shift**2)
        self.mean += fraction * shift

    def forward(self, values: Tensor) -> Tensor:
        deviation, magnitude = self.variance.sqrt(), self.mean.abs()
        has_varied = deviation > self.resolution * magnitude
        deviation = torch.where(has_varied, deviation + 4 * torch.finfo(values.dtype).eps * magnitude, torch.inf)
        mean, deviation = self.mean.to(values.dtype), deviation.to(values.dtype).clamp(min=1e-20)

        def standardise(chunk: Tensor) -> Tensor:
            return symlog((chunk - mean).div_(deviation).float().clamp_(-1e30, 1e30))

        if values.numel() <= CACHE_BYTES or not values.is_cpu:
            return standardise(values)
        result, row_count = torch.empty(values.shape), max(1, CACHE_BYTES // values[0].nbytes)
        for chunk, target in zip(values.split(row_count), result.split(row_count), strict=True):
            target.copy_(standardise(chunk))
        return result
