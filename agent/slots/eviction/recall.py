"""The eviction policy of `recall`. Of the slots that are not protected, it evicts the one with the lowest

    log(attention so far) + predicted use + predicted novelty

Use is predicted from the slot's token. Its target is the log of the slot's maximum attention weight once it is no
longer protected, relative to a uniform weight.
"""

from torch import Tensor, nn

from ...layers import initialise_layer
from ..interfaces import SlotContext, Slots
from .rules import ProtectingEviction

MIN_USE, MIN_ATTENTION = 0.05, 1e-3


class RecallEviction(ProtectingEviction):
    loss_weight = 0.05

    def __init__(
        self, embedding_size: int, protected_fraction: float = 0.5, keep_used: bool = True, keep_rare: bool = True
    ) -> None:
        super().__init__(embedding_size, protected_fraction)
        self._keeps_used, self._keeps_rare = keep_used, keep_rare
        self.use_predictor = initialise_layer(nn.Linear(embedding_size, 1), 0.01)

    def _predict_use(self, slots: Slots) -> Tensor:
        """The tokens are detached, so no gradient reaches the encoder."""
        return self.use_predictor(slots.tokens.detach())[..., 0]

    def compute_scores(self, slots: Slots, ages: Tensor) -> Tensor:
        assert slots.novelty is not None and slots.attention_sum is not None
        use = self._predict_use(slots) + (slots.attention_sum + MIN_ATTENTION).log()
        return self._keeps_used * use + self._keeps_rare * slots.novelty

    def compute_loss(
        self, slots: Slots, context: SlotContext, attention_mask: Tensor, attention_weights: Tensor, novelty: Tensor
    ) -> Tensor:
        is_old = slots.episode_steps[:, None] <= context.episode_step[..., None] - self.count_protected(context)
        mask = attention_mask.float()
        old_mask = mask * is_old
        uses = (attention_weights.amax(1) * mask.sum(-1, keepdim=True)).mul_(old_mask).amax(1)
        has_target = old_mask.amax(1)
        errors = self._predict_use(slots) - uses.clamp(min=MIN_USE).log()
        return (errors.square() * has_target).sum() / (has_target.sum() + 1)
