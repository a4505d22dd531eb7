"""`vsmm-frequency` and `vsmm-autoencoder`: the thesis's intrinsic reward for the memory's contents."""

import math
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...common.data.frames import BoolArray, look_up
from ..core import AuxiliaryTargets, Novelty, StepHistory
from .learned_write import LearnedWriteMemory
from .queue import compute_slot_frame_indices

MIN_DEVIATION = 1e-8  # σ reaches 0 when every memory scores the same, and rounding must not then earn a bonus


@dataclass
class RewardNormaliser:
    mean: float = 0.0
    variance: float = 1.0

    def compute_bonuses(self, scores: np.ndarray, decay: float, valid: BoolArray | bool = True) -> np.ndarray:
        """clip((R − μ) / σ, 0, 1) for scores [envs, steps], updating μ and σ once per step by the mean over envs.

        μ_t = λ μ_{t−1} + (1 − λ) mean(R_t)
        σ²_t = λ σ²_{t−1} + (1 − λ) mean((R_t − μ_t)²)
        """
        means, deviations = [], []
        for step_scores, step_valid in zip(scores.T, np.broadcast_to(valid, scores.shape).T, strict=True):
            if len(step_scores := step_scores[step_valid]):
                self.mean = decay * self.mean + (1 - decay) * float(step_scores.mean())
                self.variance = decay * self.variance + (1 - decay) * float(np.square(step_scores - self.mean).mean())
            means.append(self.mean)
            deviations.append(max(math.sqrt(self.variance), MIN_DEVIATION))
        return np.clip((scores - means) / deviations, 0, 1) * valid


class IntrinsicRewardMemory(LearnedWriteMemory):
    statistics: Tensor  # the RewardNormaliser's mean and variance

    def __init__(self, size: int, beta: float, decay: float, warmup_steps: int, **kwargs: Any) -> None:
        super().__init__(size, **kwargs)
        self._beta, self._decay, self._warmup_steps = beta, decay, warmup_steps
        self.register_buffer("statistics", torch.tensor(astuple(RewardNormaliser()), dtype=torch.float64))

    @staticmethod
    def compute_scores(novelty: np.ndarray) -> np.ndarray:
        """R(m), from the novelty in each slot, which is 0 in an empty one: [..., c] -> [...]."""
        raise NotImplementedError

    def compute_auxiliary_targets(self, steps: StepHistory, novelty: Novelty, step: int) -> AuxiliaryTargets:
        normaliser = RewardNormaliser(*self.statistics.tolist())
        scores = self.compute_scores(look_up(novelty.values, compute_slot_frame_indices(steps, after=True), empty=0))
        bonuses = self._beta * normaliser.compute_bonuses(scores, self._decay, novelty.valid)
        self.statistics.copy_(self.statistics.new_tensor(astuple(normaliser)))
        return AuxiliaryTargets(
            bonuses * (step >= self._warmup_steps),
            metrics={"intrinsic_reward": float(bonuses.mean(where=novelty.valid))},
        )


class FrequencyRewardMemory(IntrinsicRewardMemory):
    @staticmethod
    def compute_scores(novelty: np.ndarray) -> np.ndarray:
        """R = Σ (1 − f(o)) − c"""
        return novelty.sum(-1) - novelty.shape[-1]


class ReconstructionRewardMemory(IntrinsicRewardMemory):
    @staticmethod
    def compute_scores(novelty: np.ndarray) -> np.ndarray:
        """R = Σ ‖o − ô‖ / c"""
        return novelty.mean(-1)
