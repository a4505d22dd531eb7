"""Surprise: 1 − P(frame | context), where the context is the two previous frames and the previous action.

The critic counts each context and each (context, frame) pair. The ratio of the counts estimates the probability.
"""

from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_128_digest

from ..common.data.frames import DIGEST_BYTES, EMPTY
from ..common.data.segment import Segment


def _shift_steps(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Each step's value from one step earlier, EMPTY at an episode's start. [envs, steps, ...]."""
    shifted = np.roll(values, 1, axis=1)
    shifted[starts] = EMPTY
    return shifted


class Transitions:
    """`keys` and `visits` are the digests and visit counts of a batch's contexts and (context, frame) pairs."""

    def __init__(self, batch: Segment, digests: Sequence[bytes], discrete_action_count: int) -> None:
        """Only the first `discrete_action_count` action values are used, since continuous values never repeat."""
        starts = batch.first
        previous = _shift_steps(batch.observations, starts)
        # The context of a segment's first two steps is in another segment, unless the episode began here.
        self._has_context = np.ones_like(starts)
        self._has_context[:, :2] = np.logical_or.accumulate(starts[:, :2], axis=1)
        self._has_context &= batch.valid

        table = np.frombuffer(b"".join([*digests, bytes(DIGEST_BYTES)]), np.int32).reshape(len(digests) + 1, -1)
        actions = batch.actions[..., :discrete_action_count].astype(np.int32)
        parts = table[_shift_steps(previous, starts)], table[previous], _shift_steps(actions, starts)
        contexts = np.concatenate(parts, axis=2)[self._has_context]
        outcomes = np.concatenate([contexts, table[batch.observations[self._has_context]]], axis=1)
        index_by_key: dict[bytes, int] = {}
        self._key_indices = np.array(
            [
                [index_by_key.setdefault(xxh3_128_digest(row), len(index_by_key)) for row in rows]
                for rows in (contexts, outcomes)
            ]
        )
        self.keys, self.visits = list(index_by_key), np.bincount(self._key_indices.ravel())

    def compute_surprise(self, novelty: np.ndarray) -> np.ndarray:
        """1 − P(frame | context) at each step, or NaN, from each key's 1 − n / Σn: [keys] -> [envs, steps]."""
        contexts, outcomes = 1 - novelty[self._key_indices]
        surprise = np.full(self._has_context.shape, np.nan)
        surprise[self._has_context] = 1 - outcomes / contexts
        return surprise
