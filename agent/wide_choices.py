"""Categorical distributions over thousands of values, with as few passes over their logits as possible.

Logits are [rows, values] here. For small action sizes `Heads` is faster with the transposed layout.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

MIN_WIDE_VALUES = 256


def sample_choice(logits: Tensor, rng: np.random.Generator) -> Tensor:
    """Inverse-CDF sampling, which needs one random number per row instead of one per value."""
    cumulative = logits.softmax(1).cumsum_(1)
    # A threshold above 0 and at most the total can never select a value whose probability is 0.
    thresholds = torch.from_numpy(1 - rng.random((len(logits), 1), np.float32)) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, thresholds)[:, 0].clamp(max=logits.shape[1] - 1)


class _LogProbAndEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        logits = logits.contiguous()
        log_probs, probs = logits.log_softmax(1), logits.softmax(1)
        entropies = -(probs[:, None] @ log_probs[..., None]).flatten()
        ctx.save_for_backward(log_probs, probs, entropies, actions)
        return log_probs.gather(1, actions[:, None])[:, 0], entropies

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        """∂ log p_a / ∂z = onehot(a) − p, and ∂H / ∂z = −p (log p + H)."""
        log_probs, probs, entropies, actions = ctx.saved_tensors
        log_prob_gradient, entropy_gradient = (gradient[:, None] for gradient in gradients)
        result = (
            (log_probs * -entropy_gradient).sub_(log_prob_gradient + entropy_gradient * entropies[:, None]).mul_(probs)
        )
        return result.scatter_add_(1, actions[:, None], log_prob_gradient), None


def compute_log_prob_and_entropy(logits: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """`actions` is int64 [rows]. Both results are [rows]."""
    result: Any = _LogProbAndEntropy.apply(logits, actions)
    return result
