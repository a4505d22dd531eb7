"""The weights with the highest training score, which are a candidate for the best checkpoint."""

from typing import NamedTuple

from ..common.data.arrays import Arrays
from ..common.data.scores import Score


class Peak(NamedTuple):
    step: int
    weights: Arrays
    score: Score


class PeakTracker:
    """The training score lags the weights by the longest episode, so one set of weights is retained until the episodes
    that started with it have ended, and is then assigned the score. Times are those of the `EpisodeWindow`.
    """

    def __init__(self) -> None:
        self.peak: Peak | None = None
        self._unscored: tuple[int, Arrays, int] | None = None  # a step, its weights, and the time of their first use

    def add_weights(self, step: int, weights: Arrays, start_time: int) -> None:
        self._unscored = self._unscored or (step, weights, start_time)

    def add_score(self, score: Score, settled_time: int) -> None:
        """`score` is of the episodes that began just before `settled_time`."""
        if self._unscored and settled_time > self._unscored[2]:
            if self.peak is None or score.ranks_above(self.peak.score):
                self.peak = Peak(*self._unscored[:2], score)
            self._unscored = None
