"""Short texts, such as a mission, read as bytes so that no vocabulary is needed."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...common.data.spaces import ObservationComponent
from ..layers import initialise_layer

BYTE_EMBEDDING_SIZE, WINDOW_SIZE, CHANNEL_COUNT = 8, 12, 64


class TextEncoder(nn.Module):
    """Each channel matches a phrase of up to WINDOW_SIZE bytes, with a position bias, and is max-pooled."""

    def __init__(self, component: ObservationComponent, size: int) -> None:
        super().__init__()
        self.letters = nn.Embedding(256, BYTE_EMBEDDING_SIZE, padding_idx=0)
        self.phrases = initialise_layer(nn.Linear(BYTE_EMBEDDING_SIZE * WINDOW_SIZE, CHANNEL_COUNT))
        self.places = nn.Parameter(torch.zeros(component.shape[0], CHANNEL_COUNT))
        self.linear, self.norm = initialise_layer(nn.Linear(CHANNEL_COUNT, size)), nn.LayerNorm(size)

    def observe(self, values: Tensor, visits: Tensor) -> None:
        """No running statistics are needed."""

    def forward(self, values: Tensor) -> Tensor:
        """uint8 [n, bytes], zero-padded -> [n, size]."""
        if values.device.type == "cpu" and not torch.compiler.is_exporting():
            values = values[:, : max(1, len(values.amax(0).numpy().tobytes().rstrip(b"\0")))]
        windows = self.letters(functional.pad(values.long(), (0, WINDOW_SIZE - 1)).unfold(1, WINDOW_SIZE, 1)).flatten(2)
        matches = torch.relu(self.phrases(windows) + self.places[: values.shape[1]]) * (values != 0)[..., None]
        peaks = matches.amax(1)
        return self.norm(self.linear(peaks - peaks.mean(1, keepdim=True)))
