"""Converting frames back to the observation space's structure, for user plug-ins."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...common.compute.tensors import upload_array
from ...common.data.frames import Frames
from ...common.data.observations import build_tree
from ...common.data.spaces import Leaf, Spaces
from .chunks import MAX_KEPT_BYTES


def convert_to_space_values(spaces: Spaces, component_values: Sequence[Tensor]) -> Any:
    """`component_values` has one [n, ...] tensor per observation component."""
    values_by_path = {}
    for component, tensor in zip(spaces.components, component_values, strict=True):
        if component.kind == "image":
            (leaf,) = component.leaves
            unflattened = tensor.reshape(len(tensor), *(leaf.reduced_shape[axis] for axis in leaf.axes))
            tensor = unflattened.permute(0, *(1 + np.argsort(leaf.axes)).tolist())
        leaf_tensors = (
            tensor.split([leaf.size for leaf in component.leaves], dim=1) if component.kind == "numbers" else [tensor]
        )
        for leaf, leaf_tensor in zip(component.leaves, leaf_tensors, strict=True):
            values_by_path[leaf.path] = (
                leaf_tensor.reshape(len(leaf_tensor), *leaf.reduced_shape).to(_get_dtype(leaf)).contiguous()
            )
    return build_tree(spaces.observation, [values_by_path[leaf.path] for leaf in spaces.observation])


def _get_dtype(leaf: Leaf) -> torch.dtype:
    return torch.uint8 if leaf.quantised else getattr(torch, leaf.dtype)


def observe_frames(
    spaces: Spaces, frames: Frames, visits: np.ndarray, device: torch.device
) -> Iterator[tuple[Any, Tensor]]:
    """Yield the arguments for `observe`, in chunks of about MAX_KEPT_BYTES."""
    chunk_size = max(1, MAX_KEPT_BYTES // spaces.frame_bytes)
    for chunk_slice in (slice(start, start + chunk_size) for start in range(0, len(frames), chunk_size)):
        yield (
            convert_to_space_values(spaces, [upload_array(part, device) for part in frames[chunk_slice]]),
            upload_array(visits[chunk_slice].copy(), device),
        )
