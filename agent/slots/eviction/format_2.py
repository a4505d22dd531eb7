"""The eviction policy that the weights of format 2 need. Of the slots that are not protected, it evicts the lowest

    use + novelty − log(1 + duplicate count) − 0.3 log(1 + age)

Use is predicted from the slot's token and its step. Its target is the log of the slot's maximum attention weight once
it is MIN_USE_AGE steps old, relative to a uniform weight.
"""

import torch
from torch import Tensor, nn

from ....common.compute.tensors import take_rows
from ...layers import LOGIT_GAIN, initialise_layer
from ..interfaces import SlotContext, Slots
from .rules import ProtectingEviction

STEP_COUNT, MIN_USE, MIN_USE_AGE = 128, 0.05, 8


class Format2Eviction(ProtectingEviction):
    loss_weight = 0.05

    def __init__(self, embedding_size: int, keep_used: bool = True, keep_rare: bool = True) -> None:
        super().__init__(embedding_size)
        self._keeps_used, self._keeps_rare = keep_used, keep_rare
        self.use_predictor = initialise_layer(nn.Linear(embedding_size, 1), 0.01)
        self.step_bias = nn.Parameter(torch.zeros(STEP_COUNT))

    def _predict_use(self, slots: Slots) -> Tensor:
        step_bias = take_rows(LOGIT_GAIN * self.step_bias, slots.episode_steps.clamp(0, STEP_COUNT - 1))
        return self.use_predictor(slots.tokens.detach())[..., 0] + step_bias

    def compute_scores(self, slots: Slots, ages: Tensor) -> Tensor:
        assert slots.novelty is not None
        penalties = slots.duplicate_counts.log1p() + 0.3 * ages.float().log1p()
        return self._keeps_used * self._predict_use(slots) + self._keeps_rare * slots.novelty - penalties

    def compute_loss(
        self, slots: Slots, context: SlotContext, attention_mask: Tensor, attention_weights: Tensor, novelty: Tensor
    ) -> Tensor:
        ages = context.episode_step[..., None] - slots.episode_steps[:, None]
        is_old = attention_mask & (ages >= min(MIN_USE_AGE, self.count_protected(context)))
        relative_weights = attention_weights.amax(1) * attention_mask.sum(-1, keepdim=True)
        targets, has_target = (relative_weights * is_old).amax(1).clamp(min=MIN_USE).log(), is_old.any(1)
        return ((self._predict_use(slots) - targets).square() * has_target).sum() / (has_target.sum() + 1)
