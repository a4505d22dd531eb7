"""Named arrays as one safetensors file: the format in which weights and state are sent and saved."""

from collections.abc import Mapping

import numpy as np
from safetensors import numpy as safetensors

Arrays = dict[str, np.ndarray]


def serialise_arrays(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the safetensors file as a uint8 array."""
    # safetensors writes an array's raw buffer and ignores its strides.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return np.frombuffer(safetensors.save(contiguous), np.uint8)


def deserialise_arrays(data: np.ndarray) -> Arrays:
    return safetensors.load(data.tobytes())


def add_prefix(prefix: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def select_by_prefix(prefix: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    return {name.removeprefix(f"{prefix}/"): array for name, array in arrays.items() if name.startswith(f"{prefix}/")}
