"""The table of the study `thesis` for docs/results.md: `python studies/thesis_table.py [STUDY_DIR]`."""

import sys
from pathlib import Path
from statistics import fmean

from page import format_numbers, format_steps, format_table

from vsmm.analysis.report.runs import read_groups
from vsmm.analysis.report.statistics import compute_median_steps
from vsmm.common.store.results import StudyDir
from vsmm.learner.progress import SOLVED_RATE

TASK_CURVE, LONGER_CURVE = "eval_success_rate/task", "eval_success_rate/longer"


def list_transfer_rates(run):
    """Return the success rate on the longer maze, for each evaluation in which the run solved its training maze."""
    task_rates = dict(zip(*run.curves[TASK_CURVE], strict=True))
    return [value for step, value in zip(*run.curves[LONGER_CURVE], strict=True) if task_rates[step] >= SOLVED_RATE]


def build_row(group):
    solved, median = sorted(filter(None, group.solved_at)), compute_median_steps(group.solved_at)
    longer = [value for run in group.select_by_status("finished") for value in list_transfer_rates(run)]
    return [
        group.condition.label,
        f"{len(solved)} of {len(group.ended)}",
        ", ".join(map(format_steps, solved)),
        format_steps(median) if median else "",
        f"{format_numbers([fmean(longer), min(longer)])} in {len(longer)}" if longer else "",
    ]


def build_table(directory):
    head = ["Condition", "Solved", "At", "Median", "On size 27: mean, lowest"]
    return format_table(head, map(build_row, read_groups(StudyDir(directory))))


if __name__ == "__main__":
    print(build_table(sys.argv[1] if sys.argv[1:] else Path(__file__).parent / "results/thesis"))
