"""The slot contents at each step of a segment, reconstructed on the host from the stored writes."""

import numpy as np

from ...common.data.frames import EMPTY, BoolArray
from ...common.data.segment import SLOT_FRAME_INDICES
from ..core import StepHistory, count_since


def compute_step_counters(steps: StepHistory, has_reward: BoolArray) -> np.ndarray:
    """[envs, steps, 3]: the step in the episode, the rewards so far, and the steps since the last of them.

    `has_reward` is true for a step whose previous reward is nonzero.
    """
    indices, first = np.arange(has_reward.shape[1]), steps.first
    episode_step, reward_count, steps_since_reward = steps.state["step_counters"].T[..., None]

    counters = [
        count_since(indices, first, episode_step),
        count_since(has_reward.cumsum(1), first, reward_count),
        count_since(indices, first | has_reward, steps_since_reward),
    ]
    return np.stack(counters, -1)


def compute_attention_mask(steps: StepHistory, slot_count: int) -> BoolArray:
    """[envs, steps, steps + slot_count]: whether a step can attend to each step's frame and each initial slot."""
    writes, indices = steps.writes, np.arange(steps.frames.shape[1])
    initial_writes = np.broadcast_to(np.arange(1, slot_count + 1), (len(writes), slot_count))
    slot_numbers = np.concatenate([writes, initial_writes], axis=1)
    is_last = np.roll(steps.first, -1, axis=1)
    is_stored = np.concatenate(
        [(writes > 0) & ~is_last, steps.state[SLOT_FRAME_INDICES][:, :slot_count] != EMPTY], axis=1
    )
    is_later = indices[:, None] > np.concatenate([indices, np.full(slot_count, -1)])
    is_overwritten = is_later & ((writes[..., None] == slot_numbers[:, None]) | is_last[..., None])
    mask = is_later & is_stored[:, None]
    mask[:, 1:] &= ~np.logical_or.accumulate(is_overwritten, axis=1)[:, :-1]
    return mask
