"""The tables of the study `popgym` for docs/results.md: `python studies/popgym_table.py [STUDY_DIR]`."""

import sys
from pathlib import Path
from statistics import fmean

from page import format_numbers, format_table

from vsmm.analysis.report.runs import read_groups
from vsmm.analysis.report.tasks import build_task_grid
from vsmm.common.store.results import StudyDir

# GRU in Table 3 of Morad et al., 2023 (arXiv 2303.01859), as other projects quote it: Easy, Hard.
PUBLISHED = {
    "Autoencode": (-0.283, -0.456),
    "RepeatPrevious": (1.0, -0.428),
    "RepeatFirst": (1.0, 0.94),
    "CountRecall": (0.177, -0.475),
    "PositionOnlyCartPole": (1.0, 1.0),
    "NoisyPositionOnlyCartPole": (0.995, 0.39),
    "MultiarmedBandit": (0.619, 0.516),
    "HigherLower": (0.529, 0.506),
}
PUBLISHED_BY_TASK = {
    family + level: value
    for family, pair in PUBLISHED.items()
    for level, value in zip(("Easy", "Hard"), pair, strict=True)
}
TUNED = {"AutoencodeEasy", "RepeatPreviousHard", "CountRecallEasy", "PositionOnlyCartPoleHard"}
DEBUGGED = {"PositionOnlyPendulumEasy", "NoisyPositionOnlyPendulumEasy"}
METHODS = "recall", "gru"
MARGIN = 0.05


def is_better(returns, other_returns):
    return min(returns) > max(other_returns) and fmean(returns) - fmean(other_returns) >= MARGIN


def get_eval_returns(group):
    return group.get_finals("eval_mean_return/task")


def get_best_returns(group):
    return [max(run.curves["mean_return"][1]) for run in group.ended]


def build_tables(directory):
    tasks = {
        task.removeprefix("popgym-").removesuffix("-v0"): [agents[method] for method in METHODS]
        for task, agents in build_task_grid(read_groups(StudyDir(directory))).items()
    }
    unmarked, mean_rows, task_rows = tasks.keys() - TUNED - DEBUGGED, [], []
    for title, names, get_returns in (
        ("all {}", tasks.keys(), get_eval_returns),
        ("the same, at each run's best in training", tasks.keys(), get_best_returns),
        ("the {} that led to no setting", unmarked, get_eval_returns),
        ("the {} with a published figure", PUBLISHED_BY_TASK.keys(), get_eval_returns),
        ("the {} of those that led to no setting", PUBLISHED_BY_TASK.keys() & unmarked, get_eval_returns),
    ):
        recall_returns, gru_returns = zip(*(map(get_returns, tasks[name]) for name in names), strict=True)
        scores = [format_numbers([fmean(map(fmean, returns))]) for returns in (recall_returns, gru_returns)]
        published = (
            format_numbers([fmean(PUBLISHED_BY_TASK[name] for name in names)])
            if names <= PUBLISHED_BY_TASK.keys()
            else ""
        )
        counts = sum(map(is_better, recall_returns, gru_returns)), sum(map(is_better, gru_returns, recall_returns))
        mean_rows.append([title.format(len(names)), *scores, published, *map(str, counts)])
    for name, groups in tasks.items():
        pair = list(map(get_eval_returns, groups))
        cells = [
            f"**{format_numbers(returns)}**" if is_better(returns, other_returns) else format_numbers(returns)
            for returns, other_returns in (pair, pair[::-1])
        ]
        published = format_numbers([PUBLISHED_BY_TASK[name]]) if name in PUBLISHED_BY_TASK else ""
        task_rows.append([name + " †" * (name in TUNED) + " ‡" * (name in DEBUGGED), *cells, published])
    head = ["`recall`", "`gru`", "Published GRU"]
    return format_table(["Mean return on", *head, "Wins", "Losses"], mean_rows), format_table(
        ["Task", *head], task_rows
    )


if __name__ == "__main__":
    print(*build_tables(sys.argv[1] if sys.argv[1:] else Path(__file__).parent / "results/popgym"), sep="\n\n")
