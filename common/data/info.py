"""The numbers in an environment's `info`, as metrics with a bounded set of labels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

MAX_INFO_KEYS, MAX_KEY_LENGTH, MAX_DEPTH = 32, 64, 3
MAX_INFO_VALUE = 1e30
# These have their own metric, or are the bookkeeping of Gymnasium and EnvPool.
SKIPPED_KEYS = frozenset(("is_success", "completed_share", "action_mask", "final_obs", "final_info", "env_id"))

InfoColumns = dict[str, np.ndarray]  # float64 [rows] by key; NaN where a row lacks it


def is_valid_key(key: str) -> bool:
    return 0 < len(key) <= MAX_KEY_LENGTH and key.isprintable()


def iterate_entries(info: Mapping, prefix: str = "") -> Iterator[tuple[str, Mapping, Any]]:
    """Yield each entry's name, with "." between nested keys, its table, and its key in that table."""
    for key, value in info.items():
        if key in SKIPPED_KEYS or (name := f"{prefix}{key}")[len(prefix) :].startswith("_") or not is_valid_key(name):
            continue
        if not isinstance(value, dict):
            yield name, info, key
        elif name.count(".") < MAX_DEPTH:
            yield from iterate_entries(value, f"{name}.")


def find_entry(info: Mapping | None, name: str) -> tuple[Mapping, str]:
    """Return the table and the key for a name as `iterate_entries` gives it. The table may lack the key."""
    info, (head, _, rest) = info or {}, name.partition(".")
    return find_entry(info[head], rest) if name not in info and isinstance(info.get(head), dict) else (info, name)


def convert_number(value: Any) -> float:
    """NaN unless `value` is one finite number or boolean, which may be in an array."""
    if not isinstance(value, int | float):
        is_single = hasattr(value, "dtype") and hasattr(value, "item") and math.prod(value.shape) == 1
        if not (is_single and isinstance(value := value.item(), int | float)):
            return math.nan
    return float(value) if abs(value) <= MAX_INFO_VALUE else math.nan


def collect_numbers(infos: Sequence[Mapping | None]) -> InfoColumns:
    """One row for each of `infos`."""
    columns: InfoColumns = {}
    for row, info in enumerate(infos):
        for name, table, key in iterate_entries(info) if info else ():
            if not math.isnan(number := convert_number(table[key])):
                if name not in columns and len(columns) < MAX_INFO_KEYS:
                    columns[name] = np.full(len(infos), np.nan)
                if name in columns:
                    columns[name][row] = number
    return columns


def concatenate_columns(parts: Sequence[InfoColumns], row_counts: Sequence[int]) -> InfoColumns:
    """Keeps the first MAX_INFO_KEYS keys."""
    return {
        key: np.concatenate(
            [part[key] if key in part else np.full(n, np.nan) for part, n in zip(parts, row_counts, strict=True)]
        )
        for key in islice(dict.fromkeys(chain.from_iterable(parts)), MAX_INFO_KEYS)
    }
