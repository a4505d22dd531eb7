"""The factor on the learning rate: min(return factor, event factor) × KL factor.

Normalised advantages and Adam make every update equally large, even when a task is solved and the advantages are only
the value's errors. The policy then follows those errors until it fails again. The first two factors prevent that.
"""

import math
from dataclasses import dataclass

import numpy as np

from ..agent.values import get_informative_magnitudes

FULL_STEP_GAP = 0.25
MAX_RISE = 0.02  # of the return factor per batch; otherwise a few failures cause large steps, which cause more failures
SMOOTHING_EPISODES = 32
FULL_STEP_EVENT_COUNT, EVENT_UPDATE_RATE = 10, 0.3  # per batch
TARGET_KL_FRACTION, MIN_KL_FACTOR = 0.3, 0.03


@dataclass
class StepScale:
    return_factor: float = 1.0
    best_return: float | None = None
    mean_return: float = 0.0
    lowest_mean_return: float = 0.0
    event_factor: float = 1.0
    event_rate: float = 0.0
    peak_event_rate: float = 0.0
    kl_factor: float = 1.0

    def get_value(self, min_value: float) -> float:
        """`min_value` does not bound the KL factor."""
        return max(min_value, min(self.return_factor, self.event_factor)) * self.kl_factor

    def observe_returns(self, returns: np.ndarray) -> None:
        """The factor falls as the mean nears the best. `returns` are those of the episodes that ended in a batch."""
        if len(returns):
            if self.best_return is None:
                self.best_return = self.mean_return = self.lowest_mean_return = float(returns.mean())
            weight = len(returns) / (len(returns) + SMOOTHING_EPISODES)
            self.mean_return += weight * (float(returns.mean()) - self.mean_return)
            self.best_return = max(self.best_return, float(returns.max()))
            self.lowest_mean_return = min(self.lowest_mean_return, self.mean_return)
        self.return_factor = min(1.0, self._compute_gap() / FULL_STEP_GAP, self.return_factor + MAX_RISE)

    def _compute_gap(self) -> float:
        """best − mean, as a share of best − lowest mean. The returns' own size bounds that range, so that large early
        penalties do not make a task look solved.
        """
        best_return = self.best_return
        if best_return is None or math.isclose(best_return, self.lowest_mean_return, rel_tol=1e-6):
            return 1.0  # no episode has been better than the others
        unit = min(best_return - self.lowest_mean_return, max(abs(best_return), abs(self.mean_return)))
        return (best_return - self.mean_return) / (unit or 1)

    def observe_rewards(self, rewards: np.ndarray, terminated: np.ndarray) -> None:
        """Where most steps have the same positive reward, the factor falls with the rate of other outcomes.

        A policy that stops failing shows that at once here, and in the returns only a whole episode later.
        """
        event_count = len(get_informative_magnitudes(rewards, terminated))
        self.event_rate += EVENT_UPDATE_RATE * (event_count - self.event_rate)
        self.peak_event_rate = max(self.peak_event_rate, self.event_rate)
        full_rate = min(self.peak_event_rate, FULL_STEP_EVENT_COUNT)
        self.event_factor = min(1.0, self.event_rate / full_rate) if full_rate and np.median(rewards) > 0 else 1.0

    def observe_kl(self, kl: float, max_kl: float) -> None:
        """Steer an update's mean KL divergence to at most TARGET_KL_FRACTION × `max_kl`. `max_kl=0` disables that."""
        change = float(np.clip((TARGET_KL_FRACTION * max_kl / max(kl, 1e-12)) ** 0.25, 0.7, 1.1))
        self.kl_factor = min(1.0, max(MIN_KL_FACTOR, self.kl_factor * change)) if max_kl else 1.0
