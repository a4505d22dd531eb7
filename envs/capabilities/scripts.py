"""An episode's script: the items that it shows, one per step, with blank steps of random number between them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

KIND, KEY, VALUE, ANSWER = range(4)  # an item's columns; the answer is never shown
BLANK, CUE, OTHER, QUERY = range(4)  # its kinds
NONE = -1  # for a key, a value or an answer
MAX_LEAD_STEPS = 8


def make_items(
    shape: tuple[int, int], kind: ArrayLike, key: ArrayLike = NONE, value: ArrayLike = NONE, answer: ArrayLike = NONE
) -> np.ndarray:
    """Return [episodes, items, 4]. Each column is broadcast to `shape`."""
    items = np.empty((*shape, 4), np.int32)
    for column, values in enumerate((kind, key, value, answer)):
        items[..., column] = values
    items[items[..., KIND] == BLANK, KEY:] = NONE
    return items


def draw_permutations(rng: np.random.Generator, count: int, size: int) -> np.ndarray:
    return rng.random((count, size)).argsort(1)


def shuffle_items(rng: np.random.Generator, items: np.ndarray) -> np.ndarray:
    return np.take_along_axis(items, draw_permutations(rng, *items.shape[:2])[..., None], 1)


class Phase(NamedTuple):
    items: np.ndarray
    first_gap: tuple[int, int] = (1, 3)  # the range of the blank step count before its first item, inclusive
    gap: tuple[int, int] = (0, 1)  # and before each later item


def lay_out_phases(rng: np.random.Generator, phases: list[Phase]) -> tuple[np.ndarray, np.ndarray]:
    """Return each step's item, [episodes, steps, 4], and the episodes' lengths. No episode starts with an item."""
    items = np.concatenate([phase.items for phase in phases], axis=1)
    limits = np.array([gap for phase in phases for gap in [phase.first_gap, *[phase.gap] * (phase.items.shape[1] - 1)]])
    limits[0] = 1, MAX_LEAD_STEPS
    times = (1 + rng.integers(limits[:, 0], limits[:, 1], items.shape[:2], endpoint=True)).cumsum(1) - 1
    steps = make_items((len(items), int((1 + limits[:, 1]).sum())), BLANK)
    steps[np.arange(len(items))[:, None], times] = items
    return steps, times[:, -1] + 1
