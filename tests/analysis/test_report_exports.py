"""Report exports: aggregate scores, vector figures, LaTeX and CSV."""

import csv
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from support import ROOT, run_command

from vsmm.analysis import load_curves
from vsmm.analysis.report import write_report
from vsmm.analysis.report.exports import format_latex
from vsmm.analysis.report.runs import read_groups
from vsmm.analysis.report.statistics import aggregate_across_tasks
from vsmm.analysis.report.tasks import build_task_grid, compute_aggregates, compute_scales
from vsmm.common.errors import InputError
from vsmm.common.store.results import Condition, RunResult, StudyDir, StudyPlan


def write_study_results(path, conditions):
    """`conditions` maps a label to (task, method, each run's final value); None marks a failed run."""
    directory = StudyDir(path)
    plan = [
        Condition(label=label, name=f"c{n}", seeds=range(len(c[2]))) for n, (label, c) in enumerate(conditions.items())
    ]
    directory.write_plan(StudyPlan(title="Tasks", conditions=plan))
    for condition, (task, method, values) in zip(plan, conditions.values(), strict=True):
        for seed, value in enumerate(values):
            curves = {"mean_return": ([10, 20], [-10, value or 0])}
            curves |= {"success_rate": ([10, 20], [0, value or 0])} if task == "maze" else {}
            config, status = (
                {"task": {"name": task}, "agent": {"method": method}},
                "failed" if value is None else "finished",
            )
            result = RunResult(
                status=status, config=config, summary={"steps": 20, "solved_at_step": None}, curves=curves
            )
            directory.write_result(condition, seed, result)
    return read_groups(directory)


STUDY = {
    "big on the maze": ("maze", "recall", [1, 0.8]),
    "small on the maze": ("maze", "recall", [0.5, None]),
    "cards, big": ("cards", "recall", [30, 10, 20]),
    "cards, small": ("cards", "recall", [0, -10]),
    "cards, other": ("cards", "gru", [10, 10]),
}


def test_the_aggregate_is_the_interquartile_mean_of_normalised_scores(tmp_path):
    tasks = build_task_grid(write_study_results(tmp_path, STUDY))
    assert {task: list(task_groups) for task, task_groups in tasks.items()} == {
        "maze": ["big", "small"],
        "cards": ["big", "small", "other"],
    }
    # big: 1 and 0.8 weigh 1/4 each; 1, 0.5 and 0.75 weigh 1/6; 1/5 is trimmed at each end. small: 0.5, 0, 0.25, 0.
    big_score = (0.75 * (1 / 3 - 1 / 5) + 0.8 / 4 + (4 / 5 - 7 / 12)) / (3 / 5)
    assert [aggregate[:3] for aggregate in compute_aggregates(tasks, compute_scales(tasks, []))] == [
        ("big", [2, 3], pytest.approx(big_score)),
        ("small", [2, 2], 0.125),
    ]
    ranged_score = (0.2 * (1 / 3 - 1 / 5) + 0.3 / 6 + 0.8 / 4 + (4 / 5 - 3 / 4)) / (3 / 5)
    assert compute_aggregates(tasks, compute_scales(tasks, ["c*=0,100"]))[0].score == pytest.approx(ranged_score)
    for invalid_range in ("cards", "cards=1,0", "cards=0,inf", "dice=0,1"):
        with pytest.raises(InputError, match="--range"):
            compute_scales(tasks, [invalid_range])


def test_conditions_whose_labels_differ_across_tasks_are_matched_by_method(tmp_path):
    conditions = {
        "a": ("maze", "gru", [1]),
        "b": ("maze", "lstm", [0]),
        "c": ("cards", "gru", [1]),
        "d": ("cards", "lstm", [0]),
    }
    assert [
        list(task_groups) for task_groups in build_task_grid(write_study_results(tmp_path, conditions)).values()
    ] == [["gru", "lstm"]] * 2


def test_runs_are_resampled_within_their_tasks():
    assert aggregate_across_tasks(np.repeat([[0.0], [0.2], [0.6], [1.0]], 5, axis=1)) == pytest.approx((0.4, 0.4, 0.4))
    scores, rng = np.random.default_rng(0).random((4, 6)) + np.arange(4)[:, None] / 4, np.random.default_rng(1)
    means = [np.sort([rng.choice(row, 6) for row in scores], axis=None)[6:-6].mean() for _ in range(4000)]
    assert aggregate_across_tasks(scores)[1:] == pytest.approx(np.percentile(means, [2.5, 97.5]), abs=0.015)


def test_exported_figures_are_vector_graphics_with_embedded_fonts_and_reproducible(tmp_path):
    write_study_results(tmp_path, STUDY)
    assert run_command("report", tmp_path, "--format", "pdf").returncode == 0
    first_contents = {file.name: file.read_bytes() for file in tmp_path.glob("report/*.pdf")}
    assert first_contents.keys() == {"aggregate.pdf", "success_rate.pdf", "mean_return.pdf"}
    assert all(
        b"/FontFile2" in pdf and b"/Type3" not in pdf and b"/Subtype /Image" not in pdf
        for pdf in first_contents.values()
    )
    for format in ("pdf", "svg"):
        write_report(tmp_path, format)
    assert first_contents == {file.name: file.read_bytes() for file in tmp_path.glob("report/*.pdf")}
    assert ElementTree.parse(tmp_path / "report/mean_return.svg").getroot().get("width") == "489.6pt"
    assert "big & 2 to 3 & 0.86 {[}" in (tmp_path / "report/aggregate.tex").read_text()
    with pytest.raises(InputError, match="svg"):
        write_report(tmp_path, "eps")


def test_names_are_escaped_in_latex():
    row = format_latex([["Condition"], [r"[a] 5% & $x_1^2$ \input{b} #~"]]).splitlines()[4]
    assert row == r"{[}a] 5\% \& \$x\_1\textasciicircum{}2\$ \textbackslash{}input\{b\} \#\textasciitilde{} \\"


def test_the_curves_load_as_the_rows_of_the_csv(tmp_path):
    directory = StudyDir(shutil.copytree(ROOT / "tests/formats/1/study", tmp_path / "study"))
    rows, condition = load_curves(directory.path), directory.read_plan().conditions[0]
    kl_rows = [row for row in rows if (row["condition"], row["seed"], row["metric"]) == (condition.label, 1, "kl")]
    assert ([row["step"] for row in kl_rows], [row["value"] for row in kl_rows]) == directory.read_result(
        condition, 1
    ).curves["kl"]
    with (write_report(directory.path)[0].parent / "curves.csv").open(encoding="utf-8-sig") as file:
        assert list(csv.DictReader(file)) == [{key: str(value) for key, value in row.items()} for row in rows]
