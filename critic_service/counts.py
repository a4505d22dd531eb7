"""Visit counts by hash, stored in process memory. redis_counts.py implements the same protocol on Redis."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class BatchMismatchError(Exception):
    """The critic's state does not correspond to the learner's batch number."""


class StoreUnavailableError(Exception):
    """The store is temporarily unreachable; the request may be retried."""


class CountResult(NamedTuple):
    counts: list[int]  # of the requested keys, including this batch
    total: int  # cumulative visits, including those of evicted keys
    size: int  # keys in the table


class CountStore(Protocol):
    """Holds at most `limit` keys after each batch.

    Above `limit` it evicts every key whose count is at or below the smallest power of two that leaves at most half
    of `limit`. An evicted key has count 0.
    """

    def restore(self, batch: int, counts: dict[bytes, int], total: int) -> None:
        """Replace the contents with the state after `batch` batches."""

    def add(self, batch: int, keys: Sequence[bytes], visits: Sequence[int]) -> CountResult:
        """Count the next batch, whose `keys` are distinct. Repeating the last batch counts nothing."""
        ...

    def snapshot(self, batch: int) -> tuple[dict[bytes, int], int]: ...

    def close(self) -> None: ...


class MemoryCounts:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.restore(0, {}, 0)

    def restore(self, batch: int, counts: dict[bytes, int], total: int) -> None:
        self._batch, self._counts, self._total = batch, dict(counts), total
        self._last_result: CountResult | None = None

    def add(self, batch: int, keys: Sequence[bytes], visits: Sequence[int]) -> CountResult:
        if batch == self._batch and self._last_result:
            return self._last_result
        self._require_batch(batch - 1)
        for key, count in zip(keys, visits, strict=True):
            if count:
                self._counts[key] = self._counts.get(key, 0) + count
        counts = [self._counts.get(key, 0) for key in keys]
        if len(self._counts) > self._limit:
            threshold = 1
            while 2 * len(self._counts) > self._limit:
                self._counts = {key: count for key, count in self._counts.items() if count > threshold}
                threshold *= 2
        self._batch, self._total = batch, self._total + sum(visits)
        self._last_result = CountResult(counts, self._total, len(self._counts))
        return self._last_result

    def snapshot(self, batch: int) -> tuple[dict[bytes, int], int]:
        self._require_batch(batch)
        return dict(self._counts), self._total

    def get_frequencies(self, keys: Sequence[bytes]) -> list[float]:
        """Return each key's fraction of all visits, without changing the counts."""
        return [self._counts.get(key, 0) / max(self._total, 1) for key in keys]

    def _require_batch(self, batch: int) -> None:
        if batch != self._batch:
            raise BatchMismatchError(f"the counts are at batch {self._batch}; expected batch {batch}")

    def close(self) -> None:
        self._counts.clear()
