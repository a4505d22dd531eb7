"""Desynchronises environments with extra steps between segments, which are neither trained on nor counted.

If all episodes have equal length, every environment of a batch would be in the same phase of its episode, and the
agent would forget one phase while learning the next. The instances of a stateful task would all be at the same level.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ..common.config import Config
from ..rollout.driver import Driver

MAX_SKIPPED_EPISODES, MAX_SKIPPED_STEPS = 128, 2048  # by a new instance of a stateful task
GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples modulo 1 spread consecutive seeds evenly


class Stagger:
    def __init__(self, driver: Driver, config: Config) -> None:
        self._driver, self._config = driver, config
        self._seeds: list[int] = []
        self._first_lengths: list[list[int]] = []  # of each environment's first two episodes
        self._pending_steps = np.zeros(0, np.int64)
        self._pending_episodes = np.zeros(0, np.int64)  # episodes after which skipping ends early; 0 for no limit

    def add_envs(self, seeds: Sequence[int]) -> None:
        self._seeds += seeds
        self._first_lengths += [[] for _ in seeds]
        fractions = np.array(seeds) * GOLDEN_RATIO % 1 * bool(self._config.task.stateful)
        self._pending_steps = np.append(self._pending_steps, np.ceil(fractions * MAX_SKIPPED_STEPS).astype(int))
        self._pending_episodes = np.append(
            self._pending_episodes, np.ceil(fractions * MAX_SKIPPED_EPISODES).astype(int)
        )

    def record_lengths(self, done_indices: np.ndarray) -> None:
        """Call before the reset. An environment whose first two episodes have equal length gets a random offset."""
        for env_index in done_indices.tolist() if self._config.batch.stagger else ():
            if len(lengths := self._first_lengths[env_index]) < 2:
                lengths.append(length := int(self._driver.pool.lengths[env_index]))
                if lengths == [length, length]:
                    self._pending_steps[env_index] = np.random.default_rng([self._seeds[env_index], length]).integers(
                        length
                    )

    def advance(self, env_indices: np.ndarray, check_cancelled: Callable[[], None]) -> np.ndarray:
        """Take pending steps, and return the indices of the environments that had any.

        An offset is spread over several calls, `batch.steps` at a time, so that no segment takes much longer.
        """
        driver, step_count = self._driver, 0
        advanced_indices = env_indices = env_indices[self._pending_steps[env_indices] > 0]
        while len(env_indices) and (step_count < self._config.batch.steps or self._pending_episodes[env_indices].any()):
            check_cancelled()
            driver.agent.compact_frame_table(driver.pool.observations)
            step_result = driver.step(env_indices).step_result
            driver.reset(done_indices := env_indices[step_result.terminated | step_result.truncated])
            self._pending_steps[env_indices] -= 1
            self._pending_steps[done_indices[self._pending_episodes[done_indices] == 1]] = 0
            self._pending_episodes[done_indices] -= self._pending_episodes[done_indices] > 0
            self._pending_episodes[self._pending_steps == 0] = 0
            env_indices, step_count = env_indices[self._pending_steps[env_indices] > 0], step_count + 1
        return advanced_indices
