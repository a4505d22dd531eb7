"""`rarer`: the fixed rule "push if the frame is rarer than the oldest slot", by the novelty of the last batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...common.data.frames import EMPTY
from ...common.data.segment import SLOT_FRAME_INDICES
from ..core import AuxiliaryTargets, Novelty, StepHistory
from ..plugins import State
from .queue import QueueMemory

NOVELTY_TABLE_SIZE = 4096


def convert_digests_to_keys(digests: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(digests), "<i8")[::2].copy()


class RarerFrameMemory(QueueMemory):
    """The novelty table is a buffer, so it is sent to actors and checkpointed with the weights."""

    pushes, writes, needs_frame_keys = "if rarer", range(2), True
    keys: Tensor  # ascending
    values: Tensor

    def __init__(self, size: int, **kwargs: Any) -> None:
        super().__init__(size, **kwargs)
        self.register_buffer("keys", torch.zeros(NOVELTY_TABLE_SIZE, dtype=torch.int64))
        self.register_buffer("values", torch.zeros(NOVELTY_TABLE_SIZE, dtype=torch.float64))

    def compute_auxiliary_targets(self, steps: StepHistory, novelty: Novelty, step: int) -> AuxiliaryTargets:
        """Replace the table by the batch's most visited frames."""
        keys, top_indices = (
            convert_digests_to_keys(novelty.digests),
            np.resize(np.argsort(-novelty.visits, kind="stable"), NOVELTY_TABLE_SIZE),
        )
        top_indices = top_indices[np.argsort(keys[top_indices])]
        self.keys.copy_(torch.from_numpy(keys[top_indices]))
        self.values.copy_(torch.from_numpy(novelty.values[top_indices]))
        return AuxiliaryTargets()

    def look_up_novelty(self, keys: Tensor) -> Tensor:
        """A frame that is not in the table is more novel than any that is."""
        if torch.compiler.is_exporting():  # ONNX has no searchsorted
            indices = (self.keys < keys[:, None]).sum(1)
        else:
            indices = torch.searchsorted(self.keys, keys)
        indices = indices.clamp(max=NOVELTY_TABLE_SIZE - 1)
        return torch.where(self.keys[indices] == keys, self.values[indices], torch.inf)

    def select_writes(self, frames: Tensor, push: Tensor | None, keys: Tensor | None, state: State) -> Tensor:
        assert keys is not None
        frames, evicted_indices = frames.long(), state[SLOT_FRAME_INDICES][:, -1].long()
        return (
            (evicted_indices == EMPTY)
            | (self.look_up_novelty(keys[frames + 1]) > self.look_up_novelty(keys[evicted_indices + 1]))
        ).int()
