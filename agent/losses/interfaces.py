"""The inputs and interface of an auxiliary loss. Shapes: N environments, T steps."""

from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from ...common.compute.inputs import DeviceInputs
from ...common.compute.tensors import take_rows
from ..heads import Heads
from ..plugins import Plugin

# Groups of a LossBatch's fields, which the learner prepares on the host.
STEP_FIELDS, TRANSITION_FIELDS, CLUSTER_FIELDS = "steps", "transitions", "clusters"


class Transitions(NamedTuple):
    """The P steps followed by a different frame in the same episode."""

    embeddings: Tensor  # [P, 2, embedding_size]: before and after
    action_values: Tensor  # [P, entries]: the index of each discrete action, and then the continuous ones
    weights: Tensor  # [P]: weights of a mean; 0 for padding


class Clusters(NamedTuple):
    """One frame for each of up to 256 clusters of equal or nearly equal frames that recur in the batch."""

    embeddings: Tensor  # [C, embedding_size]
    weights: Tensor  # [C]: weights of a mean; 0 for padding


class LossBatch:
    """A minibatch. A field is computed when it is first read, and is [N, T] or [N, T, size] unless noted."""

    def __init__(self, inputs: DeviceInputs, features: Tensor, frame_embeddings: Tensor, heads: Heads) -> None:
        self._inputs, self._frame_embeddings, self._heads = inputs, frame_embeddings, heads
        self.frame_ids = inputs["frames"]  # equal for equal frames
        self.features = features.unflatten(0, self.frame_ids.shape)  # the input of the heads

    @cached_property
    def embeddings(self) -> Tensor:
        """The embedding of each step's frame."""
        return take_rows(self._frame_embeddings, self.frame_ids)

    @cached_property
    def actions(self) -> Tensor:
        """One-hot, and then continuous within ±1."""
        return self._heads.encode_actions(self._inputs["actions"])

    @property
    def rewards(self) -> Tensor:
        """rewards[:, t] follows actions[:, t]."""
        return self._inputs["rewards"]

    @property
    def reward_size(self) -> Tensor:
        """A scalar: the typical magnitude of a reward."""
        return self._heads.values.reward_size

    @property
    def episode_starts(self) -> Tensor:
        return self._inputs["episode_starts"]

    @property
    def terminated(self) -> Tensor:
        return self._inputs["terminated"]

    @property
    def valid(self) -> Tensor:
        """False for a step that a loss must exclude: one in which a batched environment only reset."""
        return self._inputs["valid"]

    @property
    def cluster_ids(self) -> Tensor:
        """−1 for a frame whose cluster does not recur."""
        return self._inputs["cluster_ids"]

    @cached_property
    def clusters(self) -> Clusters:
        return Clusters(
            take_rows(self._frame_embeddings, self._inputs["cluster_frames"]), self._inputs["cluster_weights"]
        )

    @cached_property
    def transitions(self) -> Transitions:
        embeddings = take_rows(self._frame_embeddings, self._inputs["transition_frames"])
        return Transitions(embeddings, self._inputs["transition_actions"], self._inputs["transition_weights"])

    def compute_action_losses(self, predictions: Tensor, action_values: Tensor) -> Tensor:
        """[P]: the cross-entropy of the discrete actions plus the squared error of the continuous ones.

        predictions: [P, action_size], logits and then means.
        """
        return self._heads.compute_action_losses(predictions, action_values)

    @property
    def chance_action_loss(self) -> float:
        """The mean of those losses for uniform predictions and uniform actions."""
        return self._heads.chance_loss


class AuxiliaryLoss(Plugin):
    """Created as `MyLoss(feature_size, embedding_size, action_size, ...)`."""

    loss_metric: str | None = None  # a built-in metric's key, instead of the class name under `part_metrics`
    field_groups = frozenset([STEP_FIELDS, TRANSITION_FIELDS, CLUSTER_FIELDS])  # naming fewer saves time

    def forward(self, batch: LossBatch) -> Tensor:
        """A scalar, which is logged and minimised."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, batch).")

    def get_scheduled_factor(self, step: int, reward_count: int) -> float:
        """A multiplier of the loss weight, after `step` steps and `reward_count` informative rewards of the run."""
        return 1.0

    def compute_adaptive_factor(self, loss: Tensor, batch: LossBatch) -> Tensor | float:
        """A multiplier of the loss weight, from the value of `loss` in this minibatch."""
        return 1.0
