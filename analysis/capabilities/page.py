"""A scorecard's files: a self-contained page, a figure of score against difficulty, and JSON."""

import base64
import json
from collections.abc import Mapping
from html import escape
from pathlib import Path

from matplotlib.figure import Figure

from ...common.errors import InputError
from ...common.files import write_atomically
from ...envs.capabilities.suite import CAPABILITIES
from ..report import STYLE, format_html_table
from ..report.figures import encode_figure, get_line_style, make_style_context
from ..report.labels import make_drawable_labels
from .scores import Scorecard, build_table, summarise_returns

COLUMN_COUNT = 4
NOTE = (
    "0 is the best policy without memory, and 1 the optimum. A score is the mean over difficulties and seeds, on fresh "
    "episodes, with a 95% bootstrap interval over the seeds. A failed run scores 0. Steps a second are for one core."
)


def draw_scorecards(scorecards: Mapping[str, Scorecard], format: str) -> bytes:
    """Draw one panel per capability, and one of the methods' speeds."""
    names, labels = list(next(iter(scorecards.values()))["scores"]), make_drawable_labels(list(scorecards))
    column_count = min(COLUMN_COUNT, len(names) + 1)
    row_count, scale = -(-(len(names) + 1) // column_count), 1.5 if format == "png" else 1
    with make_style_context(format):
        figure = Figure(figsize=(scale * 6.8, scale * (1.45 * row_count + 0.4)), layout="constrained")
        lines = []
        for panel_index, name in enumerate(names):
            axes, lines = figure.add_subplot(row_count, column_count, panel_index + 1), []
            for method_index, card in enumerate(scorecards.values()):
                levels, (colour, dashes) = card["returns"][name], get_line_style(method_index)
                mean, low, high = summarise_returns(list(zip(*levels.values(), strict=True)))
                lines += axes.plot(list(levels), mean, color=colour, linestyle=dashes, marker=".")
                axes.fill_between(list(levels), low, high, color=colour, alpha=0.15, linewidth=0)
            axes.set(title=name, xlabel=CAPABILITIES[name].unit, ylim=(-0.04, 1.04), yticks=[0, 0.5, 1])
            axes.set_ylabel("score" * (panel_index % column_count == 0))
            axes.grid(alpha=0.2)
        axes = figure.add_subplot(row_count, column_count, len(names) + 1)
        speeds = [(card["steps_per_second"] or 0) / 1000 for card in scorecards.values()]
        axes.barh(range(len(speeds)), speeds, color=[line.get_color() for line in lines])
        axes.set(title="cost", xlabel="1,000 steps a second", yticks=[], ylim=(len(speeds) - 0.4, -0.6))
        texts = [labels[method] for method in scorecards]
        legend_columns = max(1, min(len(texts), 90 // (8 + max(map(len, texts)))))
        figure.legend(lines, texts, loc="outside lower center", ncols=legend_columns, frameon=False)
        return encode_figure(figure, format)


def write_scorecards(directory: Path, scorecards: Mapping[str, Scorecard], title: str) -> Path:
    """Write scorecard.html, .pdf, .png and .json into `directory`, and return the page's path."""
    image, names = draw_scorecards(scorecards, "png"), next(iter(scorecards.values()))["scores"]
    renamed = [[method, text] for method, text in make_drawable_labels(list(scorecards)).items() if text != method]
    page = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>{escape(title)}</title><style>{STYLE}</style><h1>{escape(title)}</h1>",
        f'{format_html_table(build_table(scorecards))}<p class="note">{NOTE}</p>',
        '<figure><img alt="Score against difficulty" '
        f'src="data:image/png;base64,{base64.b64encode(image).decode()}"></figure>',
        format_html_table([["Name", "In the figure"], *renamed]) if renamed else "",
        "<h2>What each capability measures</h2><dl>",
        *(f"<dt><b>{name}</b></dt><dd>{escape(CAPABILITIES[name].description)}</dd>" for name in names),
        "</dl>",
    ]
    files = {
        "html": "\n".join(page).encode(),
        "pdf": draw_scorecards(scorecards, "pdf"),
        "png": image,
        "json": json.dumps(scorecards).encode() + b"\n",
    }
    try:
        for suffix, content in files.items():
            write_atomically(directory / f"scorecard.{suffix}", content, is_only_writer=False)
    except OSError as error:
        raise InputError(f"Cannot write to {directory}: {error.strerror}.") from None
    return directory / "scorecard.html"
