"""The settings of a run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from ..common.errors import InputError
from .arrays import Floats


@dataclass(frozen=True)
class Settings:
    step_size: float  # α in trial n is step_size + 1 / (10 n)
    discount: float  # γ, applied to moves only
    first_temperature: float
    last_temperature: float
    trace_decay: float = 1.0  # SARSA's λ
    replacing: bool = False  # a visit sets SARSA's trace to 1 instead of adding 1
    beta: float = 1.0  # VAPS's β

    def __post_init__(self) -> None:
        for name in ("step_size", "first_temperature", "last_temperature"):
            if not 0 < (value := getattr(self, name)) < math.inf:
                raise InputError(f"The {name.replace('_', ' ')} must be a positive number, not {value}.")
        for name in ("discount", "trace_decay", "beta"):
            if not 0 <= (value := getattr(self, name)) <= 1:
                raise InputError(f"The {name.replace('_', ' ')} must be between 0 and 1, not {value}.")


@dataclass(frozen=True)
class Parameters:
    """The hyperparameters of one trial, each [runs], so that runs with different settings can be batched."""

    step_size: Floats
    temperature: Floats
    discount: Floats
    trace_decay: Floats
    replacing: Floats
    beta: Floats


def make_parameter_columns(settings: Sequence[Settings]) -> dict[str, Floats]:
    """An array [runs] for each field."""
    return {field.name: np.array([getattr(s, field.name) for s in settings], dtype=float) for field in fields(Settings)}
