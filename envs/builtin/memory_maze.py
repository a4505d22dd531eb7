"""The `memory` task: MiniGrid's Memory maze, seen as pixels."""

from typing import Any, Literal, SupportsFloat

import gymnasium as gym
import numpy as np
from minigrid.envs.memory import MemoryEnv

from ...common.config import Count, Section, define_setting
from ...common.data.frames import Pixels
from ...common.errors import InputError
from ..adapters.minigrid_frames import SIDE, make_frame_space, render_view_frame
from .options import validate_options

MAX_CACHED_FRAMES, MAX_CACHED_CELLS = 100_000, 5_000_000

# The maze is static, so environments can share it, and its layout and the agent's pose determine the frame.
_frame_cache: dict[tuple, Pixels] = {}
_maze_cache: dict[tuple, tuple[Any, Any, Any]] = {}


class MazeOptions(Section):
    size: Count = define_setting(11, "Width and height of the maze; odd.", ge=7, le=1001)
    view: Count = define_setting(3, "Cells along a side of the agent's view; odd.", ge=3, le=21)
    pixels: Count = define_setting(SIDE, "Width and height of a frame, rounded down to whole cells.", ge=21, le=256)
    start: Literal["cue", "random"] = define_setting(
        "cue", "Beside the cue, or anywhere in the corridor as in MiniGrid."
    )
    random_length: bool = define_setting(False, "Draw the corridor's length anew in each episode.")
    noise: Count = define_setting(
        0, "Add uniform noise of up to this many grey levels, up or down, to each pixel.", ge=0, le=127
    )


class Maze(MemoryEnv):
    """MiniGrid's dynamics and rendering, restricted to the three movement actions."""

    def __init__(self, options: MazeOptions) -> None:
        super().__init__(size=options.size, random_length=options.random_length, agent_view_size=options.view)
        self._options = options
        self.action_space = gym.spaces.Discrete(3)
        self.observation_space = make_frame_space(options.view, options.pixels)

    def _gen_grid(self, width: int, height: int) -> None:
        """Consume the same random numbers as MiniGrid, and call its generator only for an uncached layout."""
        rng_state, sample_integer = self.np_random.bit_generator.state, self.np_random.integers
        corridor_end = int(sample_integer(4, width - 2)) if self.random_length else width - 3
        start_x = int(sample_integer(1, corridor_end + 1))
        self._layout = (width, self.agent_view_size, corridor_end, int(sample_integer(2)), int(sample_integer(2)))
        if self._layout not in _maze_cache:
            if len(_maze_cache) * width * height >= MAX_CACHED_CELLS:
                _maze_cache.clear()
            self.np_random.bit_generator.state = rng_state
            super()._gen_grid(width, height)
            _maze_cache[self._layout] = self.grid, self.success_pos, self.failure_pos
        self.grid, self.success_pos, self.failure_pos = _maze_cache[self._layout]
        self.agent_pos, self.agent_dir = (1 if self._options.start == "cue" else start_x, height // 2), 0

    @property
    def front_pos(self) -> Any:
        """Equivalent to MiniGrid's, in Python integers: NumPy arithmetic on two numbers would dominate a step."""
        x, y = self.agent_pos
        step_x, step_y = ((1, 0), (0, 1), (-1, 0), (0, -1))[self.agent_dir]
        return x + step_x, y + step_y

    def gen_obs(self) -> Any:
        key = (self._layout, self._options.pixels, *self.agent_pos, self.agent_dir)
        frame = _frame_cache.get(key)
        if frame is None:
            if len(_frame_cache) >= MAX_CACHED_FRAMES:
                _frame_cache.clear()
            frame = _frame_cache[key] = render_view_frame(self, super().gen_obs()["image"], self._options.pixels)
        return frame

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        frame, reward, terminated, truncated, info = super().step(action)
        if terminated or truncated:
            info["is_success"] = float(reward) > 0
        return frame, reward, terminated, truncated, info


class SensorNoise(gym.ObservationWrapper):
    def __init__(self, env: gym.Env, amplitude: int) -> None:
        super().__init__(env)
        self._amplitude = amplitude

    def observation(self, observation: Pixels) -> Pixels:
        # Raw bytes scaled to the range are several times faster than Generator.integers.
        words = self.np_random.bit_generator.random_raw(observation.size // 8 + 1)
        noise = words.view(np.uint8)[: observation.size].astype(np.uint16) * (2 * self._amplitude + 1) >> 8
        noisy = noise.view(np.int16).reshape(observation.shape) + observation - self._amplitude
        return noisy.clip(np.int16(0), np.int16(255)).astype(np.uint8)


def make_maze(options: dict[str, Any]) -> gym.Env:
    maze_options = validate_options(MazeOptions, options)
    for name, value in (("size", maze_options.size), ("view", maze_options.view)):
        if value % 2 == 0:
            raise InputError(f"{name} = {value}: MiniGrid needs an odd number. Try {value + 1}.")
    return SensorNoise(Maze(maze_options), maze_options.noise) if maze_options.noise else Maze(maze_options)
