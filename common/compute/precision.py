"""bfloat16 for the learner's large matrix products, on CPUs where it is faster. Weights and sums stay float32."""

import logging
import timeit
from functools import partial
from typing import Literal

import torch
from torch import nn

from .tensors import limit_threads

log = logging.getLogger(__name__)

MIN_SPEEDUP = 1.5


class MixedPrecisionModule(nn.Module):
    precision = torch.float32  # which `enable_bfloat16` may lower


def enable_bfloat16(network: nn.Module) -> None:
    for module in network.modules():
        if isinstance(module, MixedPrecisionModule):
            module.precision = torch.bfloat16


def resolve_precision(requested: str, device: torch.device) -> Literal["float32", "bfloat16"]:
    if requested == "float32" or device.type != "cpu":
        return "float32"
    capabilities = torch.cpu.get_capabilities()
    if not any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16")):
        if requested == "bfloat16":
            log.warning("This processor has no bfloat16, so the run continues in float32.")
        return "float32"
    return (
        "bfloat16"
        if requested == "bfloat16"
        or _measure_matmul_seconds(torch.float32) > MIN_SPEEDUP * _measure_matmul_seconds(torch.bfloat16)
        else "float32"
    )


def _measure_matmul_seconds(dtype: torch.dtype) -> float:
    """Time a matrix product. The minimum over repeats is insensitive to other load on the machine."""
    rows, weights = torch.ones(512, 256, dtype=dtype), torch.ones(256, 128, dtype=dtype)
    with limit_threads(1):
        return min(timeit.repeat(partial(torch.mm, rows, weights), repeat=20, number=1))
