"""Exports a study's results as CSV files, a list for pandas, and LaTeX."""

import csv
import io
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from ...common.store.results import StudyDir
from .runs import Group, read_groups
from .table import list_final_curves

COLUMNS = "condition", "task", "method", "seed", "status", "metric", "label", "step", "value"
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[*"}  # or LaTeX parses them as part of the line break
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "–": "--", "\n": " ", "\r": " "}
)


def list_curve_rows(study_dir: str | Path) -> list[dict[str, Any]]:
    return [dict(zip(COLUMNS, row, strict=True)) for row in _iterate_points(read_groups(StudyDir(study_dir)))]


def _iterate_points(groups: list[Group]) -> Iterator[list[Any]]:
    for group in groups:
        group_cells = group.condition.label, group.task_label, group.method
        for seed, run in ((seed, run) for seed, run in group.results.items() if run):
            for name, curve in run.curves.items():
                metric, _, label = name.partition("/")
                yield from (
                    [*group_cells, seed, run.status, metric, label, *point] for point in zip(*curve, strict=True)
                )


def format_curves_csv(groups: list[Group]) -> str:
    return _format_csv([COLUMNS, *_iterate_points(groups)])


def format_runs_csv(groups: list[Group]) -> str:
    """Return one line per run of any status, with the final values that the table summarises."""
    curves, summary_keys = list_final_curves(groups), ("steps", "solved_at_step", "seconds", "steps_per_second")
    rows: list[list[Any]] = [["condition", "seed", "status", *summary_keys, *curves]]
    for group in groups:
        for seed, run in group.results.items():
            summary = [run.summary.get(key) if run else None for key in summary_keys]
            finals = [group.get_final(run, curve) if run else None for curve in curves]
            rows.append([group.condition.label, seed, run.status if run else "not run", *summary, *finals])
    return _format_csv(rows)


def _format_csv(rows: list[Iterable[Any]] | list[list[Any]]) -> str:
    csv.writer(text := io.StringIO()).writerows(map(_escape_formula, row) for row in rows)
    return text.getvalue()


@lru_cache(maxsize=1024, typed=True)
def _escape_formula(cell: Any) -> Any:
    """Prefix a string that a spreadsheet would interpret as a formula with an apostrophe."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def format_latex(rows: list[list[str]]) -> str:
    """Return a tabular for `\\input`, with the rules of the booktabs package."""
    head, *body = (" & ".join(cell.translate(LATEX_ESCAPES) for cell in row) + r" \\" for row in rows)
    start = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    return "\n".join([start, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])
