"""Reports from synthetic result files, so that every expected value is known."""

import csv
import io
import shutil
import warnings

import numpy as np
import pytest
from matplotlib import rc_context
from matplotlib.figure import Figure
from support import ROOT, run_command

from vsmm.analysis.report import write_report
from vsmm.analysis.report.comparisons import compare_by_return, compare_by_solve_steps
from vsmm.analysis.report.exports import format_runs_csv
from vsmm.analysis.report.figures import CurvePlotter, align_curves
from vsmm.analysis.report.labels import make_drawable_labels
from vsmm.analysis.report.runs import read_groups
from vsmm.analysis.report.statistics import (
    compare_solve_steps,
    compute_bootstrap_interval,
    compute_interquartile_mean,
    compute_median_steps,
)
from vsmm.analysis.report.table import build_table
from vsmm.common.store.results import Condition, RunResult, StudyDir, StudyPlan, extract_curves, fill_missing_scores

STEPS = [10, 20, 30]


def make_result(task="a", options=None, solved=None, status="finished", variants=None, **metrics):
    """Each metric is its values at STEPS, with None for no point. `eval_x` is on the task itself."""
    config = {"task": {"name": task, "options": options or {}}}
    config["eval"] = {"every": 0 if variants is None else 10, "variants": {name: {} for name in variants or []}}
    stored = {}
    for name, values in metrics.items():
        points = {step: value for step, value in zip(STEPS, values, strict=True) if value is not None}
        stored[f"{name}/task" if name.startswith("eval_") and "/" not in name else name] = [*points], [*points.values()]
    return RunResult(status=status, config=config, summary={"steps": 30, "solved_at_step": solved}, curves=stored)


@pytest.fixture
def write_study(tmp_path):
    def write_results(conditions):
        directory = StudyDir(tmp_path)
        plan = [
            Condition(label=label, name=f"c{number}", seeds=range(len(runs)))
            for number, (label, runs) in enumerate(conditions.items())
        ]
        directory.write_plan(StudyPlan(title="A study", conditions=plan))
        for condition in plan:
            for seed, result in enumerate(conditions[condition.label]):
                if result:
                    directory.write_result(condition, seed, result)
        return read_groups(directory)

    return write_results


def make_single_panel(groups):
    return {"": {group.condition.label: group for group in groups}}


@pytest.fixture
def inspect_figure(monkeypatch):
    """A function that draws a curve and returns the legend labels and the points of the mean lines."""
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))

    def draw_and_inspect(groups, curve):
        labels = make_drawable_labels([group.condition.label for group in groups])
        CurvePlotter(make_single_panel(groups), labels).draw(curve, curve)
        means = [line.get_xydata() for line in figures[-1].axes[0].lines if line.get_linewidth() == 2]
        return [text.get_text() for text in figures[-1].legends[0].texts], means

    return draw_and_inspect


def get_table_cells(groups):
    headings, *rows = build_table(groups)
    return {row[0]: dict(zip(headings[1:], row[1:], strict=True)) for row in rows}


def get_csv_column(groups, name):
    return [row[name] for row in csv.DictReader(io.StringIO(format_runs_csv(groups)))]


def test_statistics_match_worked_examples():
    assert compute_interquartile_mean(np.array([0, 100, 1, 2, 3, 4, -50, 6])) == 2.5
    assert (
        compute_median_steps([10, None, 30]),
        compute_median_steps([10, None]),
        compute_median_steps([10, 20, 30, None]),
    ) == (30, None, 25)
    values = np.random.default_rng(0).normal(size=400)
    _, low, high = compute_bootstrap_interval(np.mean, values)
    assert high - low == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.1)
    assert compare_solve_steps([1, 2, 3], [4, 5, None]) == pytest.approx((1, 2 / 20))
    assert compare_solve_steps([None, None], [None, None, None]) == (0.5, 1)
    # Of the 6 ways to split these four runs, 3 give the first condition the one that is solved.
    assert compare_solve_steps([7, None], [None, None]) == pytest.approx((0.75, 1))
    assert compare_solve_steps([5], [1, 9, None]) == pytest.approx((2 / 3, np.nan), nan_ok=True)


