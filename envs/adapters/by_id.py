"""Any Gymnasium environment by its id, `module:Id` included."""

import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from ...common.errors import InputError, make_unknown_name_error
from ...common.plugins import LOCAL_DEFINITIONS, load_module
from ..builtin import mortar_grid
from ..stepping.calls import make_old_api_error
from . import memory_gym_tasks
from .configured_wrappers import apply_wrappers

# Packages that register their ids on import: id prefix -> (module to import, distribution name).
PACKAGES = {
    "ale/": ("ale_py", "ale-py"),
    "popgym-": ("popgym", "popgym"),
    "vizdoom": ("vizdoom.gymnasium_wrapper", "vizdoom"),
    "vsmm/": ("vsmm.envs.capabilities", "vsmm"),
}


def find_memory_gym_id(name: str) -> str | None:
    """Return the full Memory Gym id for `name`, whose module and version are optional, or None."""
    module, _, env_id = name.rpartition(":")
    full_id = env_id.removesuffix("-v0") + "-v0"
    return full_id if module in ("", "memory_gym") and full_id in memory_gym_tasks.IDS else None


def make_env_by_id(name: str, options: dict[str, Any], wrappers: Sequence[str], other_names: Iterable[str]) -> gym.Env:
    if memory_gym_id := find_memory_gym_id(name):
        if memory_gym_id == mortar_grid.ID:
            return apply_wrappers(mortar_grid.MortarGrid(options), wrappers)
        return apply_wrappers(memory_gym_tasks.MemoryGymTask(memory_gym_id, options), wrappers)

    from minigrid.minigrid_env import MiniGridEnv  # the import registers MiniGrid's ids

    from .minigrid_frames import MiniGridFrames, MiniGridSuccess

    spec = resolve_spec(name, other_names)
    if spec.entry_point is None:
        raise InputError(f"The task {name} has only a vector entry point, so it needs task.vector = true.")
    with convert_creation_errors(name, options):
        env = gym.make(spec, **{"disable_env_checker": True} | options)
    env = apply_wrappers(env, wrappers)
    if not isinstance(env.unwrapped, MiniGridEnv):
        return env
    space = env.observation_space  # a wrapper or a subclass may already return pixels
    is_native_dict = space is env.unwrapped.observation_space and isinstance(space, gym.spaces.Dict)
    return MiniGridSuccess(MiniGridFrames(env) if is_native_dict else env)


@contextmanager
def convert_creation_errors(name: str, options: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except gym.error.DependencyNotInstalled as error:
        raise InputError(f"The task {name} is missing a dependency: {error}") from None
    except (TypeError, ValueError, AssertionError) as error:
        if not options:
            raise
        reason = str(error).partition(" was raised from the environment creator")[0]
        raise InputError(f"The task {name} refuses the options {options}: {reason or repr(error)}") from None


def require_whole_scores(options: dict[str, Any]) -> None:
    """The batched emulators of EnvPool and ALE apply these options below the layer at which a score is measured."""
    if options.get("episodic_life"):
        raise InputError("The option episodic_life would report one life as a whole game. Leave it out.")
    for name in filter(options.get, ("reward_clip", "reward_clipping")):
        raise InputError(f"The option {name} would change the reported return. Use --wrapper 'ClipReward(-1, 1)'.")


def require_package(name: str, module: str, package: str) -> None:
    if not find_spec(module):
        raise InputError(f"The task {name} needs a package: {shlex.quote(sys.executable)} -m pip install {package}")


def find_registered_spec(name: str) -> EnvSpec | None:
    """Return the spec of an id without a module. Other processes cannot resolve one that this program registered."""
    module, _, env_id = name.rpartition(":")
    return _find_in_registry(env_id) if module in ("", "__main__") else None


def is_from_known_package(spec: EnvSpec) -> bool:
    """Return whether the entry point is in a package whose ids every process can resolve."""
    origin = spec.entry_point if isinstance(spec.entry_point, str) else getattr(spec.entry_point, "__module__", "")
    known_packages = (
        "gymnasium",
        "minigrid",
        "memory_gym",
        *(module.partition(".")[0] for module, _ in PACKAGES.values()),
    )
    return origin.replace(":", ".").partition(".")[0] in known_packages


def resolve_spec(name: str, other_names: Iterable[str]) -> EnvSpec:
    if name in LOCAL_DEFINITIONS:
        return LOCAL_DEFINITIONS[name]
    module, _, env_id = name.rpartition(":")
    loaded_module = load_module(module) if module else None
    if spec := _find_in_registry(env_id):
        return spec
    if "gym" in sys.modules and getattr(loaded_module, "gym", None) is sys.modules["gym"]:
        raise make_old_api_error(f"{module} imports gym, and has not registered {env_id} with gymnasium")
    for prefix, (registering_module, package) in PACKAGES.items():
        if env_id.lower().startswith(prefix):
            require_package(env_id, registering_module.partition(".")[0], package)
    # An id without a known prefix, such as PongNoFrameskip-v4, may come from any installed package.
    for prefix in sorted(PACKAGES, key=lambda prefix: not env_id.lower().startswith(prefix)):
        registering_module = PACKAGES[prefix][0]
        if find_spec(registering_module.partition(".")[0]):
            load_module(registering_module)
            if spec := _find_in_registry(env_id):
                return spec
    error = make_unknown_name_error("task", env_id, [*other_names, *memory_gym_tasks.IDS, *gym.registry])
    raise error if module else InputError(f"{error} For an id that a module registers, write MODULE:{env_id}.")


def _find_in_registry(env_id: str) -> EnvSpec | None:
    try:
        namespace, name, version = parse_env_id(env_id)
    except gym.error.Error:
        return None
    resolved_version = find_highest_version(namespace, name) if version is None else version
    return gym.registry.get(env_id) or gym.registry.get(get_env_id(namespace, name, resolved_version))
