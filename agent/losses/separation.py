from torch import Tensor
from torch.nn import functional

from ..core import compute_decayed_weight
from .interfaces import CLUSTER_FIELDS, AuxiliaryLoss, LossBatch


class SeparationLoss(AuxiliaryLoss):
    """mean_i Σ_{j≠i} max(0, cos(e_i, e_j))⁸ over the embeddings of distinct recurring frames.

    Frames that differ in one small object start with nearly the same embedding, and reward alone separates them slowly.
    The high exponent makes the loss vanish for distinguishable frames. The weight halves every `half_life` rewards.
    """

    loss_metric, field_groups = "separation_loss", frozenset([CLUSTER_FIELDS])

    def __init__(self, feature_size: int, embedding_size: int, action_size: int, half_life: int = 0) -> None:
        super().__init__()
        self._half_life = half_life

    def forward(self, batch: LossBatch) -> Tensor:
        unit_vectors = functional.normalize(batch.clusters.embeddings, dim=1)
        cosines = (unit_vectors @ unit_vectors.T).triu(1).relu()
        return 2 * cosines.square().square().square().sum(0) @ batch.clusters.weights

    def get_scheduled_factor(self, step: int, reward_count: int) -> float:
        return compute_decayed_weight(1, self._half_life, reward_count)
