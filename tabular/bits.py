"""External memory bits: as a Gymnasium wrapper, and as the equivalent transformation of a problem's tables.

Both encode an observation o with memory m as o * 2**bits + m, and append the writes to the environment's
actions, in the order set 0, clear 0, set 1, clear 1, ...
"""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete

from ..common.errors import InputError
from .problems import Problem


def apply_write(memory: int, write: int) -> int:
    """Return `memory` after the write action with index `write`."""
    bit, clear = divmod(write, 2)
    return memory & ~(1 << bit) if clear else memory | (1 << bit)


class MemoryBits(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Show the agent `bits` bits, clear at each reset, and give it an action to set and one to clear each.

    A write has reward 0 and does not step the wrapped environment. `info["discounted"]` is false after a write and true
    after a move. Put `TimeLimit` outside this wrapper, or an agent that only writes never ends its episode.
    """

    def __init__(self, env: gym.Env, bits: int = 1) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, bits=bits)
        gym.Wrapper.__init__(self, env)
        observations, moves = env.observation_space, env.action_space
        if not (isinstance(observations, Discrete) and isinstance(moves, Discrete)):
            raise InputError(f"Memory bits need Discrete observations and actions, not {observations} and {moves}.")
        max_bits = 63 - int(observations.n).bit_length()  # Discrete uses int64
        if not 0 <= bits <= max_bits:
            raise InputError(f"The number of bits must be between 0 and {max_bits} for this environment, not {bits}.")
        self.bits = int(bits)
        self.observation_space = Discrete(int(observations.n) << self.bits)
        self.action_space = Discrete(int(moves.n) + 2 * self.bits)
        self._first_observation = int(observations.start)
        self._first_move, self._move_count = int(moves.start), int(moves.n)
        self._observation: int | None = None
        self._memory = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        self._observation, info = self.env.reset(seed=seed, options=options)
        self._memory = 0
        return self._observe(), info

    def step(self, action: int) -> tuple[int, SupportsFloat, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(action):
            raise ValueError(f"Action {action!r} is not in {self.action_space}.")
        if action >= self._move_count:
            self._memory = apply_write(self._memory, int(action) - self._move_count)
            return self._observe(), 0.0, False, False, {"discounted": False}
        self._observation, reward, terminated, truncated, info = self.env.step(self._first_move + int(action))
        return self._observe(), reward, terminated, truncated, {**info, "discounted": True}

    def _observe(self) -> int:
        if self._observation is None:
            raise gym.error.ResetNeeded("Call reset() before step().")
        return ((int(self._observation) - self._first_observation) << self.bits) + self._memory


def add_memory_bits(problem: Problem, bits: int) -> Problem:
    """The tables of `problem` under `MemoryBits`, from which many runs can be stepped at once."""
    size = 1 << bits
    state, memory = np.divmod(np.arange(len(problem.observation) * size), size)
    writes = np.array([[apply_write(m, write) for write in range(2 * bits)] for m in range(size)], dtype=np.intp)
    suffixes = [f", {m:0{bits}b}" if bits else "" for m in range(size)]
    write_names = [verb if bits == 1 else f"{verb} {bit}" for bit in range(bits) for verb in ("set", "clear")]
    return Problem(
        observation_names=tuple(name + suffix for name in problem.observation_names for suffix in suffixes),
        action_names=(*problem.action_names, *write_names),
        starts=problem.starts * size,
        observation=problem.observation[state] * size + memory,
        next_state=np.hstack(
            [problem.next_state[state] * size + memory[:, None], state[:, None] * size + writes[memory]]
        ),
        reward=np.pad(problem.reward[state], ((0, 0), (0, 2 * bits))),
        discounted=np.pad(problem.discounted, (0, 2 * bits)),
    )
