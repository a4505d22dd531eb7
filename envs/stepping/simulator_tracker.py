"""Finds the processes and shared memory files that environments create, and reports them to reaper.py."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import glob
from pathlib import Path

from ...common.periodic import call_periodically
from . import reaper

SHARED_MEMORY_PATTERN = "/dev/shm/*"
POLL_SECONDS = 0.05


def _list_children(pid: int) -> set[int]:
    """Much faster than psutil, which reads every process of the machine."""
    children: set[int] = set()
    for path in glob(f"/proc/{pid}/task/*/children"):
        with suppress(OSError):
            children.update(map(int, Path(path).read_text().split()))
    return children


def _add_descendants(pids: set[int]) -> set[int]:
    return pids.union(*(_add_descendants(_list_children(pid)) for pid in pids))


class SimulatorTracker:
    """The reaper starts with the first resource, and runs until this process exits."""

    def __init__(self) -> None:
        self._reaper_fd: int | None = None
        os.register_at_fork(after_in_child=lambda: setattr(self, "_reaper_fd", None))

    @property
    def has_resources(self) -> bool:
        return self._reaper_fd is not None

    @contextmanager
    def track_resources(self) -> Iterator[None]:
        """Report what is created inside the context. A thread does so early, in case this process is killed in it."""
        pid = os.getpid()
        old_children, old_files, reported = _list_children(pid), set(glob(SHARED_MEMORY_PATTERN)), set()

        def report_new_resources() -> None:
            pids = _add_descendants(_list_children(pid) - old_children)
            if files := set(glob(SHARED_MEMORY_PATTERN)) - old_files - reported:  # perhaps another program's
                files &= set().union(*map(reaper.list_mapped_files, {pid, *pids}))
            if resources := (pids | files) - reported:
                reported.update(resources)
                self._send_resources(resources)

        with call_periodically(report_new_resources, POLL_SECONDS):
            yield

    def _send_resources(self, resources: set[int | str]) -> None:
        lines = [f"{json.dumps(resource)}\n".encode() for resource in resources]
        if self._reaper_fd is None:
            read_fd, self._reaper_fd = os.pipe()
            command = [sys.executable, "-P", reaper.__file__, str(os.getpid())]
            redirections = [(os.POSIX_SPAWN_DUP2, read_fd, 0)]
            redirections += [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
            # subprocess waits for EOF on a pipe, which an environment that forks at that moment would keep open.
            pid = os.posix_spawn(sys.executable, command, os.environ, file_actions=redirections, setpgroup=0)
            with suppress(ChildProcessError):  # SIGCHLD is ignored
                os.waitpid(pid, 0)
            os.close(read_fd)
        with suppress(BrokenPipeError):
            for line in lines:
                os.write(self._reaper_fd, line)


SIMULATOR_TRACKER = SimulatorTracker()
