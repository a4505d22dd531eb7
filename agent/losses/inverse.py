from torch import Tensor, nn

from ..layers import Dense, initialise_layer
from ..wide_choices import MIN_WIDE_VALUES
from .interfaces import TRANSITION_FIELDS, AuxiliaryLoss, LossBatch


class InverseDynamicsLoss(AuxiliaryLoss):
    """Predicts the action from the embeddings before and after it, where a step changes the frame."""

    loss_metric, field_groups = "inverse_loss", frozenset([TRANSITION_FIELDS])

    def __init__(self, feature_size: int, embedding_size: int, action_size: int, min_factor: float = 0.05) -> None:
        super().__init__()
        self._min_factor = min_factor
        first_layer = initialise_layer(nn.Linear(2 * embedding_size, embedding_size))
        layer_type = Dense if action_size >= MIN_WIDE_VALUES else nn.Linear
        self.layers = nn.Sequential(
            first_layer, nn.ReLU(), initialise_layer(layer_type(embedding_size, action_size), 0.1)
        )

    def forward(self, batch: LossBatch) -> Tensor:
        embeddings, action_values, weights = batch.transitions
        return batch.compute_action_losses(self.layers(embeddings.flatten(1)), action_values) @ weights

    def compute_adaptive_factor(self, loss: Tensor, batch: LossBatch) -> Tensor:
        """clip(4 (1 − loss / chance), min_factor, 1)

        If actions have no observable effect, the loss gradient is pure noise, which dominates a sparse reward's.
        """
        return (4 * (1 - loss / batch.chance_action_loss)).clamp(self._min_factor, 1)
