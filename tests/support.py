"""Utilities shared by all tests."""

import io
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).resolve().parent.parent
TIMEOUT_SECONDS = 600  # it only detects a hang, so it allows for a slow and busy machine
VSMM = [sys.executable, "-P", "-m", "vsmm.cli"]

# A task that needs memory and is learned in a second or two.
SMALL = {
    "task": {"name": "distractor", "options": {"length": 2, "rate": 0.0}},
    "agent": {"method": "guided"},
    "batch": {"segments": 2, "envs": 16, "steps": 16},
    "ppo": {"minibatches": 2, "epochs": 2},
    "run": {"actors": 1, "threads": 1, "device": "cpu"},
    "eval": {"every": 0},
}
SMALL_BATCH = 512


def make_small_config(**sections):
    """The small task's configuration, overridden by `sections`."""
    from vsmm.launch.configure import configure

    if "name" in sections.get("task", {}):
        return configure({name: table for name, table in SMALL.items() if name != "task"}, sections)
    return configure(SMALL, sections)


def make_image_spaces(shape):
    from vsmm.common.data.spaces import Leaf, Spaces

    return Spaces((Leaf((), "Box", shape, "uint8", (0,), (255,), 0),), (Leaf((), "Discrete", (), "int64", (0,), (1,)),))


def make_frames(images):
    import numpy as np

    from vsmm.common.data.frames import Frames

    return Frames([images], np.arange(len(images), dtype=np.int32)[:, None])


def make_edge_case_task(name, **options):
    """The `task` section for an environment of edge_case_envs.py."""
    return {"name": f"edge_case_envs:{name}-v0", "options": options}


def write_small_config(directory, **sections):
    import tomli_w

    path = directory / "small.toml"
    path.write_text(tomli_w.dumps(make_small_config(**sections).to_tables()))
    return path


def edit_config(run_dir, **sections):
    from vsmm.common.store.run_writer import lock_run

    with lock_run(run_dir) as run:
        run.write_config(run.read_config().apply_overrides(sections))


def write_status(run_dir, status):
    (run_dir / "status.json").write_text(json.dumps(status))


def train_serially(run_dir, config):
    from vsmm.launch import Placement, train

    return train(config, run_dir, Placement(serial=True))


def run_command(*arguments, timeout=TIMEOUT_SECONDS, **options):
    return subprocess.run([*VSMM, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options)


def invoke_command(*arguments):
    """Run a command in this process, which saves its start-up time, and return its standard output."""
    from vsmm.cli.app import app

    with redirect_stdout(io.StringIO()) as output:
        app(list(map(str, arguments)), standalone_mode=False)
    return output.getvalue()


@contextmanager
def start_command(directory, *arguments):
    """Start a command in its own process group, so `os.killpg` simulates Ctrl-C. `.log()` returns its output."""
    log = directory / f"{time.monotonic_ns()}.log"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "VSMM_TEST_JOB": str(log)}
    with log.open("w") as output:
        command = [*VSMM, *map(str, arguments)]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment, process_group=0
        )

    def list_processes():
        """Return the command's running process and descendants, including orphans."""
        processes = psutil.process_iter(["environ"])
        return [
            candidate for candidate in processes if (candidate.info["environ"] or {}).get("VSMM_TEST_JOB") == str(log)
        ]

    process.log, process.list_processes = log.read_text, list_processes
    try:
        yield process
    finally:
        for descendant in list_processes():
            with suppress(psutil.Error):
                descendant.kill()
        process.wait()


def skip_missing_dependency(reason):
    """Skip the test, or fail it in CI, where every dependency except a GPU is required."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def find_executable(*names):
    for name in names:
        if path := shutil.which(name):
            return path
    skip_missing_dependency(f"{names[0]} is not installed")


def wait_until(condition, seconds=TIMEOUT_SECONDS, description=None):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description or condition}"
        time.sleep(0.05)
    return result


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_port_open(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_redis_server(directory, port=None, password="p@ss/word"):
    """Run a Redis server without persistence, and yield its URL and process."""
    from urllib.parse import quote

    port = port or find_free_port()
    options = ["--bind", "127.0.0.1", "--port", str(port), "--requirepass", password, "--save", "", "--dir", directory]
    process = subprocess.Popen([find_executable("redis-server"), *options], stdout=subprocess.DEVNULL)
    try:
        wait_until(lambda: is_port_open(port), description="Redis")
        yield f"redis://:{quote(password, safe='')}@127.0.0.1:{port}", process
    finally:
        process.kill()
        process.wait()
