"""Converting an environment's action mask to a flat row with one entry per value of each discrete action."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from .frames import BoolArray
from .observations import convert_to_numpy
from .spaces import Leaf, Spaces

MASK_KEY = "action_mask"  # in `info`, or in a Dict observation


def _select_mask_row(masks: Any, row: int, env_count: int) -> Any:
    """The keys that Gymnasium adds to a batched `info`, such as "_turn" for "turn", mark the rows that have a value."""
    if isinstance(masks, Mapping):
        return {
            key: _select_mask_row(value, row, env_count)
            for key, value in masks.items()
            if not (str(key).startswith("_") and key[1:] in masks) and (f"_{key}" not in masks or masks[f"_{key}"][row])
        }
    if isinstance(masks, tuple):
        return tuple(_select_mask_row(value, row, env_count) for value in masks)
    if np.isscalar(masks) or len(masks) != env_count:
        raise InputError(f"The action mask {masks!r:.100} must have a row for each of the {env_count} environments.")
    return convert_to_numpy(masks[row]) if hasattr(masks[row], "shape") else masks[row]


class MaskConverter:
    def __init__(self, spaces: Spaces, checks_order: bool = True) -> None:
        self._checks_order = checks_order
        self._leaves, self.size = spaces.action, sum(spaces.discrete_action_sizes)
        self._choice_starts = np.cumsum([0, *spaces.discrete_action_sizes])[:-1]
        self._value_counts = {leaf.path: sum(Spaces((), (leaf,)).discrete_action_sizes) for leaf in spaces.action}

    def convert(self, mask: Any) -> BoolArray:
        """`mask` is flat, has an array per discrete action, or is nested like the action space."""
        flat_mask = self._flatten(mask, self._leaves, depth=0)
        if not np.logical_or.reduceat(flat_mask, self._choice_starts).all():
            raise InputError(f"The action mask {mask!r:.100} allows no action. Allow one, or end the episode.")
        return flat_mask

    def convert_batch(self, masks: Any, is_present: BoolArray) -> BoolArray:
        """Convert a `VectorEnv`'s masks to [env_count, size]. A row without `is_present` allows every value."""
        result = np.ones((len(is_present), self.size), bool)
        if len(self._leaves) == 1 and getattr(masks, "shape", None) == result.shape:
            result[is_present] = convert_to_numpy(masks)[is_present] != 0
            if np.logical_or.reduceat(result, self._choice_starts, axis=1).all():
                return result
        for row in np.flatnonzero(is_present).tolist():
            result[row] = self.convert(_select_mask_row(masks, row, len(is_present)))
        return result

    def select_first_allowed(self, masks: BoolArray) -> np.ndarray:
        """[n, size] -> [n, discrete actions]: the lowest allowed value of each."""
        return np.stack([part.argmax(1) for part in np.split(masks, self._choice_starts[1:], axis=1)], axis=1)

    def find_in_observation(self, observation: Any, env_count: int = 1) -> Any:
        """The observation's MASK_KEY entry, or None. An array without `size` entries per row is an ordinary input."""
        mask = observation.get(MASK_KEY) if self.size and isinstance(observation, dict) else None
        return (
            mask
            if mask is None or isinstance(mask, Mapping | tuple) or math.prod(np.shape(mask)) == env_count * self.size
            else None
        )

    def _flatten(self, mask: Any, leaves: Sequence[Leaf], depth: int) -> BoolArray:
        size = self._count_values(leaves)
        if mask is None:
            return np.ones(size, bool)
        branches: dict[Any, list[Leaf]] = {}
        for leaf in leaves if len(leaves[0].path) > depth else ():
            branches.setdefault(leaf.path[depth], []).append(leaf)
        if isinstance(mask, tuple | list) and any(entry is None or isinstance(entry, Mapping) for entry in mask):
            mask = dict(enumerate(mask))  # of a Tuple
        if isinstance(mask, Mapping):
            if unknown_keys := [key for key in mask if key not in branches]:
                raise InputError(f"The action mask has the keys {unknown_keys}; the action space has {list(branches)}.")
            return np.concatenate([self._flatten(mask.get(key), branch, depth + 1) for key, branch in branches.items()])
        try:
            is_nested = isinstance(mask, tuple | list) and not np.isscalar(mask[0])
            arrays = (
                [np.concatenate(entry if isinstance(entry, tuple) else [entry], axis=None) for entry in mask]
                if is_nested
                else [np.ravel(mask)]
            )
        except (TypeError, ValueError, IndexError):
            arrays = []
        if sum(map(len, arrays)) != size:
            name = ".".join(map(str, leaves[0].path[:depth]))
            raise InputError(
                f"An action mask{f' for {name!r}' if name else ''} must have {size} entries, one for each value of "
                f"each discrete action, and this one is {mask!r:.100}."
            )
        if len(leaves) > 1 and self._checks_order:
            self._require_unambiguous(leaves, depth, list(map(len, arrays)))
        return np.concatenate(arrays) != 0

    def _count_values(self, leaves: Sequence[Leaf]) -> int:
        return sum(self._value_counts[leaf.path] for leaf in leaves)

    def _require_unambiguous(self, leaves: Sequence[Leaf], depth: int, array_sizes: list[int]) -> None:
        """Gymnasium sorts a dict's keys, so a positional mask for sorted keys may follow the order as written."""
        discrete_leaves = [leaf for leaf in leaves if self._value_counts[leaf.path]]
        sizes = [self._value_counts[leaf.path] for leaf in discrete_leaves]
        if array_sizes == sizes and len(set(sizes)) == len(sizes):
            return
        keys_by_dict: dict[tuple, dict] = {}
        for leaf in discrete_leaves:
            for index in (index for index in leaf.dict_depths if index >= depth):
                keys_by_dict.setdefault(leaf.path[:index], {})[leaf.path[index]] = None
        for keys in map(list, keys_by_dict.values()):
            is_sortable = len(set(map(type, keys))) == 1
            if len(keys) > 1 and is_sortable and keys == sorted(keys):
                raise InputError(
                    f"The action mask is positional, which is ambiguous for a Dict action space: Gymnasium sorts its "
                    f"keys to {keys}. Give the mask by name, as a dict with those keys."
                )
