"""Novelty on a scale that is independent of its source."""

import numpy as np


def compute_novelty_surprisal(novelty: np.ndarray, visits: np.ndarray) -> np.ndarray:
    """For each frame, −log of the fraction of a batch's steps whose frames are at least as novel. Dimensionless.

    Frames whose novelty is NaN are excluded, and map to NaN.
    """
    (_, ranks), is_scored = np.unique(-novelty, return_inverse=True), ~np.isnan(novelty)
    cumulative_visits = np.bincount(ranks, visits * is_scored).cumsum()
    return np.where(is_scored, -np.log((cumulative_visits[ranks] + 1) / (cumulative_visits[-1] + 1)), np.nan)
