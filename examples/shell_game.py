"""An environment of your own. From this directory:

vsmm train --task shell_game:ShellGame-v0 --stop-at 0.95
"""

import gymnasium as gym
import numpy as np


class ShellGame(gym.Env):
    """A ball is shown under one of three cups, the cups come down, and when the light goes on the agent picks one."""

    def __init__(self, wait=4):  # from the command line: --option wait=8
        self.wait = wait
        self.observation_space = gym.spaces.Box(0, 1, (12, 24), np.float32)
        self.action_space = gym.spaces.Discrete(3, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)  # draw all random numbers from self.np_random, and a seed repeats the run
        self.cup, self.time = self.np_random.integers(1, 4), 0
        return self.frame(), {}

    def step(self, action):
        picking = self.time == self.wait
        success = picking and action == self.cup
        self.time += 1
        return self.frame(), float(success), picking, False, {"is_success": success}

    def frame(self):
        frame = np.zeros((12, 24), np.float32)
        for cup in (1, 2, 3):
            left = 8 * cup - 7
            if self.time > 0:
                frame[5:11, left : left + 6] = 0.5
            elif cup == self.cup:
                frame[7:11, left + 1 : left + 5] = 1
        frame[:2] = self.time == self.wait
        return frame


gym.register("ShellGame-v0", ShellGame)
