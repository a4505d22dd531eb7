"""The network of the methods that have a few slots: two layers over the frame and the slots' embeddings."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...common.compute.tensors import take_rows
from ..layers import LOGIT_GAIN, initialise_layer


class SlotLayers(nn.Module):
    """An empty slot is a vector of zeros; the clock shifts the first layer."""

    def __init__(self, input_size: int, hidden: int, clock: int) -> None:
        super().__init__()
        self.clock = clock
        self.first = initialise_layer(nn.Linear(input_size, hidden))
        self.second = initialise_layer(nn.Linear(hidden, hidden))
        if clock:
            self.time_embedding = nn.Parameter(torch.randn(clock + 1, hidden))

    def forward(self, x: Tensor, table: Tensor, slot_rows: Tensor, steps_since_push: Tensor) -> Tensor:
        """x: [n, size]. slot_rows: [n, slots], row indices into `table`. steps_since_push: [n, 1]."""
        hidden = self._apply_first_layer(x, table, slot_rows)
        if self.clock:
            hidden = hidden + take_rows(self.time_embedding, steps_since_push[:, 0].clamp(0, self.clock))
        return torch.relu_(self.second(torch.relu_(hidden)))

    def _apply_first_layer(self, x: Tensor, table: Tensor, slot_rows: Tensor) -> Tensor:
        raise NotImplementedError


class ConcatenatedSlotLayers(SlotLayers):
    """Over [frame, frame × Σ_k gate_k × slot_k, each slot].

    The gates let the products of all slots share one weight matrix, so a slot costs a sum and not a matrix product.
    """

    def __init__(self, size: int, hidden: int, products: bool, slot_count: int, clock: int) -> None:
        products = products and slot_count > 0
        super().__init__(size * (1 + products + slot_count), hidden, clock)
        self.slots, self.products = slot_count, products
        if products:
            self.gates = nn.Parameter(torch.full((slot_count, size), slot_count**-0.5))

    def _apply_first_layer(self, x: Tensor, table: Tensor, slot_rows: Tensor) -> Tensor:
        if self.slots == 0:
            return self.first(x)
        if x.is_cpu and self.slots > 2 and 2 * len(table) < len(x):
            return self._apply_first_layer_by_frame(x, table, slot_rows)
        slot_embeddings = take_rows(table, slot_rows)
        products = [x * (slot_embeddings * self.gates).sum(1)] if self.products else []
        return self.first(torch.cat([x, *products, slot_embeddings.flatten(1)], dim=1))

    def _apply_first_layer_by_frame(self, x: Tensor, table: Tensor, slot_rows: Tensor) -> Tensor:
        """The first layer for few distinct frames: each (frame, slot) term is computed once, then summed per row."""
        size, hidden_size = table.shape[1], self.first.out_features
        direct_weight, slot_weight = self.first.weight.split([size * (1 + self.products), size * self.slots], dim=1)
        contributions = (table @ slot_weight.reshape(-1, size).T).view(-1, hidden_size, self.slots).transpose(1, 2)
        if self.products:
            contributions = torch.cat(
                [contributions, table[:, None] * self.gates], dim=2
            )  # [frames + 1, slots, hidden + size]
        bags = slot_rows * self.slots + torch.arange(self.slots, device=slot_rows.device)
        summed = functional.embedding_bag(bags, contributions.flatten(0, 1), mode="sum")
        direct_inputs = torch.cat([x, x * summed[:, hidden_size:]], dim=1) if self.products else x
        return functional.linear(direct_inputs, direct_weight, self.first.bias) + summed[:, :hidden_size]


class MixedSlotLayers(SlotLayers):
    """Over [frame, each reading, frame × each reading], where a reading is Σ_k softmax(attention)_k × slot_k.

    With separate weights per slot, irrelevant slots dominate the relevant one. A reader has only one logit per slot.
    The readers are initialised evenly spaced from the newest slot to the oldest.
    """

    INITIAL_LOGIT = 6  # a reader's initial logit for its assigned slot

    def __init__(self, size: int, hidden: int, products: bool, slot_count: int, clock: int, reader_count: int) -> None:
        super().__init__(size * (1 + reader_count * (1 + products)), hidden, clock)
        assigned_slots = functional.one_hot(torch.linspace(0, slot_count - 1, reader_count).round().long(), slot_count)
        self.products, self.attention = products, nn.Parameter(assigned_slots * (self.INITIAL_LOGIT / LOGIT_GAIN))

    def _apply_first_layer(self, x: Tensor, table: Tensor, slot_rows: Tensor) -> Tensor:
        slot_embeddings = take_rows(table, slot_rows.T)  # [slots, rows, size]
        readings = ((LOGIT_GAIN * self.attention).softmax(1) @ slot_embeddings.flatten(1)).view(-1, *x.shape)
        products = (x * readings).unbind() if self.products else []
        return self.first(torch.cat([x, *readings.unbind(), *products], dim=1))
