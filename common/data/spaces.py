"""A task's observation and action spaces, as serialisable data.

An observation or an action is a tree of leaves. The network takes an observation as components: one per image, one
per text, and one of kind "numbers" that concatenates all other leaves.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from pydantic import TypeAdapter

MAX_CODES = 10_000  # a Discrete entry with more values than this is treated as a scalar
MIN_LONG_VECTOR = 2**14  # the length from which a vector costs as much as an image


@dataclass(frozen=True)
class Leaf:
    path: tuple[int | str, ...]  # the keys that lead to it
    kind: Literal["Box", "Discrete", "MultiDiscrete", "MultiBinary", "Text"]
    shape: tuple[int, ...]  # as the environment returns it; for a Text, its maximum length in bytes
    dtype: str
    low: tuple[float, ...]  # one value for all entries, or one per entry
    high: tuple[float, ...]  # inclusive
    axis: int | None = None  # an image's height axis; the next is its width. All other axes are channels.
    quantised: bool = False  # to bytes, between its bounds
    is_long_float32: bool = False  # a float32 vector whose component is too large to store as float64
    dict_depths: tuple[int, ...] = ()  # the indices into `path` at which the container is a Dict; empty before format 3
    reduction: int = 1  # an image's pixels are averaged over square blocks with this side

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bounds(self) -> np.ndarray:
        """[2, size]: the lowest and the highest value of each entry."""
        return np.stack([np.broadcast_to(bound, self.size) for bound in (self.low, self.high)]).astype(float)

    @property
    def axes(self) -> list[int]:
        """An image's axes in the order height, width, channels."""
        assert self.axis is not None
        spatial_axes = [self.axis, self.axis + 1]
        return spatial_axes + [axis for axis in range(len(self.shape)) if axis not in spatial_axes]

    @property
    def reduced_shape(self) -> tuple[int, ...]:
        """`shape` as the agent receives it."""
        spatial_axes = () if self.axis is None else self.axes[:2]
        return tuple(side // self.reduction if axis in spatial_axes else side for axis, side in enumerate(self.shape))

    @property
    def is_bounded(self) -> bool:
        """A Box is often given the extreme value of a wide dtype for "no bound"."""
        dtype = np.dtype(self.dtype)
        limit = np.iinfo(dtype).max if dtype.kind in "iu" and dtype.itemsize >= 4 else 1e30
        return max(map(abs, self.low + self.high)) < float(limit)

    @property
    def is_bytes(self) -> bool:
        is_integer = np.dtype(self.dtype).kind in "biu"
        return self.quantised or (is_integer and min(self.low) >= 0 and max(self.high) <= 255)


@dataclass(frozen=True)
class ObservationComponent:
    kind: Literal["image", "text", "numbers"]
    leaves: tuple[Leaf, ...]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """For an image: height, width and channels."""
        if self.kind != "image":
            return (sum(leaf.size for leaf in self.leaves),)
        height, width, *channels = (self.leaves[0].reduced_shape[axis] for axis in self.leaves[0].axes)
        return height, width, math.prod(channels)

    @cached_property
    def dtype(self) -> np.dtype:
        if self.kind == "numbers":
            is_exact = all(np.can_cast(leaf.dtype, np.float32) or leaf.is_bytes for leaf in self.leaves)
            return np.dtype(np.float32 if is_exact and any(x.is_long_float32 for x in self.leaves) else np.float64)
        return np.dtype(np.uint8 if self.leaves[0].is_bytes else np.float32)

    @cached_property
    def bounds(self) -> np.ndarray:
        return np.concatenate([leaf.bounds for leaf in self.leaves], axis=1)

    @cached_property
    def codes(self) -> tuple[int, ...]:
        """The number of categories of each entry, or 0 for a non-categorical entry. Empty for an image."""
        if self.kind == "image":
            return ()
        is_categorical = np.repeat(
            [leaf.kind.endswith("Discrete") for leaf in self.leaves], [x.size for x in self.leaves]
        )
        counts = np.where(is_categorical, self.bounds[1], 0) - np.where(is_categorical, self.bounds[0] - 1, 0)
        return tuple(np.where(counts <= MAX_CODES, counts, 0).astype(int).tolist())

    @cached_property
    def has_codes(self) -> bool:
        return any(self.codes)

    def __str__(self) -> str:
        codes = f", of {self.codes} values"[:80] if self.has_codes else ""
        return f"{self.shape}" + ("" if self.kind == "image" and self.dtype == np.uint8 else f" [{self.kind}{codes}]")


@dataclass(frozen=True)
class Spaces:
    """An action is a row of floats: the zero-based discrete entries, then the continuous ones, nominally in [−1, 1]."""

    observation: tuple[Leaf, ...]
    action: tuple[Leaf, ...]
    guessed: bool = False  # from a checkpoint that has only the network's sizes

    @cached_property
    def components(self) -> tuple[ObservationComponent, ...]:
        images = [ObservationComponent("image", (leaf,)) for leaf in self.observation if leaf.axis is not None]
        texts = [ObservationComponent("text", (leaf,)) for leaf in self.observation if leaf.kind == "Text"]
        numeric_leaves = tuple(leaf for leaf in self.observation if leaf.axis is None and leaf.kind != "Text")
        return *images, *texts, *([ObservationComponent("numbers", numeric_leaves)] if numeric_leaves else [])

    @cached_property
    def discrete_action_sizes(self) -> tuple[int, ...]:
        """The number of values of each discrete action entry."""
        return tuple(int(high - low + 1) for leaf in self.action if leaf.kind != "Box" for low, high in leaf.bounds.T)

    @property
    def continuous_action_size(self) -> int:
        """The number of continuous action entries."""
        return sum(leaf.size for leaf in self.action if leaf.kind == "Box")

    @property
    def action_size(self) -> int:
        return len(self.discrete_action_sizes) + self.continuous_action_size

    @property
    def frame_bytes(self) -> int:
        return sum(math.prod(component.shape) * component.dtype.itemsize for component in self.components)

    def __str__(self) -> str:
        continuous_suffix = f" with {self.continuous_action_size} continuous" if self.continuous_action_size else ""
        return (
            f"frames of shape {' + '.join(map(str, self.components))} "
            f"and actions {self.discrete_action_sizes}{continuous_suffix}"
        )

    def is_compatible_with(self, other: "Spaces") -> bool:
        """Whether `other` has the same network inputs and outputs."""
        signature, other_signature = (
            (
                [
                    (component.kind, component.shape, component.dtype, component.codes)
                    for component in spaces.components
                ],
                spaces.discrete_action_sizes,
                spaces.continuous_action_size,
            )
            for spaces in (self, other)
        )
        return signature == other_signature

    def align_to(self, expected: "Spaces") -> "Spaces":
        """These spaces with the leaf order, image layouts and containers that a network for `expected` was trained on.

        The order of a Dict's keys may differ between processes, and the choice of image axes between releases.
        """
        if expected.guessed:
            return self
        return Spaces(
            _align_leaves(self.observation, expected.observation), _align_leaves(self.action, expected.action)
        )

    @staticmethod
    def parse(fields: dict[str, Any]) -> "Spaces":
        """Inverse of `asdict` followed by a JSON round trip."""
        return TypeAdapter(Spaces).validate_python(fields)


def _align_leaves(leaves: tuple[Leaf, ...], expected_leaves: tuple[Leaf, ...]) -> tuple[Leaf, ...]:
    leaves_by_path = {leaf.path: leaf for leaf in leaves}
    if leaves_by_path.keys() != {leaf.path for leaf in expected_leaves}:
        return leaves
    return tuple(_align_leaf(leaves_by_path[expected.path], expected) for expected in expected_leaves)


def _align_leaf(leaf: Leaf, expected: Leaf) -> Leaf:
    if (leaf.kind, leaf.shape, leaf.quantised) != (expected.kind, expected.shape, expected.quantised):
        return leaf
    if not expected.is_bounded:  # bounds that were added since would rescale an action
        leaf = replace(leaf, low=expected.low, high=expected.high)
    names = "axis", "is_long_float32", "dict_depths", "reduction"
    return replace(leaf, **{name: getattr(expected, name) for name in names})
