"""Convolutions over deduplicated image windows.

Distinct frames of a rendered scene are still mostly alike: the same wall fills many windows of many frames. A
convolution has equal outputs for equal windows, so each layer is computed once for each distinct window of its input
and then gathered. The embeddings and their gradients are those of the plain encoder.
"""

from functools import cache

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor
from torch.nn import functional

from ...common.compute.tensors import take_rows
from ...common.data.frames import IndexArray, compute_digest, find_distinct, view_rows_as_items
from .convolutional import ConvolutionalEncoder

MAX_WINDOWS = 200_000  # all layers' windows plus all cached frames' cells; above it, a batch clears the table
SAMPLE_SIZE = 16
CHUNK_SIZE = 64


def _extract_windows(grid: np.ndarray, kernel: int, stride: int) -> np.ndarray:
    """[frames, H, W, C] -> [frames, rows, columns, kernel × kernel × C]."""
    depth, lines = grid.shape[-1], np.ascontiguousarray(grid).reshape(*grid.shape[:2], -1)
    view = sliding_window_view(lines, (kernel, kernel * depth), axis=(1, 2))[:, ::stride, :: stride * depth]
    return np.ascontiguousarray(view_rows_as_items(view)).view(grid.dtype).reshape(*view.shape[:3], -1)


@cache
def _get_hash_factors(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**32, size=count, dtype=np.uint32) | 1


def _deduplicate_rows(rows: np.ndarray) -> tuple[np.ndarray, IndexArray]:
    """Return a subset of `rows` with few duplicates, and for each row the index of an equal row in that subset.

    A hash selects a candidate duplicate, and an exact comparison confirms it.
    """
    words, row_indices = rows.view(np.uint32), np.arange(len(rows))
    bits = len(rows).bit_length() + 1
    buckets, bucket_rows = (
        np.einsum("ij,j", words, _get_hash_factors(words.shape[1])) >> (32 - bits),
        np.empty(2**bits, int),
    )
    bucket_rows[buckets] = row_indices
    representatives = bucket_rows[buckets]
    collisions = np.flatnonzero(words != words.take(representatives, axis=0)) // words.shape[1]
    representatives[collisions] = collisions
    used_indices, index_map = find_distinct(representatives, len(rows))
    return rows[used_indices], index_map[representatives]


class _Layer:
    """The distinct input windows of one convolution: pixels for the first, else the previous layer's window IDs."""

    def __init__(self) -> None:
        self._window_ids: dict[bytes, int] = {}
        self.windows: np.ndarray = np.zeros(0, np.int32)  # over-allocated

    def __len__(self) -> int:
        return len(self._window_ids)

    def assign_ids(self, windows: np.ndarray) -> IndexArray:
        previous_count, window_ids, (rows, row_indices) = (
            len(self),
            self._window_ids,
            _deduplicate_rows(windows.reshape(-1, windows.shape[-1])),
        )
        result = np.array(
            [window_ids.setdefault(row, len(window_ids)) for row in view_rows_as_items(rows)[:, 0].tolist()], np.int32
        )
        if len(self) > len(self.windows):
            self.windows = np.resize(self.windows, (2 * len(self), rows.shape[1])).astype(rows.dtype, copy=False)
        is_new = result >= previous_count
        self.windows[result[is_new]] = rows[is_new]
        return result[row_indices].reshape(windows.shape[:-1])


class WindowTable:
    def __init__(self, encoder: ConvolutionalEncoder, shapes: list[tuple[int, int]]) -> None:
        """`shapes` has each convolution's kernel and stride."""
        self._encoder, self._shapes = encoder, shapes
        self._clear()

    def _clear(self) -> None:
        self._layers = [_Layer() for _ in self._shapes]
        self._cells: dict[bytes, IndexArray] = {}

    def _count_entries(self) -> int:
        return sum(map(len, self._layers)) + sum(map(len, self._cells.values()))

    def compute_cells(self, frames: np.ndarray) -> IndexArray | None:
        """[frames, cells]: each frame's window IDs in the last layer. None if too few windows repeat for a speedup."""
        digests = list(map(compute_digest, frames))
        new_indices = [index for index, key in enumerate(digests) if key not in self._cells]
        if new_indices and self._count_entries() > MAX_WINDOWS:
            self._clear()
            new_indices = list(range(len(frames)))
        if 2 * len(new_indices) > len(frames):
            sample = view_rows_as_items(
                _extract_windows(
                    self._resize_frames(frames[new_indices[:: len(new_indices) // SAMPLE_SIZE + 1]]), *self._shapes[0]
                )
            )
            if 2 * len(set(sample.ravel().tolist())) > sample.size:
                return None
        for start in range(0, len(new_indices), CHUNK_SIZE):
            chunk_indices = new_indices[start : start + CHUNK_SIZE]
            grid: np.ndarray = self._resize_frames(frames[chunk_indices])
            for layer, (kernel, stride) in zip(self._layers, self._shapes, strict=True):
                grid = layer.assign_ids(_extract_windows(grid, kernel, stride))[..., None]
            self._cells.update(
                zip((digests[index] for index in chunk_indices), grid.reshape(len(chunk_indices), -1), strict=True)
            )
        return np.stack([self._cells[key] for key in digests])

    def _resize_frames(self, frames: np.ndarray) -> np.ndarray:
        return self._encoder.resize_images(torch.from_numpy(frames)).numpy()

    def encode(self, cells: IndexArray) -> Tensor:
        """Equivalent to the encoder's `encode_unnormalised`."""
        # For each later layer, and last for each frame: the indices of its inputs among the previous layer's outputs.
        gathers, required_ids = [], cells
        for layer in reversed(self._layers):
            used_indices, index_map = find_distinct(required_ids, len(layer))
            gathers.insert(0, index_map[required_ids])
            required_ids = layer.windows[used_indices]
        pixels = torch.from_numpy(required_ids).unflatten(1, (self._shapes[0][0] ** 2, -1))
        hidden, peaks = self._encoder.scale(pixels).flatten(1), None
        for convolution, gather in zip(self._encoder.convolutions, gathers, strict=True):
            weight, bias = convolution.parameters()
            hidden = torch.relu_(functional.linear(hidden, weight.permute(0, 2, 3, 1).flatten(1), bias))
            if self._encoder.pools:  # a window's maximum is the maximum over its sub-windows
                peaks = functional.embedding_bag(
                    torch.from_numpy(gather), hidden if peaks is None else peaks, mode="max"
                )
            hidden = take_rows(hidden, gather).flatten(1)
        return self._encoder.project(hidden, peaks)
