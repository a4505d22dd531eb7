"""Tasks and wrappers by name."""

import sys
from importlib.util import find_spec

import pytest
from support import (
    SMALL_BATCH,
    make_edge_case_task,
    make_small_config,
    run_command,
    skip_missing_dependency,
    train_serially,
    write_small_config,
)

from vsmm.analysis.evaluation import evaluate
from vsmm.common.errors import InputError
from vsmm.common.plugins import load_module
from vsmm.common.store.run_dir import RunDir
from vsmm.envs.adapters import by_id
from vsmm.envs.probe import probe_task


def test_wrappers_apply_in_order_in_actors_and_in_evaluation(tmp_path):
    wrappers = ["gymnasium.wrappers:TimeLimit(2)", "ResizeObservation(shape=(9, 8))", "GrayscaleObservation"]
    flags = [argument for wrapper in wrappers for argument in ("--wrapper", wrapper)]
    if not find_spec("cv2"):
        skip_missing_dependency("OpenCV is not installed")
    result = run_command(
        "train", write_small_config(tmp_path), "--steps", SMALL_BATCH, "--run-dir", tmp_path / "run", *flags
    )
    run = RunDir(tmp_path / "run")
    assert result.returncode == 0, result.stderr
    assert (run.read_config().task.wrappers, run.load_checkpoint().spaces.components[0].shape) == (wrappers, (9, 8, 1))
    assert run.read_summary()["mean_length"] == evaluate(run.path, episodes=3)["mean_length"] == 2


def test_minigrids_own_wrappers_get_its_own_observations():
    task = {"name": "MiniGrid-Empty-5x5-v0", "wrappers": ["minigrid.wrappers:RGBImgObsWrapper(tile_size=4)"]}
    assert probe_task(make_small_config(task=task)).spaces.components[0].shape == (20, 20, 3)
    assert probe_task(make_small_config(task=task | {"wrappers": ["TimeLimit(5)"]})).spaces.components[0].shape == (
        84,
        84,
        3,
    )


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        ("TimeLimt(5)", "Did you mean 'gymnasium.wrappers:TimeLimit'"),
        ("TimeLimit", "refuses this task or its arguments.*max_episode_steps"),
        ("TimeLimit(len('ab'))", "Cannot read the wrapper"),
        ("TimeLimit(1)(2)", "Cannot read the wrapper"),
        ("TimeLimit(5", "Cannot read the wrapper"),
        ("builtins:print('hello')", "must be a subclass of gymnasium"),
        ("absent:Wrapper", "Cannot import 'absent'"),
    ],
)
def test_a_wrapper_that_cannot_be_created_is_reported(wrapper, message):
    with pytest.raises(InputError, match=message):
        probe_task(make_small_config(task=make_edge_case_task("Lamp") | {"wrappers": [wrapper]}))


def test_an_atari_game_trains_by_its_documented_id(tmp_path):
    if not (find_spec("ale_py") and find_spec("cv2")):
        skip_missing_dependency("ale-py or OpenCV is not installed")
    task = {"name": "ALE/Pong-v5", "options": {"frameskip": 1}, "wrappers": ["AtariPreprocessing"]}
    result = train_serially(tmp_path / "run", make_small_config(task=task, batch={"envs": 1}, run={"steps": 32}))
    assert RunDir(result.run_dir).load_checkpoint().spaces.components[0].shape == (84, 84, 1)


def test_an_id_whose_package_is_missing_names_it(monkeypatch):
    monkeypatch.setitem(by_id.PACKAGES, "absent-", ("absent.gym", "absent-gym"))
    with pytest.raises(InputError, match="pip install absent-gym"):
        probe_task(make_small_config(task={"name": "absent-Maze-v0"}))
    with pytest.raises(InputError, match="write MODULE:Mine-v0"):
        probe_task(make_small_config(task={"name": "Mine-v0"}))


def test_no_module_is_imported_from_inside_a_run(tmp_path, monkeypatch):
    run = train_serially(tmp_path / "theirs", make_small_config(run={"steps": SMALL_BATCH})).run_dir
    (run / "bundled.py").write_text("raise AssertionError('it was imported')")
    monkeypatch.setattr(sys, "path", list(sys.path))
    for directory, module in ((tmp_path, "theirs.bundled"), (run, "bundled")):
        monkeypatch.chdir(directory)
        with pytest.raises(InputError, match="lies inside the run"):
            load_module(module)
