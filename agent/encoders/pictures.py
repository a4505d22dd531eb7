"""Image encoders with three convolutions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...common.compute.precision import MixedPrecisionModule
from ..layers import initialise_layer
from ..plugins import Encoder
from .blocks import Blocks
from .chunks import Embed, embed_in_chunks
from .moments import Moments
from .parallel import apply_in_threads
from .windows import WindowTable

CONVOLUTIONS = ((16, 8, 4), (32, 4, 2), (32, 3, 2))  # channels, kernel, stride
RECEPTIVE_FIELD, STRIDE = 36, 16  # of the three convolutions combined, in pixels
MIN_BLOCK_IMAGES, MAX_BLOCK_BYTES = 256, 2**28  # of a batch's images; `Blocks` copies them
SAMPLE_VALUES = 2**21  # sampled per batch for the running statistics


class PixelScaler(nn.Module):
    """Pixels [..., channels] as floats of about ±1.

    uint8 input whose first batch spans at least half its range maps from 0..255 to [−1, 1]. Other input, such as depths
    or small codes, is standardised channel by channel.
    """

    full_range: Tensor

    def __init__(self, channels: int, is_bytes: bool) -> None:
        super().__init__()
        self.moments, self.is_fixed = Moments(channels), is_bytes
        self.register_buffer("full_range", torch.tensor(is_bytes))  # is_fixed, serialised with the weights
        self.register_load_state_dict_post_hook(PixelScaler._on_state_loaded)

    def _on_state_loaded(self, *_: object) -> None:
        self.is_fixed = bool(self.full_range)

    def observe(self, images: Tensor) -> None:
        if self.is_fixed and self.moments.count > 0:
            return
        self.is_fixed = self.is_fixed and int(images.max()) - int(images.min()) >= 128
        self.full_range.fill_(self.is_fixed)
        self.moments.observe(images[:: images.numel() // SAMPLE_VALUES + 1])

    def pad_channels(self, images: Tensor, bottom: int, right: int) -> Tensor:
        """Pad unscaled [n, H, W, C] images: with black if `is_fixed`, else with NaN, which scales to the mean."""
        images = images if self.is_fixed else images.float()
        fill = 0 if self.is_fixed else math.nan
        return functional.pad(images, (0, 0, 0, right, 0, bottom), value=fill) if bottom or right else images

    def forward(self, pixels: Tensor) -> Tensor:
        if self.is_fixed:
            return pixels.to(torch.float32, copy=True).mul_(2 / 255).sub_(1)
        return torch.where(pixels.isnan(), 0, self.moments(pixels))


class PictureEncoder(Encoder, MixedPrecisionModule):
    """For a space of the shape [height, width] or [height, width, channels]."""

    def __init__(self, space: Any, size: int) -> None:
        super().__init__()
        if len(space.shape or ()) not in (2, 3):
            raise ValueError(f"expected one channels-last image of 2 or 3 dimensions, got {space}")
        *sides, channels = self._shape = (*space.shape, 1)[:3]
        self._zooms = [math.ceil(RECEPTIVE_FIELD / side) for side in sides]
        self._margins = [
            -(side * zoom - RECEPTIVE_FIELD) % STRIDE for side, zoom in zip(sides, self._zooms, strict=True)
        ]
        cell_count = math.prod(
            (side * zoom + margin - RECEPTIVE_FIELD) // STRIDE + 1
            for side, zoom, margin in zip(sides, self._zooms, self._margins, strict=True)
        )
        self.scale, self.convolutions = PixelScaler(channels, space.dtype == np.uint8), nn.ModuleList()
        for out_channels, kernel, stride in CONVOLUTIONS:
            self.convolutions.append(initialise_layer(nn.Conv2d(channels, out_channels, kernel, stride)))
            channels = out_channels
        self.linear = initialise_layer(nn.Linear(cell_count * channels, size))
        self.norm = nn.LayerNorm(size)
        self._windows: dict[bool, WindowTable] = {}  # keyed by `scale.is_fixed`

    pools = False

    def observe(self, values: Tensor, visits: Tensor) -> None:
        self.scale.observe(values.reshape(-1, *self._shape))

    def resize_images(self, images: Tensor) -> Tensor:
        """Upscale small images and pad all, so that the convolutions cover every pixel. [n, H, W, C]."""
        for axis, zoom in enumerate(self._zooms, start=1):
            if zoom > 1:
                images = images.repeat_interleave(zoom, dim=axis)
        return self.scale.pad_channels(images, *self._margins)

    def forward(self, values: Tensor) -> Tensor:
        return self.normalise(self.encode_unnormalised(values.reshape(-1, *self._shape)))

    def encode_unnormalised(self, images: Tensor) -> Tensor:
        return self._apply_convolutions(images)

    def _apply_convolutions(self, images: Tensor) -> Tensor:
        hidden = self.scale(self.resize_images(images)).permute(0, 3, 1, 2)  # channels-last in memory, the fast layout
        peaks = None
        for convolution in self.convolutions:
            hidden = torch.relu_(convolution(hidden))
            if self.pools and peaks is None:
                peaks = functional.max_pool2d(hidden, hidden.shape[2:]).flatten(1)  # several times as fast as amax
        return self.project(hidden.permute(0, 2, 3, 1).flatten(1), peaks)

    def project(self, cells: Tensor, peaks: Tensor | None) -> Tensor:
        """cells: the last convolution's output, flattened by row, column and channel."""
        return self.linear(cells)

    def normalise(self, embeddings: Tensor, mean_weights: Tensor | None = None) -> Tensor:
        return self.norm(embeddings)

    def prepare_table(self, images: Tensor, thread_count: int) -> Embed:
        """Return a fast equivalent of `forward` for repeated calls on subsets of a batch's `images`."""
        encode, weights = self._prepare_unnormalised(images, thread_count), list(self.parameters())
        return lambda indices, mean_weights: self.normalise(
            apply_in_threads(encode, indices, thread_count, weights), mean_weights
        )

    def _prepare_unnormalised(self, images: Tensor, thread_count: int) -> Callable[[Tensor], Tensor]:
        def encode_chunk(indices: Tensor) -> Tensor:
            return self._apply_convolutions(images.index_select(0, indices))

        fast_encode = self._make_cpu_fast_path(images) if images.is_cpu else None
        return fast_encode or (
            lambda indices: embed_in_chunks(encode_chunk, indices, images[0].nbytes, True, thread_count)
        )

    def _make_cpu_fast_path(self, images: Tensor) -> Callable[[Tensor], Tensor] | None:
        """The convolutions and `project` by image index: with a WindowTable if enough repeat, or else with Blocks."""
        if self.scale.is_fixed not in self._windows:
            self._windows = {self.scale.is_fixed: WindowTable(self, [shape[1:] for shape in CONVOLUTIONS])}
        windows = self._windows[self.scale.is_fixed]
        if (cells := windows.compute_cells(images.numpy())) is not None:
            return lambda indices: windows.encode(cells[indices.numpy()])
        can_use_blocks = self.scale.is_fixed and len(images) >= MIN_BLOCK_IMAGES and images.nbytes <= MAX_BLOCK_BYTES
        # In float32, blocks are faster only for one channel, whose plain gradient takes oneDNN six times as long.
        is_faster = self.precision != torch.float32 or self._shape[2] == 1
        return Blocks(self, images) if can_use_blocks and is_faster else None


