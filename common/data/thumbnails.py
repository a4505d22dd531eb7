"""Small summaries of images, in which pixel noise is averaged out."""

from functools import lru_cache

import numpy as np

from .frames import Frames

GRID_SIZE = 12  # blocks along each side of a thumbnail
DESCRIPTOR_SIZE = 128


def compute_thumbnails(images: np.ndarray) -> np.ndarray:
    """[images, height, width, channels] -> [images, values]: the mean of each block and channel."""
    image_count, height, width, depth = images.shape
    block_height, block_width = max(1, height // GRID_SIZE), max(1, width // GRID_SIZE)
    rows, columns = height // block_height, width // block_width
    strips = images[:, : rows * block_height, : columns * block_width].reshape(
        image_count, rows, block_height, columns, block_width, depth
    )
    column_sums = strips.sum(2, dtype=np.uint16 if images.dtype == np.uint8 and block_height < 256 else np.float32)
    block_sums = sum(column_sums[:, :, :, column].astype(np.float32) for column in range(block_width))
    return np.reshape(block_sums, (image_count, -1)) / (block_height * block_width)


def compute_descriptors(frames: Frames) -> np.ndarray:
    """float32 [frames, DESCRIPTOR_SIZE]: a fixed random projection of the thumbnails, which preserves distances."""
    columns = zip(frames.tables, frames.rows.T, strict=True)
    thumbnails = np.hstack([compute_thumbnails(table)[rows] for table, rows in columns if table.ndim == 4])
    return (thumbnails @ _make_projection(thumbnails.shape[1])).astype(np.float32)


@lru_cache(maxsize=1)
def _make_projection(size: int) -> np.ndarray:
    # RandomState's stream is the same in every NumPy release, which saved descriptors rely on.
    return np.random.RandomState(0).standard_normal((size, DESCRIPTOR_SIZE)) / size**0.5
