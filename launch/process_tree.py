"""A process's descendants: the services, a study's runs, and their environments' subprocesses."""

import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

EXIT_TIMEOUT_SECONDS = 0.5


def list_descendants(pid: int) -> list[psutil.Process]:
    """Excludes the calling process."""
    with suppress(psutil.Error):
        return [process for process in psutil.Process(pid).children(recursive=True) if process.pid != os.getpid()]
    return []


def send_signal(processes: Iterable[psutil.Process], signal_number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(signal_number)


def kill_descendants(pid: int) -> None:
    processes, deadline = list_descendants(pid), time.monotonic() + EXIT_TIMEOUT_SECONDS
    send_signal(processes, signal.SIGKILL)
    for process in processes:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)


def kill_group(leader_pid: int) -> None:
    """Kill the process group of `leader_pid`, including members that outlived the leader."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader_pid, signal.SIGKILL)
