"""Eviction policies without parameters."""

import torch
from torch import Tensor

from ..interfaces import EvictionPolicy, SlotContext, Slots


class ProtectingEviction(EvictionPolicy):
    """Never evicts a frame whose age is below `protected_fraction` × capacity."""

    def __init__(self, embedding_size: int, protected_fraction: float = 0.5) -> None:
        super().__init__()
        if not 0 <= protected_fraction <= 1:
            raise ValueError(f"protected_fraction must lie between 0 and 1, and is {protected_fraction}.")
        self._protected_fraction = protected_fraction

    def count_protected(self, context: SlotContext) -> int:
        return int(self._protected_fraction * context.capacity)

    def compute_scores(self, slots: Slots, ages: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, slots: Slots, context: SlotContext) -> Tensor:
        ages = context.episode_step[:, None] - slots.episode_steps
        return torch.where(ages < self.count_protected(context), torch.inf, self.compute_scores(slots, ages))


class FifoEviction(EvictionPolicy):
    def __init__(self, embedding_size: int) -> None:
        super().__init__()

    def forward(self, slots: Slots, context: SlotContext) -> Tensor:
        return slots.episode_steps - context.episode_step[:, None]


class RandomEviction(ProtectingEviction):
    def __init__(self, embedding_size: int, protected_fraction: float = 0) -> None:
        super().__init__(embedding_size, protected_fraction)

    def compute_scores(self, slots: Slots, ages: Tensor) -> Tensor:
        return slots.noise


class ReservoirEviction(FifoEviction):
    """Every frame of the episode so far is stored with the same probability (Vitter's algorithm R)."""

    def forward(self, slots: Slots, context: SlotContext) -> Tensor:
        is_admitted = slots.noise[:, -1:] * (context.episode_step[:, None] + 1) < context.capacity
        return torch.cat([slots.noise[:, :-1], torch.where(is_admitted, 2.0, -1.0)], dim=1)


class LeastAttendedEviction(ProtectingEviction):
    """Scores a slot by the attention that it has received since it was written, as in H2O (Zhang et al., 2023)."""

    def compute_scores(self, slots: Slots, ages: Tensor) -> Tensor:
        assert slots.attention_sum is not None
        return slots.attention_sum


class LeastNovelEviction(ProtectingEviction):
    requires_novelty = True

    def compute_scores(self, slots: Slots, ages: Tensor) -> Tensor:
        assert slots.novelty is not None
        return slots.novelty
