"""Parsing settings from TOML files and from KEY=VALUE on the command line."""

import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..errors import InputError
from . import merge_tables

MAX_FILE_BYTES = 2**20
LOSS_PREFIX = "ppo.auxiliary_losses."


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than 1 MiB, the limit for a configuration file.")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def parse_value(text: str) -> Any:
    """Parse a TOML value, or return the text itself, so that strings need no quotes."""
    text = text.strip()
    if text.lower() in ("true", "false"):  # as a string, "False" would be truthy
        return text.lower() == "true"
    for candidate in (text, "0" + text if text.startswith(".") else text):
        try:
            return tomllib.loads(f"value = {candidate}")["value"]
        except tomllib.TOMLDecodeError:
            continue
    return text


def nest_value(key: str, value: Any) -> dict[str, Any]:
    """("a.b", 1) as {"a": {"b": 1}}."""
    if key.startswith(LOSS_PREFIX):  # the name of a loss may contain dots
        return {"ppo": {"auxiliary_losses": {key.removeprefix(LOSS_PREFIX).strip("'\""): value}}}
    head, _, rest = key.partition(".")
    return {head: nest_value(rest, value) if rest else value}


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{assignment!r} is not of the form KEY=VALUE.")
        tables = merge_tables(tables, nest_value(key.strip(), parse_value(value)))
    return tables
