import csv
import io
import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from html.parser import HTMLParser

import numpy as np
import pytest
import tomli_w
from support import ROOT, SMALL, TIMEOUT_SECONDS, VSMM, run_command, wait_until

from vsmm.analysis.report import write_report
from vsmm.common.config import Config
from vsmm.common.errors import InputError
from vsmm.common.store.locks import DirectoryLock
from vsmm.common.store.results import StudyDir
from vsmm.common.store.run_dir import RunDir
from vsmm.launch.study import run_study
from vsmm.launch.study.file import read_study

MARKUP_LABEL = "=1+1 <script>$x^$</script>"


def write_study(directory, **tables):
    path = directory / "study.toml"
    path.write_text(tomli_w.dumps({"seeds": 2, "base": SMALL} | tables))
    return path


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    """A study that is interrupted in its first run and then continued."""
    directory = tmp_path_factory.mktemp("study")
    conditions = {
        MARKUP_LABEL: {"run": {"steps": 30_000}},
        "blind": {"agent": {"method": "memoryless"}, "run": {"steps": 2048}},
        "diverging": {"ppo": {"value_weight": 1e38}, "run": {"steps": 2048}},
    }
    command = ["study", write_study(directory, conditions=conditions), "--out", directory / "out", "--jobs", "1"]
    with subprocess.Popen([*VSMM, *command], stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        wait_until(lambda: any(file.stat().st_size for file in directory.glob("out/runs/*/metrics.jsonl")))
        os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate(timeout=TIMEOUT_SECONDS)[1]
    assert process.returncode == 130 and "Traceback" not in errors
    (run,) = map(RunDir, directory.glob("out/runs/*"))
    before = run.read_metrics()
    assert write_report(directory / "out")[1][1][1] == "0 of 0 (2 not run)"
    return directory, run_command(*command[:-2]), run, before


def test_an_interrupted_study_resumes_and_runs_nothing_twice(finished_study):
    directory, result, run, before = finished_study
    assert result.returncode == 1 and "2 of its runs failed" in result.stderr
    assert run.read_metrics()[: len(before)] == before and len(run.read_metrics()) > len(before)
    times = {file: file.stat().st_mtime_ns for file in directory.glob("out/results/*.json")}
    assert len(times) == 6
    assert run_study(directory / "study.toml", directory / "out") == 2
    assert times == {file: file.stat().st_mtime_ns for file in times}


def test_shards_share_a_directory_and_make_the_whole_study(tmp_path):
    path, output_directory = (
        write_study(tmp_path, seeds=3, grid={"run": {"steps": [512]}, "ppo": {"clip": [0.1, 0.3]}}),
        tmp_path / "out",
    )
    shards = [
        subprocess.Popen([*VSMM, "study", path, "--out", output_directory, "--shard", f"{index}/3"]) for index in (1, 2)
    ]
    assert [shard.wait() for shard in shards] == [0, 0]
    modification_times = {file: file.stat().st_mtime_ns for file in output_directory.glob("results/*")}
    assert sorted(file.name.split(".")[-2] for file in modification_times) == ["1", "1", "2", "2"]
    with closing(DirectoryLock(output_directory, shared=True)):
        with pytest.raises(InputError, match="Another process"):
            run_study(path, output_directory)
        assert run_study(path, output_directory, shard="3/3") == 0
    assert len([*output_directory.glob("results/*")]) == 6 and modification_times == {
        file: file.stat().st_mtime_ns for file in modification_times
    }
    for invalid_shard in ("4/3", "1", "1/0", "-1/3", "/3"):
        with pytest.raises(InputError, match="I/N"):
            run_study(path, output_directory, shard=invalid_shard)


def test_a_changed_study_does_not_mix_with_old_results(finished_study, tmp_path):
    changed_study = write_study(
        tmp_path, conditions={"blind": {"agent": {"method": "memoryless"}, "run": {"steps": 4096}}}
    )
    with pytest.raises(InputError, match="other settings"):
        run_study(changed_study, finished_study[0] / "out")


def test_the_report_needs_only_the_result_files_and_shows_failed_and_unsolved_runs(finished_study, tmp_path):
    shutil.copytree(finished_study[0] / "out", tmp_path / "copy", ignore=shutil.ignore_patterns("runs", "report"))
    page, (headings, solved, memoryless, diverging) = write_report(tmp_path / "copy")
    steps = [json.loads(f.read_text())["summary"]["solved_at_step"] for f in tmp_path.glob("copy/results/=*")]
    assert headings[:4] == ["Condition", "Solved", "Median steps to solve", "Success"]
    assert solved[:3] == [MARKUP_LABEL, "2 of 2", f"{np.median(steps):,.0f}"]
    assert (memoryless[1:3], diverging[1:3]) == (["0 of 2", "unsolved"], ["0 of 2 (2 failed)", "unsolved"])

    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page.read_text())
    images = {attributes["alt"]: attributes["src"] for tag, attributes in tags if tag == "img"}
    assert "script" not in dict(tags) and "The loss is not finite" in page.read_text()
    assert {"mean_return", "mean_length", "pushes_per_episode", "unchanged_length", "action_entropy"} < images.keys()
    assert all(source.startswith("data:image/png") for source in images.values())
    assert len(list(page.parent.glob("*.png"))) == len(images)

    rows = list(csv.DictReader(io.StringIO((page.parent / "runs.csv").read_text("utf-8-sig"))))
    assert [row["status"] for row in rows] == ["finished"] * 4 + ["failed"] * 2
    assert rows[0]["condition"] == f"'{MARKUP_LABEL}"


