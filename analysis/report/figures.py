"""A study's curves: each condition's mean with its bootstrap band, over its single runs."""

import io
import textwrap
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from matplotlib import color_sequences, rc_context, rcParams
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, StrMethodFormatter

from ...common.store.results import Curve
from .runs import Group
from .statistics import compute_mean_band
from .tasks import Aggregate, Grid

POINT_COUNT = 120
DASHES = ("-", "--", ":", "-.")
COLOURS = color_sequences["tab10"]
MAX_LEGEND_ENTRIES = len(COLOURS) * len(DASHES)  # beyond this count the line styles repeat
FORMATS = {"png": ["Software"], "pdf": ["CreationDate"], "svg": ["Date"]}  # with the metadata keys to omit
STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "axes.titlesize": "medium"}
PUBLICATION_STYLE = {"font.size": 8, "pdf.fonttype": 42, "svg.hashsalt": "vsmm"}  # publishers reject Type 3 fonts


def align_curves(curves: list[Curve], complete: list[bool]) -> tuple[np.ndarray, np.ndarray]:
    """Return the common steps, and the values [runs, steps], which are NaN where a run has none.

    A `complete` curve reaches the end of its run. Its last value is extended, since the run stopped when it was solved.
    """
    ends = [steps[index] for steps, _ in curves for index in (0, -1)]
    steps = np.union1d(np.linspace(min(ends), max(ends), POINT_COUNT), ends)
    right_fills = [None if is_complete else np.nan for is_complete in complete]
    return steps, np.array([np.interp(steps, *c, np.nan, right) for c, right in zip(curves, right_fills, strict=True)])


def make_style_context(format: str) -> AbstractContextManager:
    settings: Any = STYLE if format == "png" else STYLE | PUBLICATION_STYLE
    return rc_context(settings)


def encode_figure(figure: Figure, format: str) -> bytes:
    """Omit the date from the metadata, so that the same results give an identical file."""
    options: Any = {"pil_kwargs": {"compress_level": 3}} if format == "png" else {}
    figure.savefig(image := io.BytesIO(), format=format, dpi=120, metadata=dict.fromkeys(FORMATS[format]), **options)
    return image.getvalue()


