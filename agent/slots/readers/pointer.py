"""Logits for the actions that the slots hold, so that "repeat what paid" is learned once for all actions.

docs/methods.md has the equations. The axis of the keys comes first, since operations over a short last axis are slow.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...layers import LOGIT_GAIN, initialise_layer
from ..interfaces import SlotContext, Slots

KEY_COUNT, HIDDEN_SIZE = 4, 8
MATCHED_KEYS = slice(0, None, 2)  # which are summed again over the slots that follow a frame like the current one
SUM_COUNT = KEY_COUNT + len(range(KEY_COUNT)[MATCHED_KEYS])
RELATION_KEY_COUNT = 2  # whose sums for one action also add to the logits of the other actions
TOKEN_GAIN, QUERY_GAIN, RELATION_GAIN = 0.3, 0.3, 3


class ActionPointer(nn.Module):
    """Its output starts at 0."""

    def __init__(self, embedding_size: int, feature_size: int, action_count: int) -> None:
        super().__init__()
        self._action_count = action_count
        self.key = initialise_layer(nn.Linear(embedding_size, KEY_COUNT), 1)
        self.reward_weight = nn.Parameter(torch.zeros(KEY_COUNT, 1))
        with torch.no_grad():  # the first key starts as 1, and the second as the reward's sign
            self.key.weight[:2], self.key.bias[0], self.reward_weight[1] = 0, 1, 1
        self.hidden_layer = initialise_layer(nn.Linear(SUM_COUNT, HIDDEN_SIZE), 1)
        self.query = nn.Parameter(torch.zeros(SUM_COUNT + HIDDEN_SIZE, feature_size))
        self.query_bias = nn.Parameter(torch.zeros(SUM_COUNT + HIDDEN_SIZE, 1))
        self.relations = nn.Parameter(torch.zeros(RELATION_KEY_COUNT, action_count, action_count))

    def _compute_keys(self, tokens: Tensor, rewards: Tensor, actions: Tensor) -> Tensor:
        """[keys, *actions.shape]: 0 for an episode's first frame, to which no action led."""
        offsets = torch.addcmul(self.key.bias[:, None], self.reward_weight, rewards.sign().flatten())
        keys = torch.addmm(offsets, self.key.weight, tokens.flatten(0, 1).T, alpha=TOKEN_GAIN)
        return keys.unflatten(1, actions.shape) * (actions >= 0)

    def _sum_by_action(self, values: Tensor, actions: Tensor) -> Tensor:
        sums = values.new_zeros(*values.shape[:-1], self._action_count)
        return sums.scatter_add(-1, actions.clamp(min=0).expand_as(values), values)

    def forward(
        self, features: Tensor, inputs: Tensor, slots: Slots, mask: Tensor, matches: Tensor, context: SlotContext
    ) -> Tensor:
        """[N, T, action_count]. `matches`, [N, T, S], is how well the frame before a slot matches the current one."""
        slot_actions, action = slots.joint_actions, context.joint_action
        keys = self._compute_keys(slots.tokens, slots.rewards, slot_actions)[:, :, None]
        current_keys = self._compute_keys(inputs, context.reward, action)  # the current frame is in no slot yet
        sums = self._sum_by_action(keys * mask, slot_actions[:, None])
        sums = sums.scatter_add(-1, action.clamp(min=0).expand_as(current_keys)[..., None], current_keys[..., None])
        matched_sums = self._sum_by_action(keys[MATCHED_KEYS] * (matches * mask), slot_actions[:, None])
        sums = torch.cat([sums, matched_sums]).flatten(1, 2)
        sums = (1 + sums.abs()).log() * sums.detach().sign()

        hidden = torch.addmm(self.hidden_layer.bias[:, None], self.hidden_layer.weight, sums.flatten(1)).relu_()
        features = functional.layer_norm(features.flatten(0, 1), features.shape[-1:])
        queries = torch.addmm(self.query_bias, self.query, features.T, beta=LOGIT_GAIN, alpha=QUERY_GAIN)[..., None]
        logits = (queries[:SUM_COUNT] * sums).sum(0) + (queries[SUM_COUNT:] * hidden.unflatten(1, sums.shape[1:])).sum(
            0
        )
        logits = logits + RELATION_GAIN * (sums[:RELATION_KEY_COUNT] @ self.relations).sum(0)
        return logits.unflatten(0, action.shape)
