"""Simulators with large images, costly instances, or processes of their own."""

import logging
import os
import signal
import subprocess
import uuid
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from support import (
    VSMM,
    find_executable,
    make_small_config,
    skip_missing_dependency,
    start_command,
    train_serially,
    wait_until,
)

from vsmm.common.data.images import reduce_images
from vsmm.common.store.run_dir import RunDir
from vsmm.envs.instance_cost import InstanceCost
from vsmm.launch import Placement, train
from vsmm.launch.configure import configure, probe_and_resolve_config, resolve_config

CAMERAS = {"name": "heavy_envs:LargeCameras-v0", "stateful": False}


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize(("shape", "factor"), [((9, 11, 3), 2), ((2, 12, 10, 4), 3), ((40, 35, 1), 17)])
def test_a_reduced_pixel_is_the_mean_of_its_block(dtype, shape, factor):
    images = np.random.default_rng(0).integers(200, 256, shape).astype(dtype)
    actual = reduce_images(images, factor)
    assert actual.dtype == dtype and actual.shape[-3:-1] == (shape[-3] // factor, shape[-2] // factor)
    for row, column in np.ndindex(actual.shape[-3:-1]):
        block = images[..., row * factor :, column * factor :, :][..., :factor, :factor, :]
        assert actual[..., row, column, :] == pytest.approx(
            block.mean((-3, -2)), abs=0.5 if dtype == np.uint8 else 1e-3
        )


@pytest.mark.parametrize(
    ("sections", "is_new_run", "max_pixels", "sides"),
    [
        ({}, True, 16384, [(65, 80), (75, 70)]),
        ({"task": CAMERAS | {"max_pixels": 2500}}, True, 2500, [(43, 53), (50, 46)]),
        ({"task": CAMERAS | {"max_pixels": 0}}, True, 0, [(131, 160), (150, 140)]),
        ({"agent": {"encoder": "user_plugins:FrozenBackbone"}}, True, None, [(131, 160), (150, 140)]),
        ({}, False, None, [(131, 160), (150, 140)]),
    ],
)
def test_large_images_are_reduced_in_a_new_run(caplog, sections, is_new_run, max_pixels, sides):
    with caplog.at_level(logging.INFO, "vsmm"):
        config = make_small_config(**{"task": CAMERAS} | sections)
        config, probe_result = probe_and_resolve_config(config, is_new_run)
    assert config.task.max_pixels == max_pixels
    assert [component.shape[:2] for component in probe_result.spaces.components] == sides
    assert ("'colour' is reduced from 160×131 to" in caplog.text) == bool(max_pixels)


def test_a_slow_start_is_measured_and_reported(caplog):
    with caplog.at_level(logging.INFO, "vsmm"):
        config = resolve_config(configure({"task": CAMERAS | {"options": {"start_seconds": 0.15}}}))
    assert (config.to_tables()["batch"]["envs"], config.batch.steps) == (4, 128)
    assert "16 environments of 128 steps" in caplog.text


@pytest.mark.parametrize(
    ("cost", "sections", "expected"),
    [
        (InstanceCost(0.01, 1e6), {}, (16, 32)),
        (InstanceCost(0.01, 5e7), {}, (4, 128)),
        (InstanceCost(5, 0), {}, (1, 512)),
        (InstanceCost(5, 0), {"ppo": {"minibatches": 8}}, (2, 256)),
        (InstanceCost(5, 0), {"batch": {"steps": 32}}, (1, 32)),
        (InstanceCost(5, 0), {"batch": {"envs": 16}}, (16, 32)),
    ],
)
def test_the_number_of_instances_follows_their_cost_unless_it_is_set(monkeypatch, cost, sections, expected):
    monkeypatch.setattr("vsmm.launch.task_fit.measure_instance_cost", lambda *_: cost)
    config = configure({"task": {"name": "CartPole-v1", "stateful": False}}, sections)
    resolved = resolve_config(config)
    assert (resolved.batch.envs, resolved.batch.steps) == expected
    assert config.adopt_task_fit(resolved).batch == resolved.batch


def test_the_same_command_continues_a_fitted_run_whatever_the_cost_is_now(tmp_path, monkeypatch):
    settings = {"task": CAMERAS, "agent": {"method": "gru"}, "batch": {"steps": 2}, "run": {"steps": 24}}
    for seconds, callback in ((5, lambda metrics: True), (0, None)):
        monkeypatch.setattr("vsmm.launch.task_fit.measure_instance_cost", lambda *_, s=seconds: InstanceCost(s, 0))
        result = train(settings | {"eval": {"every": 0}}, tmp_path / "run", Placement(serial=True), callback=callback)
    assert [line["step"] for line in RunDir(result.run_dir).read_metrics()] == [8, 16, 24]


def test_init_from_keeps_the_source_s_image_size(tmp_path):
    sections = {"batch": {"envs": 1, "steps": 2}, "run": {"steps": 1}}
    source = train_serially(tmp_path / "run", make_small_config(task=CAMERAS | {"max_pixels": 900}, **sections))
    config = make_small_config(task=CAMERAS, run={"init_from": str(source.run_dir)})
    assert resolve_config(config).task.max_pixels == 900


@pytest.mark.parametrize("flags", [["--serial"], []], ids=["serial", "services"])
def test_a_killed_run_leaves_no_simulator_and_no_shared_memory_file(tmp_path, flags):
    prefix = f"vsmm-test-{uuid.uuid4().hex}"
    (dataset := Path(f"/dev/shm/{prefix}-dataset")).write_text("not the run's")
    task = "--task", "heavy_envs:LeakingSimulator-v0", "--option", f"prefix=/dev/shm/{prefix}", "--method", "memoryless"
    settings = "--set=batch.envs=1", "--set=task.stateful=false", "--actors=1", "--run-dir", tmp_path / "run"
    try:
        with start_command(tmp_path, "train", *task, *settings, *flags) as process:
            wait_until(lambda: (tmp_path / "run/metrics.jsonl").exists() and RunDir(tmp_path / "run").read_metrics())
            assert len(list(dataset.parent.glob(f"{prefix}-*"))) > 5
            os.killpg(process.pid, signal.SIGKILL)
            wait_until(lambda: not process.list_processes(), 30)
        assert list(dataset.parent.glob(f"{prefix}-*")) == [dataset]
    finally:
        for path in dataset.parent.glob(f"{prefix}-*"):
            path.unlink()


def test_vizdoom_trains_in_a_read_only_directory_with_its_game_variables(tmp_path):
    if not find_spec("vizdoom"):
        skip_missing_dependency("vizdoom is not installed")
    (directory := tmp_path / "read-only").mkdir()
    sandbox = find_executable("bwrap"), "--dev-bind", "/", "/", "--ro-bind", directory, directory, "--chdir", directory
    assignments = "batch.segments=1", "batch.envs=1", "batch.steps=8", "ppo.minibatches=1", "eval.every=0"
    flags = "--task=VizdoomBasic-v1", "--steps=16", "--serial", "--method=gru", f"--run-dir={tmp_path / 'run'}"
    command = [*sandbox, *VSMM, "train", *flags, *(f"--set={assignment}" for assignment in assignments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "from 320×240 to 106×80" in result.stderr, result.stderr
    leaves = RunDir(tmp_path / "run").load_checkpoint().spaces.observation
    assert {leaf.name for leaf in leaves} == {"screen", "gamevariables"}
