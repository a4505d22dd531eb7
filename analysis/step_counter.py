"""The base of observers that follow each of several episodes."""

import numpy as np

from ..envs.stepping.pool import StepResult
from ..rollout.driver import Driver, Observer


class StepCounter(Observer):
    """Counts each episode's steps and records truncation, to distinguish a wrong choice from a timeout."""

    def __init__(self, episode_count: int) -> None:
        self.episode_steps, self.timed_out = np.zeros(episode_count, int), np.zeros(episode_count, bool)

    def on_step(self, driver: Driver, env_indices: np.ndarray, step_result: StepResult) -> None:
        self.episode_steps[driver.episode_ids[env_indices]] += 1
        self.timed_out[driver.episode_ids[env_indices]] = step_result.truncated
