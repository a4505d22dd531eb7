"""Converting an environment's observations and rewards to network inputs."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..errors import InputError
from .frames import Frame
from .images import reduce_images
from .spaces import Leaf, ObservationComponent, Spaces

MAX_STACKED_CHANNELS = 16


def build_tree(
    leaves: Sequence[Leaf], values: Sequence[Any], as_dict: Callable = dict, as_tuple: Callable = tuple, depth: int = 0
) -> Any:
    """Arrange `values`, one per leaf, in the nested structure that the paths of `leaves` describe."""
    if len(leaves[0].path) == depth:
        return values[0]
    branches = {}
    for key in dict.fromkeys(leaf.path[depth] for leaf in leaves):
        leaf_indices = [index for index, leaf in enumerate(leaves) if leaf.path[depth] == key]
        branches[key] = build_tree(
            [leaves[i] for i in leaf_indices], [values[i] for i in leaf_indices], as_dict, as_tuple, depth + 1
        )
    is_tuple = depth not in leaves[0].dict_depths and list(branches) == list(range(len(branches)))
    return as_tuple(branches.values()) if is_tuple else as_dict(branches)


def convert_reward(reward: Any) -> float:
    """NaN unless `reward` is a scalar or a single-element array."""
    try:
        return float(reward)
    except (TypeError, ValueError, OverflowError):
        values = np.asarray(reward, object).ravel() if isinstance(reward, np.ndarray | list | tuple) else ()
        return convert_reward(values[0]) if len(values) == 1 else math.nan


def convert_to_numpy(value: Any) -> np.ndarray:
    """Also converts a JAX array, and a torch tensor on any device."""
    return value.numpy(force=True) if hasattr(value, "requires_grad") else np.asarray(value)


def get_leaf_value(leaf: Leaf, observation: Any, batch_shape: tuple[int, ...] = ()) -> np.ndarray:
    """Extract the value of `leaf`, as [*batch_shape, *leaf.shape]. A Text becomes its zero-padded UTF-8 bytes."""
    try:
        for key in leaf.path:
            observation = observation[key]
        if leaf.kind != "Text":
            value = convert_to_numpy(observation)
        else:
            value = (
                np.stack([_encode_text(leaf, x) for x in observation])
                if batch_shape
                else _encode_text(leaf, observation)
            )
    except (LookupError, TypeError, AttributeError, ValueError):
        raise _make_space_mismatch_error(
            leaf, "an observation without a value", f"that there is a {leaf.kind}"
        ) from None
    if value.dtype.kind not in "biuf":
        raise _make_space_mismatch_error(leaf, f"{observation!r:.60}", f"that it is a {leaf.kind}")
    if value.shape == (shape := batch_shape + leaf.shape):
        return value
    if leaf.size == 1 and value.size == math.prod(shape):
        return value.reshape(shape)
    raise _make_space_mismatch_error(leaf, f"a frame of shape {value.shape}", str(shape))


def _encode_text(leaf: Leaf, text: str) -> np.ndarray:
    if len(data := text.encode()) > leaf.size:
        raise InputError(f"The environment returned a text of {len(data):,} bytes, and the limit is {leaf.size:,}.")
    return np.frombuffer(data.ljust(leaf.size, b"\0"), np.uint8)


class ObservationConverter:
    """Converts an observation to a frame, which may share its memory. `check` validates new frames.

    With `batch_shape=(n,)` it converts a `VectorEnv`'s observation, and each component gains that leading axis.
    """

    def __init__(self, spaces: Spaces, batch_shape: tuple[int, ...] = ()) -> None:
        self._components = spaces.components
        self._readers = [_make_component_reader(component, batch_shape) for component in spaces.components]

    def __call__(self, observation: Any) -> Frame:
        return [read(observation) for read in self._readers]

    def check(self, values: Sequence[Sequence[np.ndarray]]) -> None:
        """Validate `values`, which holds a sequence of arrays per component."""
        for component, component_values in zip(self._components, values, strict=True):
            if component_values and component.dtype != np.uint8:
                self._check_component(component, component_values)

    @staticmethod
    def _check_component(component: ObservationComponent, values: Sequence[np.ndarray]) -> None:
        if (
            not component.has_codes
            and component.dtype == np.float32
            and all(np.isfinite(value).all() for value in values)
        ):
            return  # avoids copying the values
        stacked = np.stack(values).reshape(len(values), -1)
        is_invalid = ~(np.abs(stacked) <= np.finfo(np.float32).max)
        if component.has_codes:
            low, high = component.bounds
            is_invalid |= np.greater(component.codes, 0) & (
                (stacked < low) | (stacked > high) | (stacked != stacked.round())
            )
        if is_invalid.any():
            row, column = np.argwhere(is_invalid)[0]
            leaf = component.leaves[
                np.searchsorted(np.cumsum([leaf.size for leaf in component.leaves]), column, "right")
            ]
            expected = "a finite number" if leaf.kind == "Box" else "{:g} to {:g}".format(*component.bounds[:, column])
            raise _make_space_mismatch_error(leaf, f"the value {stacked[row, column]:g}", expected)


def _make_component_reader(
    component: ObservationComponent, batch_shape: tuple[int, ...]
) -> Callable[[Any], np.ndarray]:
    first_leaf = component.leaves[0]
    if component.kind == "image":
        axes = [*range(len(batch_shape)), *(len(batch_shape) + axis for axis in first_leaf.axes)]
        return partial(_read_image, component, first_leaf, batch_shape, axes)
    if component.kind == "text":
        return lambda observation: get_leaf_value(first_leaf, observation, batch_shape)
    return lambda observation: np.ascontiguousarray(
        np.concatenate(
            [get_leaf_value(leaf, observation, batch_shape).reshape(*batch_shape, -1) for leaf in component.leaves],
            axis=-1,
            dtype=component.dtype,
        )
    )


def _read_image(
    component: ObservationComponent, leaf: Leaf, batch_shape: tuple[int, ...], axes: list[int], observation: Any
) -> np.ndarray:
    image = get_leaf_value(leaf, observation, batch_shape)
    if leaf.quantised and not (image.dtype == np.uint8 and leaf.low + leaf.high == (0, 255)):
        image = _quantise_image(leaf, image.astype(np.float32))
    elif image.dtype != component.dtype:
        with np.errstate(invalid="ignore"):
            original, image = image, image.astype(component.dtype)
        if component.dtype == np.uint8 and not np.array_equal(original, image):
            actual = f"a frame with values from {original.min():g} to {original.max():g}"
            raise _make_space_mismatch_error(
                leaf, actual, f"whole numbers from {min(leaf.low):g} to {max(leaf.high):g}"
            )
    if len(leaf.shape) != 3 or leaf.axis:
        image = image.transpose(axes).reshape(*batch_shape, *leaf.shape[leaf.axis :][:2], -1)
        if 1 < image.shape[-1] <= MAX_STACKED_CHANNELS:  # several times as fast as copying the transposed view
            image = np.stack(list(np.moveaxis(image, -1, 0)), axis=-1, out=np.empty(image.shape, image.dtype))
    return np.ascontiguousarray(image) if leaf.reduction == 1 else reduce_images(image, leaf.reduction)


def _quantise_image(leaf: Leaf, image: np.ndarray) -> np.ndarray:
    (lower_bound,), (upper_bound,), low, high = leaf.low, leaf.high, image.min(), image.max()
    tolerance = (upper_bound - lower_bound) / 1000  # rounding in the environment's own arithmetic
    if not lower_bound - tolerance <= low <= high <= upper_bound + tolerance:
        raise _make_space_mismatch_error(
            leaf, f"a frame with values from {low:g} to {high:g}", f"{lower_bound:g} to {upper_bound:g}"
        )
    if (lower_bound, upper_bound) == (0, 255) and 0 < high <= 1 and ((image > 0.01) & (image < 0.99)).any():
        raise _make_space_mismatch_error(
            leaf, "a frame with values between 0 and 1", "0 to 255, by which it would be black"
        )
    return np.rint((image - lower_bound) * (255 / (upper_bound - lower_bound))).astype(np.uint8)


def _make_space_mismatch_error(leaf: Leaf, actual: str, expected: str) -> InputError:
    location = f" for {leaf.name!r}" if leaf.path else ""
    return InputError(
        f"The environment returned {actual}{location}, but its observation space says {expected}. Fix one of the two."
    )
