"""Learning curves."""

import itertools
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..common.errors import InputError
from .training import Result

FORMATS = (".png", ".svg", ".pdf")
POINT_COUNT = 50


def draw_curves(axes: Axes, title: str, results: Mapping[str, Result], optimal_length: float) -> None:
    """For each result, the median and quartiles over runs of the mean length in a block of trials, and the mean."""
    for label, result in results.items():
        lengths = result.lengths
        blocks = np.array_split(np.arange(len(lengths)), min(POINT_COUNT, len(lengths)))
        ends = [block[-1] + 1 for block in blocks]
        means = np.array([lengths[block].mean(axis=0) for block in blocks])
        low, median, high = np.percentile(means, [25, 50, 75], axis=1)
        (line,) = axes.plot(ends, median, label=f"{label}: median, quartiles")
        axes.fill_between(ends, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
        axes.plot(ends, means.mean(axis=1), ":", color=line.get_color(), label=f"{label}: mean")
    axes.axhline(optimal_length, color="black", linestyle="--", linewidth=0.8, label="optimal with one bit")
    axes.set(title=title, xlabel="trial", ylabel="trial length (steps)", ylim=(0, None))


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"Cannot write a plot to {path}: end the name with one of {', '.join(FORMATS)}.")
    if not path.parent.is_dir():
        raise InputError(f"Cannot write a plot to {path}: create the directory {path.parent} first.")


def find_unused_path(stem: str) -> Path:
    """STEM.png in the working directory, or STEM-2.png and so on if that exists."""
    paths = (Path(f"{stem}-{number}.png" if number > 1 else f"{stem}.png") for number in itertools.count(1))
    return next(path for path in paths if not (path.exists() or path.is_symlink()))


def save_curves(path: Path, title: str, results: Mapping[str, Result], optimal_length: float) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    draw_curves(axes, title, results, optimal_length)
    axes.legend()
    image = BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower(), dpi=120)
    try:
        path.write_bytes(image.getvalue())
    except OSError as error:
        raise InputError(f"Cannot write a plot to {path}: {error.strerror}. Name another file with --out.") from error
