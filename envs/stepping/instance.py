"""One environment of a pool, and its episode score.

A task episode lasts from one reset of the task layer to the next. A wrapper may split it into several agent episodes,
as at each lost life on Atari. Memory and discounting restart with each agent episode; the score accumulates.
"""

import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from ...common.config import TaskSection
from ...common.data.masks import MASK_KEY
from ...common.data.observations import convert_reward
from ...common.data.segment import MAX_REWARD
from ...common.randomness import seed_globals
from ..adapters.stock_wrappers import separate_video_directories
from ..tasks import make_env
from .calls import make_old_api_error
from .meter import NO_SCORES, ScoreMeter, Totals, find_task_layer, iterate_layers, update_scores
from .pool import EpisodeScore, make_reward_error


class Instance:
    def __init__(self, task: TaskSection, seed: int) -> None:
        seed_globals(seed)
        self.seed = seed
        self.env = env = make_env(task.name, task.options, task.wrappers)
        separate_video_directories(env, seed)
        method = env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None
        self._mask_method: Callable[[], Any] | None = method if callable(method) else None
        space = env.observation_space
        self.has_masks = bool(self._mask_method) or (isinstance(space, gym.spaces.Dict) and MASK_KEY in space.spaces)
        layers = list(iterate_layers(env))
        wrappers = layers[: layers.index(find_task_layer(env))]
        self._has_time_limit = any(isinstance(wrapper, gym.wrappers.TimeLimit) for wrapper in wrappers)
        self._meter = ScoreMeter.attach(env) if wrappers else ScoreMeter()  # a detached meter stays empty
        self._is_stateful = bool(task.stateful)
        self.length, self._wrapped_return, self._wrapped_scores = 0, 0.0, NO_SCORES
        self._pending_reset_result: tuple[Any, Any] | None = None  # set if `finish_episode` had to reset

    def reset(self, seed: int | None) -> tuple[Any, Any]:
        """Returns the observation and `info`."""
        reset_result, self._pending_reset_result = self._pending_reset_result, None
        return reset_result if reset_result and (seed is None or self._is_stateful) else self._reset_wrappers(seed)[0]

    def _reset_wrappers(self, seed: int | None) -> tuple[tuple[Any, Any], Totals | None]:
        if seed is not None:
            seed_globals(seed)
        result, totals = self._meter.reset_wrappers(self.env, seed)
        if not isinstance(result, tuple | list):
            raise make_old_api_error("reset returned one value")
        observation, info = result
        if not isinstance(info, dict | None):
            raise make_old_api_error("reset returned no info")
        return (observation, info), totals

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        """As Gymnasium's, but never both `terminated` and `truncated`."""
        observation, raw_reward, terminated, truncated, info = self.env.step(action)
        if not abs(reward := convert_reward(raw_reward)) <= MAX_REWARD:
            raise make_reward_error(raw_reward)
        self.length += 1
        self._wrapped_return += reward
        if info:
            self._wrapped_scores = update_scores(self._wrapped_scores, info)
        if terminated and truncated:
            # Both flags mean truncation, unless the task terminates on the step at which a TimeLimit expires.
            terminated = self._has_time_limit and self._meter.terminated and not self._meter.truncated
            truncated = not terminated
        return observation, reward, bool(terminated), bool(truncated), info

    def get_mask(self, info: dict[str, Any] | None) -> Any:
        """Return the mask from `action_masks()`, else from `info`, else None."""
        return self._mask_method() if self._mask_method else info.get(MASK_KEY) if info else None

    def get_score(self, totals: Totals | None = None) -> EpisodeScore:
        """Return the episode's score so far. Values that the task layer omits fall back to the wrappers'."""
        step_count, task_return, task_scores = totals or self._meter.totals
        if not (step_count and abs(task_return) < 1e100):  # such as a reward vector that a wrapper scalarises
            task_return = self._wrapped_return
        pairs = zip(task_scores, self._wrapped_scores, strict=True)
        success, completed_share = (
            wrapped_score if math.isnan(task_score) else task_score for task_score, wrapped_score in pairs
        )
        return EpisodeScore(task_return, self.length, success, completed_share, self._wrapped_return)

    def finish_episode(self, terminated: bool) -> EpisodeScore:
        """Call at the end of an agent episode. The result has length 0 if the task episode continues."""
        totals = None
        if terminated and self._meter.step_count and not self._meter.is_over:
            # A wrapper ended the episode. Only a reset shows whether that wrapper restarts the task.
            self._pending_reset_result, totals = self._reset_wrappers(None)
            if totals is None:
                return EpisodeScore()
        score = self.get_score(totals)
        if totals is None:
            self._meter.clear_totals()
        self.length, self._wrapped_return, self._wrapped_scores = 0, 0.0, NO_SCORES
        return score
