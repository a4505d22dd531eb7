"""The recent training scores of one task, and whether they reach a goal."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from ..common.data.arrays import Arrays
from ..common.data.episodes import SUCCESS_WINDOW, Episodes
from ..common.data.segment import Segment
from .episode_window import RECENT_BATCHES, EpisodeWindow

RETURN_WINDOW = 100


class Goal(NamedTuple):
    """Reached when either value is."""

    success_rate: float | None
    mean_return: float | None


class TaskScores:
    def __init__(self, episodes: Episodes, state: dict[str, Any] | None = None) -> None:
        """`state` is from `snapshot`."""
        state = state or {}
        self.window = EpisodeWindow(episodes, state.get("recent_count", SUCCESS_WINDOW))
        self._step_totals = deque(state.get("step_totals", ()), maxlen=RECENT_BATCHES)
        # The last episodes to end, which are newer than the window's.
        self._newest_successes: deque[bool] = deque(maxlen=SUCCESS_WINDOW)
        self._newest_returns: deque[float] = deque(maxlen=RETURN_WINDOW)
        self._newest_rate, self._newest_return = state.get("newest_rate", 1.0), state.get("newest_return")

    def add(self, batch: Segment) -> None:
        self.window.add(batch)
        self._step_totals.append(batch.step_totals.sum(0).tolist())
        is_ended = batch.episodes.lengths > 0
        self._newest_successes.extend((batch.episodes.successes[is_ended] == 1).tolist())
        self._newest_returns.extend(batch.episodes.returns[is_ended].tolist())
        if self._newest_returns:
            self._newest_rate = sum(self._newest_successes) / len(self._newest_successes)
            self._newest_return = sum(self._newest_returns) / len(self._newest_returns)

    def sum_step_totals(self, info_key_count: int) -> np.ndarray:
        """[2, 1 + info keys], over the last RECENT_BATCHES batches."""
        return sum(self._step_totals, np.zeros((2, 1 + info_key_count)))

    def has_reached(self, goal: Goal) -> bool:
        """The window lags training, so the last episodes to end must also reach `goal`, to exclude a regression."""
        episodes, recent_episodes = self.window.episodes, self.window.recent_episodes
        if goal.success_rate is not None and len(episodes) == SUCCESS_WINDOW:
            rates = [float((part.successes == 1).mean()) for part in (episodes, recent_episodes)]
            if min(*rates, self._newest_rate) >= goal.success_rate:
                return True
        if goal.mean_return is None or len(episodes) < RETURN_WINDOW:
            return False
        means = [episodes.returns[-RETURN_WINDOW:].mean(), recent_episodes.returns.mean(), self._newest_return]
        tolerance = 1e-9 * abs(goal.mean_return)  # a sum of rewards is rounded
        return all(mean is None or mean >= goal.mean_return - tolerance for mean in means)

    def snapshot(self) -> tuple[dict[str, Any], Arrays]:
        state = {"recent_count": self.window.recent_count, "step_totals": list(self._step_totals)}
        state |= {"newest_rate": self._newest_rate, "newest_return": self._newest_return}
        return state, self.window.episodes.to_arrays()
