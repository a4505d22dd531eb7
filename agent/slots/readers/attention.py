"""Plain multi-head attention: softmax(query · key / √size + a learned bias for the slot's age) × value."""

import torch
from torch import Tensor, nn

from ....common.compute.tensors import take_rows
from ...layers import LOGIT_GAIN, initialise_layer
from ..interfaces import ReaderOutput, SlotContext, SlotReader, Slots


class AttentionReader(SlotReader):
    def __init__(self, embedding_size: int, head_count: int = 4, head_size: int = 16, max_age: int = 128) -> None:
        super().__init__()
        if min(head_count, head_size, max_age) < 1:
            raise ValueError("head_count, head_size and max_age must be at least 1.")
        self.output_size, self._head_shape = head_count * head_size, (head_count, head_size)
        self.query, self.key, self.value = (
            initialise_layer(nn.Linear(embedding_size, self.output_size), 1) for _ in range(3)
        )
        self.age_bias = nn.Parameter(torch.zeros(max_age + 1, head_count))

    def forward(self, inputs: Tensor, slots: Slots, attention_mask: Tensor, context: SlotContext) -> ReaderOutput:
        queries, keys, values = (
            layer(vectors).unflatten(-1, self._head_shape).transpose(1, 2)
            for layer, vectors in ((self.query, inputs), (self.key, slots.tokens), (self.value, slots.tokens))
        )
        ages = (context.episode_step[..., None] - slots.episode_steps[:, None]).clamp(0, len(self.age_bias) - 1)
        logits = queries @ keys.mT * keys.shape[-1] ** -0.5 + take_rows(LOGIT_GAIN * self.age_bias, ages).permute(
            0, 3, 1, 2
        )
        mask = attention_mask[:, None]
        weights = torch.where(mask, logits, -1e9).softmax(-1) * mask  # zeros where no slot is visible
        return ReaderOutput((weights @ values).transpose(1, 2).flatten(2), weights)
