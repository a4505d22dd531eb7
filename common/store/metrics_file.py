"""Reading metrics.jsonl, whose last line may be incomplete during a run, and any line of which may be corrupt."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from pydantic_core import from_json

CHUNK_BYTES = 2**22
EVALUATION = re.compile(rb'"eval_\w+": ?\{')  # matches exactly those lines that contain an evaluation

Line = dict[str, Any]


def parse_line(line: bytes) -> Line | None:
    """Return None for a corrupt line, so that the rest of the run stays readable."""
    try:
        metrics = from_json(line)
    except ValueError:
        return None
    return metrics if isinstance(metrics, dict) and type(metrics.get("step")) is int else None


def iterate_chunks(file: BinaryIO) -> Iterator[bytes]:
    """Yield the complete lines from the current file position, in chunks of about CHUNK_BYTES."""
    while chunk := file.read(CHUNK_BYTES):
        if not chunk.endswith(b"\n"):
            chunk += file.readline()
        if not chunk.endswith(b"\n"):
            yield chunk[: chunk.rfind(b"\n") + 1]
            return
        yield chunk


def read_metrics(path: Path) -> list[Line]:
    if not path.exists():
        return []
    with path.open("rb") as file:
        return [metrics for chunk in iterate_chunks(file) for metrics in map(parse_line, chunk.splitlines()) if metrics]


def find_end_offset(file: BinaryIO, step: int) -> int:
    """The end offset of the last complete line up to `step`. Searches backwards, since the file may be large."""
    size, tail_bytes = file.seek(0, 2), 2**16
    while True:
        start = file.seek(max(0, size - tail_bytes))
        *lines, incomplete_line = file.read().split(b"\n")
        end = size - len(incomplete_line)
        for line in reversed(lines[start > 0 :]):
            if (metrics := parse_line(line)) and metrics["step"] <= step:
                return end
            end -= len(line) + 1
        if start == 0:
            return 0
        tail_bytes *= 4
