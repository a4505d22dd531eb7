import json
import logging
import shutil

import numpy as np
import pytest
from support import SMALL_BATCH, edit_config, make_small_config, train_serially

from vsmm.agent import load
from vsmm.analysis.evaluation import evaluate
from vsmm.common.errors import InputError
from vsmm.common.store import checkpoints
from vsmm.common.store.run_dir import RunDir
from vsmm.common.store.run_writer import lock_run
from vsmm.launch import Placement, resume
from vsmm.learner.trainer import Trainer

SERIAL = Placement(serial=True)
STEPS = 4 * SMALL_BATCH


@pytest.fixture
def run(tmp_path):
    """Four batches, with a checkpoint after each."""
    return RunDir(
        train_serially(tmp_path / "run", make_small_config(run={"steps": STEPS, "checkpoint_seconds": 1e-9})).run_dir
    )


@pytest.mark.parametrize("method", ["vsmm-frequency", "vsmm-autoencoder"])
def test_resume_restores_everything(tmp_path, method, monkeypatch):
    run = RunDir(
        train_serially(tmp_path / "run", make_small_config(agent={"method": method}, run={"steps": STEPS})).run_dir
    )
    before = run.load_checkpoint()
    assert {name.split("/")[0] for name in before.arrays} == {"policy", "optimizer", "critic", "episodes"}
    assert before.arrays["policy/core.statistics"].tolist() != [0, 1]
    with monkeypatch.context() as patch:  # an attempt that saves what it has loaded, and learns nothing
        patch.setattr(Trainer, "_learn_batch", lambda trainer, *batch: trainer._stop.set())
        for file in run.checkpoints.iterdir():
            file.chmod(0o400)  # marks the old files
        with pytest.raises(KeyboardInterrupt):
            resume(run.path, 2 * STEPS, SERIAL)
    assert max(run.checkpoints.iterdir()).stat().st_mode & 0o200
    after = run.load_checkpoint()
    np.testing.assert_equal(after.arrays, before.arrays)
    assert after.state | {"config": None} == before.state | {"config": None}

    assert resume(run.path, placement=SERIAL).summary["steps"] == run.read_config().run.steps == 2 * STEPS
    assert [line["step"] for line in run.read_metrics()] == list(range(SMALL_BATCH, 2 * STEPS + 1, SMALL_BATCH))
    assert json.loads((run.path / "run.json").read_text())["starts"] == 3


def test_the_hint_schedule_continues_after_resume(run):
    resume(run.path, 2 * STEPS, SERIAL)
    assert (np.diff([line["hint_weight"] for line in run.read_metrics()]) < 0).all()


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:-9999] + bytes([data[-9999] ^ 1]) + data[-9998:]],
    ids=["empty", "truncated", "one bit"],
)
def test_a_corrupt_checkpoint_is_logged_and_the_previous_one_is_used(run, corrupt, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vsmm"), "propagate", True)
    newest, kept_lines = max(run.checkpoints.iterdir()), run.read_metrics()[:3]
    newest.write_bytes(corrupt(newest.read_bytes()))
    assert evaluate(run.path, episodes=1)["step"] == STEPS - SMALL_BATCH
    assert f"{newest} is damaged" in caplog.text
    resume(run.path, STEPS + SMALL_BATCH, SERIAL)
    assert run.read_metrics()[:3] == kept_lines
    assert [line["batch"] for line in run.read_metrics()] == [1, 2, 3, 4, 5]
    assert newest.with_suffix(".damaged").exists()


@pytest.mark.parametrize(
    ("destroy", "message"), [(lambda f: f.write_text("x"), "Every checkpoint"), (lambda f: f.unlink(), "no checkpoint")]
)
def test_a_run_never_silently_restarts_from_step_0(run, destroy, message):
    for file in list(run.checkpoints.iterdir()):
        destroy(file)
    metrics = run.metrics_file.read_bytes()
    with pytest.raises(InputError, match=message):
        resume(run.path, 2 * STEPS, SERIAL)
    assert run.metrics_file.read_bytes() == metrics


def test_a_newer_format_is_rejected_and_not_treated_as_corruption(run, monkeypatch):
    checkpoint = run.load_checkpoint()
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT", 99)
        checkpoints.save_checkpoint(run.checkpoints, checkpoint)
    with pytest.raises(InputError, match=r"format version 99.*Upgrade"):
        resume(run.path, 2 * STEPS, SERIAL)


def test_an_edited_configuration_is_refused_until_resume_records_it(run):
    edit_config(run.path, ppo={"gamma": 0.5})
    with pytest.raises(InputError, match=r"ppo\.gamma = 0\.5, but the run was trained with"):
        load(run.path)
    changes = resume(run.path, 2 * STEPS, SERIAL).summary["setting_changes"]
    assert changes == [{"step": STEPS, "key": "ppo.gamma", "old": 0.99, "new": 0.5}] and load(run.path)


def test_a_run_is_neither_overwritten_nor_trained_twice_at_once(run, tmp_path):
    before = run.metrics_file.read_bytes()
    with pytest.raises(InputError, match="never overwritten"):
        train_serially(run.path, make_small_config())
    with lock_run(run.path), pytest.raises(InputError, match="Another process"):
        resume(run.path, 2 * STEPS, SERIAL)
    with pytest.raises(InputError, match="--steps is the total"):
        resume(run.path, 100, SERIAL)
    assert resume(run.path, placement=SERIAL).summary["finished"]
    assert run.metrics_file.read_bytes() == before


def test_more_steps_continue_a_solved_run_past_stop_at(tmp_path):
    solved_step = train_serially(tmp_path / "run", make_small_config(run={"stop_at": 0.2})).summary["solved_at_step"]
    summary = resume(tmp_path / "run", solved_step + STEPS, SERIAL).summary
    assert (summary["steps"], summary["solved_at_step"]) == (solved_step + STEPS, solved_step)


@pytest.mark.parametrize("in_file", [False, True])
def test_a_stop_at_that_is_given_with_more_steps_is_kept(tmp_path, in_file):
    run = RunDir(train_serially(tmp_path / "run", make_small_config(run={"stop_at": 0.2})).run_dir)
    first_solved_step, higher_threshold = run.read_summary()["solved_at_step"], {"run": {"stop_at": 0.9}}
    if in_file:
        edit_config(run.path, **higher_threshold)
    summary = resume(run.path, 500_000, SERIAL, changes=None if in_file else higher_threshold).summary
    assert first_solved_step < summary["solved_at_step"] == summary["steps"] < 500_000
    assert run.read_config().run.stop_at == summary["solved_at_rate"] == 0.9 <= summary["success_rate"]


def test_a_copy_of_a_run_is_another_run_to_the_services(run, tmp_path):
    with lock_run(run.path) as original, lock_run(shutil.copytree(run.path, tmp_path / "copy")) as copy:
        assert original.begin_attempt().run == original.begin_attempt().run != copy.begin_attempt().run


@pytest.mark.parametrize(("path", "argument"), [("my run's", "'my run'\"'\"'s'"), ("-run", "./-run"), ("a/b", "a/b")])
def test_a_printed_command_can_be_pasted(path, argument):
    assert RunDir(path).format_command("resume") == f"vsmm resume {argument}"
