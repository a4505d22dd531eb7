"""Runs under a scheduler or in a container: repeated commands, warning signals, quotas and failures of the machine."""

import errno
import os
import signal
import sys

import pytest
import tomli_w
import torch
from scripted_envs import Cue, register_task
from support import (
    SMALL,
    SMALL_BATCH,
    make_edge_case_task,
    make_small_config,
    start_command,
    train_serially,
    wait_until,
    write_small_config,
)

from vsmm.common.errors import InputError, RunError, is_machine_failure
from vsmm.common.store.run_dir import RunDir
from vsmm.launch import Placement, resources, train
from vsmm.launch.study import run_study

SERIAL = Placement(serial=True)


def test_a_repeated_train_continues_an_unfinished_run_with_the_same_settings(tmp_path):
    config, run = make_small_config(run={"steps": 4 * SMALL_BATCH}), RunDir(tmp_path / "run")
    train(config, run.path, SERIAL, callback=lambda metrics: metrics["batch"] == 2)
    first_lines = run.read_metrics()
    with pytest.raises(InputError, match=r"ppo\.clip = 0\.2, and not 0\.1"):
        train(config.apply_overrides({"ppo": {"clip": 0.1}}), run.path, SERIAL)
    assert train(config, run.path, SERIAL).summary["finished"]
    assert run.read_metrics()[:2] == first_lines and [line["batch"] for line in run.read_metrics()] == [1, 2, 3, 4]
    with pytest.raises(InputError, match="not empty"):
        train(config, run.path, SERIAL)


def test_sigusr1_saves_a_checkpoint_and_the_run_continues(tmp_path):
    file, run = write_small_config(tmp_path, agent={"method": "gru"}, run={"steps": 10**9}), RunDir(tmp_path / "run")
    with start_command(tmp_path, "train", file, "--run-dir", run.path) as command:
        wait_until(lambda: run.exists and run.read_metrics())
        command.send_signal(signal.SIGUSR1)
        wait_until(lambda: "Saved a checkpoint at step" in command.log())
        for process in command.list_processes():  # as Slurm signals a job step
            process.send_signal(signal.SIGUSR1)
        wait_until(lambda: command.log().count("Saved a checkpoint at step") > 1)
        step = run.load_checkpoint().step
        wait_until(lambda: run.read_metrics()[-1]["step"] > step)
        assert command.poll() is None and "restart" not in command.log().lower()


def test_sys_exit_in_an_environment_is_a_failure_with_a_checkpoint(tmp_path):
    class ExitingEnv(Cue):
        def step(self, action):
            return sys.exit() if self.total_steps == 40 else super().step(action)

    with pytest.raises(RunError, match="SystemExit"):
        train_serially(tmp_path / "run", make_small_config(task=register_task(ExitingEnv)))
    assert RunDir(tmp_path / "run").load_checkpoint().step >= SMALL_BATCH


@pytest.mark.parametrize(
    ("proc_cgroup_text", "files", "core_count"),
    [
        ("0::/pod/job", {"pod/job/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_the_core_count_respects_a_cpu_quota(tmp_path, monkeypatch, proc_cgroup_text, files, core_count):
    for name, text in (files | {"own": proc_cgroup_text}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "PROC_CGROUP_FILE", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    assert resources.get_cpu_count() == core_count


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), True),
        (MemoryError(), True),
        (torch.OutOfMemoryError("CUDA out of memory."), True),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), True),
        (RuntimeError("CUDA error: device-side assert triggered"), False),
        (FileNotFoundError(errno.ENOENT, "No such file"), False),
        (ZeroDivisionError(), False),
    ],
    ids=repr,
)
def test_a_machine_failure_is_detected_in_the_exception_context(error, expected):
    run_error = RunError("The run failed.")
    run_error.__context__ = error
    assert is_machine_failure(run_error) == expected


def test_a_studys_run_stays_pending_after_a_full_disk(tmp_path):
    task = make_edge_case_task("Faulty", directory=str(tmp_path), fault="full disk", once=True)
    study = {"seeds": 1, "base": SMALL | {"task": task}, "conditions": {"short": {"run": {"steps": SMALL_BATCH}}}}
    (path := tmp_path / "study.toml").write_text(tomli_w.dumps(study))
    (tmp_path / "fault_enabled").touch()
    assert run_study(path, tmp_path / "out") == 1
    assert (tmp_path / "fault_pid").exists() and not [*tmp_path.glob("out/results/*")]
    assert run_study(path, tmp_path / "out") == 0 and len([*tmp_path.glob("out/results/*")]) == 1
