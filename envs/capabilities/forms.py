"""Showing each row's current item, at a random position, as a vector or as an image."""

import numpy as np
from gymnasium.spaces import Box

from ...common.errors import InputError
from .scripts import ANSWER, BLANK, KIND, NONE, QUERY
from .tasks import Task

POSITION_COUNT = 2
SIDE, CELL_PIXELS, STRIP_CELLS, NOISE_MASK = 36, 4, 4, 31
CODE_COUNT, CODE_FACTOR = 2 ** (3 * STRIP_CELLS), 1399  # odd, so that each index has its own dense code


class VectorForm:
    """The vector has one block per position. The item's has its kind, key and value one-hot; the others are zeros."""

    def __init__(self, task: Task) -> None:
        self._offsets = np.array([-1, QUERY, QUERY + task.key_count])  # BLANK has no entry
        self._block_size = QUERY + task.key_count + task.value_count
        self.space = Box(0, 1, (POSITION_COUNT * self._block_size,), np.float32)

    def render_items(self, items: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        size, starts = (
            POSITION_COUNT * self._block_size,
            self._block_size * rng.integers(POSITION_COUNT, size=(len(items), 1)),
        )
        is_shown = (items[:, :ANSWER] != NONE) & (items[:, KIND, None] != BLANK)
        vectors = np.zeros((len(items), size + 1), np.float32)  # the last entry takes what is not shown
        vectors[
            np.arange(len(items))[:, None], np.where(is_shown, starts + self._offsets + items[:, :ANSWER], size)
        ] = 1
        return vectors[:, :size].copy()


class ImageForm:
    """The kind, key and value are three strips of coloured cells, over noise in which no image repeats."""

    def __init__(self, task: Task) -> None:
        if task.key_count >= CODE_COUNT:
            raise InputError(f"An image can show {CODE_COUNT - 1:,} keys. Lower the difficulty, or use vectors.")
        self.space = Box(0, 255, (SIDE, SIDE, 3), np.uint8)
        codes = np.append(np.arange(1, CODE_COUNT), 0) * CODE_FACTOR  # NONE selects the last, which is black
        bits = (codes[:, None] >> np.arange(3 * STRIP_CELLS) & 1).astype(np.uint8).reshape(-1, 1, STRIP_CELLS, 3)
        self._strips = (bits * (255 - NOISE_MASK)).repeat(CELL_PIXELS, 1).repeat(CELL_PIXELS, 2)

    def render_items(self, items: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        noise = rng.bit_generator.random_raw(len(items) * SIDE * SIDE * 3 // 8)
        images, rows = (
            noise.view(np.uint8).reshape(-1, SIDE, SIDE, 3) & NOISE_MASK,
            np.flatnonzero(items[:, KIND] != BLANK),
        )
        height, width = ANSWER * CELL_PIXELS, STRIP_CELLS * CELL_PIXELS
        glyphs = self._strips[items[rows, :ANSWER]].reshape(-1, height, width, 3)
        corners = CELL_PIXELS * rng.integers((SIDE - np.array([height, width])) // CELL_PIXELS + 1, size=(len(rows), 2))
        for row, (top, left), glyph in zip(rows.tolist(), corners.tolist(), glyphs, strict=True):
            images[row, top : top + height, left : left + width] += glyph
        return images


FORMS = {"vectors": VectorForm, "images": ImageForm}
