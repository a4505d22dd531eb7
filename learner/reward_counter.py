"""Counts the run's informative rewards, which drive the schedules of bonuses and losses."""

from dataclasses import dataclass

import numpy as np

from ..agent.values import get_informative_magnitudes


@dataclass
class RewardCounter:
    reward_count: int = 0
    has_bonuses: bool = False

    def add_rewards(self, rewards: np.ndarray, terminated: np.ndarray) -> None:
        """Add to `reward_count` the steps whose reward differs from the batch median, and the terminal steps if that
        median is nonzero.
        """
        self.reward_count += len(get_informative_magnitudes(rewards, terminated))

    @property
    def has_signal(self) -> bool:
        """Whether any informative reward or bonus has occurred. Before that, advantages are only noise."""
        return self.reward_count > 0 or self.has_bonuses
