"""A failed, hung or interrupted evaluation loses no training progress."""

import json
import logging
import os
import signal

import pytest
from support import (
    SMALL_BATCH,
    TIMEOUT_SECONDS,
    edit_config,
    invoke_command,
    make_edge_case_task,
    make_small_config,
    start_command,
    train_serially,
    wait_until,
    write_small_config,
)

from vsmm.analysis.evaluation import evaluate
from vsmm.analysis.interventions import explain
from vsmm.analysis.replays import replay
from vsmm.common.config.parsing import parse_assignments
from vsmm.common.errors import InputError, RunError
from vsmm.common.store.run_dir import RunDir
from vsmm.launch import Placement, resume, train
from vsmm.launch.configure import configure
from vsmm.learner import evaluator

STEPS = 4 * SMALL_BATCH
TWO_EVALUATIONS = {"every": 2 * SMALL_BATCH}


@pytest.fixture(autouse=True)
def _propagate_logs(monkeypatch):
    monkeypatch.setattr(logging.getLogger("vsmm"), "propagate", True)


def make_faulty_task(directory, fault, **options):
    (directory / "fault_enabled").touch()
    return make_edge_case_task("Faulty", directory=str(directory), fault=fault, **{"where": "evaluation"} | options)


@pytest.mark.parametrize(
    ("fault", "reason"), [("raise", "ZeroDivisionError"), ("exit", "SystemExit"), ("sleep", "step has hung")]
)
def test_an_evaluation_that_fails_loses_only_its_metrics(tmp_path, caplog, monkeypatch, fault, reason):
    monkeypatch.setattr(
        "vsmm.envs.stepping.watchdog.SLOW_FACTOR", 1
    )  # other tests' environments have run in this process
    config = make_small_config(
        task=make_faulty_task(tmp_path, fault, once=True), run={"steps": STEPS, "hang_seconds": 1}, eval=TWO_EVALUATIONS
    )
    run = RunDir(train_serially(tmp_path / "run", config).run_dir)
    assert "The evaluation at step 1,024 has no result" in caplog.text and reason in caplog.text
    lengths = [line.get("eval_mean_length") for line in run.read_metrics()]
    assert lengths == [None, {"task": None}, None, {"task": 3}]
    assert run.read_summary()["eval_mean_length"] == {"task": 3} and run.read_summary()["best_step"] == STEPS


@pytest.mark.parametrize("fault", ["crash", "native"])
def test_an_evaluation_that_crashes_or_blocks_its_process_does_not_end_the_run(tmp_path, fault):
    task, settings = make_faulty_task(tmp_path, fault, once=fault == "native"), {"steps": STEPS, "hang_seconds": 1}
    config = make_small_config(task=task, agent={"method": "lstm"}, run=settings, eval=TWO_EVALUATIONS)
    run = RunDir(train(config, tmp_path / "run").run_dir)
    assert [line["batch"] for line in run.read_metrics()] == [1, 2, 3, 4]
    assert run.read_summary()["eval_mean_length"] == {"task": 3 if fault == "native" else None}


@pytest.mark.parametrize("serial", [True, False])
def test_the_last_evaluation_replaces_the_training_environments(tmp_path, serial):
    task, batch = (
        make_edge_case_task("InstanceLimitedEnv", directory=str(tmp_path), max_instances=2),
        {"segments": 1, "envs": 2},
    )
    config = make_small_config(task=task, batch=batch, run={"steps": 64}, eval={"every": 10**6})
    run = RunDir(train(config, tmp_path / "run", Placement(serial=serial)).run_dir)
    assert run.read_summary()["eval_mean_length"] == run.read_metrics()[-1]["eval_mean_length"] == {"task": 3}
    assert evaluate(run.path)["mean_length"] == 3
    assert [actor["state"] for actor in run.read_status()["actors"]] == ["left"] * (not serial)


def test_a_non_terminating_task_is_reported_and_its_evaluation_is_shown_and_bounded(tmp_path):
    evaluation = {"every": 10**6, "max_seconds": 5, "max_length": 10**9, "endless_length": 10**9}
    config = write_small_config(
        tmp_path, task=make_edge_case_task("Lamp", length=-1), run={"steps": SMALL_BATCH}, eval=evaluation
    )
    run = RunDir(tmp_path / "run")
    with start_command(tmp_path, "train", config, "--serial", "--run-dir", run.path) as command:
        wait_until(lambda: (run.read_status() or {}).get("evaluating") == "0 of 32 episodes ended")
        assert run.load_checkpoint().step == SMALL_BATCH
        assert command.wait(TIMEOUT_SECONDS) == 0
    for text in ("No episode has ended, so", "Raise eval.max_seconds", "The last evaluation has no result."):
        assert text in command.log()


