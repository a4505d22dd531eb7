"""Parsing device names, and checking that a device works."""

import re
import warnings

import torch

from ..errors import InputError, ResourceError


def get_gpu_error(name: str) -> str | None:
    """Why the GPU is unusable, or None. An outdated driver still lists its GPUs, so this runs a kernel."""
    device = torch.device(name)
    with warnings.catch_warnings(action="ignore"):
        if (device.index or 0) >= (gpu_count := torch.cuda.device_count()):
            return f"torch sees {gpu_count} GPUs"
        try:
            torch.ones(2, device=device).sum().item()
        except (RuntimeError, AssertionError) as error:
            return str(error).strip().splitlines()[0].rstrip(".")
    return None


def choose_device(name: str) -> torch.device:
    """`auto` maps to the CPU until the GPU trial has resolved it."""
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", name):
        raise InputError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
    if name.startswith("cuda") and (error_message := get_gpu_error(name)):
        raise ResourceError(f"Cannot use the device {name!r}: {error_message}. Use --device cpu.")
    return torch.device("cpu" if name == "auto" else name)


def get_device_name(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
