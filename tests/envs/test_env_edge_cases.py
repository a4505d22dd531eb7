"""Environments that use the global generators or the old API, or whose frames are large."""

import random
import re

import numpy as np
import pytest
import torch
from support import make_edge_case_task, make_image_spaces, make_small_config, train_serially

from vsmm.analysis.evaluation import evaluate
from vsmm.common.config.parsing import parse_assignments
from vsmm.common.errors import InputError, RunError
from vsmm.common.store.run_dir import RunDir
from vsmm.envs.probe import ProbeResult, probe_task
from vsmm.launch import resources, train


def test_one_seed_gives_one_run_in_any_process_and_preserves_the_callers_rng_state(tmp_path):
    def sample_global_rngs():
        return random.random(), np.random.random(), torch.rand(()).item()

    def seed_caller(seed):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)

    config = make_small_config(
        task=make_edge_case_task("GlobalRngEnv"),
        run={"steps": 1536, "actors": 2, "patience_seconds": 60},
        eval={"every": 512},
    )
    seed_caller(5)
    expected = sample_global_rngs()
    seed_caller(5)
    serial = RunDir(train_serially(tmp_path / "serial", config).run_dir)
    result = evaluate(serial.path)
    assert sample_global_rngs() == expected
    processes = RunDir(train(config, tmp_path / "processes").run_dir)
    np.testing.assert_equal(processes.load_checkpoint().arrays, serial.load_checkpoint().arrays)
    assert processes.read_summary()["eval_mean_return"] == serial.read_summary()["eval_mean_return"]
    assert evaluate(processes.path) == result != evaluate(processes.path, seed=1)
    assert len(set(serial.load_checkpoint().arrays["episodes/returns"])) == 300


@pytest.mark.parametrize("options", [{}, {"max_episode_steps": 9}])
@pytest.mark.parametrize("name", ["OldStep", "OldReset", "OldSeeding"])
def test_the_old_gym_api_is_reported(name, options):
    with pytest.raises(InputError, match=r"old Gym API.*returns \(observation, info\)"):
        probe_task(make_small_config(task=make_edge_case_task(name, **options)))


def test_an_exception_in_the_environment_keeps_its_traceback():
    with pytest.raises(RunError, match=r"edge_case_envs\.py"):
        probe_task(make_small_config(task=make_edge_case_task("UnpackErrorEnv")))


@pytest.mark.parametrize(
    ("frame_shape", "available_gib"), [((480, 640, 3), 6), ((480, 640, 3), 1.3), ((2000, 2000, 3), 500)]
)
def test_a_batch_that_exceeds_memory_is_rejected_with_a_setting_that_fits(monkeypatch, frame_shape, available_gib):
    monkeypatch.setattr(resources, "get_available_bytes", lambda: available_gib * 2**30)
    config, probe_result = (
        make_small_config(batch={"segments": 4, "steps": 32}),
        ProbeResult(make_image_spaces(frame_shape), 1.0, 1.0),
    )
    with pytest.raises(InputError, match="--set batch") as error_info:
        resources.check_available_memory(config, probe_result)
    reduced_config = config.apply_overrides(parse_assignments(re.findall(r"--set (\S+\d)", str(error_info.value))))
    resources.check_available_memory(reduced_config, probe_result)
    with pytest.raises(InputError):
        resources.check_available_memory(
            reduced_config.apply_overrides({"batch": {"envs": reduced_config.batch.envs + 1}}), probe_result
        )


def test_large_frames_that_repeat_need_less_memory(monkeypatch):
    monkeypatch.setattr(resources, "get_available_bytes", lambda: 6 * 2**30)
    config, probe_result = (
        make_small_config(batch={"segments": 4, "steps": 32}),
        ProbeResult(make_image_spaces((480, 640, 3)), 0.2, 0.2),
    )
    resources.check_available_memory(config, probe_result)
    assert (
        resources.estimate_required_bytes(config, probe_result)
        < resources.estimate_required_bytes(config, probe_result._replace(image_share=1)) / 3
    )


def test_large_minibatches_are_encoded_twice_for_the_same_weights(tmp_path, monkeypatch):
    config = make_small_config(task={"name": "noisy"}, batch={"envs": 2}, run={"steps": 128})
    expected_checkpoint = RunDir(train_serially(tmp_path / "kept", config).run_dir).load_checkpoint()
    monkeypatch.setattr("vsmm.agent.encoders.chunks.MAX_KEPT_BYTES", 0)
    np.testing.assert_equal(
        RunDir(train_serially(tmp_path / "twice", config).run_dir).load_checkpoint().arrays, expected_checkpoint.arrays
    )
