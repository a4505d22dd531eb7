"""Draws the study `delay` for docs/results.md: `python studies/delay_figure.py IMAGE [STUDY_DIR]`."""

import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from vsmm.analysis.report.figures import COLOURS, STYLE
from vsmm.analysis.report.runs import read_groups
from vsmm.common.store.results import StudyDir

SHIFT = 1.05  # between methods, so that their equal values do not hide each other


def draw_figure(directory):
    methods = defaultdict(dict)
    for group in read_groups(StudyDir(directory)):
        if group.ended:
            methods[group.method][group.task.options["length"]] = group
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    success, solving = figure.subplots(1, 2, sharex=True)
    for index, (method, groups) in enumerate(methods.items()):
        style, shift = {"color": COLOURS[index], "marker": "os^"[index], "markersize": 5}, SHIFT ** (index - 1)
        scores = {delay * shift: group.get_finals("eval_success_rate/task") for delay, group in groups.items()}
        solved = {delay * shift: list(filter(None, group.solved_at)) for delay, group in groups.items()}
        for axes, values in (success, scores), (solving, solved):
            means = {delay: fmean(run_values) for delay, run_values in values.items() if run_values}
            axes.plot(list(means), list(means.values()), **style | {"marker": ""})
            delays = [delay for delay, run_values in values.items() for _ in run_values]
            axes.plot(
                delays, [value for run_values in values.values() for value in run_values], ls="", label=method, **style
            )
    success.axhline(0.5, color="grey", linestyle=":", linewidth=1, label="chance")
    success.set(ylabel="success on fresh episodes", ylim=(0.35, 1.03))
    solving.set(ylabel="steps to solve, if solved", yscale="log")
    solving.yaxis.set_major_formatter(EngFormatter(sep=""))
    delays = sorted({delay for groups in methods.values() for delay in groups})
    for axes in success, solving:
        axes.set(xlabel="steps between the cue and the decision", xscale="log")
        axes.set_xticks(delays, map(str, delays))
        axes.grid(alpha=0.2)
    figure.legend(*success.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


if __name__ == "__main__":
    with rc_context(STYLE):
        study = sys.argv[2] if sys.argv[2:] else Path(__file__).parent / "results/delay"
        draw_figure(study).savefig(sys.argv[1], dpi=120)
