"""Evaluation, replays, interventions, diagnosis, reports and the live page."""

from pathlib import Path
from typing import Any


def load_curves(study_dir: str | Path) -> list[dict[str, Any]]:
    """Return the rows of a study's curves.csv, one per run, metric and step, as input for `pandas.DataFrame`."""
    from .report.exports import list_curve_rows  # lazy, since importing SciPy takes a second

    return list_curve_rows(study_dir)
