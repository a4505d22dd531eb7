"""95% confidence intervals over episodes."""

import numpy as np
from scipy.special import ndtri, stdtrit


def estimate_mean(values: np.ndarray) -> tuple[float, list[float] | None]:
    """Return the mean and its Student's t interval, which needs two values."""
    mean, count = float(values.mean()), len(values)
    if count < 2:
        return mean, None
    margin = float(stdtrit(count - 1, 0.975) * values.std(ddof=1) / count**0.5)
    return mean, [mean - margin, mean + margin]


def estimate_proportion(hits: np.ndarray) -> tuple[float | None, list[float] | None]:
    """Return the fraction of True and its Wilson interval, which unlike the normal one is valid near 0 and 1."""
    if not len(hits):
        return None, None
    rate, ratio = float(hits.mean()), float(ndtri(0.975)) ** 2 / len(hits)  # scipy.stats takes a second to import
    centre, margin = rate + ratio / 2, (ratio * (rate * (1 - rate) + ratio / 4)) ** 0.5
    return rate, [(centre - margin) / (1 + ratio) * (rate > 0), 1.0 if rate == 1 else (centre + margin) / (1 + ratio)]