def test_conditions_are_crossed_with_the_grid(tmp_path):
    grid = {"agent.method": ["vsmm", "stack"], "agent": {"capacity": [1, 3]}}
    study = read_study(
        write_study(tmp_path, seeds=[4, 9], grid=grid, conditions={"a": {}, "b": {"ppo": {"clip": 0.1}}})
    )
    assert [condition.label for condition in study.plan.conditions][::5] == [
        "a, vsmm, capacity=1",
        "b, vsmm, capacity=3",
    ]
    combinations = {(c.run.seed, c.agent.method, c.agent.capacity, c.ppo.clip) for c in study.configs.values()}
    assert len(combinations) == 16 and (9, "stack", 3, 0.1) in combinations


def test_a_condition_may_have_its_own_seeds_and_conditions_run_round_robin(tmp_path, caplog):
    conditions = {"a": {}, "b": {"seeds": [7]}, "c": {"seeds": 1, "ppo": {"clip": 0.1}}}
    path = write_study(tmp_path, seeds=[4, 9], conditions=conditions, grid={"run.steps": [512]})
    with caplog.at_level("INFO", "vsmm.launch.study.scheduler"):
        assert run_study(path, tmp_path / "out", jobs=1) == 0
    assert re.findall(r"(\w), steps=512, seed (\d):", caplog.text) == [("a", "4"), ("b", "7"), ("c", "0"), ("a", "9")]
    assert [row[1] for row in write_report(tmp_path / "out")[1][1:]] == ["0 of 2", "0 of 1", "0 of 1"]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"grid": {"agent.metod": ["vsmm"]}}, "Did you mean 'agent.method'"),
        ({"grid": {"agent.method": ["vsmm", "lsmt"]}}, "In the condition 'lsmt'.*'lstm'"),
        ({"grid": {"agent.capacity": 3}}, "must be a list"),
        ({"grid": {"agent.capacity": [1, 1]}}, "would share files"),
        ({"grid": {"run.seed": [1, 2]}}, "set by `seeds`"),
        ({"seeds": [1, 1]}, "a seed twice"),
        ({"conditions": {"a": {"seeds": [1, 1]}}}, "a seed twice"),
        ({"conditions": {"a": {"seeds": []}}}, "conditions.a.seeds"),
        ({"conditions": {"a": 3}}, "conditions.a"),
        ({"seeds": 5000, "grid": {"agent.capacity": [1, 2, 3]}}, "more than 10,000 runs"),
        ({"gird": {}}, "Did you mean 'grid'"),
    ],
)
def test_an_invalid_study_is_rejected_before_the_first_run(tmp_path, tables, message):
    with pytest.raises(InputError, match=message):
        run_study(write_study(tmp_path, **tables), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("path", sorted(ROOT.glob("studies/*.toml")), ids=lambda path: path.stem)
def test_the_shipped_studies_are_valid_and_describe_their_recorded_runs(path):
    directory = StudyDir(ROOT / "studies/results" / path.stem)
    study = read_study(path, directory.path)  # with the defaults of the results' format
    assert study.configs
    if directory.plan_file.exists():
        plan = directory.read_plan()
        for condition in plan.conditions:
            for seed in condition.seeds:
                recorded = Config.model_validate(directory.read_result(condition, seed).config)
                assert recorded.equals_ignoring_hardware(study.configs[condition.name, seed])


@pytest.mark.parametrize(
    ("name", "count"), [("recall", 1), ("breadth", 1), ("popgym", 2), ("ablation", 1), ("thesis", 1), ("scorecard", 1)]
)
def test_the_results_page_has_the_recorded_tables(name, count):
    script = ROOT / f"studies/{name}_table.py"
    output = subprocess.run([sys.executable, script], capture_output=True, encoding="utf-8", check=True).stdout
    page = (ROOT / ("README.md" if name == "scorecard" else "docs/results.md")).read_text()
    assert [table in page and table.startswith("|") for table in output.split("\n\n")] == [True] * count


def test_the_delay_figure_has_a_point_for_every_recorded_run():
    directory = ROOT / "studies/results/delay"
    success, solve_step_axes = runpy.run_path(ROOT / "studies/delay_figure.py")["draw_figure"](directory).axes
    runs = [json.loads(path.read_text()) for path in directory.glob("results/*.json")]
    for method in "recall", "lstm", "transformer":
        summaries = [run["summary"] for run in runs if run["config"]["agent"]["method"] == method]
        scores, steps = (
            next(sorted(line.get_ydata()) for line in axes.lines if line.get_label() == method)
            for axes in (success, solve_step_axes)
        )
        assert scores == pytest.approx(sorted(summary["eval_success_rate"]["task"] for summary in summaries))
        assert steps == sorted(filter(None, (summary["solved_at_step"] for summary in summaries)))


def test_a_study_of_format_1_resumes_with_that_releases_method_and_per_task_settings(tmp_path):
    (path := tmp_path / "study.toml").write_text(
        "seeds = 1\n[base]\ntask.name = 'mortar'\nrun = {steps = 800_000, stop_at = 0.95}\neval.every = 0\n"
        "novelty = {warmup_steps = 10_000, decay = 0.99}\n"
        "[conditions]\nguided = {}\nlstm = {agent.method = 'lstm', ppo.learning_rate = 2e-3}\n"
    )
    study = read_study(path, (directory := StudyDir(ROOT / "tests/formats/1/mortar_study")).path)
    for condition in study.plan.conditions:
        assert Config.model_validate(directory.read_result(condition, 0).config).equals_ignoring_hardware(
            study.configs[condition.name, 0]
        )


def test_a_recipe_overrides_the_base_and_is_overridden_by_sibling_keys(tmp_path):
    (tmp_path / "own.toml").write_text("[ppo]\nclip = 0.1\ngamma = 0.5\n")
    (path := tmp_path / "study.toml").write_text(
        "seeds = 1\nbase.ppo.clip = 0.3\nconditions.a = {recipe = 'own.toml', ppo.gamma = 0.7}\n"
    )
    ppo = read_study(path).configs["a", 0].ppo
    assert (ppo.clip, ppo.gamma) == (0.1, 0.7)


def plan_file_names(directory, *labels):
    """Plan a study of `labels` in `directory`/out, create a result file for each, and return the file names."""
    output_directory = StudyDir(directory / "out")
    plan = read_study(write_study(directory, conditions={label: {} for label in labels}), output_directory.path).plan
    output_directory.write_plan(plan)
    for condition in plan.conditions:
        output_directory.get_result_file(condition, 0).touch()
    assert [condition.label for condition in output_directory.read_plan().conditions] == list(labels)
    return {condition.label: condition.name for condition in plan.conditions}


def test_any_distinct_labels_get_safe_file_names_of_their_own(tmp_path):
    labels = ["記憶", "忘却", "память", "..", "a b", "a/b", "A-B", "長" * 300, "x" * 300, "x" * 301, "no hint, v1.5"]
    names = plan_file_names(tmp_path, *labels)
    assert len({name.lower() for name in names.values()}) == len(labels)
    assert all(re.fullmatch(r"\w[\w.,-]{,170}", name, re.ASCII) for name in names.values())
    assert names["no hint, v1.5"] == "no-hint,v1.5"
    shutil.rmtree(tmp_path / "out")
    assert plan_file_names(tmp_path, *reversed(labels)) == names
    shutil.rmtree(tmp_path / "out")
    lookalike = plan_file_names(tmp_path, "記憶", "忘却", names["記憶"])
    assert lookalike[names["記憶"]] == names["記憶"] and len(set(lookalike.values())) == 3


def test_a_condition_keeps_its_files_when_others_are_added_reordered_or_removed(tmp_path):
    first = plan_file_names(tmp_path, "記憶", "a b")
    assert first == {"記憶": "condition", "a b": "a-b"}
    extended_names = plan_file_names(tmp_path, "忘却", "condition", "a-b", "a b", "記憶")
    assert first.items() < extended_names.items() and len(set(extended_names.values())) == 5
    assert plan_file_names(tmp_path, "a-b") == {"a-b": extended_names["a-b"]}
    assert plan_file_names(tmp_path, *sorted(extended_names)) == extended_names
    (tmp_path / "out/study.json").write_text("damaged")
    assert plan_file_names(tmp_path, *extended_names) == extended_names


def test_a_base_setting_is_left_out_where_it_does_not_apply_and_refused_if_it_applies_nowhere(tmp_path):
    base = SMALL | {"agent": {"capacity": 3}}
    study = read_study(write_study(tmp_path, seeds=1, base=base, grid={"agent.method": ["stack", "lstm"]}))
    assert [config.agent.capacity for config in study.configs.values()] == [3, 1]
    for grid in ({"agent.method": ["gru", "lstm"]}, {"agent.method": ["stack", "lstm"], "agent.capacity": [3, 5]}):
        with pytest.raises(InputError, match=r"agent\.capacity does not apply"):
            read_study(write_study(tmp_path, base=base, grid=grid))
