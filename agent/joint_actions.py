"""Several discrete action entries as one choice among all their combinations."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from .layers import OneHot
from .wide_choices import MIN_WIDE_VALUES


def count_joint_actions(action_sizes: Sequence[int]) -> int:
    """The number of combinations, or 0 if there is no discrete entry or there are too many to enumerate."""
    return count if action_sizes and (count := math.prod(action_sizes)) < MIN_WIDE_VALUES else 0


class JointActions(nn.Module):
    """Combinations are numbered in row-major order."""

    values: Tensor  # [entries, combinations]
    one_hot_values: Tensor  # [Σ sizes, combinations]
    strides: Tensor

    def __init__(self, action_sizes: Sequence[int]) -> None:
        super().__init__()
        self.count = math.prod(action_sizes)
        values = torch.from_numpy(np.indices(action_sizes).reshape(len(action_sizes), -1))
        strides = torch.tensor([float(math.prod(action_sizes[i + 1 :])) for i in range(len(action_sizes))])
        self.register_buffer("values", values, persistent=False)
        self.register_buffer("one_hot_values", OneHot(action_sizes)(values, is_transposed=True), persistent=False)
        self.register_buffer("strides", strides, persistent=False)

    def compute_indices(self, actions: Tensor) -> Tensor:
        """[..., discrete entries and any others] -> int64 [...]. Negative for the absent action of a first step."""
        return (actions[..., : len(self.strides)] * self.strides).sum(-1).long()

    def combine_logits(self, logits: Tensor) -> Tensor:
        """[rows, Σ sizes] -> [rows, combinations]: the same distribution, whose entries are independent."""
        return logits @ self.one_hot_values

    def combine_masks(self, masks: Tensor) -> Tensor:
        return self.combine_logits(masks.float()) == len(self.strides)
