"""Batched environments whose scores are known exactly."""

from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space

MODES = ["NextStep", "SameStep"]
CUE_COUNT, BLANK, FINAL = 2, 2, 3


def make_sync_env(num_envs, task, mode="NextStep"):
    return SyncVectorEnv([partial(gym.make, task, disable_env_checker=True)] * num_envs, autoreset_mode=mode)


class BatchedCue(VectorEnv):
    """Shows a cue, then blanks. Repeating it on the last step succeeds. Each other step gives `step_reward`.

    An episode has one of `lengths`, at random. The action 2 is always masked, and a final mask allows nothing.
    """

    single_observation_space, single_action_space = spaces.Discrete(4), spaces.Discrete(3)

    def __init__(self, num_envs, mode="NextStep", lengths=(2,), step_reward=0.0, convert=np.asarray):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": mode and AutoresetMode(mode)}
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._resets_at_once, self._lengths, self._step_reward = mode == "SameStep", lengths, step_reward
        self._convert, self._observations = convert, np.zeros(num_envs, np.int64)  # reused, as in fast simulators
        self.cues, self.remaining_steps = np.zeros((2, num_envs), np.int64)

    def _start_episodes(self, rows):
        self._observations[rows] = self.cues[rows] = self.np_random.integers(CUE_COUNT, size=rows.sum())
        self.remaining_steps[rows] = self.np_random.choice(self._lengths, rows.sum())

    def _make_info(self):
        return {"action_mask": self._convert(np.outer(self.remaining_steps > 0, [True, True, False]))}

    def reset(self, *, seed=None, options=None):
        assert isinstance(seed, int) and 0 <= seed < 2**31 - self.num_envs and not options
        super().reset(seed=seed)
        self._start_episodes(np.ones(self.num_envs, bool))
        return self._convert(self._observations), self._make_info()

    def step(self, actions):
        assert type(actions) is type(self._convert(self._observations))
        actions, is_resetting = np.asarray(actions), self.remaining_steps == 0
        assert (actions[~is_resetting] < CUE_COUNT).all()
        self.remaining_steps -= 1
        done = self.remaining_steps == 0
        successes = done & (actions == self.cues)
        self._observations[:] = np.where(done, FINAL, BLANK)
        rewards = np.where(is_resetting, 1000, np.where(done, successes, self._step_reward))
        self._start_episodes(done if self._resets_at_once else is_resetting)
        scores = {"is_success": self._convert(successes), "_is_success": done}
        info = self._make_info() | ({"final_info": scores, "_final_info": done} if self._resets_at_once else scores)
        return *map(self._convert, (self._observations, rewards, done, np.zeros_like(done))), info


gym.register("BatchedCue-v0", vector_entry_point=BatchedCue)
gym.register("Sync-v0", vector_entry_point=make_sync_env)
