"""Reading a `VectorEnv`'s `info`, which is a dict of batched values."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

from ...common.data.info import MAX_INFO_KEYS, MAX_INFO_VALUE, InfoColumns, convert_number, find_entry, iterate_entries
from ...common.data.observations import convert_to_numpy
from .vector_meter import get_presence


def _get_column(table: Mapping, key: Any, env_count: int) -> Any:
    """Return the entry if it has one value for each environment, else None."""
    values = table.get(key)
    values = convert_to_numpy(values) if hasattr(values, "shape") else values
    return values if isinstance(values, list | tuple | np.ndarray) and _count_rows(values) == env_count else None


def _count_rows(values: list | tuple | np.ndarray) -> int:
    return len(values) if getattr(values, "ndim", 1) else 0


def select_values(info: Mapping, name: str, rows: np.ndarray, env_count: int) -> list[Any]:
    table, key = find_entry(info, name)
    if (values := _get_column(table, key, env_count)) is None:
        return [None] * len(rows)
    is_present = get_presence(table, key, env_count)
    return [values[row] if is_present[row] else None for row in rows.tolist()]


def select_numbers(info: Mapping, rows: np.ndarray, is_selected: np.ndarray, env_count: int) -> InfoColumns:
    """One value for each of `rows`, which is NaN unless `is_selected`."""
    columns = {}
    for name, table, key in iterate_entries(info):
        if (values := _get_column(table, key, env_count)) is None:
            continue
        if not isinstance(values, np.ndarray) or values.dtype == object:
            numbers = np.array([convert_number(values[row]) for row in rows.tolist()])
        elif values.size == env_count and values.dtype.kind in "biuf":
            numbers = values.reshape(env_count)[rows].astype(float)
        else:
            continue
        is_present = is_selected & (np.abs(numbers) <= MAX_INFO_VALUE)
        if f"_{key}" in table:
            is_present &= get_presence(table, key, env_count)[rows]
        if is_present.any():
            columns[name] = np.where(is_present, numbers, np.nan)
    return dict(islice(columns.items(), MAX_INFO_KEYS))
