"""Files written by a release load without loss in every later release."""

import json
import shutil

import numpy as np
import pytest
import torch
from support import ROOT

from vsmm.analysis.evaluation import evaluate
from vsmm.analysis.interventions import explain
from vsmm.analysis.replays import replay
from vsmm.analysis.report import write_report
from vsmm.analysis.watch.watched_run import WatchedRun
from vsmm.common.config import require_same_run
from vsmm.common.data.arrays import select_by_prefix
from vsmm.common.errors import InputError
from vsmm.common.store.formats import FORMAT
from vsmm.common.store.run_dir import RunDir
from vsmm.launch import Placement, resume, services
from vsmm.launch.configure import resolve_config
from vsmm.launch.study import run_study
from vsmm.learner.ppo import Ppo

RELEASED = ROOT / "tests/formats/1"
RUNS = ["guided", "lstm", "autoencoder", "rarer", "readers"]


@pytest.mark.parametrize(("name", "agent"), [("guided", {}), ("lstm", {"method": "lstm"})])
def test_the_learners_command_that_began_a_run_still_describes_it(name, agent):
    recorded = RunDir(RELEASED / name).read_config()
    tables = {"agent": agent | {"embedding": 8, "hidden": 16}} | recorded.model_dump(
        include={"batch": True, "task": {"name", "options"}}
    )
    require_same_run(recorded, services.configure_learner([tables], RELEASED / name), name)
    assert services.configure_learner([tables], None).agent.previous_action


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_evaluates_as_its_release_did_and_can_be_inspected(name, tmp_path):
    run, before = RunDir(RELEASED / name), read_files(RELEASED / name)
    expected = json.loads((RELEASED / f"{name}.eval.json").read_text())
    assert evaluate(run.path, episodes=32, greedy=True).items() >= expected.items()
    assert explain(run.path, episodes=4)["step"] == run.read_summary()["steps"]
    assert len(replay(run.path, tmp_path / "episode.html").steps) == 4
    watched = WatchedRun(run.path, name)
    assert (watched.get_overview()["state"], watched.get_overview()["latest"]["step"]) == (
        "finished",
        run.read_summary()["steps"],
    )
    curves = {curve["key"]: curve["points"] for curve in watched.get_curves()}
    assert [point[2] for point in curves["success_rate"]] == [line["success_rate"] for line in run.read_metrics()]
    with pytest.raises(InputError, match="no best checkpoint"):
        evaluate(run.path, checkpoint="best")
    assert read_files(run.path) == before


@pytest.mark.parametrize("name", RUNS)
def test_a_run_stays_finished_and_resumes_with_more_steps(name, tmp_path):
    run = RunDir(shutil.copytree(RELEASED / name, tmp_path / name))
    summary, lines = run.read_summary(), run.read_metrics()
    resumed_summary = resume(run.path, placement=Placement(serial=True)).summary
    assert {key: resumed_summary[key] for key in summary} == summary | {
        "versions": resumed_summary["versions"]
    } and run.read_metrics() == lines

    extended_summary = resume(run.path, summary["steps"] + 1024, Placement(serial=True)).summary
    assert (extended_summary["steps"], extended_summary["solved_at_step"]) == (
        summary["steps"] + 1024,
        summary["solved_at_step"],
    )
    assert run.read_metrics()[:-2] == lines and json.loads((run.path / "run.json").read_text())["format"] == FORMAT
    assert len(run.load_checkpoint().arrays["episodes/returns"]) == 256, (
        "the episodes that were the last to end are gone"
    )
    assert evaluate(run.path, episodes=1, checkpoint="best")["step"] > summary["steps"]


