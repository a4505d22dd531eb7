"""What the fast paths in blocks.py and windows.py need of an image encoder."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn


class ConvolutionalEncoder(Protocol):
    convolutions: nn.ModuleList
    precision: torch.dtype
    pools: bool

    @property
    def scale(self) -> Callable[[Tensor], Tensor]: ...

    def resize_images(self, images: Tensor) -> Tensor: ...

    def project(self, cells: Tensor, peaks: Tensor | None) -> Tensor: ...