class PooledEncoder(PictureEncoder):
    """For small objects that move, which the plain encoder must learn separately at every position.

    It adds a global max pool of the first convolution's channels. The component common to all frames would dominate
    those features, so it subtracts a running mean, as batch normalisation does.
    """

    pools = True
    MOMENTUM = 0.2
    mean: Tensor

    def __init__(self, space: Any, size: int) -> None:
        super().__init__(space, size)
        self.from_peaks = initialise_layer(nn.Linear(CONVOLUTIONS[0][0], size), gain=2)
        initialise_layer(self.linear, gain=0.4)  # so that the pooled features dominate initially
        self.register_buffer("mean", torch.zeros(size))

    def project(self, cells: Tensor, peaks: Tensor | None) -> Tensor:
        # With the mean subtracted, nothing else bounds the cells. They can grow a hundredfold and dominate `peaks`.
        cells = 0.5 * functional.layer_norm(cells, cells.shape[1:])
        return self.linear(cells) + self.from_peaks(peaks)

    def normalise(self, embeddings: Tensor, mean_weights: Tensor | None = None) -> Tensor:
        if self.training:  # these are a minibatch's distinct images
            batch_mean = embeddings.mean(0) if mean_weights is None else mean_weights @ embeddings
            self.mean.lerp_(batch_mean.detach(), self.MOMENTUM)
            embeddings = embeddings - (
                batch_mean - batch_mean.detach()
            )  # no change in value, but no gradient to shift all frames alike
        return self.norm(embeddings - self.mean)


class PaletteEncoder(PooledEncoder):
    """Adds a colour histogram of a uint8 image, so that a tiny object is detectable among large moving ones.

    Each of up to 64 quantised colours yields n / (n + 1), where n is its area in units of four pixels.
    """

    GAIN = 10
    channel_multipliers: Tensor

    def __init__(self, space: Any, size: int) -> None:
        super().__init__(space, size)
        channels = min(3, self._shape[2])  # the last, which in a stack of frames are the newest
        self._levels, self._stride = (16, 8, 4)[channels - 1], 1 + (min(self._shape[:2]) >= 64)
        self.from_colours = initialise_layer(nn.Linear(self._levels**channels, size, bias=False), gain=1)
        self.register_buffer("channel_multipliers", float(self._levels) ** torch.arange(channels), persistent=False)

    def count_colours(self, images: Tensor) -> Tensor:
        pixels = images[:, :: self._stride, :: self._stride, -len(self.channel_multipliers) :].float()
        codes = (pixels.mul_(self._levels / 256).floor_() @ self.channel_multipliers).flatten(1).long()
        counts = pixels.new_zeros(len(codes), self.from_colours.in_features)
        counts = counts.scatter_add(1, codes, pixels.new_full((), self._stride**2 / 4).expand(codes.shape))
        return self.GAIN * counts / (counts + 1)

    def encode_unnormalised(self, images: Tensor) -> Tensor:
        return super().encode_unnormalised(images) + self.from_colours(self.count_colours(images))

    def _prepare_unnormalised(self, images: Tensor, thread_count: int) -> Callable[[Tensor], Tensor]:
        encode = super()._prepare_unnormalised(images, thread_count)
        if not images.is_cpu:  # a CUDA graph rereads the table for each batch

            def count_rows(indices: Tensor) -> Tensor:
                return self.count_colours(images.index_select(0, indices))

            return lambda indices: (
                encode(indices) + self.from_colours(embed_in_chunks(count_rows, indices, images[0].nbytes))
            )
        colours = torch.cat([self.count_colours(chunk) for chunk in images.split(64)])
        return lambda indices: encode(indices) + self.from_colours(colours.index_select(0, indices))


def make_image_encoder(name: str, space: Any, size: int) -> PictureEncoder:
    encoder_types = {"plain": PictureEncoder, "pooled": PooledEncoder}
    return encoder_types.get(name, PaletteEncoder if space.dtype == np.uint8 else PooledEncoder)(space, size)
