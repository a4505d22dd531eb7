"""Mortar Mayhem Grid with cached frames.

Memory Gym spends nearly all its time building sprites at every reset and rendering every step. Here the dynamics run on
integers, and Memory Gym renders each scene once. A test checks that frames, rewards and terminations are equal.
"""

import json
from functools import lru_cache
from importlib import import_module
from typing import Any

import gymnasium as gym
import numpy as np

from ...common.data.frames import Pixels
from ...common.errors import InputError
from ..adapters.memory_gym_tasks import MemoryGymTask, get_mortar_outcome

ID = "MortarMayhem-Grid-v0"
MAX_CACHED_FRAMES = 8192
LEFT, RIGHT, FORWARD = 1, 2, 3
FORWARD_OFFSETS = {0: (0, -1), 90: (-1, 0), 180: (0, 1), 270: (1, 0)}  # by rotation in degrees

Tile = tuple[int, int]


@lru_cache(maxsize=32)
def _get_reference_env(options_json: str) -> MemoryGymTask:
    return MemoryGymTask(ID, json.loads(options_json))


@lru_cache(maxsize=MAX_CACHED_FRAMES)
def _render_scene(
    reference_env: MemoryGymTask, tile: Tile, rotation: int, safe_tile: Tile | None, command: str
) -> Pixels:
    game, library = reference_env.game, import_module("memory_gym.mortar_mayhem_grid")
    game.arena.toggle_tiles(None)
    if safe_tile is not None:
        game.arena.toggle_tiles(safe_tile)
    game.agent.reset_position(tile)
    command_sprite = library.Command(command, library.SCALE)
    corner = game.screen_dim // 2 - command_sprite.rect_dim // 2
    arena, agent = (game.arena.surface, game.arena.rect), game.agent.get_rotated_sprite(rotation)
    game._draw_surfaces([(game.bg, (0, 0)), arena, agent, (command_sprite.surface, (corner, corner))])
    frame = np.ascontiguousarray(library.pygame.surfarray.array3d(library.pygame.display.get_surface()))
    frame.setflags(write=False)
    return frame


class MortarGrid(gym.Env):
    def __init__(self, options: dict[str, Any]) -> None:
        self._reference_env = _get_reference_env(json.dumps(options, sort_keys=True, default=str))
        self.observation_space, self.action_space = self._reference_env.observation_space, gym.spaces.Discrete(4)
        self._options = self._reference_env.options
        for key in ("command_count", "command_show_duration", "explosion_duration", "explosion_delay"):
            if not all(isinstance(value, int) and value >= 1 for value in self._options[key]):
                raise InputError(f"{key} = {self._options[key]}: each value must be an integer, 1 or more.")
        commands = import_module("memory_gym.pygame_assets").Command.COMMANDS
        self._moves: list[tuple[str, Tile]] = list(commands.items())[: self._options["allowed_commands"]]

    def _sample_value(self, values: list) -> Any:
        return values[self.np_random.integers(len(values))] if len(values) > 1 else values[0]

    def _is_in_arena(self, x: int, y: int) -> bool:
        return 0 <= x < self._options["arena_size"] > y >= 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Pixels, dict]:
        super().reset(seed=seed)
        settings = self._options
        x, y = self._tile = divmod(int(self.np_random.integers(settings["arena_size"] ** 2)), settings["arena_size"])
        commands, self._targets = [], []
        for _ in range(self._sample_value(settings["command_count"])):
            name, (dx, dy) = self._sample_value([m for m in self._moves if self._is_in_arena(x + m[1][0], y + m[1][1])])
            x, y = x + dx, y + dy
            commands.append(name)
            self._targets.append((x, y))
        duration, delay = (
            self._sample_value(settings["command_show_duration"]),
            self._sample_value(settings["command_show_delay"]),
        )
        self._display_queue = [symbol for name in commands for symbol in [name] * duration + [""] * delay][::-1]
        self._explosion_duration = self._sample_value(settings["explosion_duration"])
        self._explosion_delay = self._sample_value(settings["explosion_delay"])
        self._rotation = self._evaluated_count = self._delay_steps = self._explosion_steps = 0
        self._safe_tile: Tile | None = None  # set while the other tiles explode
        return self._render_frame(self._display_queue.pop()), {}

    def _render_frame(self, command: str = "") -> Pixels:
        safe_tile = self._safe_tile if self._options["visual_feedback"] else None
        return _render_scene(self._reference_env, self._tile, self._rotation, safe_tile, command)

    def get_action_meanings(self) -> list[str]:
        return ["wait", "left", "right", "forward"]

    def _apply_action(self, action: int) -> None:
        if action in (LEFT, RIGHT):
            self._rotation = (self._rotation + (90 if action == LEFT else -90)) % 360
        elif action == FORWARD:
            dx, dy = FORWARD_OFFSETS[self._rotation]
            if self._is_in_arena(*(next_tile := (self._tile[0] + dx, self._tile[1] + dy))):
                self._tile = next_tile

    def step(self, action: int) -> tuple[Pixels, float, bool, bool, dict]:
        if self._display_queue:
            return self._render_frame(self._display_queue.pop()), 0.0, False, False, {}
        self._apply_action(action)
        settings, reward = self._options, 0.0
        if self._safe_tile is None and self._delay_steps > 0 and self._delay_steps % self._explosion_delay == 0:
            self._safe_tile, self._delay_steps = self._targets[self._evaluated_count], 1
            self._evaluated_count += 1
            reward = settings["reward_command_success"]
            if self._evaluated_count == len(self._targets):
                reward += settings["reward_episode_success"]

        done = self._evaluated_count == len(self._targets)
        if self._safe_tile is None:
            self._delay_steps += 1
        elif self._explosion_steps > 0 and self._explosion_steps % self._explosion_duration == 0:
            self._safe_tile, self._explosion_steps = None, 0
        else:
            self._explosion_steps += 1
            if self._tile != self._safe_tile:
                done, reward = True, settings["reward_command_failure"]
        info = (
            get_mortar_outcome(self._evaluated_count, len(self._targets), self._tile == self._safe_tile) if done else {}
        )
        return self._render_frame(), reward, done, False, info
