"""Reducing an image's size, and converting it to greyscale or RGB for display and for perceptual hashing."""

import math

import numpy as np

from .frames import Pixels, view_rows_as_items

MAX_TILES = 16


def reduce_images(images: np.ndarray, factor: int) -> np.ndarray:
    """Average uint8 or float32 [..., H, W, C] over `factor` × `factor` blocks. Incomplete blocks are dropped."""
    *batch_shape, height, width, channels = images.shape
    height, count, is_bytes = height // factor, factor**2, images.dtype == np.uint8
    row_groups = images[..., : height * factor, :, :].reshape(*batch_shape, height, factor, -1)
    lines = np.add.reduce(row_groups, -2, np.min_scalar_type(256 * count) if is_bytes else np.float32).ravel()
    # Summing at every pixel, and then selecting, is faster than strided sums.
    sums = lines.copy()
    for offset in range(channels, factor * channels, channels):
        sums[:-offset] += lines[offset:]
    pixels = view_rows_as_items(sums.reshape(*batch_shape, height, width, channels))
    sums = np.ascontiguousarray(pixels[..., : width - width % factor : factor, :]).view(sums.dtype)
    return ((sums + count // 2) // count).astype(np.uint8) if is_bytes else sums / count


def convert_to_rgb(image: np.ndarray, span: tuple[float, float] | None = None) -> Pixels:
    """Convert [H, W, C] to greyscale or RGB bytes, mapping `span` to 0–255. Extra channels are tiled in a grid."""
    if span is not None:
        low, high = map(float, span)
        image = np.rint((image - np.float64(low)) * (255 / (high - low) if high > low else 0)).astype(np.uint8)
    height, width, channels = image.shape
    depth = 3 if channels % 3 == 0 else 1
    tiles = image.reshape(height, width, -1, depth)[:, :, :MAX_TILES]
    columns = math.ceil(math.sqrt(tiles.shape[2]))
    tiles = np.pad(tiles, [(0, 0), (0, 0), (0, -tiles.shape[2] % columns), (0, 0)]) if columns > 1 else tiles
    grid = tiles.reshape(height, width, -1, columns, depth).transpose(2, 0, 3, 1, 4)
    return grid.reshape(-1, columns * width, depth)
