"""A built-in task that sleeps, and that slows down or crashes when a trigger file exists."""

import copy
import os
import time
from pathlib import Path

import gymnasium as gym

from vsmm.envs.tasks import make_env

NAME = "faults.fault_injection:FaultInjection-v0"


class FaultInjectionEnv(gym.Wrapper):
    """Each reset checks `directory` for the files `slow-PID` and `raise`, and appends its seed to `seeds`."""

    pending_sleep_seconds = 0.0  # per process: very short sleeps are imprecise and costly

    def __init__(self, task, sleep=0.0, directory=None, **options):
        super().__init__(make_env(task, options))
        # A MiniGrid environment with its own space would be misdetected as having no pixel observations.
        self.observation_space = copy.copy(self.env.observation_space)
        self._sleep, self._directory, self._is_in_actor = sleep, directory and Path(directory), False

    def reset(self, *, seed=None, options=None):
        if self._directory and seed != 0:  # 0 is the probe's, in the learner
            self._apply_faults(seed, os.getpid())
        return super().reset(seed=seed, options=options)

    def _apply_faults(self, seed, pid):
        if seed is not None:
            self._is_in_actor = True
            with (self._directory / "seeds").open("a") as file:
                file.write(f"{seed} {pid}\n")
        if not self._is_in_actor:
            return
        fault_files = set(os.listdir(self._directory))
        if f"slow-{pid}" in fault_files:
            time.sleep(0.1)
        if "raise" in fault_files:
            raise ZeroDivisionError("the simulator broke")

    def step(self, action):
        FaultInjectionEnv.pending_sleep_seconds += self._sleep
        if FaultInjectionEnv.pending_sleep_seconds >= 0.01:
            start = time.monotonic()
            time.sleep(FaultInjectionEnv.pending_sleep_seconds)
            FaultInjectionEnv.pending_sleep_seconds -= time.monotonic() - start
            FaultInjectionEnv.pending_sleep_seconds = max(FaultInjectionEnv.pending_sleep_seconds, -0.01)
        return super().step(action)


gym.register("FaultInjection-v0", lambda **options: FaultInjectionEnv(**options))
