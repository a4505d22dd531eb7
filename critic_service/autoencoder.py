"""Novelty as reconstruction error. Each observation component has its own autoencoder, with equal weight."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..agent.encoders.numbers import Features
from ..agent.encoders.pictures import PixelScaler
from ..common.data.frames import Frames
from ..common.data.spaces import ObservationComponent, Spaces

PATCH_SIZE, BLOCK_SIZE, CHANNELS, CODE_SIZE = 4, 3, 16, 32
HIDDEN_SIZE = 64


class ImageAutoencoder(nn.Module):
    """Two convolutions whose strides equal their kernels, a linear bottleneck, and a symmetric decoder."""

    valid_mask: Tensor

    def __init__(self, component: ObservationComponent) -> None:
        super().__init__()
        height, width, depth = component.shape
        self.size = math.prod(component.shape)
        self._grid = (math.ceil(height / (PATCH_SIZE * BLOCK_SIZE)), math.ceil(width / (PATCH_SIZE * BLOCK_SIZE)))
        self._padding = -height % (PATCH_SIZE * BLOCK_SIZE), -width % (PATCH_SIZE * BLOCK_SIZE)
        grid_feature_count = math.prod(self._grid) * CHANNELS
        # Such a convolution is a linear map of each patch, and runs several times faster when written as one.
        self.patch_in, self.patch_out = (
            nn.Linear(PATCH_SIZE**2 * depth, CHANNELS),
            nn.Linear(CHANNELS, PATCH_SIZE**2 * depth),
        )
        self.block_in = nn.Linear(BLOCK_SIZE**2 * CHANNELS, CHANNELS)
        self.block_out = nn.Linear(CHANNELS, BLOCK_SIZE**2 * CHANNELS)
        self.code_in, self.code_out = nn.Linear(grid_feature_count, CODE_SIZE), nn.Linear(CODE_SIZE, grid_feature_count)
        self.scale = PixelScaler(depth, component.dtype == np.uint8)
        valid_mask = functional.pad(torch.ones(1, *component.shape), (0, 0, 0, self._padding[1], 0, self._padding[0]))
        # 1 for image pixels, 0 for padding.
        self.register_buffer("valid_mask", self._split_into_patches(valid_mask).flatten(3), persistent=False)

    def observe(self, images: Tensor) -> None:
        self.scale.observe(images)

    def _split_into_patches(self, padded: Tensor) -> Tensor:
        """[n, H, W, C] -> [n, blocks, patches of a block, pixels, C]."""
        (rows, columns), image_count, depth = self._grid, len(padded), padded.shape[-1]
        # Patch rows are copied as 32-bit words, which is faster than copying bytes.
        words = padded.reshape(image_count, rows, BLOCK_SIZE, PATCH_SIZE, columns, BLOCK_SIZE, PATCH_SIZE * depth).view(
            torch.int32
        )
        words = words.permute(0, 1, 4, 2, 5, 3, 6).reshape(image_count, rows * columns, BLOCK_SIZE**2, -1)
        return words.view(padded.dtype).unflatten(3, (-1, depth))

    def forward(self, images: Tensor) -> Tensor:
        """ô − o: [n, values]."""
        patches = self.scale(self._split_into_patches(self.scale.pad_channels(images, *self._padding))).flatten(3)
        blocks = functional.elu(self.block_in(functional.elu(self.patch_in(patches)).flatten(2)))
        blocks = functional.elu(self.code_out(self.code_in(blocks.flatten(1)))).view_as(blocks)
        errors = self.patch_out(functional.elu(self.block_out(blocks)).unflatten(2, (BLOCK_SIZE**2, CHANNELS))).sub_(
            patches
        )
        return (errors * self.valid_mask if any(self._padding) else errors).flatten(1)


class VectorAutoencoder(nn.Module):
    """The code is at most half the input's size, so it cannot learn the identity. Text bytes are numeric inputs."""

    def __init__(self, component: ObservationComponent) -> None:
        super().__init__()
        self.features = Features(component)
        self.size, code_size = self.features.size, min(CODE_SIZE, max(1, self.features.size // 2))
        sizes = (self.size, HIDDEN_SIZE), (HIDDEN_SIZE, code_size), (code_size, HIDDEN_SIZE), (HIDDEN_SIZE, self.size)
        first, second, third, last = (nn.Linear(*pair) for pair in sizes)
        self.layers = nn.Sequential(first, nn.ELU(), second, third, nn.ELU(), last)

    def observe(self, values: Tensor) -> None:
        self.features.observe(values)

    def forward(self, values: Tensor) -> Tensor:
        features = self.features(values if values.is_floating_point() else values.double())
        return self.layers(features) - features


class Autoencoder(nn.Module):
    def __init__(self, spaces: Spaces, norm: str) -> None:
        super().__init__()
        self._norm_order = {"l1": 1, "l2": 2}[norm]
        self._networks = [
            ImageAutoencoder(component) if component.kind == "image" else VectorAutoencoder(component)
            for component in spaces.components
        ]
        self.parts = nn.ModuleList(self._networks)

    def observe(self, frames: Frames, visits: np.ndarray, device: torch.device) -> None:
        for network, table in zip(self._networks, frames.tables, strict=True):
            network.observe(torch.from_numpy(table))

    def forward(self, components: Sequence[Tensor]) -> Tensor:
        """‖o − ô‖ for each frame, as a mean over its values so that the frame's size does not set the scale."""
        errors = []
        for network, values in zip(self._networks, components, strict=True):
            difference = network(values)
            norm = difference.abs().sum(1) if self._norm_order == 1 else torch.linalg.vector_norm(difference, dim=1)
            errors.append(norm / network.size ** (1 / self._norm_order))
        return torch.stack(errors).mean(0)

    def get_metrics(self, mean_novelty: float, device: torch.device) -> dict[str, float]:
        return {"autoencoder_loss": mean_novelty}
