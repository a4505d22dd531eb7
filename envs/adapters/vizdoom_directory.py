"""ViZDoom's engine writes files into its working directory, and exits if it cannot."""

import os
import sys
from contextlib import chdir
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym


def adapt_vizdoom(env: gym.Env) -> gym.Env:
    module = sys.modules.get("vizdoom")
    is_vizdoom = module and isinstance(getattr(env.unwrapped, "game", None), module.DoomGame)
    return StartInWritableDirectory(env) if is_vizdoom and not os.access(".", os.W_OK) else env


class StartInWritableDirectory(gym.Wrapper):
    """The engine inherits this process's working directory, which is changed while the first reset starts it."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        game = vars(self.unwrapped)["game"]
        if game.is_running():
            return self.env.reset(seed=seed, options=options)
        for name in ("doom_scenario_path", "doom_game_path"):
            if os.path.exists(path := getattr(game, f"get_{name}")()):
                getattr(game, f"set_{name}")(os.path.abspath(path))
        game.set_doom_config_path(os.devnull)  # which the engine writes on exit
        with TemporaryDirectory(prefix="vsmm-vizdoom-") as directory, chdir(directory):
            return self.env.reset(seed=seed, options=options)
