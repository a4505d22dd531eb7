"""The output heads: discrete actions, continuous actions, the push decision and the value."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..common.data.spaces import Spaces
from .core import CoreOutput
from .joint_actions import JointActions
from .layers import Dense, OneHot, encode_actions, initialise_layer
from .values import ValueNetwork, ValueScale
from .wide_choices import MIN_WIDE_VALUES, compute_log_prob_and_entropy, sample_choice

MASKED_LOGIT = -1e9  # the logit of a value that is masked out
MAX_ABS_MEAN = 1.5  # of a continuous action; `compute_bounds_loss` penalises the excess


class HeadOutputs(NamedTuple):
    """Each is [entries, rows]: torch's CPU softmax is many times slower over a short last axis."""

    logits: Tensor
    means: Tensor
    push_logits: Tensor
    values: Tensor


class ActionEvaluation(NamedTuple):
    """The policy's outputs for recorded actions. Each tensor is [rows]."""

    log_probs: Tensor
    entropies: dict[str, Tensor]  # by metric name, one for each decision type that the policy has
    push_logits: Tensor


class Heads(nn.Module):
    logit_indices: Tensor

    def __init__(
        self,
        feature_size: int,
        spaces: Spaces,
        push_bias: float | None,
        initial_deviation: float = 1,
        is_joint: bool = False,
        value_network: ValueNetwork | None = None,
    ) -> None:
        super().__init__()
        self.discrete_action_sizes, self.continuous_action_size, self.pushes = (
            spaces.discrete_action_sizes,
            spaces.continuous_action_size,
            push_bias is not None,
        )
        self._sizes = [sum(self.discrete_action_sizes), self.continuous_action_size, int(self.pushes), 1]
        self.is_wide = max(self.discrete_action_sizes, default=0) >= MIN_WIDE_VALUES
        layer_type = Dense if self.is_wide else nn.Linear
        self.layer = initialise_layer(layer_type(feature_size, sum(self._sizes)), gain=0.01)  # fused, for speed
        self.values, self.one_hot = ValueScale(), OneHot(self.discrete_action_sizes)
        self.value_network = value_network
        self.joint = (
            JointActions(self.discrete_action_sizes) if is_joint and len(self.discrete_action_sizes) > 1 else None
        )
        self.action_size = sum(self._sizes[:2])
        if push_bias is not None:
            nn.init.constant_(self.layer.bias[sum(self._sizes[:2])], push_bias)
        if self.continuous_action_size:
            self.log_deviations = nn.Parameter(
                torch.full((self.continuous_action_size, 1), math.log(initial_deviation))
            )
        # The logit indices of each discrete action, padded to the largest action size with the index past the end.
        counts, values = (
            np.array(self.discrete_action_sizes, int)[:, None],
            np.arange(max(self.discrete_action_sizes, default=0)),
        )
        logit_indices = np.where(values < counts, counts.cumsum(0) - counts + values, counts.sum())
        self.register_buffer("logit_indices", torch.from_numpy(logit_indices), persistent=False)

    def forward(self, output: CoreOutput) -> Tensor:
        """[rows, outputs]: the logits, the means, any push logit, and an unused row of the value."""
        outputs = self.layer(output.features)
        if output.action_logits is not None:
            outputs = outputs + functional.pad(output.action_logits, (0, sum(self._sizes[2:])))
        if output.joint_logits is None:
            return outputs
        logits, others = outputs.tensor_split(self._sizes[:1], dim=1)
        logits = self.joint.combine_logits(logits) if self.joint else logits
        return torch.cat([logits + output.joint_logits, others], dim=1)

    def encode_actions(self, actions: Tensor) -> Tensor:
        return encode_actions(actions, self.one_hot, len(self.discrete_action_sizes))

    def compute_values(self, output: CoreOutput, episode_steps: Tensor | None) -> Tensor:
        """[rows], in the units of `self.values`."""
        values = output.features @ self.layer.weight[-1] + self.layer.bias[-1]
        return values + self.value_network(output, episode_steps) if self.value_network else values

    def split(self, outputs: Tensor) -> HeadOutputs:
        sizes = [self.joint.count, *self._sizes[1:]] if self.joint else self._sizes
        return HeadOutputs(*self._split_transposed(outputs, sizes))

    def _split_transposed(self, outputs: Tensor, sizes: list[int]) -> Sequence[Tensor]:
        """Wide outputs are too expensive to copy, so they are split into transposed views."""
        return [part.T for part in outputs.split(sizes, dim=1)] if self.is_wide else outputs.T.contiguous().split(sizes)

    def _split_wide_choices(self, logits: Tensor, masks: Tensor | None = None) -> Sequence[Tensor]:
        """[Σ discrete sizes, rows] -> [rows, size] for each discrete action."""
        logits = logits.T if masks is None else torch.where(masks, logits.T, MASKED_LOGIT)
        return (
            logits.split(list(self.discrete_action_sizes), dim=1) if len(self.discrete_action_sizes) > 1 else [logits]
        )

    def _group_logits_by_action(self, logits: Tensor, masks: Tensor | None = None) -> Tensor:
        """[Σ discrete sizes, rows] -> [discrete actions, max size, rows]."""
        logits = logits if masks is None else torch.where(masks.T, logits, MASKED_LOGIT)
        if len(set(self.discrete_action_sizes)) > 1:
            logits = functional.pad(logits, (0, 0, 0, 1), value=MASKED_LOGIT).index_select(
                0, self.logit_indices.flatten()
            )
        return logits.unflatten(0, self.logit_indices.shape)

    def _group_policy_logits(self, logits: Tensor, masks: Tensor | None) -> Tensor:
        """[independent choices, max size, rows]. A joint action is one choice."""
        if self.joint is None:
            return self._group_logits_by_action(logits, masks)
        return (logits if masks is None else torch.where(self.joint.combine_masks(masks).T, logits, MASKED_LOGIT))[None]

    def select_actions(
        self, outputs: Tensor, masks: Tensor | None, rng: np.random.Generator | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return actions [n, discrete + continuous] and the push decisions. With `rng=None` both are greedy."""
        logits, means, push_logits, _ = self.split(outputs)
        actions, push = [], None
        if self.is_wide:
            for part in self._split_wide_choices(logits, masks):
                actions.append((sample_choice(part, rng) if rng else part.argmax(1))[None])
        elif self.discrete_action_sizes:
            logits = self._group_policy_logits(logits, masks)
            indices = (logits + torch.from_numpy(rng.gumbel(size=logits.shape)) if rng else logits).argmax(1)
            actions.append(self.joint.values[:, indices[0]] if self.joint else indices)
        if self.continuous_action_size:
            noise = torch.from_numpy(rng.standard_normal(means.shape, np.float32)) if rng else 0
            actions.append(means + self.log_deviations.exp() * noise)
        if self.pushes:
            push = push_logits[0] > (torch.from_numpy(rng.logistic(size=len(outputs))) if rng else 0)
        return torch.cat([part.float() for part in actions]).T, push

    def compute_probabilities(self, outputs: Tensor, masks: Tensor | None) -> Tensor:
        """[rows, Σ discrete sizes]: each entry's marginal distribution."""
        logits = self.split(outputs).logits
        if self.joint is None:
            return torch.cat([part.softmax(1) for part in self._split_wide_choices(logits, masks)], dim=1)
        return self._group_policy_logits(logits, masks)[0].T.softmax(1) @ self.joint.one_hot_values.T

    def evaluate_actions(
        self, outputs: Tensor, masks: Tensor | None, actions: Tensor, writes: Tensor
    ) -> ActionEvaluation:
        """outputs: [rows, outputs]. masks: [rows, Σ discrete sizes].

        actions: [rows, discrete + continuous]. writes: [rows].
        """
        logits, means, push_logits, _ = self.split(outputs)
        discrete_actions, continuous_actions = actions.T.split(
            [len(self.discrete_action_sizes), self.continuous_action_size]
        )
        log_probs, entropies = [], {}
        if self.is_wide:
            results = list(
                map(compute_log_prob_and_entropy, self._split_wide_choices(logits, masks), discrete_actions.long())
            )
            log_probs += [log_prob for log_prob, _ in results]
            entropies["action_entropy"] = sum(entropy for _, entropy in results)
        elif self.discrete_action_sizes:
            all_log_probs = self._group_policy_logits(logits, masks).log_softmax(1)
            indices = self.joint.compute_indices(actions)[None] if self.joint else discrete_actions.long()
            log_probs.append(all_log_probs.gather(1, indices[:, None]).sum((0, 1)))
            entropies["action_entropy"] = -(all_log_probs.exp() * all_log_probs).sum((0, 1))
        if self.continuous_action_size:
            log_normalisers = -self.log_deviations - math.log(2 * math.pi) / 2
            log_probs.append(
                (log_normalisers - ((continuous_actions - means) / self.log_deviations.exp()).square() / 2).sum(0)
            )
            entropies["continuous_entropy"] = (0.5 - log_normalisers).sum(0).expand(len(outputs))
        if self.pushes:
            push_logits = push_logits[0]
            log_skip = functional.logsigmoid(-push_logits)  # and log P(push) = log_skip + logit
            log_probs.append(log_skip + writes * push_logits)
            entropies["push_entropy"] = -log_skip - push_logits.sigmoid() * push_logits
        return ActionEvaluation(sum(log_probs[1:], log_probs[0]), entropies, push_logits)

    def compute_bounds_loss(self, outputs: Tensor) -> Tensor:
        """[rows]. A mean far outside the bounds has no effect on actions, and would drift until PPO ratios overflow."""
        return (self.split(outputs).means.abs() - MAX_ABS_MEAN).relu().square().mean(0)

    def compute_action_losses(self, predictions: Tensor, actions: Tensor) -> Tensor:
        """[rows]: the cross-entropy of the discrete actions plus the squared error of the continuous ones.

        predictions: [rows, action_size].
        """
        logits, means = self._split_transposed(predictions, self._sizes[:2])
        discrete_actions, continuous_actions = actions.T.split(
            [len(self.discrete_action_sizes), self.continuous_action_size]
        )
        losses = [(means - continuous_actions.clamp(-1, 1)).square().sum(0)] if self.continuous_action_size else []
        if self.is_wide:
            for part, values in zip(self._split_wide_choices(logits), discrete_actions.long(), strict=True):
                losses.append(functional.cross_entropy(part, values, reduction="none"))
        elif self.discrete_action_sizes:
            losses.append(
                -self._group_logits_by_action(logits)
                .log_softmax(1)
                .gather(1, discrete_actions.long()[:, None])
                .sum((0, 1))
            )
        return sum(losses[1:], losses[0])

    @property
    def chance_loss(self) -> float:
        """The mean of `compute_action_losses` for uniform predictions and uniformly sampled actions."""
        return sum(map(math.log, self.discrete_action_sizes)) + self.continuous_action_size / 3 + 1e-6

    def _get_value_weights(self) -> list[Tensor]:
        return [self.layer.weight[-1], *([self.value_network.weight] if self.value_network else [])]

    def observe_rewards(self, rewards: np.ndarray, terminated: np.ndarray, normalise: bool) -> None:
        self.values.observe(rewards, terminated, normalise, self._get_value_weights(), self.layer.bias[-1])

    def rescale_values(self, returns: np.ndarray) -> None:
        self.values.update_moments(returns, self._get_value_weights(), self.layer.bias[-1])
