"""The registry of built-in tasks, and creation of any task by name."""

import os
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import gymnasium as gym

from ..common.config import TaskSection
from ..common.errors import InputError
from ..common.plugins import LOCAL_DEFINITIONS
from .adapters import by_id
from .adapters.configured_wrappers import apply_wrappers
from .adapters.stock_wrappers import adapt_stock_wrappers
from .adapters.vizdoom_directory import adapt_vizdoom
from .builtin import clutter, distractor, mortar_grid

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # pygame's banner would corrupt --json output

FUNCTION_PREFIX = "function "  # prefix of the name of a task that was passed as a function

MORTAR = {
    "arena_size": 3,
    "command_count": [3],
    "command_show_duration": [1],
    "command_show_delay": [0],
    "explosion_duration": [1],
    "explosion_delay": [3],
    "reward_command_success": 1 / 3,
}


def _make_maze(options: dict[str, Any]) -> gym.Env:
    return import_module(".builtin.memory_maze", __package__).make_maze(options)  # MiniGrid is slow to import


# Each task's factory and default options.
TASKS: dict[str, tuple[Callable[[dict[str, Any]], gym.Env], dict[str, Any]]] = {
    "memory": (_make_maze, {"size": 11, "view": 3, "start": "cue", "random_length": False}),
    "noisy": (_make_maze, {"size": 11, "view": 3, "start": "cue", "random_length": False, "noise": 8}),
    "distractor": (distractor.make_distractor, {}),
    "clutter": (clutter.make_clutter, {}),
    "mortar": (mortar_grid.MortarGrid, MORTAR),
}


def is_unwrapped_builtin(task: TaskSection) -> bool:
    """Such a task is known to be cheap and to keep no state between episodes, so neither needs measuring."""
    return all(part.name in TASKS and not part.wrappers for part in task.list_tasks())


def get_env_function(name: str) -> Callable:
    if name not in LOCAL_DEFINITIONS:
        raise InputError(
            "This run's environment was given as a Python function, which a run cannot store. Give it again, as in "
            "resume(RUN, env=make) or evaluate(RUN, env=make). Commands need a task named as module:Id."
        )
    return LOCAL_DEFINITIONS[name]


def select_env_function(env: Callable | None, vector_env: Callable | None) -> Any:
    if env is not None and vector_env is not None:
        raise InputError("Pass either env or vector_env, and not both.")
    return vector_env if env is None else env


def _make_env_from_function(name: str, options: dict[str, Any]) -> gym.Env:
    if isinstance(env := get_env_function(name)(**options), gym.vector.VectorEnv):
        raise InputError("The function given as env returned a VectorEnv. Pass it as vector_env=lambda env_count: ...")
    if not isinstance(env, gym.Env):
        raise InputError(f"The function given as env returned {env!r:.80}, and must return a gymnasium.Env.")
    return env


def register_env_function(name: str, env_factory: Callable[..., gym.Env] | None) -> None:
    """Register `env_factory`, unless it is None, as the factory of the task `name`."""
    if env_factory is not None:
        if not name.startswith(FUNCTION_PREFIX):
            raise InputError(f"This run's task is {name}, and not a function. Omit the env argument.")
        LOCAL_DEFINITIONS[name] = env_factory


def make_env(name: str, options: dict[str, Any] | None = None, wrappers: Sequence[str] = ()) -> gym.Env:
    """The task `name` as a Gymnasium environment."""
    if name.startswith(FUNCTION_PREFIX):
        env = apply_wrappers(_make_env_from_function(name, options or {}), wrappers)
    elif name in TASKS:
        env_factory, defaults = TASKS[name]
        env = apply_wrappers(env_factory(defaults | (options or {})), wrappers)
    else:
        env = by_id.make_env_by_id(name, options or {}, wrappers, other_names=TASKS)
    return adapt_vizdoom(adapt_stock_wrappers(env))