def test_an_interrupted_last_evaluation_is_completed_by_resume(tmp_path):
    config = write_small_config(
        tmp_path, task=make_faulty_task(tmp_path, "sleep", once=True), run={"steps": STEPS}, eval={"every": 10**6}
    )
    run = RunDir(tmp_path / "a run")
    with start_command(tmp_path, "train", config, "--run-dir", run.path) as command:
        wait_until((tmp_path / "fault_pid").exists)
        os.killpg(command.pid, signal.SIGINT)
        assert command.wait(20) == 130
    assert f"For its last evaluation: vsmm resume '{run.path}'" in command.log()
    assert (run.read_summary()["steps"], run.read_summary()["eval_success_rate"]) == (STEPS, None)
    summary = resume(run.path, placement=Placement(serial=True)).summary
    assert [line["batch"] for line in run.read_metrics()] == [1, 2, 3, 4]
    assert summary["eval_mean_length"] == run.read_metrics()[-1]["eval_mean_length"] == {"task": 3}


def test_a_serial_run_saves_before_it_reports_an_environments_exception(tmp_path, monkeypatch):
    task = make_edge_case_task("Faulty", directory=str(tmp_path), fault="raise")
    monkeypatch.setattr(
        evaluator.Evaluator,
        "is_due",
        lambda self, counters, _: (counters.step == STEPS and (tmp_path / "fault_enabled").touch()) or False,
    )
    with pytest.raises(RunError, match="ZeroDivisionError"):
        train_serially(tmp_path / "run", make_small_config(task=task))
    assert RunDir(tmp_path / "run").load_checkpoint().step == STEPS


def test_the_best_checkpoint_is_kept_after_worse_ones(tmp_path, monkeypatch):
    rates, original_play = [0.0, 0.25, 0.75, 0.5, 0.0, 0.25, 0.5], evaluator.play_tasks

    def play_scripted_episodes(policy, config, count, step, *arguments):
        results = original_play(policy, config, count, step, *arguments)
        results[0].episodes.successes[:] = rates[step // SMALL_BATCH]
        return results

    monkeypatch.setattr(evaluator, "play_tasks", play_scripted_episodes)
    run = RunDir(
        train_serially(tmp_path / "run", make_small_config(run={"steps": STEPS}, eval={"every": SMALL_BATCH})).run_dir
    )
    summary = resume(run.path, 6 * SMALL_BATCH, Placement(serial=True)).summary
    assert (summary["best_step"], summary["eval_success_rate"]) == (2 * SMALL_BATCH, {"task": 0.5})

    short_run = train_serially(tmp_path / "short", make_small_config(run={"steps": 2 * SMALL_BATCH})).run_dir
    assert json.loads(invoke_command("eval", run.path, "--checkpoint", "best", "--json")) == evaluate(short_run)
    assert explain(run.path, episodes=2, checkpoint="best")["step"] == 2 * SMALL_BATCH
    assert "after 1,024 steps" in replay(run.path, tmp_path / "episode.html", checkpoint="best").title
    with pytest.raises(InputError, match="Give latest, best or a step"):
        evaluate(run.path, checkpoint="bset")


def test_an_empty_table_removes_the_default_variant():
    no_variants, wide_variant = parse_assignments(["eval.variants={}"]), {"eval": {"variants": {"wide": {"view": 5}}}}
    assert configure(wide_variant).eval.variants.keys() == {"longer", "wide"}
    assert configure(no_variants).eval.variants == configure(wide_variant, no_variants).eval.variants == {}
    assert configure(configure(no_variants).to_tables()).eval.variants == {}
    assert configure(configure(no_variants, wide_variant)).eval.variants.keys() == {"wide"}


def test_a_run_whose_checkpoint_names_another_task_than_its_config_is_refused(tmp_path, monkeypatch):
    run = train_serially(
        tmp_path / "run", make_small_config(task=make_edge_case_task("Lamp"), run={"steps": SMALL_BATCH})
    ).run_dir
    edit_config(run, task={"name": "memory"})
    monkeypatch.setattr("vsmm.envs.stepping.instance.make_env", lambda *arguments: pytest.fail("a task was made"))
    for open_run in (evaluate, explain, lambda run: replay(run, tmp_path / "episode.gif"), resume):
        with pytest.raises(InputError, match="name = 'memory', but the run was trained with 'edge_case_envs:Lamp-v0'"):
            open_run(run)
