"""Wrappers that render MiniGrid's egocentric view as pixels and report success."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from minigrid.core.constants import IDX_TO_COLOR, IDX_TO_OBJECT
from minigrid.core.grid import Grid
from minigrid.minigrid_env import MiniGridEnv

from ...common.data.frames import Pixels
from ..stepping.meter import ScoreMeter

SIDE = 84
MAX_CACHED_FRAMES = 2048

# MiniGrid renders the view from the same cells that it encodes, so the encoding determines the pixels.
_frame_cache: dict[tuple[int, bytes], Pixels] = {}


def make_frame_space(view_size: int, side: int = SIDE) -> gym.spaces.Box:
    side -= side % view_size
    return gym.spaces.Box(0, 255, (side, side, 3), np.uint8)


def render_view_frame(env: MiniGridEnv, symbolic_view: np.ndarray, side: int = SIDE) -> Pixels:
    """Render `symbolic_view`, which may differ from `env`'s current view if a wrapper modified it."""
    key = side, symbolic_view.tobytes()
    if key not in _frame_cache:
        if len(_frame_cache) >= MAX_CACHED_FRAMES:
            _frame_cache.clear()
        _frame_cache[key] = _render_view(env, symbolic_view, tile_size=side // env.agent_view_size)
        _frame_cache[key].setflags(write=False)
    return _frame_cache[key]


def _render_view(env: MiniGridEnv, symbolic_view: np.ndarray, tile_size: int) -> Pixels:
    grid, visibility = env.gen_obs_grid()
    if np.array_equal(grid.encode(visibility), symbolic_view):  # decoding may lose custom objects
        return env.get_pov_render(tile_size=tile_size)
    is_valid = np.isin(symbolic_view[..., 0], list(IDX_TO_OBJECT)) & np.isin(symbolic_view[..., 1], list(IDX_TO_COLOR))
    grid, visibility = Grid.decode(symbolic_view * is_valid[..., None])  # an invalid cell is drawn as unseen
    return grid.render(tile_size, (grid.width // 2, grid.height - 1), agent_dir=3, highlight_mask=visibility)


class MiniGridFrames(gym.Wrapper):
    """Replaces the `image` entry of MiniGrid's Dict observation with pixels."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        assert isinstance(env.unwrapped, MiniGridEnv) and isinstance(env.observation_space, gym.spaces.Dict)
        self._grid_env = env.unwrapped
        self.observation_space = gym.spaces.Dict(
            env.observation_space.spaces | {"image": make_frame_space(self._grid_env.agent_view_size)}
        )

    def _render_observation(self, observation: dict[str, Any]) -> dict[str, Any]:
        return observation | {"image": render_view_frame(self._grid_env, observation["image"])}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict, dict]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._render_observation(observation), info

    def step(self, action: int) -> tuple[dict, SupportsFloat, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._render_observation(observation), reward, terminated, truncated, info


class MiniGridSuccess(gym.Wrapper):
    """Reports `is_success` for an episode that MiniGrid terminates with a positive reward, whatever wrappers add."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._meter = ScoreMeter.attach(env)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        meter = self._meter
        if meter.is_over:
            info = info | {"is_success": meter.terminated and meter.last_reward > 0}
        elif (terminated or truncated) and "success" not in info:
            info = {"is_success": False} | info
        return observation, reward, terminated, truncated, info
