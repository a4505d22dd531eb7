"""Conversion between Gymnasium spaces and `Spaces`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from ..errors import InputError, make_unknown_name_error
from .observations import build_tree
from .spaces import MIN_LONG_VECTOR, Leaf, Spaces

MAX_TABLE_CELLS = 1024  # a larger grid is an image even if its values are not bytes
MIN_SIDE = 8  # of an image
MAX_TEXT_BYTES = 4096


def describe_spaces(
    observation: spaces.Space,
    action: spaces.Space,
    frame_key: str | None = None,
    channels: str | None = None,
    quantise: bool = False,
    max_pixels: int | None = None,
) -> Spaces:
    """`frame_key`, `channels`, `quantise` and `max_pixels` are the `[task]` settings of the same names."""
    path, dict_depths = (), ()
    if frame_key is not None and isinstance(observation, spaces.Dict):
        if frame_key not in observation.spaces:
            raise make_unknown_name_error("task.frame_key", frame_key, map(str, observation.spaces))
        path, dict_depths, observation = (frame_key,), (0,), observation[frame_key]
    observation_leaves = list(_iterate_leaves(observation, "observation", path, dict_depths))
    observation_leaves = (
        [_make_quantised_leaf(observation_leaves, channels)]
        if quantise
        else [_classify_leaf(leaf, channels) for leaf in observation_leaves]
    )
    action_leaves = tuple(_iterate_leaves(action, "action"))
    if not observation_leaves or not action_leaves:
        raise InputError(f"The {'action' if observation_leaves else 'observation'} space is empty.")
    if any(leaf.kind == "Text" for leaf in action_leaves):
        raise InputError(f"The action space {action} holds a Text, which an agent cannot write.")
    return Spaces(tuple(_choose_reduction(leaf, max_pixels) for leaf in observation_leaves), action_leaves)


def _choose_reduction(leaf: Leaf, max_pixels: int | None) -> Leaf:
    """Select the smallest reduction that leaves an image at most `max_pixels`, without a side below MIN_SIDE."""
    if leaf.axis is None or not max_pixels:
        return leaf
    (height, width), factor = leaf.shape[leaf.axis : leaf.axis + 2], 1
    while (height // factor) * (width // factor) > max_pixels and min(height, width) // (factor + 1) >= MIN_SIDE:
        factor += 1
    return replace(leaf, reduction=factor)


def _iterate_leaves(
    space: spaces.Space, space_name: str, path: tuple[int | str, ...] = (), dict_depths: tuple[int, ...] = ()
) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        dict_depths += (len(path),) * isinstance(space, spaces.Dict)
        for key, subspace in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from _iterate_leaves(subspace, space_name, (*path, key), dict_depths)
        return
    shape, dtype = tuple(map(int, space.shape or ())), str(space.dtype)
    match space:
        case spaces.Box():
            leaf = Leaf(path, "Box", shape, dtype, _compress_bound(space.low), _compress_bound(space.high))
        case spaces.Discrete():
            leaf = Leaf(
                path, "Discrete", (), dtype, _compress_bound(space.start), _compress_bound(space.start + space.n - 1)
            )
        case spaces.MultiDiscrete():
            leaf = Leaf(
                path,
                "MultiDiscrete",
                shape,
                dtype,
                _compress_bound(space.start),
                _compress_bound(space.start + space.nvec - 1),
            )
        case spaces.MultiBinary():
            leaf = Leaf(path, "MultiBinary", shape, dtype, (0,), (1,))
        case spaces.Text():
            max_character_bytes = max(len(character.encode()) for character in space.character_set)
            leaf = Leaf(
                path, "Text", (min(max_character_bytes * space.max_length, MAX_TEXT_BYTES),), "uint8", (0,), (255,)
            )
        case _ if space.dtype is not None and space.dtype.kind == "U":  # such as MiniGrid's MissionSpace
            leaf = Leaf(path, "Text", (512,), "uint8", (0,), (255,))
        case _:
            raise InputError(
                f"The {space_name} space holds {space}, whose values have no fixed size. vsmm takes Box, Discrete, "
                "MultiDiscrete, MultiBinary and Text, and Dicts and Tuples of them. Convert it with a --wrapper."
            )
    if leaf.size:
        yield replace(leaf, dict_depths=dict_depths)


def _compress_bound(values: Any) -> tuple[float, ...]:
    flat = np.ravel(values)
    return tuple((flat[:1] if (flat == flat[:1]).all() else flat).astype(float).tolist())


def _choose_height_axis(leaf: Leaf, channels: str | None) -> int:
    shape = leaf.shape
    if channels and len(shape) > 2:
        return len(shape) - (2 if channels == "first" else 3)

    return max(range(len(shape) - 1), key=lambda axis: _rank_height_axis(shape, axis))


def _rank_height_axis(shape: tuple[int, ...], axis: int) -> tuple[bool, int, bool, int, int]:
    """In order of priority: 1 or 3 channels, sides of at least MIN_SIDE, equal sides, long sides, channels last."""
    height, width = shape[axis : axis + 2]
    has_colour_axis, short_side = len(shape) == 3 and shape[0 if axis else 2] in (1, 3), min(height, width)
    return has_colour_axis, min(short_side, MIN_SIDE), height == width, short_side, -axis


def has_ambiguous_axes(leaf: Leaf) -> bool:
    """Whether another pair of an image's axes is about as likely to be its height and width as the chosen pair."""
    if leaf.axis is None or len(leaf.shape) < 3:
        return False
    *_, second_rank, best_rank = sorted(_rank_height_axis(leaf.shape, axis) for axis in range(len(leaf.shape) - 1))
    return best_rank[:3] == second_rank[:3] and best_rank[3] < 2 * second_rank[3]


