"""Moving arrays to a device, and a module's weights back to arrays."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from ..data.arrays import Arrays
from ..errors import InputError


def upload_array(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device`. Only a copy from pinned memory is asynchronous."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def take_rows(table: Tensor, indices: Tensor | np.ndarray) -> Tensor:
    """table[indices], with a faster gradient."""
    indices = torch.from_numpy(indices) if isinstance(indices, np.ndarray) else indices
    return table.index_select(0, indices.flatten().long()).view(*indices.shape, *table.shape[1:])


def get_module_arrays(module: nn.Module) -> Arrays:
    """The module's state, copied from the device in one transfer, widest dtypes first so that all are aligned."""
    tensors = module.state_dict()
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)
    byte_views = [tensors[name].reshape(-1).view(torch.uint8) for name in names]
    host_buffers = dict(
        zip(names, torch.cat(byte_views).cpu().split(list(map(len, byte_views))) if byte_views else (), strict=True)
    )
    return {
        name: host_buffers[name].view(tensor.dtype).numpy().reshape(tensor.shape) for name, tensor in tensors.items()
    }


def load_weights(module: nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    try:
        module.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
    except RuntimeError as error:
        reason = " ".join(str(error).split("\n\t")[1:])[:400]
        raise InputError(f"The run's weights do not fit the network. Has a class of yours changed? {reason}") from None


@contextmanager
def limit_threads(count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@contextmanager
def seed_torch(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generators with `seed` inside the context, and restore their state on exit."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield
