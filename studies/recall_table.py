"""The table of the study `recall` for docs/results.md: `python studies/recall_table.py [STUDY_DIR]`."""

import sys
from itertools import accumulate
from pathlib import Path

from page import format_numbers, format_steps, format_table

from vsmm.analysis.report.runs import read_groups
from vsmm.common.store.results import StudyDir

SOLVED_RETURN = 0.95  # on a task without success; POPGym's best return is 1


def get_solve_step(run):
    if "success_rate" in run.curves:
        return run.summary["solved_at_step"]
    return next((step for step, value in zip(*run.curves["mean_return"], strict=True) if value >= SOLVED_RETURN), None)


def format_lowest_share(run):
    """The lowest training return after solving, as a share of the best one before it."""
    steps, returns = run.curves["mean_return"]
    if not (solve_step := get_solve_step(run)):
        return "–"
    points = zip(steps, returns, accumulate(returns, max), strict=True)
    return format_numbers([min(value / best for step, value, best in points if step >= solve_step)])


def build_table(directory):
    rows = []
    for group in read_groups(StudyDir(directory)):
        limits = group.ended[0].config["run"]
        rows.append(
            [
                group.condition.label,
                format_steps(limits["steps"]),
                ", ".join(format_steps(step) if step else "–" for step in map(get_solve_step, group.ended)),
                format_numbers(group.get_finals("eval_mean_return/task")),
                "" if limits.get("stop_at") else ", ".join(map(format_lowest_share, group.ended)),
            ]
        )
    return format_table(["Task", "Up to", "Solved at", "Return on fresh episodes", "Lowest after solving"], rows)


if __name__ == "__main__":
    print(build_table(sys.argv[1] if sys.argv[1:] else Path(__file__).parent / "results/recall"))
