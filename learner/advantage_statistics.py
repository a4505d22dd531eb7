"""The running variance of the advantages, which keeps a batch of only noise from being scaled up."""

from dataclasses import dataclass

import numpy as np

from ..agent.values import TOLERANCE

SMOOTHING = 0.8
OUTLIER_QUANTILE = 0.99


@dataclass
class AdvantageStatistics:
    variance: float = 0.0
    reward_size: float = 0.0

    def observe(self, advantages: np.ndarray, reward_size: float) -> None:
        """Rare advantages far above `reward_size` are clipped, so that one penalty does not slow later batches."""
        if reward_size < self.reward_size:
            self.variance *= (reward_size / self.reward_size) ** 2
        self.reward_size = reward_size
        limit = max(float(np.quantile(np.abs(advantages), OUTLIER_QUANTILE)), TOLERANCE * reward_size or np.inf)
        variance = float(advantages.clip(-limit, limit).var(dtype=np.float64))
        self.variance = SMOOTHING * self.variance + (1 - SMOOTHING) * variance
