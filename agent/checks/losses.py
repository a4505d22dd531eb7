"""Validation of an auxiliary loss."""

import torch

from ..heads import Heads
from ..losses.interfaces import AuxiliaryLoss, LossBatch
from ..plugins import require_shape
from .faults import EXAMPLE_SPACES, check_gradients, report_exceptions, require_condition

ENV_COUNT, STEP_COUNT, FRAME_COUNT, FEATURE_SIZE, ACTION_SIZE = 5, 7, 6, 48, sum(EXAMPLE_SPACES.discrete_action_sizes)


def check_loss(loss: AuxiliaryLoss, embedding_size: int) -> None:
    """Check `loss` on a typical batch, and on one without a reward, a termination or a frame change."""
    for is_eventful in (True, False):
        features = torch.randn(ENV_COUNT * STEP_COUNT, FEATURE_SIZE, requires_grad=True)
        embeddings = torch.randn(FRAME_COUNT, embedding_size).abs().requires_grad_()
        batch = _make_batch(features, embeddings, is_eventful)
        names = "features", "embeddings", "actions", "rewards", "episode_starts", "terminated"
        with report_exceptions(loss, "forward", {f"batch.{name}": getattr(batch, name) for name in names}):
            value = loss.train()(batch)
        require_shape(loss, "forward", value, ())
        description = "a typical batch" if is_eventful else "a batch without a reward, a termination or a frame change"
        require_condition(value.isfinite(), loss, f"forward returns {value.item()} for {description}.")
        if is_eventful:
            check_gradients(loss, "forward", value, [features, embeddings])


def _make_batch(features: torch.Tensor, embeddings: torch.Tensor, is_eventful: bool) -> LossBatch:
    shape = ENV_COUNT, STEP_COUNT
    frames = torch.randint(FRAME_COUNT, shape, dtype=torch.int32) * is_eventful
    terminated, actions = (torch.rand(shape) < 0.2) & is_eventful, torch.randint(ACTION_SIZE, (*shape, 1)).float()
    is_transition = (frames[:, :-1] != frames[:, 1:]) & ~terminated[:, :-1]
    cluster_frames, transition_count = frames.unique(), int(is_transition.sum())
    inputs = {
        "frames": frames,
        "actions": actions,
        "rewards": torch.randint(-1, 2, shape).float() * is_eventful,
        "terminated": terminated,
        "episode_starts": terminated.roll(1, dims=1),
        "valid": ~(terminated & terminated.roll(1, dims=1)),
        "cluster_ids": frames,
        "cluster_frames": cluster_frames,
        "cluster_weights": torch.ones(len(cluster_frames)) / len(cluster_frames),
        "transition_frames": frames.unfold(1, 2, 1)[is_transition],
        "transition_actions": actions[:, :-1][is_transition],
        "transition_weights": torch.ones(transition_count) / max(1, transition_count),
    }
    return LossBatch(inputs, features, embeddings, Heads(FEATURE_SIZE, EXAMPLE_SPACES, None))
