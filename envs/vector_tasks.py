"""Creation of any task that has a batched form, as a Gymnasium `VectorEnv`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from ..common.errors import InputError
from .adapters import by_id, envpool_tasks
from .adapters.configured_wrappers import apply_wrappers
from .adapters.stock_wrappers import adapt_vector_wrappers
from .tasks import FUNCTION_PREFIX, TASKS, get_env_function


def _has_spec(name: str) -> bool:
    return not (name in TASKS or name.startswith(FUNCTION_PREFIX) or by_id.find_memory_gym_id(name))


def has_only_vector_form(name: str) -> bool:
    if name.startswith(envpool_tasks.PREFIX):
        return True
    with suppress(Exception):  # the probe reports the error
        return _has_spec(name) and by_id.resolve_spec(name, ()).entry_point is None
    return False


def _find_factory(name: str, options: dict[str, Any], seed: int) -> Callable[..., Any]:
    """The result takes the number of environments, and the task's options as keywords."""
    if name.startswith(FUNCTION_PREFIX):
        return get_env_function(name)
    if name.startswith(envpool_tasks.PREFIX):
        return partial(envpool_tasks.make_envpool, name, seed)
    if _has_spec(name) and (spec := by_id.resolve_spec(name, TASKS)).vector_entry_point:
        if spec.namespace != "ALE":
            return partial(gym.make_vec, spec)
        by_id.require_whole_scores(options)
        return partial(gym.make_vec, spec, reward_clipping=False)  # which is on by default
    raise InputError(f"The task {name} has no vector entry point. Omit --vector, or set task.vector = false.")


def make_vector_env(
    name: str, env_count: int, options: dict[str, Any] | None = None, wrappers: Sequence[str] = (), seed: int = 0
) -> VectorEnv:
    """`seed` is that of the first reset, which EnvPool needs in advance."""
    factory, options = _find_factory(name, options or {}, seed), options or {}
    if "num_envs" in options:
        raise InputError("The option num_envs is set by the run. Use batch.envs and batch.segments instead.")
    with by_id.convert_creation_errors(name, options):
        env = factory(env_count, **options)
    if not isinstance(env, VectorEnv):
        raise InputError(f"The task {name} created {env!r:.80}, and must create a gymnasium.vector.VectorEnv.")
    if env.num_envs != env_count:
        env.close()
        raise InputError(f"The task {name} was asked for {env_count} environments, and created {env.num_envs}.")
    return adapt_vector_wrappers(apply_wrappers(envpool_tasks.make_seedable(env), wrappers))
