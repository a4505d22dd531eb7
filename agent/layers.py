"""Layers and functions shared by several networks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..common.compute.precision import MixedPrecisionModule

LOGIT_GAIN = 10  # on parameters that are logits themselves, since Adam moves each by about the step size
MAX_ORTHOGONAL_LENGTH = 2**14  # longer random vectors are nearly orthogonal, and their QR decomposition takes seconds


def initialise_layer[Layer: nn.Linear | nn.Conv2d](layer: Layer, gain: float = math.sqrt(2)) -> Layer:
    if (length := max(len(layer.weight), layer.weight[0].numel())) > MAX_ORTHOGONAL_LENGTH:
        nn.init.normal_(layer.weight, std=gain / length**0.5)
    else:
        nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


class Dense(nn.Linear, MixedPrecisionModule):
    """A layer that is large enough to gain from bfloat16."""

    def forward(self, input: Tensor) -> Tensor:
        if self.precision == torch.float32:
            return functional.linear(input, self.weight, self.bias)
        product = functional.linear(input.to(self.precision), self.weight.to(self.precision)).float()
        return product if self.bias is None else product.add_(self.bias)


def symlog(values: Tensor) -> Tensor:
    """sign(x) log(1 + |x|): compresses outliers and, unlike clipping, keeps them distinguishable."""
    return values.abs().add_(1).log_().mul_(values.sign())  # log1p takes several times as long


class OneHot(nn.Module):
    """[..., columns] -> [..., Σ counts], for columns with values in range(count). Other values map to zeros."""

    columns: Tensor
    values: Tensor

    def __init__(self, counts: Sequence[int]) -> None:
        super().__init__()
        self.size = sum(counts)
        columns = [column for column, count in enumerate(counts) for _ in range(count)]
        self.register_buffer("columns", torch.tensor(columns, dtype=torch.int64), persistent=False)
        self.register_buffer("values", torch.tensor([float(v) for n in counts for v in range(n)]), persistent=False)

    def forward(self, values: Tensor, is_transposed: bool = False) -> Tensor:
        """With `is_transposed`: [columns, rows] -> [Σ counts, rows]."""
        axis, codes = (0, self.values[:, None]) if is_transposed else (-1, self.values)
        return (values.float().index_select(axis, self.columns) == codes).float()


class Readout(nn.Module):
    """One layer over [a memory's output h, the input x, x × Wh]. The product makes comparing x with h linear."""

    def __init__(self, input_size: int, memory_size: int, hidden_size: int, products: bool) -> None:
        super().__init__()
        self.recall = initialise_layer(Dense(memory_size, input_size), gain=2) if products else None
        self.second = initialise_layer(Dense(memory_size + input_size * (1 + products), hidden_size))

    def forward(self, x: Tensor, memory_output: Tensor) -> Tensor:
        products = [x * self.recall(memory_output)] if self.recall else []
        return torch.relu_(self.second(torch.cat([memory_output, x, *products], dim=-1)))


def encode_actions(action_values: Tensor, one_hot: OneHot, discrete_count: int) -> Tensor:
    """[..., entries] -> [..., action_size]: the discrete actions one-hot, and then the continuous ones within ±1."""
    return torch.cat([one_hot(action_values), action_values[..., discrete_count:].clamp(-1, 1)], dim=-1)