def test_recorded_results_give_the_values_that_the_docs_quote():
    groups = read_groups(StudyDir(ROOT / "studies/results/thesis"))
    rows = get_table_cells(groups)
    assert [rows[name]["Success"] for name in ("lstm", "vsmm", "vsmm-frequency")] == [
        "0.64 [0.52, 0.83]",
        "0.49 [0.47, 0.50]",
        "1.00 [0.99, 1.00]",
    ]
    p = {(first, second): p for first, second, _, p in compare_by_solve_steps(groups)}
    assert p["vsmm-frequency", "vsmm"] == "0.002"  # 2 of the 924 ways to split twelve runs are as extreme
    assert p["vsmm-autoencoder", "lstm"] == "0.035"
    assert p["vsmm-autoencoder", "vsmm-frequency"] == "0.093"


def test_a_study_of_format_1_is_reported(tmp_path):
    rows = get_table_cells(read_groups(StudyDir(shutil.copytree(ROOT / "tests/formats/1/study", tmp_path / "study"))))
    assert [row["Solved"] for row in rows.values()] == ["2 of 2", "0 of 1 (1 not run)", "0 of 2 (2 failed)"]
    assert (rows["diverging"]["Success"], rows["diverging"]["Return"]) == ("0.00 [0.00, 0.00]", "– (0 of 2 runs)")


def test_comparisons_match_worked_examples(write_study):
    def make_partial_result(solved, shares):
        return make_result(solved=solved, completed_share=shares)

    early, never = [0.5, 0.95, 0.9], [0.5, 0.94, None]
    slow, fast = (
        [make_partial_result(None, never), make_partial_result(50, early)],
        [make_partial_result(30, early), make_partial_result(60, early)],
    )
    groups = write_study({"slow": slow, "fast": fast, "empty": [None]})
    assert compare_by_solve_steps(groups)[1:] == [["fast", "slow", "75%", "0.667"]]
    assert [row["To 95% completed"] for row in get_table_cells(groups).values()] == ["unsolved", "20", "–"]
    separated_groups = write_study({"fast": [make_result(solved=30)] * 16, "slow": [make_result()] * 16})
    assert compare_by_solve_steps(separated_groups)[1:] == [["fast", "slow", "100%", "< 0.001"]]


@pytest.mark.parametrize(("score", "heading"), [("success_rate", "Success"), ("completed_share", "Completed")])
def test_runs_that_never_reported_a_score_count_as_0(write_study, inspect_figure, score, heading):
    returns = {name: [0, 0, 0] for name in ("mean_return", "eval_mean_return", "eval_mean_return/far")}
    scores = {name: [None, 0.5, 0.9] for name in (score, f"eval_{score}", f"eval_{score}/far")}
    unscored, harder = make_result(**returns), make_result(options={"size": 9}, **returns)
    groups = write_study({"some": [make_result(**returns, **scores), unscored, unscored], "none": [harder] * 2})
    for suffix, curve in [("", score), (", fresh episodes", f"eval_{score}/task"), (", far", f"eval_{score}/far")]:
        assert [row[heading + suffix] for row in get_table_cells(groups).values()] == [
            "0.30 [0.00, 0.90]",
            "0.00 [0.00, 0.00]",
        ]
        assert get_csv_column(groups, curve) == ["0.9"] + ["0.0"] * 4
        legend, (some, none) = inspect_figure(groups, curve)
        assert legend == ["some", "none"]
        assert some[[0, -1]] == pytest.approx(np.array([[10, 0], [30, 0.3]])) and not none[:, 1].any()
    assert len(compare_by_solve_steps(groups)[1:]) == (score == "success_rate")


def test_a_last_evaluation_without_a_success_is_0(write_study):
    groups = write_study({"a": [make_result(eval_mean_return=[1, 1, 0], eval_success_rate=[0.8, 0.8, None])]})
    assert get_table_cells(groups)["a"]["Success, fresh episodes"] == "0.00"


def test_a_point_dropped_by_downsampling_is_not_treated_as_0():
    returns, successes = list(range(0, 600, 10)), list(range(205, 505, 5))
    stored = {"mean_return": (returns, [1] * 60), "success_rate": (successes, [1] * 60)}
    steps, values = fill_missing_scores(stored, ["success_rate"])["success_rate"]
    assert (steps[0], steps[-1]) == (0, 590)
    assert values == [205 <= step <= 500 for step in steps]


