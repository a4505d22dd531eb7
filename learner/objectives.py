"""The mathematics of an update, as pure functions."""

import numpy as np
import torch
from torch import Tensor

from ..common.data.frames import BoolArray

MAX_LAG_WEIGHT = 2.0
MIN_REWARD_SHARE = 0.1  # of the reward size; a smaller reward, such as a cost per step, does not count
SPARSE_DENSITY, DENSE_DENSITY = 0.1, 0.3  # shares of steps with a reward


def compute_advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminated: BoolArray,
    truncated: BoolArray,
    gamma: float,
    gae_lambda: float | np.ndarray,
) -> np.ndarray:
    """Generalised advantage estimates. Every array is [envs, steps].

    δ_t = r_t + γ V(successor of step t) − V_t, with V = 0 after a termination
    A_t = δ_t + γ λ_t A_{t+1}, the sum ending with the episode or the segment
    """
    advantages = rewards + gamma * np.where(terminated, 0, next_values) - values
    carry = gamma * gae_lambda * ~(terminated | truncated)
    for t in range(advantages.shape[1] - 2, -1, -1):
        advantages[:, t] += carry[:, t] * advantages[:, t + 1]
    return advantages


def compute_reward_noise(rewards: np.ndarray, reward_size: float) -> np.ndarray:
    """[envs, steps], from 0 to 1: min(1, d / mean r²) × clip(2 − 4ρ, 0, 1) × min(1, |r_t| / reward_size).

    d is mean (r_{t+1} − r_t)² / 2, and ρ = 1 − d / Var r is the correlation of successive rewards. The result is near 1
    where each step is paid for a guess of its own, and near 0 for correlated rewards and at unpaid steps.
    """
    scaled = rewards.astype(np.float64) / reward_size
    semivariance = np.square(np.diff(scaled)).sum() / max(1, 2 * scaled[:, 1:].size)
    correlation = 1 - semivariance / (scaled.var() + 1e-12)
    noise_share = min(1, semivariance / (np.square(scaled).mean() + 1e-12))
    return noise_share * np.clip(2 - 4 * correlation, 0, 1) * np.abs(scaled).clip(max=1)


def compute_sparsity(rewards: np.ndarray, reward_size: float) -> float:
    """1 if at most SPARSE_DENSITY of the steps have a reward, 0 from DENSE_DENSITY on, and linear in between."""
    density = np.mean(np.abs(rewards) > MIN_REWARD_SHARE * reward_size)
    return float(np.interp(density, [SPARSE_DENSITY, DENSE_DENSITY], [1, 0]))


def compute_explained_variance(values: np.ndarray, returns: np.ndarray) -> float:
    """1 − Var(returns − values) / Var(returns), or NaN if the returns do not vary."""
    return_variance = float(returns.var(dtype=np.float64))
    return 1 - float((returns - values).var(dtype=np.float64)) / return_variance if return_variance else np.nan


def compute_lag_weights(start_log_probs: np.ndarray, actor_log_probs: np.ndarray) -> np.ndarray:
    """min(π_start / π_actor, 2): the importance weight of each step, whose action was sampled with older weights."""
    return np.exp(np.minimum(start_log_probs - actor_log_probs, np.log(MAX_LAG_WEIGHT)))


def compute_clipped_losses(ratios: Tensor, weighted_advantages: Tensor, clip: float) -> Tensor:
    """−min(ρ A, clip(ρ, 1 − ε, 1 + ε) A), with ρ = π / π_start. All are [rows]."""
    return -torch.minimum(ratios * weighted_advantages, ratios.clamp(1 - clip, 1 + clip) * weighted_advantages)
