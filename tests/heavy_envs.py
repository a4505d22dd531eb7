"""Environments with large images, a costly start, or a subprocess."""

import mmap
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class LargeCameras(gym.Env):
    observation_space = spaces.Dict(
        colour=spaces.Box(0, 255, (3, 131, 160), np.uint8), depth=spaces.Box(0, 9, (150, 140), np.float32)
    )
    action_space = spaces.Discrete(3)

    def __init__(self, start_seconds=0.0):
        time.sleep(start_seconds)

    def _observe(self):
        colour = self.np_random.integers(self.np_random.integers(1, 256), size=(3, 131, 160), dtype=np.uint8)
        return {"colour": colour, "depth": self.np_random.random((150, 140), np.float32) * (1 + self.time)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        self.time += 1
        return self._observe(), float(action == 1), self.time == 4, False, {}


class LeakingSimulator(gym.Env):
    """Its first reset starts a process in a new session, and maps a new file and an existing one. Nothing is closed."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def __init__(self, prefix):
        self._prefix, self._maps = prefix, []

    def reset(self, *, seed=None, options=None):
        if not self._maps:
            process = subprocess.Popen(["sleep", "600"], start_new_session=True)
            (path := Path(f"{self._prefix}-{process.pid}")).write_text("new")
            for name in (path, f"{self._prefix}-dataset"):
                with open(name, "r+b") as file:
                    self._maps.append(mmap.mmap(file.fileno(), 0))
        return 0, {}

    def step(self, action):
        return 0, 0.0, False, False, {}


gym.register("LargeCameras-v0", LargeCameras)
gym.register("LeakingSimulator-v0", LeakingSimulator)