def test_curves_are_downsampled_by_step_and_keep_their_zeros():
    def make_line(step):
        evaluation = {"eval_mean_return": {"task": 1}, "eval_success_rate": {"task": 1 if step % 200 else None}}
        return {"step": step, "mean_return": None if step < 5 else 1} | evaluation

    curves = extract_curves([make_line(step) for step in [*range(1000), *range(1000, 59_001, 100)]])
    assert curves["eval_mean_return/task"][0] == list(range(0, 59_001, 1000))
    assert curves["eval_success_rate/task"] == (list(range(0, 59_001, 1000)), [0] * 60)
    assert curves["mean_return"][0][::59] == [5, 59_000] and "success_rate" not in curves
    assert extract_curves([make_line(step) for step in (5, 6, 7, 9000)])["mean_return"][0] == [5, 6, 7, 9000]


def test_a_run_without_a_final_value_is_reported_in_the_run_count(write_study, inspect_figure):
    def make_evaluated_result(values, **options):
        return make_result(
            variants=["far"], mean_return=[1, 1, 1], eval_mean_return=values, eval_success_rate=values, **options
        )

    runs = [
        make_evaluated_result([0, 0, 0.5]),
        make_evaluated_result([1, 1, None]),
        make_evaluated_result([1, 1, 1], status="failed"),
        None,
    ]
    groups = write_study({"a": runs, "short": [make_result()], "broken": [make_result(status="failed")]})
    a, short, broken = get_table_cells(groups).values()
    assert (a["Solved"], a["Return"]) == ("0 of 3 (1 failed, 1 not run)", "1.00 [1.00, 1.00] (2 of 3 runs)")
    assert a["Return, fresh episodes"] == "0.50 (1 of 3 runs)"
    assert a["Success, fresh episodes"] == "0.25 [0.00, 0.50] (2 of 3 runs)"
    assert (a["Return, far"], short["Return, far"], short["Success"]) == ("– (0 of 3 runs)", "–", "– (0 of 1 runs)")
    assert (broken["Success"], broken["Return"]) == ("0.00", "– (0 of 1 runs)")
    assert get_csv_column(groups, "eval_success_rate/task") == ["0.5", "", "0.0", "", "", ""]
    assert inspect_figure(groups, "mean_return")[0] == [
        "a (2 of 3 runs)",
        "short (0 of 1 runs)",
        "broken (0 of 1 runs)",
    ]
    legend, (partial_mean, complete_mean) = inspect_figure(groups, "eval_mean_return/task")
    assert (legend, partial_mean[-1].tolist(), complete_mean[-1].tolist()) == (
        ["a (1 of 3 runs)"],
        [30, 0.5],
        [20, 0.5],
    )


def test_aligned_curves_begin_with_the_earliest_and_only_complete_ones_keep_their_last_value():
    steps, values = align_curves([([0, 10], [0, 1]), ([0, 10], [0, 1]), ([5, 20], [2, 3])], [True, False, True])
    assert steps[[0, -1]].tolist() == [0, 20]
    np.testing.assert_equal(values[:, [0, -1]], [[0, 1], [0, np.nan], [np.nan, 3]])


def make_scored_result(training, fresh, **options):
    return make_result(mean_return=[0, 0, training], eval_mean_return=[0, 0, fresh], **options)


def test_a_task_without_success_is_compared_by_return(write_study, tmp_path):
    groups = write_study(
        {"low": [make_scored_result(9, 0.003)] * 3, "high": [make_scored_result(-250.4, value) for value in (1, 2, 3)]}
    )
    assert build_table(groups)[0] == ["Condition", "Finished", "Return", "Length", "Return, fresh episodes"]
    assert get_table_cells(groups)["low"]["Return, fresh episodes"] == "0.0030 [0.0030, 0.0030]"
    assert get_table_cells(groups)["high"]["Return"] == "-250 [-250, -250]"
    assert get_csv_column(groups, "eval_mean_return/task") == ["0.003"] * 3 + ["1.0", "2.0", "3.0"]
    assert compare_by_return(groups)[1:] == [["high", "low", "100%", "0.100", "fresh episodes"]]
    page = write_report(tmp_path)[0].read_text()
    assert "Which has the higher return?" in page and " solve" not in page.lower() and "unsolved" not in page