def test_a_users_task_in_floats_evaluates_as_its_release_did(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    actual = evaluate(RELEASED / "shell_game", episodes=32, greedy=True)
    assert actual.items() >= json.loads((RELEASED / "shell_game.eval.json").read_text()).items()


@pytest.mark.parametrize("name", RUNS)
def test_each_weight_keeps_its_own_optimiser_state(name):
    """The release kept one vector, in the order of that network's parameters. A dead unit's gradients were all 0."""
    run = RunDir(RELEASED / name)
    ppo, checkpoint = Ppo(run.read_config(), run.load_checkpoint().spaces, torch.device("cpu")), run.load_checkpoint()
    ppo.restore(checkpoint.state, checkpoint.arrays)
    np.testing.assert_equal(
        select_by_prefix("optimizer", ppo.snapshot()[1]), select_by_prefix("optimizer", checkpoint.arrays)
    )
    squares = select_by_prefix("optimizer", checkpoint.arrays)
    layers = [key.removesuffix("bias") for key in squares if key.startswith("square/") and key.endswith(".bias")]
    dead = [(squares[f"{layer}bias"] == 0, squares.get(f"{layer}weight")) for layer in layers]
    assert any(units.any() for units, _ in dead)
    assert not any(weights[units].any() for units, weights in dead if weights is not None)


def test_a_study_continues_and_reports_what_its_release_did(tmp_path):
    directory = shutil.copytree(RELEASED / "study", tmp_path / "study")
    before = read_files(directory / "results")
    assert run_study(RELEASED / "study.toml", directory) == 2
    assert before.items() < read_files(directory / "results").items()
    headings, *rows = write_report(directory)[1]
    lines = (RELEASED / "study.table.md").read_text().splitlines()
    old_headings, _, *old_rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    for row, old_row in zip(rows[:2], old_rows, strict=False):
        assert [row[headings.index(heading)] for heading in old_headings] == old_row
    assert rows[2][:3] == old_rows[2][:3]


FORMAT_2 = ROOT / "tests/formats/2"
FORMAT_2_RUNS = ["recall", "continuous", "gru"]


@pytest.mark.parametrize("name", FORMAT_2_RUNS)
def test_a_run_of_format_2_evaluates_as_its_release_did_and_can_be_inspected(name, tmp_path):
    run, before = RunDir(FORMAT_2 / name), read_files(FORMAT_2 / name)
    for checkpoint, suffix in (("latest", "eval.json"), ("best", "best.eval.json")):
        result = evaluate(run.path, episodes=32, greedy=True, checkpoint=checkpoint)
        expected = json.loads((FORMAT_2 / f"{name}.{suffix}").read_text())
        assert "warnings" not in result.keys() - expected.keys()
        assert {key: result[key] for key in expected} == expected | {
            "mean_return": pytest.approx(expected["mean_return"], rel=1e-5)
        }
    assert replay(run.path, tmp_path / "episode.html").steps
    assert WatchedRun(run.path, name).get_overview()["latest"]["step"] == run.read_summary()["steps"]
    assert read_files(run.path) == before


@pytest.mark.parametrize("name", FORMAT_2_RUNS)
def test_a_run_of_format_2_keeps_its_summary_and_best_checkpoint_and_resumes(name, tmp_path):
    run = RunDir(shutil.copytree(FORMAT_2 / name, tmp_path / name))
    summary, lines = run.read_summary(), run.read_metrics()
    resumed_summary = resume(run.path, placement=Placement(serial=True)).summary
    assert {key: resumed_summary[key] for key in summary} == summary | {"versions": resumed_summary["versions"]}
    extended_summary = resume(run.path, summary["steps"] + 1024, Placement(serial=True)).summary
    assert extended_summary["steps"] == summary["steps"] + 1024 and run.read_metrics()[: len(lines)] == lines
    assert extended_summary["best_step"] >= summary["best_step"]
    assert json.loads((run.path / "run.json").read_text())["format"] == FORMAT


def test_a_study_of_format_2_continues_and_reports_what_its_release_did(tmp_path):
    directory = shutil.copytree(FORMAT_2 / "study", tmp_path / "study")
    before = read_files(directory / "results")
    assert run_study(FORMAT_2 / "study.toml", directory) == 2
    assert before.items() < read_files(directory / "results").items()
    headings, _, *rows = (
        [cell.strip() for cell in line.strip("|").split("|")]
        for line in (FORMAT_2 / "study.table.md").read_text().splitlines()
    )
    assert [list(row) for row in write_report(directory)[1]] == [headings, *rows]


@pytest.mark.parametrize("name", FORMAT_2_RUNS)
def test_the_learners_command_that_began_a_run_of_format_2_still_describes_it(name):
    recorded = RunDir(FORMAT_2 / name).read_config()
    included = {"batch": True, "task": {"name", "options"}, "agent": {"method", "embedding", "hidden", "options"}}
    config = services.configure_learner([recorded.model_dump(include=included)], FORMAT_2 / name)
    require_same_run(recorded, resolve_config(config), name)
