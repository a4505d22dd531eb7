"""Cells group similar images, so that visits can be counted where no frame repeats exactly.

A cell is one stored descriptor. Both radii are shares of the median distance between two frames of a batch. Samples of
noise are all about equally far apart, so the margin between the radii leaves them in one cell or in none.
"""

from typing import NamedTuple

import numpy as np

from .arrays import Arrays
from .frames import EMPTY
from .thumbnails import DESCRIPTOR_SIZE

MATCH_RADIUS = 0.4  # a frame is in its nearest cell if that is within this distance
CREATION_RADIUS = 0.6  # a frame may become a cell if none is within this distance
MAX_NEW_CELLS = 32  # per batch
TRIAL_BATCHES = 4  # a new cell is deleted unless a frame matches it within this many batches

_ROW_TYPE = np.dtype(
    [("descriptor", np.float32, DESCRIPTOR_SIZE), ("id", np.int64), ("visits", np.int64), ("last_batch", np.int64)]
)
_FIELDS = "descriptor", "id", "visits", "last_batch"


class Cells(NamedTuple):
    """Each is int64 [frames]."""

    ids: np.ndarray  # EMPTY for a frame that is in no cell. An ID is never reused
    visits: np.ndarray  # of the frame's cell, over the whole run


def _compute_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    first, second = first.astype(np.float64), second.astype(np.float64)
    squares = np.square(first).sum(1)[:, None] + np.square(second).sum(1) - 2 * first @ second.T
    return np.sqrt(squares.clip(min=0))


class CellTable:
    def __init__(self, max_count: int, state: Arrays | None = None) -> None:
        self._max_count = max_count
        self._rows = np.zeros(len(state["id"]) if state else 0, _ROW_TYPE)
        for name in _FIELDS if state else ():
            self._rows[name] = (state or {})[name]

    def snapshot(self) -> Arrays:
        return {name: self._rows[name].copy() for name in _FIELDS} if len(self._rows) else {}

    def assign_cells(self, batch: int, descriptors: np.ndarray) -> Cells:
        """Match each descriptor to a cell of an earlier batch, and then create cells for descriptors far from all."""
        rows, cells = self._rows, Cells(np.full(len(descriptors), EMPTY), np.zeros(len(descriptors), np.int64))
        rng, nearest_distances = np.random.default_rng(batch), np.full(len(descriptors), np.inf)
        scale = float(np.median(np.linalg.norm(descriptors - rng.permutation(descriptors), axis=1)))
        if len(rows):
            distances = _compute_distances(descriptors, rows["descriptor"])
            nearest_distances = distances.min(1)
            is_matched = nearest_distances < MATCH_RADIUS * scale
            row_indices = distances.argmin(1)[is_matched]
            rows["visits"] += np.bincount(row_indices, minlength=len(rows))
            rows["last_batch"][row_indices] = batch
            cells.ids[is_matched], cells.visits[is_matched] = rows["id"][row_indices], rows["visits"][row_indices]

        new_indices = _select_new_cells(
            descriptors, nearest_distances > CREATION_RADIUS * scale, CREATION_RADIUS * scale, rng
        )
        new_rows = np.zeros(len(new_indices), _ROW_TYPE)
        new_rows["descriptor"], new_rows["last_batch"] = descriptors[new_indices], batch
        new_rows["id"] = batch * MAX_NEW_CELLS + np.arange(len(new_rows))
        rows = np.concatenate([rows[(rows["visits"] > 0) | (batch - rows["last_batch"] < TRIAL_BATCHES)], new_rows])
        self._rows = rows[np.argsort(rows["last_batch"], kind="stable")[-self._max_count :]]
        return cells


def _select_new_cells(
    descriptors: np.ndarray, is_far: np.ndarray, radius: float, rng: np.random.Generator
) -> list[int]:
    """Select random descriptors among `is_far`, no two of which are within `radius`."""
    candidates, indices = rng.permutation(np.flatnonzero(is_far)), []
    while len(candidates) and len(indices) < MAX_NEW_CELLS:
        indices.append(int(candidates[0]))
        candidates = candidates[np.linalg.norm(descriptors[candidates] - descriptors[indices[-1]], axis=1) > radius]
    return indices
