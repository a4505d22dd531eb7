"""Environments and classes defined only in the calling process, as in a notebook, and their transfer to children."""

import base64
import pickle
import re
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from ..common.config import Config
from ..common.config.plugin_spec import PluginSpec
from ..common.errors import InputError
from ..common.plugins import LOCAL_DEFINITIONS, load_class
from ..envs.adapters.by_id import find_registered_spec, is_from_known_package
from ..envs.tasks import FUNCTION_PREFIX, TASKS

MAIN_PREFIX = "__main__:"


def register_local_env(env_factory: Callable[..., gym.Env]) -> str:
    """Register `env_factory` in this process under a new task name, and return that name."""
    if not callable(env_factory):
        raise InputError(
            f"env must be a function that makes an environment, such as `lambda: MyEnv()`, not {env_factory!r}."
        )
    label = re.sub(r"\W", "", getattr(env_factory, "__name__", "")) or "function"
    LOCAL_DEFINITIONS[name := f"{FUNCTION_PREFIX}{label}-{uuid.uuid4().hex[:8]}"] = env_factory
    return name


def collect_definitions(config: Config) -> dict[str, Any]:
    """Return the definitions that a child process could not resolve from the names in `config`."""
    tasks = config.task.list_tasks()
    wrappers = [PluginSpec.parse(text, "wrapper") for task in tasks for text in task.wrappers]
    class_names = [spec.name for spec in (*config.plugins, *wrappers)]
    definitions: dict[str, Any] = {
        name: load_class(name, object, "class") for name in class_names if name.startswith(MAIN_PREFIX)
    }
    for task in (task.name for task in tasks):
        if task in LOCAL_DEFINITIONS:
            definitions[task] = LOCAL_DEFINITIONS[task]
        elif task not in TASKS and (spec := find_registered_spec(task)):
            local_entry_points: dict[str, Any] = {
                name: load_env_creator(entry_point)
                for name in ("entry_point", "vector_entry_point")
                if isinstance(entry_point := getattr(spec, name), str) and entry_point.startswith(MAIN_PREFIX)
            }
            definitions[task] = replace(spec, **local_entry_points)
    return definitions


def require_importable(config: Config, consumer: str) -> None:
    for name, definition in collect_definitions(config).items():
        if not (isinstance(definition, EnvSpec) and is_from_known_package(definition)):
            raise InputError(
                f"{consumer} cannot create {name}, which is defined only in this process. "
                "Put it in a module, and name it as module:Name."
            )


def serialise_definitions(config: Config) -> str:
    """Pickle the definitions for a child, which reads them from a pipe that only the parent writes to."""
    definitions = collect_definitions(config)
    try:
        return base64.b64encode(cloudpickle.dumps(definitions)).decode() if definitions else ""
    except (pickle.PicklingError, TypeError, ValueError) as error:
        raise InputError(
            f"{', '.join(definitions)} cannot be serialised for the run's processes: {error}. "
            "Put it in a module, or train with Placement(serial=True)."
        ) from None
