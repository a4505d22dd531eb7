"""Adjustments for the Gymnasium wrappers that would otherwise give incorrect results in a run."""

import tempfile
from typing import Any, SupportsFloat

import gymnasium as gym
from gymnasium.vector import VectorEnv

from ..stepping.meter import iterate_layers


def adapt_stock_wrappers(env: gym.Env) -> gym.Env:
    outer: Any = None
    for layer in list(iterate_layers(env)):
        if isinstance(layer, gym.wrappers.ClipAction):  # it declares infinite bounds, which hide the actions' scale
            layer.action_space = layer.env.action_space
        elif isinstance(layer, gym.wrappers.AtariPreprocessing) and layer.terminal_on_life_loss:
            if outer is None:
                env = ContinueAfterLostLife(layer)
            else:
                outer.env = ContinueAfterLostLife(layer)
        outer = layer
    return env


def adapt_vector_wrappers(env: VectorEnv) -> VectorEnv:
    for layer in iterate_layers(env):
        if isinstance(layer, gym.wrappers.vector.ClipAction):
            layer.single_action_space, layer.action_space = layer.env.single_action_space, layer.env.action_space
    return env


def separate_video_directories(env: gym.Env | VectorEnv, seed: int) -> None:
    """Each RecordVideo numbers its files from 0, so instances that share a directory would overwrite each other's."""
    for layer in iterate_layers(env):
        if isinstance(layer, gym.wrappers.RecordVideo | gym.wrappers.vector.RecordVideo):
            layer.video_folder = tempfile.mkdtemp(prefix=f"seed-{seed}-", dir=layer.video_folder)


class ContinueAfterLostLife(gym.Wrapper):
    """With `terminal_on_life_loss`, AtariPreprocessing restarts the game at each `reset`, so only one life is played.

    After a lost life, `reset` without a seed returns the last observation and leaves the game running.
    """

    def __init__(self, env: gym.wrappers.AtariPreprocessing) -> None:
        super().__init__(env)
        self._ale, self._continuation = env.ale, None

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        has_lost_life = terminated and not truncated and not self._ale.game_over()
        self._continuation = (observation, dict(info)) if has_lost_life else None
        return observation, reward, terminated, truncated, info

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        continuation, self._continuation = self._continuation, None
        return continuation if continuation and seed is None else self.env.reset(seed=seed, options=options)
