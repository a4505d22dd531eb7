"""The `vsmm train` command: bad input, signals, and environments that fail."""

import json
import os
import shutil
import signal
import subprocess
import sys
from importlib import metadata

import psutil
import pytest
from support import ROOT, TIMEOUT_SECONDS, VSMM, find_free_port, run_command, wait_until, write_small_config

from vsmm.cli import app
from vsmm.common.store.run_dir import RunDir


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --task memroy", "Did you mean 'memory'?"),
        ("train --method guide", "Did you mean 'guided'?"),
        ("train --set ppo.epoch=2", "Did you mean 'ppo.epochs'?"),
        ("train --option sice=9", "Did you mean 'size'?"),
        ("train --option size", "KEY=VALUE"),
        ("train --capacity 0", "agent.capacity = 0: it must be greater than or equal to 1"),
        ("train --stop-at 95", "run.stop_at = 95: it must be less than or equal to 1"),
        ("train --steps many", "run.steps = 'many'"),
        ("train --device tpu", "Unknown device"),
        ("train --device cuda:99", "Cannot use the device"),
        ("train --task CartPole-v1 --set task.quantise=true", "not an image"),
        ("train absent.toml", "Cannot read absent.toml"),
        ("train --run-dir notes.txt/run", "Cannot write to notes.txt/run"),
        ("train --run-dir .", "never overwritten"),
        (f"train --redis redis://127.0.0.1:{find_free_port()}", "Cannot reach Redis"),
        ("resume absent", "not a run directory"),
        ("eval .", "not a run directory"),
        ("study absent.toml", "Cannot read absent.toml"),
        ("report .", "study.json"),
    ],
    ids=lambda value: value.partition("://")[0],
)
def test_bad_input_is_one_message_and_exit_2_before_anything_starts(tmp_path, monkeypatch, capfd, arguments, message):
    (tmp_path / "notes.txt").write_text("mine")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["vsmm", *arguments.split()])
    monkeypatch.setattr("vsmm.cli.app.configure_logging", lambda: None)
    monkeypatch.setattr(
        "vsmm.launch.processes.ChildProcess.__init__", lambda *a, **k: pytest.fail("a process was started")
    )
    with pytest.raises(SystemExit) as exit_info:
        app.run_app()
    output, errors = capfd.readouterr()
    assert (exit_info.value.code, output, errors.count("\n")) == (2, "", 1)
    assert message in errors
    assert os.listdir(tmp_path) == ["notes.txt"]


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_each_way_of_stopping_leaves_a_checkpoint_and_no_process(tmp_path):
    run, step = RunDir(tmp_path / "run"), 0
    command = [
        "train",
        write_small_config(tmp_path, run={"steps": 10**9, "checkpoint_seconds": 3600}),
        "--run-dir",
        run.path,
    ]
    for signal_number, status in ((signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)):
        with subprocess.Popen([*VSMM, *command], stderr=subprocess.PIPE, text=True, start_new_session=True) as parent:
            try:
                wait_until(lambda step=step: (run.read_metrics() or [{"step": 0}])[-1]["step"] > step)
                children = psutil.Process(parent.pid).children(recursive=True)
                os.killpg(parent.pid, signal_number)  # to the group, as a terminal does
                errors = parent.communicate(timeout=TIMEOUT_SECONDS)[1]
            finally:
                parent.kill()
        assert (parent.returncode, len(children)) == (status, 4)  # the services, and the guard for Ctrl-C
        if signal_number == signal.SIGKILL:
            wait_until(lambda children=children: all(map(has_exited, children)))
        else:
            assert f"vsmm resume {run.path}" in errors and "Traceback" not in errors
            assert all(map(has_exited, children))
        steps = [line["step"] for line in run.read_metrics()]
        assert steps == sorted(set(steps))
        assert step < steps[-1] == run.load_checkpoint().step == run.read_summary()["steps"]
        step, command = steps[-1], ["resume", run.path]


FAILING_ENV_SOURCE = """
import gymnasium, numpy

class Failing(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 255, (8, 8), numpy.uint8), gymnasium.spaces.Discrete(2)
    steps = 0

    def reset(self, seed=None, options=None):
        return numpy.zeros((8, 8), numpy.uint8), {}

    def step(self, action):
        self.steps += 1
        if self.steps == 100:
            raise ZeroDivisionError("the gearbox has jammed")
        return numpy.zeros((8, 8), numpy.uint8), 0, False, False, {}

gymnasium.register("Failing-v0", Failing)
"""


def test_an_exception_in_an_environment_ends_the_run_with_its_traceback(tmp_path):
    (tmp_path / "machine.py").write_text(FAILING_ENV_SOURCE)
    result = run_command(
        "train",
        "--task",
        "machine:Failing-v0",
        "--run-dir",
        "run",
        "--set",
        "run.checkpoint_seconds=3600",
        cwd=tmp_path,
    )
    assert result.returncode == 1
    assert result.stderr.count("ZeroDivisionError: the gearbox has jammed") == 1
    assert 'machine.py", line 14, in step' in result.stderr
    assert RunDir(tmp_path / "run").load_checkpoint().step > 0


def test_the_example_environment_is_solved_from_its_own_directory(tmp_path):
    shutil.copy(ROOT / "examples/shell_game.py", tmp_path)
    with (tmp_path / "shell_game.py").open("a") as file:
        file.write("print('an environment that talks')\n")
    for name in ("common.py", "random.py"):  # a user's own modules may have any name
        (tmp_path / name).write_text("raise ImportError('not this one')")
    result = run_command(
        "train", "--task", "shell_game:ShellGame-v0", "--stop-at", 0.95, "--run-dir", "run", cwd=tmp_path
    )
    assert "Solved at step" in result.stdout, result.stderr
    assert json.loads(run_command("eval", "run", "--json", cwd=tmp_path).stdout)["success_rate"] > 0.9


def test_the_python_example_trains_and_evaluates(tmp_path):
    result = subprocess.run(
        [sys.executable, ROOT / "examples/from_python.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1]) > 0.9


def test_the_version_is_the_installed_one():
    assert run_command("--version").stdout == f"vsmm {metadata.version('vsmm')}\n"
