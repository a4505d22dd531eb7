"""Merging layers of settings."""

from collections.abc import Mapping
from typing import Any


def merge_tables(*layers: Mapping[str, Any], key_prefix: str = "") -> dict[str, Any]:
    """Merge tables recursively; later layers take precedence. An empty `eval.variants` removes earlier variants."""
    result: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            if isinstance(value, Mapping):
                base_table = result.get(key) if value or f"{key_prefix}{key}" != "eval.variants" else None
                value = merge_tables(
                    base_table if isinstance(base_table, dict) else {}, value, key_prefix=f"{key_prefix}{key}."
                )
            result[key] = value
    return result
