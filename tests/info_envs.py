"""Environments with known numbers in `info`, importable by other processes as `info_envs:Name-v0`."""

from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode


class Ladder(gym.Env):
    """Pays `reward` at each of `length` steps, whatever the action. With `length=0` it never ends."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, length=4, reward=1.0, succeeds=True, width=1):
        self.length, self.reward, self.succeeds = length, reward, succeeds
        self.observation_space = spaces.Box(0, np.inf, (width,))

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(self.observation_space.shape, np.float32), {"time": 0, "reset_only": 1}

    def step(self, action):
        self.time += 1
        info = {"time": self.time, "nested": {"half": np.float32(0.5)}, "name": "ladder", "position": np.ones(2)}
        info |= {"not_finite": np.inf, "space": self.action_space, "is_success": self.succeeds} | (
            {"odd": 3} if self.time % 2 else {}
        )
        observation = np.full(self.observation_space.shape, self.time % 8, np.float32)
        return observation, self.reward, self.time == self.length, False, info

    def render(self):
        return np.full((30, 40, 3), (255, 0, 0), np.uint8) if self.render_mode == "rgb_array" else None


def make_vector_ladder(mode, num_envs, **options):
    return gym.vector.SyncVectorEnv([partial(Ladder, **options)] * num_envs, autoreset_mode=mode)


class Echo(gym.Env):
    """Never ends, and pays for repeating the observation."""

    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation = 0
        return 0, {}

    def step(self, action):
        reward, self.observation = float(action == self.observation), int(self.np_random.integers(2))
        return self.observation, reward, False, False, {}


gym.register("Ladder-v0", Ladder, disable_env_checker=True)
gym.register("Echo-v0", Echo)
for name, mode in {"NextStep": AutoresetMode.NEXT_STEP, "SameStep": AutoresetMode.SAME_STEP}.items():
    gym.register(f"{name}Ladder-v0", vector_entry_point=partial(make_vector_ladder, mode))