def _classify_leaf(leaf: Leaf, channels: str | None) -> Leaf:
    """Mark a large grid whose cells all have the same bounds as an image. Other Boxes are treated as vectors."""
    if leaf.kind != "Box":
        return leaf
    if len(leaf.shape) >= 2:
        image = replace(leaf, axis=_choose_height_axis(leaf, channels))
        bounds = image.bounds.reshape(2, *leaf.shape).transpose(0, *(1 + axis for axis in image.axes))
        height, width = bounds.shape[1:3]
        is_large = min(height, width) >= MIN_SIDE and (leaf.is_bytes or height * width > MAX_TABLE_CELLS)
        if (channels and len(leaf.shape) > 2) or (is_large and (bounds == bounds[:, :1, :1]).all()):
            leaf = image
    leaf = replace(leaf, is_long_float32=leaf.axis is None and leaf.dtype == "float32" and leaf.size >= MIN_LONG_VECTOR)
    is_long = max(len(leaf.low), len(leaf.high)) > MAX_TABLE_CELLS  # too long for a message header
    return replace(leaf, low=(min(leaf.low),), high=(max(leaf.high),)) if is_long else leaf


def _make_quantised_leaf(leaves: list[Leaf], channels: str | None) -> Leaf:
    images = [leaf for leaf in leaves if leaf.kind == "Box" and len(leaf.shape) in (2, 3)]
    if len(images) > 1:
        names = [leaf.name for leaf in images]
        raise InputError(f"The observation holds several images, {names}. Choose one with --set task.frame_key=NAME.")
    if not images:
        raise InputError(
            "The observation is not an image and holds none: a Box of shape (H, W), (H, W, C) or (C, H, W)."
        )
    low, high = min(images[0].low), max(images[0].high)
    if not 0 < high - low < 1e30:
        raise InputError(
            f"The observation space has the bounds {low:g} and {high:g}, so its pixel range is unknown. "
            "Give the Box the frames' real range, such as 0 and 1."
        )
    return replace(images[0], low=(low,), high=(high,), axis=_choose_height_axis(images[0], channels), quantised=True)


def make_observation_space(task_spaces: Spaces) -> spaces.Space:
    """The observation space as the agent receives it. A Text is a Box of its zero-padded UTF-8 bytes."""
    leaves = task_spaces.observation
    return build_tree(
        leaves, list(map(_make_leaf_space, leaves)), lambda entries: spaces.Dict(list(entries.items())), spaces.Tuple
    )


def _make_leaf_space(leaf: Leaf) -> spaces.Space:
    low, high = leaf.bounds.reshape(2, *leaf.shape)[:, *map(slice, leaf.reduced_shape)]
    dtype: Any = np.dtype(leaf.dtype).type
    match leaf.kind:
        case "Discrete":
            return spaces.Discrete(int(high - low + 1), start=int(low))
        case "MultiDiscrete":
            return spaces.MultiDiscrete((high - low + 1).astype(dtype), dtype, start=low.astype(dtype))
        case "MultiBinary":
            return spaces.MultiBinary(leaf.shape)
        case _ if leaf.quantised:
            return spaces.Box(0, 255, leaf.reduced_shape, np.uint8)
        case _:
            return spaces.Box(_cast_bound(low, dtype), _cast_bound(high, dtype), leaf.reduced_shape, dtype)


def _cast_bound(bound: np.ndarray, dtype: Any) -> np.ndarray:
    """The maximum of a 64-bit integer rounds up as a float, and would overflow in a plain cast."""
    if np.dtype(dtype).kind not in "iu":
        return np.asarray(bound, dtype)
    maximum = np.iinfo(dtype).max
    return np.where(bound >= maximum, dtype(maximum), np.where(bound >= maximum, 0, bound).astype(dtype))
