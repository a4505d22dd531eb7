"""Memory Gym's environments, with persistent options and corrected success and truncation flags."""

import os
import shlex
import sys
from importlib import import_module, metadata
from typing import Any, SupportsFloat

import gymnasium as gym

from ...common.errors import InputError, make_unknown_name_error

VERSION = "1.0.2"
IDS = (
    "Endless-MortarMayhem-v0",
    "Endless-MysteryPath-v0",
    "Endless-SearingSpotlights-v0",
    "MortarMayhem-Grid-v0",
    "MortarMayhem-v0",
    "MortarMayhemB-Grid-v0",
    "MortarMayhemB-v0",
    "MysteryPath-Grid-v0",
    "MysteryPath-v0",
    "SearingSpotlights-v0",
)


def import_memory_gym() -> None:
    try:
        installed_version = metadata.version("memory-gym")
    except metadata.PackageNotFoundError:
        installed_version = None
    if installed_version != VERSION:
        raise InputError(
            f"This task needs memory-gym {VERSION}, whose requirements conflict with MiniGrid's. Install it with: "
            f"{shlex.quote(sys.executable)} -m pip install --no-deps memory-gym=={VERSION}"
        )
    # Memory Gym calls pygame.init(), after which SDL intercepts SIGTERM and warns about a missing audio device.
    os.environ.update(SDL_NO_SIGNAL_HANDLERS="1", SDL_AUDIODRIVER="dummy")
    import_module("memory_gym")


class MemoryGymTask(gym.Wrapper):
    defines_task = True

    def __init__(self, env_id: str, options: dict[str, Any]) -> None:
        import_memory_gym()
        super().__init__(gym.make(env_id, disable_env_checker=True))
        self.game: Any = self.env.unwrapped
        self._id = env_id
        self.options = _validate_options(options, self.game)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        # Memory Gym reverts to its defaults on every reset without options.
        return self.env.reset(seed=seed, options=self.options | (options or {}))

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict]:
        game = self.game
        previous_fall_count = len(game.fall_off_locations) if self._id == "Endless-MysteryPath-v0" else 0
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated and self._id.startswith("MortarMayhem"):  # these have no time limit
            alive = game.normalized_agent_position == game._target_pos
            info = info | get_mortar_outcome(game._current_command, game.num_commands, alive)
        elif terminated and game.t == game.max_episode_steps and not self._is_terminal(info, previous_fall_count):
            terminated, truncated = False, True
        return observation, reward, terminated, truncated, info

    def _is_terminal(self, info: dict[str, Any], previous_fall_count: int) -> bool:
        """Return whether the last step would have ended the episode without `max_steps`."""
        game = self.game
        match self._id:
            case "Endless-MortarMayhem-v0":
                return game.arena.tiles_on and game.normalized_agent_position != game._target_pos
            case "Endless-MysteryPath-v0":  # it records the position of each non-fatal fall
                return game.stamina == 0 or (game.is_off_path and len(game.fall_off_locations) == previous_fall_count)
            case "Endless-SearingSpotlights-v0":
                return game.current_agent_health <= 0 or game.coin_t == game.reset_params["steps_per_coin"]
            case "SearingSpotlights-v0":
                return game.current_agent_health <= 0 or bool(info["success"])
            case _:
                return bool(info["success"])

    def close(self) -> None:
        """No-op: Memory Gym's `close` quits pygame, whose display all environments in the process share."""


def get_mortar_outcome(evaluated_count: int, command_count: int, alive: bool) -> dict[str, Any]:
    """Return Memory Gym's score, which excludes the command that the agent dies on, even if it was passed first.

    Unlike this function, Memory Gym exempts the last command and reports success even if the agent failed it.
    """
    completed_share = float((evaluated_count if alive else evaluated_count - 1) / command_count)
    return {"success": completed_share == 1, "commands_completed": completed_share, "completed_share": completed_share}


def _validate_options(options: dict[str, Any], game: Any) -> dict[str, Any]:
    defaults = game.default_reset_parameters
    for key in options:
        if key not in defaults:
            raise make_unknown_name_error("task option", key, defaults)
    # Memory Gym samples its lists with Generator.choice, which would interpret a scalar as a range.
    normalised_options = {
        k: [v] if isinstance(defaults[k], list) and not isinstance(v, list) else v for k, v in options.items()
    }
    for key, value in normalised_options.items():
        default = defaults[key]
        values, example = (value, default[0]) if isinstance(default, list) else ([value], default)
        allowed_types = (int, float) if type(example) in (int, float) else (type(example),)
        if not values or any(type(item) not in allowed_types for item in values):
            raise InputError(f"{key} = {value!r}: this task option takes values such as {default!r}.")
    try:
        game.reset(seed=0, options=normalised_options)
    except (AssertionError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"Memory Gym refuses the options {options} ({error!r}). Its defaults: {defaults}.") from None
    return defaults | normalised_options
