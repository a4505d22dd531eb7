"""Interfaces of slot readers and eviction policies. Shapes: N environments, T steps (1 in an actor), S slots."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from ..plugins import Plugin
from ..previous import PreviousInputLayer


@dataclass(frozen=True)
class Slots:
    """Each tensor is [N, S, ...], in an arbitrary order of slots."""

    tokens: Tensor  # [N, S, embedding_size]: the frame's embedding plus that of the previous action and reward sign
    episode_steps: Tensor  # int64: the step at which the frame was observed
    duplicate_counts: Tensor  # how many similar frames were stored at that step
    previous_inputs: Tensor  # the action and the reward before the frame, as `input_layer` takes them
    input_layer: PreviousInputLayer
    # Only for an eviction policy:
    novelty: Tensor | None = None  # predicted from the token, on the scale of `compute_loss`'s `novelty`
    attention_sum: Tensor | None = None  # the heads' mean weight, summed over past steps; None in `compute_loss`
    draw_noise: Callable[[tuple[int, ...]], Tensor] | None = None

    @cached_property
    def actions(self) -> Tensor:
        """[N, S, action_size]: the action that led to the frame, one-hot and then continuous; zeros at step 0."""
        return self.input_layer.encode_actions(self.previous_inputs)

    @cached_property
    def joint_actions(self) -> Tensor:
        """int64: the index of that action among all combinations of its discrete entries; negative at step 0."""
        return self.input_layer.get_joint_actions(self.previous_inputs)

    @cached_property
    def rewards(self) -> Tensor:
        """The reward of that action; zeros if the reward is not an input of the agent."""
        return self.input_layer.get_rewards(self.previous_inputs)

    @cached_property
    def noise(self) -> Tensor:
        """Uniform in [0, 1), resampled at each step from the agent's dedicated generator."""
        if self.draw_noise is None:
            raise AttributeError("slots.noise exists only in EvictionPolicy.forward.")
        return self.draw_noise(tuple(self.episode_steps.shape))


@dataclass(frozen=True)
class SlotContext:
    """The current step. Each tensor is [N] in `EvictionPolicy.forward`, and [N, T] elsewhere."""

    episode_step: Tensor  # int64, from 0
    reward_count: Tensor  # int64: nonzero rewards in the episode so far
    steps_since_reward: Tensor  # int64: since the last of those, or else since the episode began
    duplicate_count: Tensor  # how many stored frames are similar to the current one
    capacity: int
    previous_inputs: Tensor  # the action and the reward before the current frame, as `input_layer` takes them
    input_layer: PreviousInputLayer

    @property
    def joint_action(self) -> Tensor:
        """As `Slots.joint_actions`, for the current frame."""
        return self.input_layer.get_joint_actions(self.previous_inputs)

    @property
    def reward(self) -> Tensor:
        """As `Slots.rewards`, for the current frame."""
        return self.input_layer.get_rewards(self.previous_inputs)


class ReaderOutput(NamedTuple):
    features: Tensor  # [N, T, output_size]
    attention_weights: Tensor | None = None  # [N, heads, T, S]; without them, all visible slots have equal weight
    action_logits: Tensor | None = None  # [N, T, action_size], added to the logits and the continuous means
    loss: Tensor | None = None  # a scalar, which is minimised with the reader's `loss_weight`
    joint_logits: Tensor | None = None  # [N, T, joint_action_count], if the reader `has_joint_logits`


class SlotPlugin(Plugin):
    loss_weight = 1.0  # its loss is logged under `part_metrics`, by the class name


class SlotReader(SlotPlugin):
    """Created as `MyReader(embedding_size, ...)`, which must set `output_size`."""

    output_size: int
    has_hidden_layers = False  # if true, its features are passed directly to the heads
    has_joint_logits = False  # if true, the discrete entries of an action are sampled together

    def forward(self, inputs: Tensor, slots: Slots, attention_mask: Tensor, context: SlotContext) -> ReaderOutput:
        """inputs: [N, T, embedding_size]. attention_mask: bool [N, T, S], true for the slots that a step may read."""
        raise NotImplementedError(
            f"{type(self).__name__} must define forward(self, inputs, slots, attention_mask, context)."
        )


class EvictionPolicy(SlotPlugin):
    """Created as `MyPolicy(embedding_size, ...)`."""

    requires_novelty = False  # if true, it is rejected with novelty.source = "none"

    def forward(self, slots: Slots, context: SlotContext) -> Tensor:
        """Retention scores, [N, S]. `slots` ends with the current frame. The lowest score is evicted."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, slots, context).")

    def compute_loss(
        self, slots: Slots, context: SlotContext, attention_mask: Tensor, attention_weights: Tensor, novelty: Tensor
    ) -> Tensor | None:
        """A scalar, for a policy that learns. The learner calls this with a reader's arguments, and never `forward`.

        attention_weights: [N, heads, T, S], without a gradient. novelty: [N, S], −log of the fraction of the batch's
        steps that the critic rates at least as novel as the slot's frame, or NaN where that is unknown.
        """
        return None
