"""Initialising a new run from another run's weights."""

import shutil

import numpy as np
import pytest
from scripted_envs import Cue, register_task, train_env
from support import ROOT, SMALL_BATCH, make_small_config, run_command, train_serially

from vsmm.analysis.evaluation import evaluate
from vsmm.common.data.arrays import select_by_prefix
from vsmm.common.errors import InputError
from vsmm.common.store.run_dir import RunDir
from vsmm.launch import Placement, resume

RELEASED = ROOT / "tests/formats/1"


def test_a_run_copies_the_source_runs_weights_and_agent_and_is_then_independent(tmp_path):
    source_run, run = RunDir(shutil.copytree(RELEASED / "guided", tmp_path / "first")), RunDir(tmp_path / "second")
    flags = ["--task", "distractor", "--option", "length=3", "--option", "rate=0.0", "--set", "ppo.inverse=0.1"]
    result = run_command(
        "train", "--init-from", source_run.path, *flags, "--steps", 2048, "--serial", "--run-dir", run.path
    )
    assert result.returncode == 0, result.stderr
    assert run.read_config().agent == source_run.read_config().agent and run.read_summary()["steps"] == 2048
    assert run.read_metrics()[0]["success_rate"] > 0.8

    shutil.rmtree(source_run.path)
    assert resume(run.path, 4096, Placement(serial=True)).summary["finished"]
    assert evaluate(run.path, episodes=20)["mean_length"] == 5


def test_every_weight_is_copied(tmp_path):
    config = make_small_config(run={"init_from": str(RELEASED / "readers"), "steps": SMALL_BATCH}, ppo={"inverse": 0.5})
    run = RunDir(train_serially(tmp_path / "run", config).run_dir)
    max(run.checkpoints.iterdir()).unlink()
    source_checkpoint = RunDir(RELEASED / "readers").load_checkpoint()
    np.testing.assert_equal(
        select_by_prefix("policy", run.load_checkpoint().arrays), select_by_prefix("policy", source_checkpoint.arrays)
    )


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"agent": {"capacity": 2}}, "agent.capacity = 2, but the weights of .* are made for 1"),
        ({"task": {"name": "memory"}}, r"the task has frames of shape \(84, 84, 3\)"),
        ({"run": {"init_from": "absent"}}, "absent is not a run directory"),
    ],
)
def test_incompatible_weights_are_rejected_before_a_run_is_created(sections, message):
    with pytest.raises(InputError, match=message):
        make_small_config(**{"run": {"init_from": str(RELEASED / "guided")}} | sections)


@pytest.fixture(scope="module")
def solved_run(tmp_path_factory):
    return train_env(tmp_path_factory.mktemp("solved") / "run", Cue, 20 * SMALL_BATCH)


@pytest.mark.parametrize("reward", [1, 1000])
def test_a_solved_policy_stays_solved(solved_run, tmp_path, reward):
    settings = {"init_from": str(solved_run.path), "steps": 10 * SMALL_BATCH}
    config = make_small_config(task=register_task(lambda: Cue(reward=reward)), agent={"method": "recall"}, run=settings)
    lines = RunDir(train_serially(tmp_path / "run", config).run_dir).read_metrics()
    assert min(line["success_rate"] for line in lines) > 0.95
    assert lines[0]["step_size"] < 0.3 * config.ppo.learning_rate
