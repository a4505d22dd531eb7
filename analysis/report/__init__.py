"""A study's report: one self-contained page, and its figures, tables and curves as files."""

import base64
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from html import escape
from pathlib import Path

from ...common.errors import InputError, make_unknown_name_error
from ...common.metrics import METRICS
from ...common.store.results import StudyDir, split_curve_name
from .comparisons import MAX_COMPARED, compare_by_return, compare_by_solve_steps
from .exports import format_curves_csv, format_latex, format_runs_csv
from .figures import FORMATS, CurvePlotter, draw_aggregates
from .labels import make_drawable_labels
from .runs import Group, read_groups
from .table import build_table
from .tasks import build_aggregate_table, build_scale_table, build_task_grid, compute_aggregates, compute_scales

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem; color: #1c2330 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; display: block; overflow-x: auto }
th, td { padding: .3rem .6rem; border-bottom: 1px solid #dde; text-align: right; white-space: pre-wrap }
th:first-child, td:first-child { text-align: left; min-width: 8rem } th, td:first-child { overflow-wrap: anywhere }
th { min-width: 5.5rem } table + table { margin-top: 1.5rem }
details { margin: 1rem 0 } img { max-width: 100% }
figure { margin: 2rem 0 } figcaption, .note { color: #566 } pre { white-space: pre-wrap }
"""
SOLVED_NOTE = (
    "A run is solved once its training episodes reach its stop_at or stop_at_return, or else 95% success. "
    "Unsolved and failed "
    "runs count as never solved, and a failed run has a success of 0. "
)
NOTE = (
    "Final values are interquartile means at the end of training, with 95% bootstrap intervals over the runs. A cell "
    "or a legend says how many runs it covers if some have no final value, as after a failure or without a last "
    "evaluation. In the figures thin lines are single runs, and a thick line is the mean of the finished runs, with "
    "its 95% band; it is pale where some of them have no value. A run that stopped early keeps its last value in the "
    "mean. A failed run ends in a cross, and one without its last evaluation in a ring."
)
AGGREGATE_NOTE = (
    "The interquartile mean of all runs' normalised final scores, with a 95% bootstrap interval in which runs are "
    "resampled within each task. A failed run scores 0. An agent that lacks a task is left out."
)
MAX_PANELS = 200  # of all figures together, beyond which only scores are drawn by default
MAX_COLUMNS = 8  # excluding the first; further columns go into another table
SOONER_NOTE = "The share of pairs of runs in which the first condition's is solved sooner, a tie counting half."
RETURN_NOTE = (
    "The share of pairs of runs in which the first condition's has the higher final return, a tie counting half and a "
    "failed run as the lowest. Only conditions with the same task and options are paired."
)
TEST_NOTE = (
    "p is from a two-sided Mann-Whitney test, not corrected for the number of pairs. Compare only conditions with "
    f"equal budgets. The first {MAX_COMPARED} conditions are compared."
)


def write_report(
    study_dir: str | Path,
    format: str = "png",
    ranges: Sequence[str] = (),
    columns: Sequence[str] = (),
    all_figures: bool = False,
) -> tuple[Path, list[list[str]]]:
    """Write report/ in `study_dir`, and return the page's path and the table.

    For `ranges`, see `compute_scales`, and for `columns`, `build_table`.
    """
    if format not in FORMATS:
        raise make_unknown_name_error("format", format, FORMATS)
    directory = StudyDir(study_dir)
    groups, report_dir = read_groups(directory), directory.path / "report"
    rows, title, tasks = build_table(groups, columns), escape(directory.read_plan().title), build_task_grid(groups)
    files = {
        "runs.csv": format_runs_csv(groups).encode("utf-8-sig"),
        "curves.csv": format_curves_csv(groups).encode("utf-8-sig"),
    }
    files["table.tex"] = format_latex(rows).encode()
    page = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>{title}</title><style>{STYLE}</style><h1>{title}</h1>",
        f'{format_html_table(rows)}<p class="note">{SOLVED_NOTE * any(group.has_goal for group in groups)}{NOTE}</p>',
        _format_comparison("Which solves sooner?", SOONER_NOTE, compare_by_solve_steps(groups)),
        _format_comparison("Which has the higher return?", RETURN_NOTE, compare_by_return(groups)),
        *_format_failures(groups),
    ]

    def add_figure(name: str, caption: str, draw_figure: Callable[[str], bytes]) -> None:
        """Add the figure's file, and embed it in the page as SVG or PNG, which browsers can display."""
        files[_make_file_name(name, files, format)] = image = draw_figure(format)
        image_type, embedded = (
            ("svg+xml", image) if format == "svg" else ("png", image if format == "png" else draw_figure("png"))
        )
        page.append(
            f'<figure><img alt="{escape(name)}" '
            f'src="data:image/{image_type};base64,{base64.b64encode(embedded).decode()}">'
            f"<figcaption>{escape(caption)}</figcaption></figure>"
        )

    panels = tasks or {"": {group.condition.label: group for group in groups}}
    names, curves = list(dict.fromkeys(name for agents in panels.values() for name in agents)), _list_curves(groups)
    labels = make_drawable_labels(list(dict.fromkeys([*names, *tasks])))
    if aggregates := compute_aggregates(tasks, scales := compute_scales(tasks, ranges)):
        files["aggregate.tex"] = format_latex(build_aggregate_table(aggregates)).encode()
        page += [
            f"<h2>Across {len(tasks)} tasks</h2>",
            *map(format_html_table, (build_aggregate_table(aggregates), build_scale_table(scales))),
        ]
        add_figure("aggregate", AGGREGATE_NOTE, partial(draw_aggregates, aggregates, names, labels))
    variants = make_drawable_labels(sorted({curve.partition("/")[2] for curve in curves} - {""}))
    plotter = CurvePlotter(panels, labels)
    if numbered := [[label, text] for label, text in labels.items() if text != label]:
        page.append(format_html_table([["Name", "In the figures"], *numbered]))
    if len(curves) * len(panels) > MAX_PANELS and not all_figures:
        curves = [curve for curve in curves if METRICS[curve.partition("/")[0]].group in ("task", "evaluation")]
        page.append('<p class="note">Only scores are drawn. For every metric in curves.csv, pass --all-figures.</p>')
    for curve in curves:
        key, _, label = curve.partition("/")
        axis = key.replace("_", " ") + (f": {variants.get(label, label)}" if label else "")
        caption = METRICS[key].help + ("" if split_curve_name(curve)[1] in (None, "task") else f" Variant: {label}")
        add_figure(curve, caption, partial(plotter.draw, curve, axis))
    files["report.html"] = "\n".join(page).encode()
    try:
        report_dir.mkdir(exist_ok=True)
        for name, content in files.items():
            (report_dir / name).write_bytes(content)
    except OSError as error:
        raise InputError(f"Cannot write to {report_dir}: {error.strerror}.") from None
    return report_dir / "report.html", rows


def _make_file_name(curve: str, files: Iterable[str], format: str) -> str:
    stem, used_names = re.sub(r"\W", "-", curve, flags=re.ASCII)[:100], {name.lower() for name in files}
    names = (f"{stem}{number if number > 1 else ''}.{format}" for number in itertools.count(1))
    return next(name for name in names if name.lower() not in used_names)


def _format_comparison(question: str, note: str, rows: list[list[str]]) -> str:
    if len(rows) == 1:
        return ""
    return (
        f'<details><summary>{question}</summary><p class="note">{note} {TEST_NOTE}</p>'
        f"{format_html_table(rows)}</details>"
    )


def format_html_table(rows: list[list[str]]) -> str:
    if len(rows[0]) > 1 + MAX_COLUMNS:
        first, rest = [row[: 1 + MAX_COLUMNS] for row in rows], [[row[0], *row[1 + MAX_COLUMNS :]] for row in rows]
        return format_html_table(first) + format_html_table(rest)
    lines = [
        "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
        for tag, row in zip(["th"] + ["td"] * (len(rows) - 1), rows, strict=True)
    ]
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _list_curves(groups: list[Group]) -> list[str]:
    """List the curves in the order of `METRICS`, throughput last, without those that add little."""
    names = {name for group in groups for run in group.ended for name in run.curves}
    order = sorted(METRICS, key=lambda key: key == "steps_per_second")
    omitted = ("slot_age/", "stage_")  # a stage's curve is a part of the run's
    if all("mean_return" in group.measured for group in groups if group.ended):
        omitted += "mean_step_reward", "eval_mean_step_reward/", "task_mean_step_reward/"
    kept = [name for name in names if name == "slot_age/0" or not name.startswith(omitted)]
    return sorted(kept, key=lambda name: (order.index(name.partition("/")[0]), name))


def _format_failures(groups: list[Group]) -> list[str]:
    return [
        f"<h2>Failed: {escape(group.condition.label)}, seed {seed}</h2><pre>{escape(run.error or '')}</pre>"
        for group in groups
        for seed, run in group.results.items()
        if run and run.status == "failed"
    ]
