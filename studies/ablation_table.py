"""The table of the study `ablation` for docs/results.md: `python studies/ablation_table.py [STUDY_DIR]`."""

import sys
from pathlib import Path

from page import format_numbers, format_steps, format_table

from vsmm.analysis.report.runs import read_groups
from vsmm.common.store.results import StudyDir


def format_cell(group):
    curve = "eval_success_rate/task" if group.has_success else "eval_mean_return/task"
    runs = zip(group.solved_at, group.get_finals(curve), strict=True)
    return ", ".join(format_steps(solved) if solved else format_numbers([score]) for solved, score in runs)


def build_table(directory):
    groups, rows = {group.condition.label: group for group in read_groups(StudyDir(directory))}, []
    for label, group in groups.items():
        task, _, part = label.partition(", no ")
        if part:
            rows.append(
                [
                    part,
                    task,
                    format_steps(group.ended[0].config["run"]["steps"]),
                    format_cell(groups[task]),
                    format_cell(group),
                ]
            )
    return format_table(["Part", "Task", "Up to", "With it", "Without it"], rows)


if __name__ == "__main__":
    print(build_table(sys.argv[1] if sys.argv[1:] else Path(__file__).parent / "results/ablation"))
