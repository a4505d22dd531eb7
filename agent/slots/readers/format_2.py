"""The reader that the weights of format 2 need. A head's logit for a slot is the sum of

content      6 sigmoid(query · token)
successor    a learned weight × a match with the slot one step older
age          a learned bias for each age
duplicates   − a learned weight × log(1 + duplicate count)
position     for two heads, learned biases by the slot's step minus speed × rewards so far, and a fixed one for step 0
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ....common.compute.tensors import take_rows
from ...layers import LOGIT_GAIN, initialise_layer
from ..interfaces import ReaderOutput, SlotContext, SlotReader, Slots
from .counts import MAX_COUNT, CountEmbedding

HEAD_COUNT, POSITION_HEAD_COUNT, HEAD_SIZE = 4, 2, 16
MAX_AGE, STEP_COUNT, REWARD_COUNT, STEPS_SINCE_REWARD = 128, 128, 64, 16  # the sizes of the lookup tables
MASKED_AGE = MAX_AGE + 2  # the age bucket of a slot that is not visible
SPEEDS, NEGATIVE_OFFSETS = (-1, 1, 2, 3, 4, 5, 6), 8


def _create_head_weights(*values: float) -> nn.Parameter:
    return nn.Parameter(torch.tensor(values, dtype=torch.float32).view(HEAD_COUNT, 1, 1) / LOGIT_GAIN)


def _compute_position_logits(offset_logits: Tensor) -> Tensor:
    """[position heads, rewards so far × STEP_COUNT + the slot's step]"""
    steps = torch.arange(STEP_COUNT, device=offset_logits.device)
    tables = (offset_logits * (3 + 30 * offset_logits.abs())).split(STEP_COUNT, dim=1)
    logits = offset_logits.new_zeros(())
    for speed, table in zip(SPEEDS, tables, strict=True):
        indices = (steps - speed * steps[:REWARD_COUNT, None] + NEGATIVE_OFFSETS).clamp(-1, STEP_COUNT) + 1
        logits = logits + functional.pad(table, (1, 1)).index_select(1, indices.flatten())
    first_step_bias = functional.pad((4 - 0.7 * steps).clamp(min=0)[None], (0, 0, 0, 1))
    return torch.cat([logits[:, :STEP_COUNT] / len(SPEEDS) + first_step_bias, logits[:, STEP_COUNT:]], dim=1)


class Format2Reader(SlotReader):
    has_hidden_layers, loss_weight = True, 0.005

    def __init__(self, embedding_size: int, hidden_size: int = 128, follows: bool = True, counts: bool = True) -> None:
        super().__init__()
        size, width = embedding_size, HEAD_COUNT * HEAD_SIZE
        self.output_size, self._has_successors, self._has_counts = hidden_size, follows, counts
        self.query = initialise_layer(nn.Linear(size, HEAD_COUNT * size), 0.6)
        self.offset_logits = nn.Parameter(torch.zeros(POSITION_HEAD_COUNT, len(SPEEDS) * STEP_COUNT))
        age_slopes = torch.tensor([0, 0, 0.1, 1])[:, None]
        self.age_bias = nn.Parameter((-age_slopes * torch.arange(MASKED_AGE)).clamp(min=-6) / LOGIT_GAIN)
        self.duplicate_weights = _create_head_weights(0, 1, 1, 0)
        self.null_logit = _create_head_weights(1, 1, 1, 1)  # of reading no slot
        value_weights = nn.init.orthogonal_(torch.empty(width, size))
        self.value_weights = nn.Parameter(value_weights.view(HEAD_COUNT, -1, size).mT.contiguous())
        self.input_factor = initialise_layer(nn.Linear(size, size), 1)
        self.reading_factor = initialise_layer(nn.Linear(width, size), 2)
        self.first_layer = initialise_layer(nn.Linear(2 * size + width + HEAD_COUNT + 1, hidden_size))
        self.successor_query = nn.Linear(size, size)
        nn.init.eye_(self.successor_query.weight)
        nn.init.zeros_(self.successor_query.bias)
        self.successor_weights = _create_head_weights(0, 8, 8, 0)
        self.count_query = initialise_layer(nn.Linear(size, size), 0.3)
        self.counter = CountEmbedding(hidden_size)
        self.second_layer = initialise_layer(nn.Linear(hidden_size, hidden_size))
        self.time_embedding = nn.Parameter(torch.zeros(STEPS_SINCE_REWARD, hidden_size))

    def forward(self, inputs: Tensor, slots: Slots, attention_mask: Tensor, context: SlotContext) -> ReaderOutput:
        logits = self._compute_logits(inputs, slots, attention_mask, context)
        null_logits = (LOGIT_GAIN * self.null_logit).expand(*logits.shape[:3], 1)
        weights, null_weights = torch.cat([logits, null_logits], dim=-1).softmax(-1).split([logits.shape[-1], 1], -1)
        mixtures = (weights.flatten(1, 2) @ slots.tokens).unflatten(1, weights.shape[1:3])
        readings = (mixtures @ self.value_weights).transpose(1, 2).flatten(2)
        readings = functional.layer_norm(readings, readings.shape[-1:], eps=1e-2)
        products = self.input_factor(inputs) * self.reading_factor(readings) / 2
        amounts = -0.3 * (null_weights[..., 0] + 1e-6).log().mT, context.duplicate_count.log1p()[..., None]
        hidden = self.first_layer(torch.cat([inputs, readings, products, *amounts], dim=-1))
        hidden = hidden + 3 * take_rows(
            self.time_embedding, context.steps_since_reward.clamp(0, STEPS_SINCE_REWARD - 1)
        )
        matches = (self.count_query(inputs) * inputs.shape[-1] ** -0.5 @ slots.tokens.mT).sigmoid()
        counts = (matches * attention_mask).sum(-1).clamp(max=MAX_COUNT)
        features = self.second_layer((hidden + self.counter(counts) if self._has_counts else hidden).relu()).relu()
        return ReaderOutput(features, weights, loss=counts.log1p().mean() if self.training else None)

    def _compute_logits(self, inputs: Tensor, slots: Slots, mask: Tensor, context: SlotContext) -> Tensor:
        """[N, heads, T, S]"""
        env_count, step_count, size = inputs.shape
        queries = self.query(inputs).view(env_count, step_count, HEAD_COUNT, size).transpose(1, 2).flatten(1, 2)
        logits = 6 * (queries / (1.5 * size**0.5) @ slots.tokens.mT).sigmoid().unflatten(1, (HEAD_COUNT, step_count))
        ages = context.episode_step[..., None] - slots.episode_steps[:, None]
        age_buckets = torch.where(mask, ages.clamp(1, MAX_AGE) + (ages > 2 * MAX_AGE), MASKED_AGE)
        rows, columns = context.reward_count.clamp(0, REWARD_COUNT - 1), slots.episode_steps.clamp(0, STEP_COUNT - 1)
        position_table = _compute_position_logits(self.offset_logits)
        for table, indices in (
            (functional.pad(LOGIT_GAIN * self.age_bias, (0, 1), value=-1e4), age_buckets),
            (functional.pad(position_table, (0, 0, 0, 2)), rows[..., None] * STEP_COUNT + columns[:, None]),
        ):
            logits = logits + table.index_select(1, indices.flatten()).view(-1, *mask.shape).transpose(0, 1)
        logits = logits - LOGIT_GAIN * self.duplicate_weights * slots.duplicate_counts.log1p()[:, None, None]
        if not self._has_successors:
            return logits
        matches = (self.successor_query(inputs) * (6 / size) @ slots.tokens.mT - 4).sigmoid() * (age_buckets < MAX_AGE)
        by_age = matches.new_zeros(env_count, step_count, MASKED_AGE + 2).scatter_add(2, age_buckets, matches)
        return logits + LOGIT_GAIN * self.successor_weights * (by_age.gather(2, age_buckets + 1) - 0.2)[:, None]
