"""Detecting a task whose instances follow a fixed sequence of episodes, such as a list of levels.

An instance repeats one seed and one action sequence. The task is stateful if some episode feature still changes, and
follows the same sequence in instances with other seeds. Unseeded noise fails the second condition.
"""

import math
from contextlib import closing

import numpy as np
from xxhash import xxh32

from ..common.clock import get_active_seconds
from ..common.config import Config
from ..common.data.frames import EMPTY
from ..common.errors import InputError, RunError
from ..common.randomness import IsolatedRngState
from .probe import step_randomly
from .stepping.factory import make_pool
from .stepping.pool import Pool
from .tasks import is_unwrapped_builtin

SEEDS = (0, 1, 2)
MAX_EPISODES, MAX_STEPS, MAX_SECONDS = 32, 2048, 1  # for the first instance; the others match its episode count
MAX_FRAME_ENTRIES, MAX_TABLE_FRAMES = 4096, 32


def detect_statefulness(config: Config) -> bool:
    if config.task.vector or is_unwrapped_builtin(config.task):
        return False
    try:
        # With stateful=True, no second reset skips a level.
        return _has_seed_independent_sequence(config.apply_overrides({"task": {"stateful": True}}))
    except (InputError, RunError):  # training reports the error, after a checkpoint
        return False


def _has_seed_independent_sequence(config: Config) -> bool:
    features = _record_features(config, SEEDS[0], MAX_EPISODES, get_active_seconds() + MAX_SECONDS)
    is_sequential = (features != features[:1]).any(axis=0) if len(features) > 1 else np.array(False)
    for seed in SEEDS[1:]:
        if is_sequential.any():
            other_features = _record_features(config, seed, len(features), math.inf)
            is_sequential &= (other_features == features[: len(other_features)]).all(axis=0)
    return bool(is_sequential.any())


def _record_features(config: Config, seed: int, episode_count: int, deadline: float) -> np.ndarray:
    """Return one row per started episode: entries of its first frame, and the previous episode's scores and hash.

    The first row repeats the second row's scores and hash.
    """
    first_frames, episode_features, env_index = [], [], np.array([0])
    with IsolatedRngState(), closing(make_pool(config)) as pool:
        pool.add_envs([seed])
        rng, frames_hash = np.random.default_rng(0), xxh32()
        first_frames.append(_sample_frame_entries(pool))
        for _ in range(MAX_STEPS):
            if len(first_frames) == episode_count or get_active_seconds() > deadline:
                break
            step_result = step_randomly(pool, rng)
            if step_result.observations[0] != EMPTY:
                frames_hash.update(pool.table.get_digest(step_result.observations[0]))
            if len(pool.table) > MAX_TABLE_FRAMES:
                pool.table.retain(pool.observations)
            if step_result.episode_scores and (score := step_result.episode_scores[0]).length:
                episode_features.append(np.nan_to_num([*score[:4], frames_hash.intdigest()], nan=-1))
                pool.reset(env_index, [seed])
                rng, frames_hash = np.random.default_rng(0), xxh32()
                first_frames.append(_sample_frame_entries(pool))
            elif step_result.episode_scores:
                pool.reset(env_index)
    return np.column_stack([first_frames, episode_features[:1] + episode_features or np.zeros((1, 5))])


def _sample_frame_entries(pool: Pool) -> np.ndarray:
    """Return a subsample of the frame's entries, and a hash of the full frame that covers the omitted ones."""
    index = int(pool.observations[0])
    entries, frame_hash = np.concatenate(pool.table[index], axis=None), xxh32(pool.table.get_digest(index)).intdigest()
    return np.concatenate([entries[:: 1 + len(entries) // MAX_FRAME_ENTRIES], [frame_hash]], dtype=np.float64)
