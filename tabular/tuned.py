"""The default settings for each problem and algorithm, as found by benchmarks/tabular_tune.py."""

from dataclasses import replace

from ..common.errors import InputError, make_unknown_name_error
from .problems import find_problem
from .settings import Settings
from .training import ALGORITHMS

# Step size, discount, first temperature, last temperature.
TUNED = {
    ("load-unload-3", "vaps"): Settings(0.023, 0.67, 0.36, 0.07),
    ("load-unload-3", "sarsa"): Settings(0.0073, 0.994, 0.0042, 0.00036, trace_decay=1.0, replacing=False),
    ("load-unload", "vaps"): Settings(0.59, 0.89, 2.9, 0.24),
    ("load-unload", "sarsa"): Settings(0.0089, 0.973, 0.018, 0.0028, trace_decay=0.9, replacing=False),
    ("two-loads", "vaps"): Settings(1.1, 0.77, 1.7, 0.41),
    ("two-loads", "sarsa"): Settings(0.028, 0.984, 0.0012, 0.0005, trace_decay=0.9, replacing=True),
    ("maze", "vaps"): Settings(0.13, 0.984, 1.4, 0.51),
    ("maze", "sarsa"): Settings(0.055, 0.995, 0.12, 0.0037, trace_decay=0.9, replacing=False),
    ("baird-moore", "vaps"): Settings(0.007, 0.73, 1.9, 0.037),
    ("baird-moore", "sarsa"): Settings(0.0056, 0.985, 0.55, 0.0075, trace_decay=0.95, replacing=False),
}
ALGORITHM_BY_SETTING = {"beta": "vaps", "trace_decay": "sarsa", "replacing": "sarsa"}


def tuned(problem: str, algorithm: str, **changes: float | None) -> Settings:
    """The tuned settings, with those of `changes` that are not None."""
    find_problem(problem)
    if algorithm not in ALGORITHMS:
        raise make_unknown_name_error("algorithm", algorithm, ALGORITHMS)
    overrides = {name: value for name, value in changes.items() if value is not None}
    for name in overrides:
        if (owner := ALGORITHM_BY_SETTING.get(name, algorithm)) != algorithm:
            raise InputError(
                f"The setting '{name.replace('_', '-')}' belongs to {owner}: leave it out for {algorithm}."
            )
    return replace(TUNED[problem, algorithm], **overrides)
