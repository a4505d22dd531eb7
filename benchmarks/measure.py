"""Times a trainer as a subprocess, and monitors its memory use."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import tomli_w

from vsmm.common.machine import get_processor_name
from vsmm.common.store.run_dir import RunDir
from vsmm.launch.resources import get_cpu_count

VSMM = [sys.executable, "-m", "vsmm.cli"]
MAX_SECONDS = 3600


class Measurement(NamedTuple):
    steps_per_second: float
    peak_bytes: int  # resident, summed over all processes; shared pages count once per process
    first_update_seconds: float = float("nan")


def describe_hardware():
    return f"{get_cpu_count()} cores of {get_processor_name()}, load {os.getloadavg()[0]:.1f}"


def get_resident_bytes(pid):
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            total += process.memory_info().rss
    return total


def monitor_command(command, directory, is_done, environment=None):
    """Run `command` until it ends or `is_done()`. Returns its peak memory."""
    peak, deadline, log = 0, time.monotonic() + MAX_SECONDS, Path(directory) / "log.txt"
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            cwd=directory,
            env=os.environ | (environment or {}),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        while process.poll() is None and not is_done() and time.monotonic() < deadline:
            peak = max(peak, get_resident_bytes(process.pid))
            time.sleep(0.25)
        if process.returncode or time.monotonic() >= deadline:
            raise RuntimeError(f"{command} failed:\n{log.read_text()[-3000:]}")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return peak


def measure_vsmm(config, environment=None):
    """Measure a full `vsmm train`, including its metrics and checkpoints."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "config.toml").write_text(tomli_w.dumps(config.to_tables()))
        run, started, first_update_seconds = RunDir(Path(directory, "run")), time.monotonic(), []

        def record_first_update():
            if not first_update_seconds and run.metrics_file.exists() and run.metrics_file.stat().st_size:
                first_update_seconds.append(time.monotonic() - started)

        peak = monitor_command(
            [*VSMM, "train", "config.toml", "--run-dir", "run"], directory, record_first_update, environment
        )
        return Measurement(run.read_summary()["steps_per_second"], peak, *first_update_seconds)
