"""The `clutter` task: small cues at random steps and positions among moving squares. Frames rarely repeat."""

from typing import Any

import gymnasium as gym
import numpy as np

from ...common.config import Count, Section, define_setting
from ...common.data.frames import Pixels
from .options import validate_options

SIDE, CUE_SIDE, SQUARE_SIDE = 36, 3, 6
CUE_COLOURS = (((255, 0, 0), (0, 255, 0)), ((255, 255, 0), (255, 0, 255)))  # two cues, each in one of two colours


class ClutterOptions(Section):
    length: Count = define_setting(16, "Steps before the decision.", ge=2, le=10_000)
    things: Count = define_setting(4, "Moving squares.", ge=0, le=32)


class Clutter(gym.Env):
    """Each cue appears for one step. At the white border, the action that encodes both cue colours has reward 1."""

    def __init__(self, options: ClutterOptions) -> None:
        self._options = options
        self.observation_space = gym.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
        self.action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Pixels, dict]:
        super().reset(seed=seed)
        sample_integers, square_count = self.np_random.integers, self._options.things
        self._correct_action, self._time = int(sample_integers(4)), 0
        cue_steps = self.np_random.choice(self._options.length, 2, replace=False).tolist()
        self._cue_colours_by_step = dict(
            zip(
                cue_steps,
                (CUE_COLOURS[0][self._correct_action % 2], CUE_COLOURS[1][self._correct_action // 2]),
                strict=True,
            )
        )
        self._start_positions, self._velocities = (
            sample_integers(SIDE, size=(square_count, 2)),
            sample_integers(-3, 4, (square_count, 2)),
        )
        self._colours = sample_integers((0, 0, 64), (160, 160, 256), (square_count, 3))
        return self._render_frame(), {}

    def _render_frame(self) -> Pixels:
        frame, max_position = np.zeros((SIDE, SIDE, 3), np.uint8), SIDE - SQUARE_SIDE
        # The squares reflect off the edges.
        positions = np.abs((self._start_positions + self._time * self._velocities) % (2 * max_position) - max_position)
        for (row, column), colour in zip(positions.tolist(), self._colours, strict=True):
            frame[row : row + SQUARE_SIDE, column : column + SQUARE_SIDE] = colour
        if self._time in self._cue_colours_by_step:
            row, column = self.np_random.integers(SIDE - CUE_SIDE + 1, size=2)
            frame[row : row + CUE_SIDE, column : column + CUE_SIDE] = self._cue_colours_by_step[self._time]
        if self._time >= self._options.length:
            frame[[0, -1]] = frame[:, [0, -1]] = 255
        return frame

    def step(self, action: int) -> tuple[Pixels, float, bool, bool, dict]:
        self._time += 1
        if self._time <= self._options.length:
            return self._render_frame(), 0.0, False, False, {}
        success = bool(action == self._correct_action)
        return self._render_frame(), float(success), True, False, {"is_success": success}


def make_clutter(options: dict[str, Any]) -> gym.Env:
    return Clutter(validate_options(ClutterOptions, options))
