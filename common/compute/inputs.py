"""The inputs of one pass through the network, precomputed from a batch on the host.

The pass itself uses no NumPy, so a GPU can receive the inputs in one transfer and replay the pass as a graph.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor


class Ragged(NamedTuple):
    """An array whose length along `axis` varies between passes. Zero padding must not change any result."""

    array: np.ndarray
    axis: int = 0


HostInputs = dict[str, np.ndarray | Ragged]
DeviceInputs = Mapping[str, Tensor]  # `HostInputs` after the upload
# Uploads a named table, valid until the next upload of that name. The result may have extra rows.
UploadTable = Callable[[str, np.ndarray], Tensor]


def make_mean_weights(count: int) -> Ragged:
    """The weights of a mean over `count` rows, to which zero padding contributes nothing."""
    return Ragged(np.full(count, 1 / max(1, count), np.float32))
