"""The convolutions for uint8 images without repeated windows, in the fastest layout for bfloat16 or for one channel.

A convolution whose kernel is twice its stride s is a 2×2 one of stride 1 over blocks of s×s cells, each taken as one
cell with more channels. Pixels are rearranged once per batch, as int8. The pixel scale is folded into the weights.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...common.compute.tensors import take_rows
from ...common.data.frames import view_rows_as_items
from .convolutional import ConvolutionalEncoder

SIDE = 4  # the first convolution's stride
CHUNK_BYTES = 2**21  # of images whose activations fit in the CPU cache
CHUNK_SIZE_COUNT = 8  # distinct chunk sizes, limited because oneDNN compiles a kernel for each


def _space_to_depth(cells: Tensor, side: int) -> Tensor:
    """[n, C, H, W] -> [n, side × side × C, H / side, W / side], both in channels-last layout."""
    count, _, height, width = cells.shape
    rows = cells.permute(0, 2, 3, 1).reshape(count, height // side, side, width // side, -1)
    return rows.transpose(2, 3).flatten(3).permute(0, 3, 1, 2)


class Blocks:
    """A callable that maps indices into `images` to the output of `encoder.project` for those images."""

    def __init__(self, encoder: ConvolutionalEncoder, images: Tensor) -> None:
        _, height, width, depth = encoder.resize_images(images[:1]).shape
        blocks = np.empty((len(images), height // SIDE, width // SIDE, SIDE * SIDE * depth), np.uint8)
        self._chunk_size = CHUNK_SIZE_COUNT * -(-CHUNK_BYTES // (CHUNK_SIZE_COUNT * blocks[0].nbytes))
        for image_chunk, block_chunk in zip(
            images.split(self._chunk_size), torch.from_numpy(blocks).split(self._chunk_size), strict=True
        ):
            lines = (
                encoder.resize_images(image_chunk)
                .numpy()
                .reshape(len(image_chunk), height // SIDE, SIDE, -1, SIDE * depth)
            )
            rows = view_rows_as_items(lines)[..., 0]
            block_chunk.numpy().view(rows.dtype)[:] = rows.transpose(0, 1, 3, 2)
            block_chunk ^= 128
        self._encoder, self._blocks = encoder, torch.from_numpy(blocks.view(np.int8))

    def __call__(self, indices: Tensor) -> Tensor:
        encoder, dtype = self._encoder, self._encoder.precision
        (first_weight, bias), (second_weight, second_bias), (third_weight, third_bias) = (
            layer.parameters() for layer in encoder.convolutions
        )
        first_weight, bias = _space_to_depth(first_weight, SIDE) / 127.5, bias + first_weight.sum((1, 2, 3)) / 255
        kernels = [
            weight.to(dtype, memory_format=torch.channels_last)
            for weight in (first_weight, _space_to_depth(second_weight, 2), third_weight)
        ]
        biases, cells, peaks = [tensor.to(dtype) for tensor in (bias, second_bias, third_bias)], [], []
        channel_kernels = first_weight.permute(0, 2, 3, 1).flatten(1)[:, None]
        for chunk_indices in functional.pad(indices, (0, -len(indices) % (self._chunk_size // CHUNK_SIZE_COUNT))).split(
            self._chunk_size
        ):
            pixels = take_rows(self._blocks, chunk_indices).to(dtype).permute(0, 3, 1, 2)
            hidden = torch.relu_(functional.conv2d(pixels, kernels[0], biases[0]))
            if encoder.pools:  # recompute the maxima, which avoids a gradient for every other position
                peaks.append(channel_kernels @ self._gather_peak_pixels(chunk_indices, hidden.detach()).float().mT)
            hidden = torch.relu_(functional.conv2d(_space_to_depth(hidden, 2), kernels[1], biases[1]))
            hidden = torch.relu_(functional.conv2d(hidden, kernels[2], biases[2], stride=2))
            cells.append(hidden.permute(0, 2, 3, 1).flatten(1))
        pooled = torch.relu(torch.cat(peaks, dim=2)[:, 0].T + bias) if peaks else None
        return encoder.project(torch.cat(cells).float(), pooled)[: len(indices)]

    def _gather_peak_pixels(self, indices: Tensor, hidden: Tensor) -> Tensor:
        """[channels, n, values]: the input pixels at each channel's maximum in the first layer's output."""
        _, height, width, _ = self._blocks.shape
        peak_positions = functional.max_pool2d(hidden, hidden.shape[2:], return_indices=True)[1].flatten(1).T
        corners = indices * (height * width) + peak_positions + peak_positions // (width - 1)
        return take_rows(
            self._blocks.flatten(0, 2), corners[..., None] + torch.tensor([0, 1, width, width + 1])
        ).flatten(2)
