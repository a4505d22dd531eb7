"""Incrementally reads a metrics.jsonl, which grows and which a rollback may truncate, in bounded memory."""

import math
from collections import defaultdict
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ..common.metrics import METRICS
from ..common.store.metrics_file import EVALUATION, Line, iterate_chunks, parse_line

MAX_POINTS = 400
READ_BYTES = 2**22  # a larger backlog is subsampled evenly to this size; every evaluation is still read
EVALUATION_KEYS = [key for key, metric in METRICS.items() if metric.group == "evaluation"]


class _Series:
    """Metric values in bins of equal width in steps. The width doubles when there are more than `MAX_POINTS` bins."""

    def __init__(self) -> None:
        self._bins = np.zeros((0, 7))  # count, Σ step, Σ value, minimum, maximum, last step, last value
        self._width = 1

    def add(self, steps: np.ndarray, values: np.ndarray) -> None:
        bins = np.concatenate([self._bins, np.column_stack([np.ones(len(steps)), steps, *[values] * 3, steps, values])])
        mean_steps = bins[:, 1] / bins[:, 0]
        while len(bins) > MAX_POINTS and np.ptp(mean_steps) > self._width * (MAX_POINTS - 1):
            self._width *= 2
        starts = np.flatnonzero(np.diff(np.floor(mean_steps / self._width), prepend=np.nan))
        sums, lows, highs = bins[:, :3], bins[:, 3], bins[:, 4]
        parts = np.add.reduceat(sums, starts), np.minimum.reduceat(lows, starts), np.maximum.reduceat(highs, starts)
        self._bins = np.column_stack([*parts, bins[np.append(starts[1:], len(bins)) - 1, 5:]])

    def list_points(self) -> list[list[float]]:
        """Return [mean step, mean, minimum, maximum, last step, last value] per bin. The extremes preserve spikes."""
        return [
            [round(steps / count), float(f"{values / count:.5g}"), low, high, int(step), value]
            for count, steps, values, low, high, step, value in self._bins.tolist()
        ]


class Curves:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.revision = 0  # incremented whenever the curves change
        self._reset()

    def _reset(self) -> None:
        self._series: dict[tuple[str, str | None], _Series] = defaultdict(_Series)
        self._position, self._last_line = 0, b""
        self.latest: dict[str, Any] = {}
        self.revision += 1

    def read_new_lines(self) -> None:
        try:
            file = self._path.open("rb")
        except FileNotFoundError:
            if self._position:
                self._reset()
            return
        with file:
            # The size cannot detect a rollback, since the file may have regrown. Timestamps make lines unique.
            file.seek(self._position - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:
                self._reset()
            fraction = READ_BYTES / max(1, file.seek(0, 2) - self._position)
            file.seek(self._position)
            updates = []
            for chunk in filter(None, iterate_chunks(file)):
                self._position, self._last_line = self._position + len(chunk), _get_line_at(chunk, len(chunk) - 1)
                updates += _sample_lines(chunk, fraction)
                self._add_lines(_parse_evaluations(chunk), EVALUATION_KEYS)
        self._add_lines(updates, [key for key in METRICS if key not in EVALUATION_KEYS])
        if updates:
            self.latest = {key: value for key, value in updates[-1].items() if key in METRICS and _is_number(value)}
            self.revision += 1

    def _add_lines(self, lines: list[Line], keys: list[str]) -> None:
        steps = np.array([line["step"] for line in lines], float)
        for key in keys:
            column = [line.get(key) for line in lines]
            columns: dict[str | None, list[Any]] = {None: column}
            if METRICS[key].label:
                tables = [table if isinstance(table, dict) else {} for table in column]
                labels = dict.fromkeys(chain.from_iterable(tables))
                columns = {label: [table.get(label) for table in tables] for label in labels}
            for label, values in columns.items():
                numbers = np.array([value if type(value) in (int, float) else math.nan for value in values], float)
                if (is_finite := np.isfinite(numbers)).any():
                    self._series[key, label].add(steps[is_finite], numbers[is_finite])

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"key": key, "label": label, "points": series.list_points()}
            for (key, label), series in self._series.items()
        ]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _get_line_at(chunk: bytes, offset: int) -> bytes:
    return chunk[chunk.rfind(b"\n", 0, offset) + 1 : chunk.index(b"\n", offset) + 1]


def _sample_lines(chunk: bytes, fraction: float) -> list[Line]:
    """Parse about `fraction` of the lines in `chunk`, including the first and the last."""
    if fraction >= 1:
        return list(filter(None, map(parse_line, chunk.splitlines())))
    offsets = np.linspace(0, len(chunk) - 1, 2 + int(fraction * len(chunk) / len(_get_line_at(chunk, 0))), dtype=int)
    return list(
        filter(None, map(parse_line, dict.fromkeys(_get_line_at(chunk, offset) for offset in offsets.tolist())))
    )


def _parse_evaluations(chunk: bytes) -> list[Line]:
    """Parse only the step, which is a line's first key, and the evaluation metrics of each line that has them."""
    lines, end = [], 0
    while match := EVALUATION.search(chunk, end):
        offset = match.start()
        start, end = chunk.rfind(b"\n", 0, offset) + 1, chunk.index(b"\n", offset)
        lines.append(parse_line(chunk[start : chunk.find(b",", start) + 1] + chunk[offset:end]))
    return list(filter(None, lines))
