"""The window of episodes over which training metrics are averaged.

The last episodes to end are a biased sample: short ones end first, and long ones are lost when a run stops or an
actor disconnects. An episode's start time is independent of its outcome, so the window is ordered by start time, and
includes an episode only once all that started no later have ended. With long episodes, most of the window comes from
old weights, so the metrics use only its recent part.
"""

import numpy as np

from ..common.data.episodes import SUCCESS_WINDOW, Episodes
from ..common.data.segment import Segment

RECENT_BATCHES, MIN_RECENT_EPISODES = 10, 16
UNKNOWN_START = -1  # for an episode that started in a segment outside any batch; it is neither counted nor awaited


class EpisodeWindow:
    """Times are per-environment steps over all added batches. A row is an environment of the latest batch."""

    def __init__(self, episodes: Episodes, recent_count: int = SUCCESS_WINDOW) -> None:
        self.episodes = episodes  # the last SUCCESS_WINDOW to begin
        self.recent_count = recent_count  # of those: the ones that began within RECENT_BATCHES of the last
        self.now = 0
        self._episode_starts = np.where(np.arange(len(episodes)) < len(episodes) - recent_count, -np.inf, 0)
        self._expected_sequence_numbers = np.zeros(0, np.int64)  # per row, of its next segment
        self._running_starts = np.zeros(0, np.int64)  # per row, the start time of its running episode
        # Episodes that ended while an earlier one is still running, with their start times and rows.
        self._pending_episodes, self._pending_starts, self._pending_rows = (
            episodes[:0],
            np.zeros(0, np.int64),
            np.zeros(0, np.int64),
        )

    @property
    def recent_episodes(self) -> Episodes:
        return self.episodes[-self.recent_count :]

    @property
    def longest_running(self) -> int:
        """The step count of the oldest running episode, which blocks the window."""
        return self.now - int(self._running_starts.min(initial=self.now, where=self._running_starts != UNKNOWN_START))

    def add(self, batch: Segment) -> None:
        self._remap_rows(batch)
        is_complete, step_count = batch.episodes.lengths > 0, batch.done.shape[1]
        times, rows = (indices[is_complete] for indices in np.nonzero(batch.done.T))  # the order of batch.episodes
        done = np.zeros_like(batch.done)
        done[rows, times] = True
        # For each step, the start time of the next step's episode.
        next_starts = np.where(done, self.now + np.arange(1, step_count + 1), UNKNOWN_START)
        starts = np.maximum.accumulate(np.column_stack([self._running_starts, next_starts]), axis=1)
        self.now, self._running_starts = self.now + step_count, starts[:, -1]

        self._pending_episodes = Episodes.concatenate([self._pending_episodes, batch.episodes[is_complete]])
        self._pending_starts, self._pending_rows = (
            np.append(self._pending_starts, starts[rows, times]),
            np.append(self._pending_rows, rows),
        )
        order = np.lexsort((self._pending_rows, self._pending_starts))
        self._commit_episodes(order[self._pending_starts[order] != UNKNOWN_START])
        is_recent = self._episode_starts > self._episode_starts.max(initial=0) - RECENT_BATCHES * step_count
        self.recent_count = max(int(is_recent.sum()), len(done), MIN_RECENT_EPISODES)

    def _remap_rows(self, batch: Segment) -> None:
        """Renumber the rows to match `batch`. A missing row's pending episodes, which are biased short, are dropped."""
        if not np.array_equal(self._expected_sequence_numbers, batch.sequence_numbers):
            rows = {sequence_number: row for row, sequence_number in enumerate(batch.sequence_numbers.tolist())}
            new_rows = np.array(
                [rows.get(sequence_number, -1) for sequence_number in self._expected_sequence_numbers.tolist()],
                np.int64,
            )
            running_starts = np.where(batch.starts_episode, self.now, UNKNOWN_START)
            running_starts[new_rows[new_rows >= 0]] = self._running_starts[new_rows >= 0]
            self._running_starts, self._pending_rows = running_starts, new_rows[self._pending_rows]
            self._select_pending(np.flatnonzero(self._pending_rows >= 0))
        self._expected_sequence_numbers = batch.sequence_numbers + 1

    def _commit_episodes(self, order: np.ndarray) -> None:
        # The window will always end just before the start of a running or later episode. Episodes more than
        # SUCCESS_WINDOW before the next such boundary are never needed, which bounds the pending episode count.
        starts = np.append(np.sort(self._running_starts[self._running_starts != UNKNOWN_START]), self.now)
        ends, positions = np.searchsorted(self._pending_starts[order], starts), np.arange(len(order))
        committed_indices = order[: ends[0]][-SUCCESS_WINDOW:]
        self.episodes = Episodes.concatenate([self.episodes, self._pending_episodes[committed_indices]])[
            -SUCCESS_WINDOW:
        ]
        self._episode_starts = np.append(self._episode_starts, self._pending_starts[committed_indices])[
            -SUCCESS_WINDOW:
        ]
        is_needed = ends[np.searchsorted(ends, positions, side="right")] - positions <= SUCCESS_WINDOW
        self._select_pending(order[is_needed & (positions >= ends[0])])

    def _select_pending(self, indices: np.ndarray) -> None:
        self._pending_episodes, self._pending_starts, self._pending_rows = (
            self._pending_episodes[indices],
            self._pending_starts[indices],
            self._pending_rows[indices],
        )
