"""Starts runs. `from vsmm.launch import train` is the Python entry point."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .local import Placement
    from .runs import Result, resume, train

__all__ = ["Placement", "Result", "resume", "train"]

# Takes effect if torch is not yet loaded. Its idle threads would otherwise spin and starve a busy machine.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def __getattr__(name: str) -> Any:
    """Import lazily, so that a child process loads only its own service."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module(".runs", __name__), name)
