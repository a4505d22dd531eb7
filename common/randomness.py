"""Python's, NumPy's and torch's global random number generators, which many environments use."""

import random
import sys
from typing import Any

import numpy as np


def _get_torch_generator() -> Any:
    """None if this process has not imported torch, since importing it takes seconds."""
    return getattr(sys.modules.get("torch"), "default_generator", None)


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if generator := _get_torch_generator():
        generator.manual_seed(seed)


class IsolatedRngState:
    """A reusable context with its own global RNG state: entering resumes it, and exiting restores the caller's.

    Environments therefore draw the same numbers whether or not they share their process.
    """

    def __init__(self) -> None:
        self._saved_state: tuple[Any, Any, Any] | None = None

    def __enter__(self) -> None:
        self._swap_state()

    def __exit__(self, *error: object) -> None:
        self._swap_state()

    def _swap_state(self) -> None:
        generator, saved_state = _get_torch_generator(), self._saved_state
        self._saved_state = random.getstate(), np.random.get_state(), generator and generator.get_state()
        if saved_state:
            random.setstate(saved_state[0])
            np.random.set_state(saved_state[1])
            if saved_state[2] is not None:
                generator.set_state(saved_state[2])
