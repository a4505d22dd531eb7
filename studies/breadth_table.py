"""The table of the study `breadth` for docs/results.md: `python studies/breadth_table.py [STUDY_DIR]`."""

import sys
from pathlib import Path

from page import format_numbers, format_steps, format_table

from vsmm.analysis.report.runs import read_groups
from vsmm.common.store.results import StudyDir


def format_row(group):
    returns = group.get_finals("eval_mean_return/task")
    cell = ", ".join(f"{value:,.0f}" for value in returns) if min(returns) > 10 else format_numbers(returns)
    return [group.condition.label, format_steps(group.ended[0].config["run"]["steps"]), cell]


if __name__ == "__main__":
    directory = StudyDir(sys.argv[1] if sys.argv[1:] else Path(__file__).parent / "results/breadth")
    print(format_table(["Task", "Steps", "Return on fresh episodes"], list(map(format_row, read_groups(directory)))))
