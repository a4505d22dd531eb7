"""Small environments and wrappers whose scores are known exactly."""

from itertools import count

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from support import make_small_config, train_serially

from vsmm.common.store.run_dir import RunDir

_task_numbers = count()


def register_task(make_env, **settings):
    """The `task` section for `make_env`, which is registered in this process only."""
    gym.register(name := f"Scripted{next(_task_numbers)}-v0", make_env, disable_env_checker=True)
    return {"name": name} | settings


def train_env(run_dir, make_env, steps=512, **sections):
    """A serial run of the default method, with the small batch and one evaluation at its end."""
    task = register_task(make_env, **sections.pop("task", {}))
    defaults = {"agent": {"method": "recall"}, "eval": {"every": 10**6}}
    config = make_small_config(task=task, **defaults | sections).apply_overrides({"run": {"steps": steps}})
    return RunDir(train_serially(run_dir, config).run_dir)


class Cue(gym.Env):
    """Shows one of two cues, then a blank. Repeating the cue on the last step gives `reward`. Early resets raise."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def __init__(self, reward=1.0, length=2):
        self.reward, self.length, self.time, self.total_steps = reward, length, 0, 0

    def reset(self, *, seed=None, options=None):
        assert self.time in (0, self.length), "reset in the middle of an episode"
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return self.cue, {}

    def step(self, action):
        self.time, self.total_steps = self.time + 1, self.total_steps + 1
        if self.time < self.length:
            return 2, 0.0, False, False, {}
        is_correct = bool(action == self.cue)
        return 2, self.get_reward(is_correct), True, False, {"is_success": is_correct}

    def get_reward(self, is_correct):
        return self.reward * is_correct


class ConstantRewardEnv(gym.Env):
    """Gives a reward of 7 on each of 12 steps, regardless of the action, and decrements `lives` every 4 steps."""

    observation_space, action_space = spaces.Box(0, 12, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.full(1, self.time, np.float32), 7.0, self.time == 12, False, {"lives": 3 - self.time // 4}


class EpisodePerLife(gym.Wrapper):
    """Terminates at each lost life. `reset` then takes one step, as Stable-Baselines3's EpisodicLifeEnv does."""

    is_game_over = True

    def reset(self, *, seed=None, options=None):
        if self.is_game_over:
            self.lives, self.is_game_over = 3, False
            return self.env.reset(seed=seed)
        observation, *_, info = self.env.step(0)
        return observation, info

    def step(self, action):
        observation, reward, self.is_game_over, truncated, info = self.env.step(action)
        has_lost_life, self.lives = info["lives"] < self.lives, info["lives"]
        return observation, reward, self.is_game_over or has_lost_life, truncated, info
