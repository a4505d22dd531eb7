"""The five problems, as tables."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from ..common.errors import make_unknown_name_error
from .arrays import Flags, Floats, Indices


@dataclass(frozen=True, eq=False)
class Problem:
    """A partially observable achievement task with deterministic actions.

    The only reward comes with the action that ends a trial, and is positive if the trial succeeded.
    """

    observation_names: tuple[str, ...]
    action_names: tuple[str, ...]
    starts: Indices  # equally likely
    observation: Indices  # [states]
    next_state: Indices  # [states, actions]
    reward: Floats  # [states, actions]
    discounted: Flags  # [actions], false for writes to the memory


def tabulate[State: Hashable](
    starts: Sequence[State],
    actions: Sequence[str],
    observe: Callable[[State], str],
    act: Callable[[State, str], tuple[State, float]],
) -> Problem:
    """Enumerate the states reachable from `starts`. `act` returns the next state and the reward."""
    states = list(starts)
    next_state, reward = [], []
    for state in states:  # grows as states are found
        outcomes = [act(state, action) for action in actions]
        states.extend(dict.fromkeys(successor for successor, _ in outcomes if successor not in states))
        next_state.append([states.index(successor) for successor, _ in outcomes])
        reward.append([step_reward for _, step_reward in outcomes])
    names = tuple(dict.fromkeys(map(observe, states)))
    return Problem(
        observation_names=names,
        action_names=tuple(actions),
        starts=np.arange(len(starts)),
        observation=np.array([names.index(observe(state)) for state in states]),
        next_state=np.array(next_state),
        reward=np.array(reward, dtype=float),
        discounted=np.ones(len(actions), dtype=bool),
    )


def load_unload(road: str) -> Problem:
    """A cart starts empty at `U`, takes a load at `L` and brings it back. It cannot see whether it is loaded.

    Entering `W` replaces the cart's load permanently by a wrong one, whose delivery has reward -1.
    """
    names = {"U": "unload", ".": "road", "L": "load", "W": "wrong load"}

    def act(state: tuple[int, int], action: str) -> tuple[tuple[int, int], float]:
        position, load = state  # `load` is the reward for delivering it
        position = min(max(position + (1 if action == "right" else -1), 0), len(road) - 1)
        if road[position] == "U":
            return (position, 0), load
        if road[position] == "W":
            load = -1
        elif road[position] == "L" and load == 0:
            load = 1
        return (position, load), 0

    return tabulate([(road.index("U"), 0)], ["left", "right"], lambda state: names[road[state[0]]], act)


def maze(rows: Sequence[str]) -> Problem:
    """From any free cell, reach `G`. The agent sees only which of the four directions are open."""
    directions = {"north": (-1, 0), "east": (0, 1), "south": (1, 0), "west": (0, -1)}
    cells = {(y, x): mark for y, row in enumerate(rows) for x, mark in enumerate(row) if mark != "#"}

    def act(cell: tuple[int, int], action: str) -> tuple[tuple[int, int], float]:
        dy, dx = directions[action]
        target = (cell[0] + dy, cell[1] + dx)
        return (target, float(cells[target] == "G")) if target in cells else (cell, 0)

    def observe(cell: tuple[int, int]) -> str:
        return "open " + "".join(action[0].upper() for action in directions if act(cell, action)[0] != cell)

    return tabulate([cell for cell, mark in cells.items() if mark != "G"], list(directions), observe, act)


def make_baird_moore() -> Problem:
    """A chain of start, two aliased states, and end. Going back loses all progress."""
    names = ["start", "A or B", "A or B", "end"]
    end = len(names) - 1

    def act(position: int, action: str) -> tuple[int, float]:
        position = min(position + 1, end) if action == "forward" else 0
        return position, float(position == end)

    return tabulate([0], ["back", "forward"], names.__getitem__, act)


PROBLEMS = {
    "load-unload-3": load_unload("U.L"),
    "load-unload": load_unload("U...L"),
    "two-loads": load_unload("U...LW"),
    "maze": maze([".....", ".#.#.", ".#G#."]),
    "baird-moore": make_baird_moore(),
}


def find_problem(name: str) -> Problem:
    if name not in PROBLEMS:
        raise make_unknown_name_error("problem", name, PROBLEMS)
    return PROBLEMS[name]
