"""The change of each continuous observation entry since the previous step, as a network input.

A velocity is a small difference between two nearly equal frames. It is lost in their embeddings, and takes a memory
long to recover, so it is computed exactly and standardised by its own deviation.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..common.data.frames import Frames, FrameTable, IndexArray
from ..common.data.spaces import Spaces
from .core import StepHistory
from .encoders.moments import Moments

MAX_ENTRIES = 1024
# Key in the agent's state: float64 [n, entries + 1]. The last column is 1, or 0 if there is no previous observation.
PREVIOUS_ENTRIES = "previous_entries"


def find_delta_entries(spaces: Spaces) -> np.ndarray:
    """The indices of the non-categorical entries of the numbers component; none if there are over MAX_ENTRIES."""
    component = spaces.components[-1]
    indices = np.flatnonzero(np.equal(component.codes, 0))
    return indices if component.kind == "numbers" and len(indices) <= MAX_ENTRIES else indices[:0]


class DeltaLayer(nn.Module):
    """Adds a linear map of the standardised deltas to a frame's embedding. They are 0 at an episode's first step."""

    def __init__(self, entry_indices: np.ndarray, size: int) -> None:
        super().__init__()
        self._entry_indices, self.moments = entry_indices, Moments(len(entry_indices))
        self.linear = nn.Linear(len(entry_indices), size, bias=False)
        nn.init.normal_(self.linear.weight, std=0.7 / len(entry_indices) ** 0.5)

    def forward(self, embeddings: Tensor, deltas: Tensor) -> Tensor:
        return embeddings + self.linear(self.moments(deltas))

    def create_initial_state(self, n: int) -> Tensor:
        return torch.zeros(n, len(self._entry_indices) + 1, dtype=torch.float64)

    def select_entries(self, values: Tensor) -> Tensor:
        """[n, entries of the numbers component] -> the value of PREVIOUS_ENTRIES for the next step."""
        return functional.pad(values[:, torch.from_numpy(self._entry_indices)].double(), (0, 1), value=1)

    def look_up_entries(self, table: FrameTable, frames: IndexArray) -> Tensor:
        values = table.tables[-1].values
        return self.select_entries(torch.from_numpy(np.array([values[table.rows[i][-1]] for i in frames.tolist()])))

    @staticmethod
    def compute_deltas(entries: Tensor, previous_entries: Tensor) -> Tensor:
        return ((entries - previous_entries)[..., :-1] * previous_entries[..., -1:]).float().nan_to_num()

    def compute_step_deltas(self, frames: Frames, steps: StepHistory) -> Tensor:
        """[envs, steps, entries]"""
        values = frames.tables[-1][frames.rows[steps.frames.ravel(), -1]]
        entries = self.select_entries(torch.from_numpy(values)).unflatten(0, steps.frames.shape)
        previous_entries = torch.cat([torch.from_numpy(steps.state[PREVIOUS_ENTRIES])[:, None], entries[:, :-1]], dim=1)
        return self.compute_deltas(entries, previous_entries * torch.from_numpy(~steps.first)[..., None])
