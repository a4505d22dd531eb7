"""Novelty from counts: 1 − n(o) / Σ n, by a frame's exact digest or by its perceptual hash."""

from collections.abc import Sequence

import numpy as np

from ..common.data.arrays import Arrays, add_prefix, select_by_prefix
from ..common.data.frames import Frames
from .counts import CountStore, MemoryCounts
from .hashes import PerceptualHasher

MAX_CACHED_HASHES = 50_000


class FrequencySource:
    def __init__(self, store: CountStore, hasher: PerceptualHasher | None) -> None:
        self._store, self._hasher = store, hasher
        self._hashes: dict[bytes, bytes] = {}

    def _compute_keys(self, digests: Sequence[bytes], frames: Frames | None) -> Sequence[bytes]:
        if self._hasher is None:
            return digests
        assert frames is not None
        if len(self._hashes) > MAX_CACHED_HASHES:
            self._hashes.clear()
        for index, digest in enumerate(digests):
            if digest not in self._hashes:
                self._hashes[digest] = self._hasher(frames, index)
        return [self._hashes[digest] for digest in digests]

    def score(
        self, batch: int, digests: Sequence[bytes], frames: Frames | None, visits: np.ndarray
    ) -> tuple[np.ndarray, dict[str, float]]:
        index_by_key: dict[bytes, int] = {}
        key_indices = np.array(
            [index_by_key.setdefault(key, len(index_by_key)) for key in self._compute_keys(digests, frames)]
        )
        count_result = self._store.add(batch, list(index_by_key), np.bincount(key_indices, visits).astype(int).tolist())
        novelty = 1 - np.array(count_result.counts, np.float64)[key_indices] / count_result.total
        has_collision = np.bincount(key_indices)[key_indices] > 1
        return novelty, {"distinct_hashes": count_result.size, "collision_share": float(has_collision.mean())}

    def learn(self) -> None:
        """No-op: `score` has already updated the counts."""

    def snapshot(self, batch: int) -> Arrays:
        counts, total = self._store.snapshot(batch)
        keys = sorted(counts)
        return {
            "keys": np.frombuffer(b"".join(keys), np.uint8).reshape(-1, 8 if self._hasher else 16),
            "counts": np.array([counts[key] for key in keys], np.int64),
            "total": np.array(total),
        } | add_prefix("hashes", self._hasher.state if self._hasher else {})

    def restore(self, batch: int, state: Arrays | None) -> None:
        if state is None:
            self._store.restore(batch, {}, 0)
        else:
            counts = dict(zip(map(bytes, state["keys"]), state["counts"].tolist(), strict=True))
            self._store.restore(batch, counts, int(state["total"]))
            if self._hasher:
                self._hasher.state = select_by_prefix("hashes", state)

    def compute_novelty(self, digests: Sequence[bytes], frames: Frames) -> np.ndarray:
        assert isinstance(self._store, MemoryCounts)
        return 1 - np.array(self._store.get_frequencies(self._compute_keys(digests, frames)))

    def close(self) -> None:
        self._store.close()
