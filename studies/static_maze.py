"""A sparse maze in which no frame repeats, with a screen of static: `studies.static_maze:StaticMaze-v0`."""

import gymnasium as gym
import numpy as np

LAYOUT = ["###########", "#S....#...#", "#####.#.#.#", "#.....#.#.#", "#.#####.#.#", "#.......#G#", "###########"]
TILE_SIZE, VIEW_SIZE, MAX_STEPS = 12, 36, 120
MOVES = (-1, 0), (0, 1), (1, 0), (0, -1)
STATIC_ACTION = len(MOVES)


class StaticMaze(gym.Env):
    """The view is centred on the agent, and has jitter and sensor noise. Only the goal, 32 moves away, is rewarded.

    The fifth action does not move, and covers the view's top `static_rows` with squares of `grain` pixels of noise.
    """

    observation_space = gym.spaces.Box(0, 255, (VIEW_SIZE, VIEW_SIZE, 3), np.uint8)
    action_space = gym.spaces.Discrete(STATIC_ACTION + 1)

    def __init__(self, grain=1, static_rows=VIEW_SIZE):
        self._grain, self._static_rows = grain, static_rows
        self._tiles = np.array(list(map(list, LAYOUT)))
        colours = (
            np.random.default_rng(0).integers(0, 90, (*self._tiles.shape, 3)) + 140 * (self._tiles != "#")[..., None]
        )
        self._map = np.pad(colours.repeat(TILE_SIZE, 0).repeat(TILE_SIZE, 1), [(1, 1), (1, 1), (0, 0)]).astype(np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self._step_count, self._static_count = (1, 1), 0, 0
        return self._render_view(False), {}

    def _render_view(self, shows_static):
        rng, grain = self.np_random, self._grain
        top, left = TILE_SIZE * (np.array(self.position) - 1) + rng.integers(3, size=2)
        view = self._map[top : top + VIEW_SIZE, left : left + VIEW_SIZE]
        view = view + rng.integers(24, size=view.shape, dtype=np.uint8)
        if shows_static:
            static = rng.integers(256, size=(VIEW_SIZE // grain, VIEW_SIZE // grain, 3), dtype=np.uint8)
            view[: self._static_rows] = static.repeat(grain, 0).repeat(grain, 1)[: self._static_rows]
        return view

    def step(self, action):
        self._step_count += 1
        self._static_count += action == STATIC_ACTION
        if action != STATIC_ACTION and self._tiles[target := tuple(np.add(self.position, MOVES[action]))] != "#":
            self.position = target
        success = bool(self._tiles[self.position] == "G")
        info = {"is_success": success, "static_share": float(self._static_count / self._step_count)}
        return self._render_view(action == STATIC_ACTION), float(success), success, self._step_count == MAX_STEPS, info


gym.register("StaticMaze-v0", StaticMaze)
