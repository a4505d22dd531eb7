"""The Gymnasium wrappers of `task.wrappers`: `module:Name`, or `module:Name(arguments)` with Python's literals."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv, VectorWrapper

from ...common.config.plugin_spec import PluginSpec
from ...common.errors import InputError
from ...common.plugins import load_class


def apply_wrappers[Env: (gym.Env, VectorEnv)](env: Env, wrappers: Sequence[str]) -> Env:
    """Apply `wrappers`, innermost first. Closes the environment if a wrapper cannot be constructed."""
    try:
        for spec_text in wrappers:
            env = _apply_wrapper(spec_text, env)
    except BaseException:
        env.close()
        raise
    return env


def _apply_wrapper(spec_text: str, env: Any) -> Any:
    spec = PluginSpec.parse(spec_text, "wrapper")
    module, base, kind = (
        ("gymnasium.wrappers.vector", VectorWrapper, "wrapper of a VectorEnv")
        if isinstance(env, VectorEnv)
        else ("gymnasium.wrappers", gym.Wrapper, "wrapper")
    )
    wrapper_type: Any = load_class(spec.name if spec.is_user_defined else f"{module}:{spec.name}", base, kind)
    try:
        return wrapper_type(env, *spec.arguments, **spec.keywords)
    except (TypeError, ValueError, AssertionError, gym.error.Error) as error:
        raise InputError(
            f"The wrapper {spec_text} refuses this task or its arguments: {error or repr(error)}"
        ) from None