def test_returns_are_compared_on_training_if_an_evaluation_is_missing_and_a_failed_run_is_lowest(write_study):
    first, second = (
        [make_scored_result(5, 0), make_scored_result(6, None)],
        [make_scored_result(1, 9), make_scored_result(9, 9, status="failed")],
    )
    assert compare_by_return(write_study({"a": first, "b": second}))[1:] == [
        ["a", "b", "100%", "0.333", "training episodes"]
    ]
    assert compare_by_return(write_study({"a": [*first, make_result()], "b": second}))[1][:2] == [
        "a (2 of 3 runs)",
        "b",
    ]
    assert compare_by_return(write_study({"a": first, "b": [make_result()]}))[1] == [
        "a",
        "b (0 of 1 runs)",
        "–",
        "–",
        "–",
    ]


def test_a_study_may_mix_tasks_and_returns_are_compared_within_one(write_study):
    conditions = {
        "solving": [make_scored_result(1, 1, task="maze", solved=20, success_rate=[0, 1, 1])],
        "silent": [make_scored_result(0, 0, task="maze")],
        "low": [make_scored_result(1, 1)],
        "high": [make_scored_result(2, 2)],
        "other task": [make_scored_result(3, 3, task="b")],
        "other options": [make_scored_result(4, 4, options={"reward": 10})],
    }
    groups = write_study(conditions)
    assert [
        [row[key] for key in ("Solved", "Median steps to solve", "Success")] for row in get_table_cells(groups).values()
    ] == [
        ["1 of 1", "20", "1.00"],
        ["0 of 1", "unsolved", "0.00"],
        *[["–"] * 3] * 4,
    ]
    assert get_csv_column(groups, "success_rate") == ["1.0", "0.0", "", "", "", ""]
    assert [row[:2] for row in compare_by_solve_steps(groups)[1:]] == [["solving", "silent"]]
    assert [row[:2] for row in compare_by_return(groups)[1:]] == [["high", "low"]]


def test_names_in_any_script_are_preserved_in_the_page_the_csv_and_the_terminal(write_study, tmp_path):
    labels, variants = ["記憶", "忘却", "память", "स्मृति"], ["長い", "短い"]
    result = make_result(**{f"eval_mean_return/{variant}": [1, 2, 3] for variant in variants})
    write_study({label: [result] for label in labels})
    command_result = run_command("report", tmp_path)
    assert command_result.stderr == f"The report is {tmp_path}/report/report.html\n"
    files = [(tmp_path / "report" / name).read_text("utf-8") for name in ("report.html", "runs.csv")]
    assert all(name in text for name in labels + variants for text in [command_result.stdout, *files])
    assert "<td>忘却</td><td>#2 …</td>" in files[0]
    assert len({file.read_bytes() for file in tmp_path.glob("report/*.png")}) == 2


def test_figure_labels_are_unique(write_study):
    long = "x" * 60
    names = ["память", "記憶", "忘却, 2", "a b", "a  b", "a\nb", "#2 …", f"{long}1{long}", f"{long}2{long}", "ℊ"]
    with rc_context({"font.family": "DejaVu Sans"}), warnings.catch_warnings(action="error"):
        drawable_labels = make_drawable_labels(names)
        panels = make_single_panel(write_study({name: [make_scored_result(1, 1)] for name in names}))
        assert CurvePlotter(panels, drawable_labels).draw("mean_return", "").startswith(b"\x89PNG")
    assert list(drawable_labels.values())[:7] == ["память", "#2 …", "#3 …, 2", "#4 a b", "#5 a  b", "#6 a…b", "#7 #2 …"]
    assert len(set(drawable_labels.values())) == len(names) and max(map(len, drawable_labels.values())) < 55
    for families, expected in [(["DejaVu Sans"], "#1 …"), (["DejaVu Sans", "STIXGeneral"], "Ⓐ")]:
        with rc_context({"font.family": families}):
            assert make_drawable_labels(["Ⓐ"]) == {"Ⓐ": expected}


def test_a_legend_lists_as_many_conditions_as_there_are_distinct_line_styles(write_study, inspect_figure):
    legend, _ = inspect_figure(
        write_study({f"c{number}": [make_scored_result(1, 1)] for number in range(43)}), "mean_return"
    )
    assert legend[38:] == ["c38", "c39", "and 3 more"]
