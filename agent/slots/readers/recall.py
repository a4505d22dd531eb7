"""The reader of `recall`. docs/methods.md has its equations and options."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from ....common.compute.tensors import take_rows
from ...layers import LOGIT_GAIN, initialise_layer
from ..interfaces import ReaderOutput, SlotContext, SlotReader, Slots
from .counts import CountEmbedding
from .pointer import ActionPointer
from .positions import RelativePositions

HEAD_COUNT = 3
MAX_STEPS_SINCE_REWARD = 15
MASKED_LOGIT = -1e4
COUNT_GAIN = 1.5
MATCH_THRESHOLD = 4  # of query · token, which starts at about 6 for equal frames and 0 for unrelated ones


class RecallReader(SlotReader):
    has_hidden_layers = True

    def __init__(
        self,
        embedding_size: int,
        hidden_size: int = 128,
        joint_action_count: int = 0,
        continuous_action_size: int = 0,
        similarity: float = 0.3,
        recency: float = 1,
        speeds: tuple[int, ...] = (-1, 0, 1, 2, 3, 4, 5, 6),
        position_penalty: float = 5e-4,
        count_penalty: float = 0.01,
        duplicate_bias: bool = True,
        follows: bool = True,
        counts: bool = True,
        reward_timer: bool = True,
        pointer: bool = True,
        continuous_gain: float = 0.3,
    ) -> None:
        super().__init__()
        size, self.output_size = embedding_size, hidden_size
        self._memory_gain = continuous_gain if continuous_action_size else 1
        self._position_penalty, self._count_penalty = position_penalty, count_penalty if counts else 0
        self.query = nn.Linear(size, 4 * size)  # of two heads, the predecessor's match and the count
        with torch.no_grad():
            self.query.bias.zero_()
            gains = (0.5, similarity), (0.5, 0), (0, 0.75), (0.3, 0)
            for weight, (random_gain, identity_gain) in zip(self.query.weight.split(size), gains, strict=True):
                nn.init.orthogonal_(weight, random_gain).add_(identity_gain * torch.eye(size))
        self.positions = RelativePositions((recency, 0), speeds)
        self.duplicate_weight = nn.Parameter(torch.tensor(1 / LOGIT_GAIN)) if duplicate_bias else None
        self.successor_weight = nn.Parameter(torch.tensor(6 / LOGIT_GAIN)) if follows else None
        self.value = initialise_layer(nn.Linear(HEAD_COUNT * size, size), 1)
        self.reading_factor = initialise_layer(nn.Linear(size, size), 1)
        self.first_layer = initialise_layer(nn.Linear(3 * size, hidden_size))
        self.second_layer = initialise_layer(nn.Linear(hidden_size, hidden_size))
        # Of the slots that match the query, and of the others.
        self.counters = nn.ModuleList(CountEmbedding(hidden_size, is_compressed=True) for _ in range(2 * bool(counts)))
        self.timer = nn.Parameter(torch.zeros(MAX_STEPS_SINCE_REWARD + 1, hidden_size)) if reward_timer else None
        self.has_joint_logits = bool(pointer and joint_action_count)
        self.pointer = ActionPointer(size, hidden_size, joint_action_count) if self.has_joint_logits else None

    def forward(self, inputs: Tensor, slots: Slots, attention_mask: Tensor, context: SlotContext) -> ReaderOutput:
        (env_count, step_count, size), mask = inputs.shape, attention_mask.float()
        # A token is its own key and value, so an actor projects no slot.
        queries = (self.query(inputs) / math.sqrt(size)).view(env_count, step_count, -1, size).transpose(1, 2)
        matches = (queries.flatten(1, 2) @ slots.tokens.mT).unflatten(1, queries.shape[1:3])
        content_logits, mixed_logits, predecessor_logits, count_logits = matches.unbind(1)
        mixed_position_logits, position_logits = self.positions(slots.episode_steps, context).unbind(1)

        if self.duplicate_weight is not None:
            duplicate_penalties = LOGIT_GAIN * self.duplicate_weight * (1 + slots.duplicate_counts).log()
            content_logits = content_logits - duplicate_penalties[:, None]
        mixed_logits = mixed_logits + mixed_position_logits
        predecessor_matches = mask.new_zeros(())
        if self.successor_weight is not None:
            own_matches = (predecessor_logits - MATCH_THRESHOLD).sigmoid() * mask
            predecessor_matches = _select_predecessors(own_matches, slots, context)
            mixed_logits += LOGIT_GAIN * self.successor_weight * predecessor_matches
        mask_logits, slot_counts = MASKED_LOGIT - MASKED_LOGIT * mask, mask.sum(-1)
        content_weights, mixed_weights, positive_weights, negative_weights = (
            (mask_logits + logits).softmax(-1)
            for logits in (content_logits, mixed_logits, position_logits, -position_logits)
        )
        # A query drifts until it excludes most frames, so the last head has none. It is signed because the later layers
        # may start out using a slot with the wrong sign, and a softmax alone would then learn to avoid that slot.
        # The uniform term keeps the sum at 1, so that equal logits read the mean.
        signed_weights = torch.addcdiv(positive_weights - negative_weights, mask, slot_counts.clamp(min=1)[..., None])
        weights = torch.stack([content_weights, mixed_weights, signed_weights], dim=1)
        has_slots = slot_counts.clamp(max=1)[..., None]

        mixtures = (weights.flatten(1, 2) @ slots.tokens).view(env_count, HEAD_COUNT, step_count, size)
        reading = self.value(mixtures.transpose(1, 2).flatten(2))
        reading = functional.layer_norm(reading, (size,), eps=1e-2) * (self._memory_gain * has_slots)
        hidden = self.first_layer(torch.cat([inputs, reading, inputs * self.reading_factor(reading)], dim=-1))
        count_logits = COUNT_GAIN * count_logits
        if self.counters:
            match_counts = (count_logits.sigmoid() * mask).sum(-1)
            count_vectors = self.counters[0](match_counts) + self.counters[1](slot_counts - match_counts)
            hidden = hidden.add(count_vectors, alpha=self._memory_gain)
        if self.timer is not None:
            hidden = hidden + 3 * take_rows(self.timer, context.steps_since_reward.clamp(0, MAX_STEPS_SINCE_REWARD))
        features = self.second_layer(hidden.relu_()).relu_()
        penalty = self._compute_penalty(position_logits, count_logits, mask, slot_counts) if self.training else None
        joint_logits = self.pointer and self.pointer(features, inputs, slots, mask, predecessor_matches, context)
        weights = weights.detach().abs().mul_(has_slots[:, None])
        return ReaderOutput(features, weights, loss=penalty, joint_logits=joint_logits)

    def _compute_penalty(self, position_logits: Tensor, count_logits: Tensor, mask: Tensor, counts: Tensor) -> Tensor:
        """Prevents saturation, after which no gradient passes: one position is read, or all slots or none count."""
        position_term = (position_logits.square() * mask).sum() / (counts.sum() + 1)
        count_term = ((count_logits * mask).sum(-1) / (counts + 3)).square().mean()
        return self._position_penalty * position_term + self._count_penalty * count_term


def _select_predecessors(values: Tensor, slots: Slots, context: SlotContext) -> Tensor:
    """[N, T, S]: for each slot, the value of the slot one step older, or 0 if that is absent.

    Ages above the capacity count as absent. `values` must be 0 for masked slots.
    """
    max_age = min(values.shape[-1], context.capacity)
    ages = (context.episode_step[..., None] - slots.episode_steps[:, None]).clamp_(0, max_age + 1)
    by_age = values.new_zeros(*values.shape[:2], max_age + 2).scatter_add(2, ages, values)
    return functional.pad(by_age[..., 1:-1], (0, 2)).gather(2, ages)
