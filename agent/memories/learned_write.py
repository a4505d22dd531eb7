"""`vsmm`, whose policy chooses between push and skip, and `guided`, which adds a supervised hint loss."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from ...common.data.frames import EMPTY, BoolArray, IndexArray, look_up
from ..core import AuxiliaryTargets, CoreOutput, Novelty, StepHistory, compute_decayed_weight
from ..plugins import State
from .queue import QueueMemory, compute_slot_frame_indices


class LearnedWriteMemory(QueueMemory):
    pushes, writes = "chosen", range(2)

    def __init__(self, size: int, push_bias: float, **kwargs: Any) -> None:
        super().__init__(size, **kwargs)
        self.push_bias = push_bias

    def select_writes(self, frames: Tensor, push: Tensor | None, keys: Tensor | None, state: State) -> Tensor:
        assert push is not None
        return push.int()


class GuidedMemory(LearnedWriteMemory):
    def __init__(
        self, size: int, source: str, hint_weight: float, hint_half_life: int, surprise_below: float, **kwargs: Any
    ) -> None:
        super().__init__(size, **kwargs)
        self._weight, self._half_life = hint_weight, hint_half_life
        self._surprise_below = surprise_below if source == "surprise" else None

    def compute_auxiliary_targets(self, steps: StepHistory, novelty: Novelty, step: int) -> AuxiliaryTargets:
        if self._surprise_below is None:
            hints = is_rarer(novelty.values, steps.frames, compute_slot_frame_indices(steps))
        else:
            hints = np.where(np.isnan(novelty.values), np.nan, 1 - novelty.values < self._surprise_below)
        weight = compute_decayed_weight(self._weight, self._half_life, step)
        return AuxiliaryTargets(targets=hints, weight=weight, metrics={"hint_weight": weight})

    def compute_loss(
        self, output: CoreOutput, push_logits: Tensor, targets: Tensor, weight: Tensor
    ) -> tuple[Tensor | float, Mapping[str, Tensor]]:
        loss = compute_hint_loss(push_logits, targets)
        return weight * loss, {"hint_loss": loss}


def is_rarer(novelty: np.ndarray, frames: IndexArray, slot_frame_indices: IndexArray) -> BoolArray:
    """Whether each frame is more novel than the slot that a push would evict. An empty slot has the lowest novelty.

    novelty: [distinct frames]. frames: [...]. slot_frame_indices: [..., slots].
    """
    evicted_indices = slot_frame_indices[..., -1]
    return (evicted_indices == EMPTY) | (novelty[frames] > look_up(novelty, evicted_indices, empty=0))


def compute_hint_loss(push_logits: Tensor, hints: Tensor) -> Tensor:
    """mean(BCE(push logit, hint)), to which a step whose hint is NaN adds 0. Both are [rows]."""
    return functional.binary_cross_entropy_with_logits(
        push_logits, hints.nan_to_num(), weight=1 - hints.isnan().float()
    )