def get_line_style(index: int) -> tuple[Any, Any]:
    return to_rgba(COLOURS[index % len(COLOURS)]), DASHES[index // len(COLOURS) % len(DASHES)]


class CurvePlotter:
    """Draws one panel per task, with one line style per agent. `labels` maps each name in `panels` to its text.

    Creating axes and solving a layout take most of Matplotlib's time, so the margins are fixed and axes are reused.
    """

    def __init__(self, panels: Grid, labels: dict[str, str]) -> None:
        self._panels, self._labels = panels, labels
        self._names = list(dict.fromkeys(name for agents in panels.values() for name in agents))
        self._figures: dict[tuple[int, str], Figure] = {}  # by panel count and format

    def draw(self, curve: str, title: str, format: str = "png") -> bytes:
        panels = {
            task: drawn_agents
            for task, agents in self._panels.items()
            if (drawn_agents := {name: group for name, group in agents.items() if _has_curve(group, curve)})
        }
        column_count, notes = min(len(panels), 3 if len(panels) < 10 else 4), {}
        with make_style_context(format):
            if (figure := self._figures.get((len(panels), format))) is None:
                figure = self._figures[len(panels), format] = _create_figure(len(panels), column_count)
            title_width = {1: 40, 2: 36, 3: 28}.get(column_count, 24)
            titles = [
                textwrap.fill(self._labels.get(task, "") * (len(self._panels) > 1), title_width) for task in panels
            ]
            for index, (axes, agents) in enumerate(zip(figure.axes, panels.values(), strict=True)):
                for artist in (*axes.lines, *axes.collections):
                    artist.remove()
                axes.relim()
                for name, group in agents.items():
                    colour, dashes = get_line_style(self._names.index(name))
                    _draw_runs(axes, group, curve, colour)
                    run_count = _draw_mean(axes, group, curve, colour, dashes)
                    notes[name] = notes.get(name, "") + group.describe_coverage(run_count)
                axes.autoscale()
                axes.set_xlim(0, None)
                axes.set_title(titles[index], y=1, fontsize="medium" if column_count < 3 else "small")
            figure.supylabel(textwrap.fill(title, 40), x=0.005, fontsize="medium")
            width = 8 if format == "png" else 3.3 if column_count == 1 else 6.8
            legend_row_count = self._draw_legend(figure, notes, width)
            title_line_count = max(len(text.splitlines()) for text in titles)
            _set_layout(figure, width, column_count, title_line_count, legend_row_count, len(title) > 40)
            return encode_figure(figure, format)

    def _draw_legend(self, figure: Figure, notes: dict[str, str], width: float) -> int:
        """Returns its number of rows."""
        styles = (get_line_style(self._names.index(name)) for name in notes)
        lines = [Line2D([], [], color=colour, linestyle=dashes, linewidth=2) for colour, dashes in styles]
        texts = [self._labels[name] + note for name, note in notes.items()]
        if (hidden_count := len(texts) - MAX_LEGEND_ENTRIES) > 0:
            lines[MAX_LEGEND_ENTRIES:] = [Line2D([], [], alpha=0)]
            texts[MAX_LEGEND_ENTRIES:] = [f"and {hidden_count} more"]
        column_count = max(1, min(len(texts), int(width / (0.55 + 0.065 * max(map(len, texts))))))
        figure.legends.clear()
        figure.legend(lines, texts, loc="lower center", ncols=column_count, frameon=False, fontsize=8)
        return -(-len(texts) // column_count)


def _create_figure(panel_count: int, column_count: int) -> Figure:
    figure = Figure()
    for index in range(panel_count):
        axes = figure.add_subplot(-(-panel_count // column_count), column_count, index + 1)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.locator_params(nbins=5 if column_count < 3 else 3)
        axes.tick_params(labelsize="medium" if column_count < 3 else "small")
        axes.grid(alpha=0.2)
        if index >= panel_count - column_count:
            axes.set_xlabel("environment steps")
        else:
            axes.xaxis.set_label_coords(0, 0)  # otherwise Matplotlib measures every tick label for an empty label
        axes.yaxis.set_label_coords(0, 0)
    return figure


def _set_layout(
    figure: Figure, width: float, column_count: int, title_lines: int, legend_rows: int, has_long_label: bool
) -> None:
    """Lengths are in inches."""
    line, row_count = rcParams["font.size"] / 60, -(-len(figure.axes) // column_count)
    tick_width, top = 3.6 * line, (title_lines + 0.7) * line
    left, right, bottom = (
        tick_width + (1.5 + has_long_label) * line,
        (1 + (column_count > 2)) * line,
        2.8 * line + 0.18 * legend_rows + 0.1,
    )
    panel_width = (width - left - right - (column_count - 1) * tick_width) / column_count
    panel_height, row_gap = min(2.7, 0.7 * panel_width), top + 2 * line
    height = top + row_count * panel_height + (row_count - 1) * row_gap + bottom
    figure.set_size_inches(width, height)
    margins = left / width, bottom / height, 1 - right / width, 1 - top / height
    figure.subplots_adjust(*margins, tick_width / panel_width, row_gap / panel_height)


def _has_curve(group: Group, curve: str) -> bool:
    return curve in group.measured or any(curve in run.curves for run in group.ended)


def draw_aggregates(
    aggregates: list[Aggregate], names: list[str], labels: dict[str, str], format: str = "png"
) -> bytes:
    """Draw each agent's interval as a bar, coloured by the agent's index in `names`."""
    with make_style_context(format):
        figure = Figure(figsize=(8 if format == "png" else 3.3, 0.6 + 0.28 * len(aggregates)), layout="constrained")
        axes = figure.subplots()
        axes.use_sticky_edges = False
        for row, (agent, run_counts, score, low, high) in enumerate(aggregates):
            if max(run_counts) > 1:
                axes.barh(row, high - low, 0.6, low, color=get_line_style(names.index(agent))[0], alpha=0.75)
            axes.vlines(score, row - 0.3, row + 0.3, "black")
        axes.set_yticks(range(len(aggregates)), [labels[aggregate.agent] for aggregate in aggregates])
        axes.set(xlabel="normalised interquartile mean", ylim=(len(aggregates) - 0.5, -0.5), axisbelow=True)
        axes.grid(alpha=0.2, axis="x")
        return encode_figure(figure, format)


def _draw_runs(axes: Axes, group: Group, curve: str, colour: tuple[float, ...]) -> None:
    for run in group.ended:
        if curve in run.curves:
            steps, values = run.curves[curve]
            axes.plot(steps, values, color=colour, alpha=0.25, linewidth=0.6, marker="." if len(steps) == 1 else "")
            if run.status == "failed":
                axes.plot(steps[-1], values[-1], "x", color=colour)
            elif group.get_final(run, curve) is None:
                axes.plot(steps[-1], values[-1], "o", color=colour, fillstyle="none")


def _draw_mean(axes: Axes, group: Group, curve: str, colour: tuple[float, ...], dashes: str) -> int:
    """Draw the finished runs' mean, translucent where some have no value. Return the number of complete curves."""
    runs = [run for run in group.select_by_status("finished") if curve in run.curves]
    if not runs:
        return 0
    complete = [group.get_final(run, curve) is not None for run in runs]
    steps, values = align_curves([run.curves[curve] for run in runs], complete)
    has_value = ~np.isnan(values)
    mean, low, high = summary = np.full((3, len(steps)), np.nan)
    for present in map(np.array, set(map(tuple, has_value.T[has_value.any(0)].tolist()))):
        step_mask = (present == has_value.T).all(1)
        summary[:, step_mask] = compute_mean_band(values[present][:, step_mask])
    if len(runs) > 1:
        axes.fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)
    line, all_present = {"color": colour, "linestyle": dashes, "linewidth": 2}, has_value.all(0)
    if not all_present.all():
        axes.plot(steps, mean, alpha=0.4, **line)
    axes.plot(steps[all_present], mean[all_present], marker="o" if all_present.sum() == 1 else "", **line)
    return sum(complete)
