"""Eviction policies, readers and losses written as user plug-ins, in addition to those in docs/own-parts.md."""

import torch
from torch import nn

from vsmm.agent import AuxiliaryLoss, EvictionPolicy, ReaderOutput, SlotReader


class LearnedEviction(EvictionPolicy):
    def __init__(self, embedding_size, noise_scale=0.1):
        super().__init__()
        self.layer, self.noise_scale = nn.Linear(embedding_size, 1), noise_scale

    def forward(self, slots, context):
        return self.layer(slots.tokens)[..., 0] + self.noise_scale * slots.noise + slots.attention_sum

    def compute_loss(self, slots, context, attention_mask, attention_weights, novelty):
        return (self.layer(slots.tokens.detach())[..., 0] - attention_weights.amax((1, 2))).square().mean()


class RewardedActionReader(SlotReader):
    """Each slot adds its reward to the logit of its own action."""

    def __init__(self, embedding_size):
        super().__init__()
        self.output_size, self.gain = embedding_size, nn.Parameter(torch.ones(()))

    def forward(self, inputs, slots, attention_mask, context):
        mask = attention_mask.float()
        action_logits = self.gain * mask @ (slots.actions * slots.rewards[..., None])
        return ReaderOutput(mask @ slots.tokens / (1 + mask.sum(-1, keepdim=True)), action_logits=action_logits)


class EveryFieldLoss(AuxiliaryLoss):
    last_batch = None

    def __init__(self, feature_size, embedding_size, action_size):
        super().__init__()
        self.layer = nn.Linear(feature_size + embedding_size + action_size, 1)

    def forward(self, batch):
        EveryFieldLoss.last_batch = batch
        predictions = self.layer(torch.cat([batch.features, batch.embeddings, batch.actions], dim=-1))[..., 0]
        is_counted = (
            batch.valid & ~batch.episode_starts & ~batch.terminated & (batch.cluster_ids <= batch.frame_ids.max())
        )
        return ((predictions - batch.rewards / batch.reward_size).square() * is_counted).mean()
