"""The table of the study `eviction`: `python studies/eviction_table.py STUDY_DIR`."""

import sys

from page import format_numbers, format_steps, format_table

from vsmm.analysis.report.runs import read_groups
from vsmm.common.store.results import StudyDir


def build_table(study_directory):
    cells = {}
    for group in read_groups(StudyDir(study_directory)):
        task, _, policy = group.condition.label.partition(", eviction_policy=")
        runs = zip(group.solved_at, group.get_finals("eval_success_rate/task"), strict=True)
        texts = [format_steps(step) if step else format_numbers([success_rate]) for step, success_rate in runs]
        cells.setdefault(f"`{policy}`", {})[task] = ", ".join(texts)
    tasks = list(next(iter(cells.values())))
    return format_table(["Policy", *tasks], [[policy, *row.values()] for policy, row in cells.items()])


if __name__ == "__main__":
    print(build_table(sys.argv[1]))
