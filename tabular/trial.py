"""One trial of a problem, vectorised over many runs."""

import numpy as np

from .arrays import Floats, Indices
from .problems import Problem

TIMEOUT_REWARD = -1.0


class Trial:
    """A trial that has not ended after `limit` steps, writes included, ends there with `TIMEOUT_REWARD`.

    Every array is [runs]. A run whose trial has ended gets reward 0 until the others have finished too.
    """

    def __init__(self, problem: Problem, starts: Indices, limit: int) -> None:
        self.problem = problem
        self.observation = problem.observation[starts]
        self.live = np.ones(len(starts), dtype=bool)
        self.succeeded = np.zeros(len(starts), dtype=bool)
        self.steps = np.zeros(len(starts), dtype=np.intp)
        self.moves = np.zeros(len(starts), dtype=np.intp)
        self._state = starts
        self._steps_left = limit

    def step(self, action: Indices) -> Floats:
        """Take the actions and return the rewards."""
        reward = self.problem.reward[self._state, action] * self.live
        self.steps += self.live
        self.moves += self.live & self.problem.discounted[action]
        self._steps_left -= 1
        if self._steps_left == 0:
            reward[self.live & (reward == 0)] = TIMEOUT_REWARD
        self._state = self.problem.next_state[self._state, action]
        self.observation = self.problem.observation[self._state]
        self.succeeded |= reward > 0
        self.live = self.live & (reward == 0)
        return reward
