"""Measuring an episode's score below the wrappers, which may change its rewards, `info` and termination."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv, VectorWrapper

from ...common.data.observations import convert_reward
from ...common.errors import InputError

Scores = tuple[float, float]  # success and completed share; NaN if not reported
NO_SCORES = (math.nan, math.nan)
Totals = tuple[int, float, Scores]  # of an episode: its step count, return and scores


def iterate_layers(env: gym.Env | VectorEnv) -> Iterator[Any]:
    """Yield `env` and every layer that it wraps, outermost first."""
    yield env
    while isinstance(env, gym.Wrapper | VectorWrapper):
        yield (env := env.env)


def find_task_layer(env: gym.Env | VectorEnv) -> Any:
    """Return the outermost wrapper with `defines_task = True`, or else the innermost environment."""
    layers = list(iterate_layers(env))
    return next((layer for layer in layers if getattr(type(layer), "defines_task", False)), layers[-1])


def update_scores(scores: Scores, info: dict[str, Any]) -> Scores:
    """Update `scores` from `info`. An entry that is missing, None or NaN keeps its previous value."""
    success, completed_share = info.get("is_success", info.get("success")), info.get("completed_share")
    if completed_share is not None and (completed_share < 0 or completed_share > 1):
        raise InputError(f"The environment reported completed_share = {completed_share}. It must lie between 0 and 1.")
    return (
        scores[0] if success is None or success != success else float(bool(success)),
        scores[1] if completed_share is None or completed_share != completed_share else float(completed_share),
    )


class ScoreMeter:
    """Replaces `step` and `reset` on the task layer's object, and records what they return.

    A wrapper inserted there would hide that object's attributes from the wrapper above, which may read them directly.
    """

    def __init__(self) -> None:
        self._is_in_call = False  # an environment may call its own `step` or `reset`
        self._is_resetting = False
        self._totals_at_reset: Totals | None = None
        self.last_reward, self.terminated, self.truncated = 0.0, False, False  # of the last step
        self.clear_totals()

    @staticmethod
    def attach(env: gym.Env) -> "ScoreMeter":
        """Return the meter of `env`'s task layer, creating it on first use."""
        layer = find_task_layer(env)
        if "_vsmm_meter" not in vars(layer):
            meter = ScoreMeter()
            step, reset = partial(meter._step, layer.step), partial(meter._reset, layer.reset)
            vars(layer).update(step=step, reset=reset, _vsmm_meter=meter)
        return vars(layer)["_vsmm_meter"]

    def clear_totals(self) -> None:
        self.step_count, self.total_reward, self.scores = 0, 0.0, NO_SCORES

    @property
    def is_over(self) -> bool:
        return self.terminated or self.truncated

    @property
    def totals(self) -> Totals:
        return self.step_count, self.total_reward, self.scores

    def reset_wrappers(self, env: gym.Env, seed: int | None) -> tuple[Any, Totals | None]:
        """Call `reset` on `env`, the outermost layer. Returns its result, and the totals of the episode that it ended.

        The totals are None if the call never reached the task.
        """
        self._totals_at_reset, self._is_resetting = None, True
        try:
            return env.reset(seed=seed), self._totals_at_reset
        finally:
            self._is_resetting = False

    def _step(self, step: Callable, /, *arguments: Any, **keywords: Any) -> Any:
        if self._is_in_call:
            return step(*arguments, **keywords)
        self._is_in_call = True
        try:
            result = step(*arguments, **keywords)
        finally:
            self._is_in_call = False
        if len(result) == 5:  # a wrapper may translate the old Gym API
            _, reward, terminated, truncated, info = result
            self.terminated, self.truncated = bool(terminated), bool(truncated)
            self.last_reward = convert_reward(reward)
            self.total_reward += self.last_reward
            self.step_count += 1
            if info:
                self.scores = update_scores(self.scores, info)
        return result

    def _reset(self, reset: Callable, /, *arguments: Any, **keywords: Any) -> Any:
        was_in_call, self._is_in_call = self._is_in_call, True
        try:
            return reset(*arguments, **keywords)
        finally:
            self._is_in_call = was_in_call
            # A reset during a wrapper's `step` merges several task episodes into one agent episode.
            if self._is_resetting:
                self._totals_at_reset = self._totals_at_reset or self.totals
                self.clear_totals()
