"""A script that waits for a process to exit, and then removes what its simulators have left.

Its argument is that process's ID. Standard input has one JSON line per resource: a process ID, or the path of a shared
memory file. It detaches itself, so that it survives a SIGKILL to the owner's process group or tree.
"""

import json
import os
import select
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

POLL_SECONDS, TERMINATION_TIMEOUT_SECONDS = 0.1, 1


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def list_mapped_files(pid: int) -> set[str]:
    with suppress(OSError):
        lines = Path(f"/proc/{pid}/maps").read_text(errors="surrogateescape").splitlines()
        return {line.split(maxsplit=5)[-1] for line in lines}
    return set()


def _receive_resources(owner: psutil.Process) -> tuple[list[psutil.Process], list[str]]:
    """EOF alone would not do, since a forked simulator keeps the pipe open."""
    processes, paths, unparsed = [], [], b""
    while True:
        was_owner_alive, is_readable = is_alive(owner), select.select([0], [], [], POLL_SECONDS)[0]
        data = os.read(0, 2**16) if is_readable else b""
        if not data and (is_readable or not was_owner_alive):
            return processes, paths
        *lines, unparsed = (unparsed + data).split(b"\n")
        if lines:
            processes, paths = list(filter(is_alive, processes)), list(filter(os.path.exists, paths))
        for resource in map(json.loads, lines):
            with suppress(psutil.Error):  # a Process object detects the reuse of its ID
                paths.append(resource) if isinstance(resource, str) else processes.append(psutil.Process(resource))


def _end_processes(processes: list[psutil.Process]) -> None:
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        for process in list(filter(is_alive, processes)):
            with suppress(psutil.Error):
                processes = processes + process.children(recursive=True)
        for process in set(processes):
            with suppress(psutil.Error):
                process.send_signal(signal_number)
        deadline = time.monotonic() + TERMINATION_TIMEOUT_SECONDS
        while any(map(is_alive, processes)) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 10)


def main() -> None:
    os.closerange(3, 1 + max(map(int, os.listdir("/proc/self/fd"))))  # such as the lock of a run directory
    owner = psutil.Process(int(sys.argv[1]))
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(signal_number, signal.SIG_IGN)  # a scheduler may signal every process of a job
    if os.fork():
        os._exit(0)
    os.setsid()
    processes, paths = _receive_resources(owner)
    _end_processes(processes)
    if remaining_paths := set(filter(os.path.exists, paths)):
        for path in remaining_paths.difference(*map(list_mapped_files, psutil.pids())):  # unless another run uses it
            with suppress(OSError):
                os.unlink(path)


if __name__ == "__main__":
    main()
