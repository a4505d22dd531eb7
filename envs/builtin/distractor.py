"""The `distractor` task, in which the rarest frames are irrelevant to the reward."""

from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np

from ...common.config import Count, Section, define_setting
from ...common.data.frames import Pixels
from .options import validate_options

SIDE, CELL_SIDE = 36, 6
CUES, CORRIDOR, DECISION, FIRST_DISTRACTOR = (0, 1), 2, 3, 4


class DistractorOptions(Section):
    length: Count = define_setting(6, "Steps between the cue and the decision.", ge=1, le=10_000)
    rate: float = define_setting(0.25, "Chance that such a step shows a distractor.", ge=0, le=1)
    kinds: Count = define_setting(32, "Different distractors.", ge=1, le=10_000)


@cache
def draw_frame(frame_id: int) -> Pixels:
    """Return a fixed pattern of coloured cells. Cues and distractors share a distribution; only the reward differs."""
    cells = np.random.default_rng(frame_id).integers(0, 256, (SIDE // CELL_SIDE, SIDE // CELL_SIDE, 3), np.uint8)
    frame = cells.repeat(CELL_SIDE, axis=0).repeat(CELL_SIDE, axis=1)
    frame.setflags(write=False)
    return frame


class Distractor(gym.Env):
    """One of two cues, a corridor that ignores actions, then a decision: the action equal to the cue has reward 1."""

    def __init__(self, options: DistractorOptions) -> None:
        self._options = options
        self.observation_space = gym.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
        self.action_space = gym.spaces.Discrete(len(CUES))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Pixels, dict]:
        super().reset(seed=seed)
        self._cue, self._time = int(self.np_random.integers(len(CUES))), 0
        return draw_frame(CUES[self._cue]), {}

    def step(self, action: int) -> tuple[Pixels, float, bool, bool, dict]:
        self._time += 1
        if self._time <= self._options.length:
            is_distractor = self.np_random.random() < self._options.rate
            frame_id = (
                FIRST_DISTRACTOR + int(self.np_random.integers(self._options.kinds)) if is_distractor else CORRIDOR
            )
            return draw_frame(frame_id), 0.0, False, False, {}
        if self._time == self._options.length + 1:
            return draw_frame(DECISION), 0.0, False, False, {}
        success = bool(action == self._cue)
        return draw_frame(DECISION), float(success), True, False, {"is_success": success}


def make_distractor(options: dict[str, Any]) -> gym.Env:
    return Distractor(validate_options(DistractorOptions, options))
