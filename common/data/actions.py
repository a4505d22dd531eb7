"""Converting the agent's action rows (discrete, then continuous entries) to environment actions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .observations import build_tree
from .spaces import Spaces


class ActionConverter:
    """Each action entry is clip(offset + scale × agent output, low, high), rounded for an integer dtype."""

    def __init__(self, spaces: Spaces) -> None:
        self.leaves = sorted(spaces.action, key=lambda leaf: leaf.kind == "Box")  # in the order of the agent's row
        self._end_offsets = np.cumsum([leaf.size for leaf in self.leaves]).tolist()
        self.low, self.high = np.concatenate([leaf.bounds for leaf in self.leaves], axis=1)
        discrete_count = len(spaces.discrete_action_sizes)
        # gymnasium.spaces.Box is often given the largest float for "no bound".
        is_bounded = (np.arange(len(self.low)) >= discrete_count) & (self.low > -1e30) & (self.high < 1e30)
        low, high = np.where(is_bounded, [self.low, self.high], [[-1], [1]])
        self.scale, self.offset = (high - low) / 2, ((high + low) / 2).clip(self.low, self.high)
        self.offset[:discrete_count] = self.low[:discrete_count]
        self._declared_leaves = spaces.action

    def __call__(self, rows: np.ndarray) -> list[Any]:
        """Return one environment action per row of `rows`."""
        leaves = self._declared_leaves
        columns = [
            values.tolist() if leaf.kind == "Discrete" else [values[row, ...] for row in range(len(rows))]
            for leaf, values in zip(leaves, self._convert_leaves(rows), strict=True)
        ]
        return [build_tree(leaves, row) for row in zip(*columns, strict=True)] if leaves[0].path else columns[0]

    def convert_batch(self, rows: np.ndarray, convert_array: Callable[[np.ndarray], Any]) -> Any:
        """Return a `VectorEnv`'s action, with `convert_array` applied to each leaf."""
        return build_tree(self._declared_leaves, list(map(convert_array, self._convert_leaves(rows))))

    def scale_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the entries as the environment gets them, in the order of `leaves`."""
        return (self.offset + self.scale * rows).clip(self.low, self.high)

    def _convert_leaves(self, rows: np.ndarray) -> list[np.ndarray]:
        """Return [len(rows), *leaf.shape] for each leaf, in the declared order."""
        values, arrays = self.scale_rows(rows), {}
        for leaf, end in zip(self.leaves, self._end_offsets, strict=True):
            columns = values[:, end - leaf.size : end].reshape(len(rows), *leaf.shape)
            arrays[leaf.path] = (columns if np.dtype(leaf.dtype).kind == "f" else columns.round()).astype(
                leaf.dtype, order="C"
            )
        return [arrays[leaf.path] for leaf in self._declared_leaves]
