"""A study's runs on the nodes of a Ray cluster, without a shared file system.

A node trains in a temporary directory and sends the changed files to the driver at each checkpoint. If a node is lost,
its run resumes on another from the last checkpoint received.
"""

import signal
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from ...common.config import Config
from ...common.errors import InputError
from ...common.files import write_atomically
from ...common.store.locks import DirectoryLock, DirectoryLockedError
from ...common.store.run_dir import CHECKPOINTS, CONFIG, IDENTITY, SUMMARY, RunDir
from .job import JobOutcome, JobProcess

Files = dict[str, bytes | None]  # by path relative to the run directory; None for a deleted file


class DirectoryMirror:
    """Tracks which files of a run directory have been sent to the peer."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._sent_stats = directory, dict[str, tuple[int, int]]()

    def collect_changes(self) -> Files:
        """Checkpoints are read first, so that a live run's metrics cover at least the checkpoint's step."""
        current_stats, files = {}, Files()
        for path in sorted(self._directory.rglob("[!.]*"), key=lambda path: path.parent.name != CHECKPOINTS):
            with suppress(FileNotFoundError, IsADirectoryError):
                name, stat = str(path.relative_to(self._directory)), path.stat()
                if self._sent_stats.get(name) != (signature := (stat.st_size, stat.st_mtime_ns)):
                    files[name] = path.read_bytes()
                current_stats[name] = signature
        deleted_names, self._sent_stats = self._sent_stats.keys() - current_stats.keys(), current_stats
        return files | dict.fromkeys(deleted_names)


def _write_files(directory: Path, files: Files) -> None:
    """Write or delete `files`, in the order in which a run writes them."""

    def get_write_order(name: str) -> tuple[bool, ...]:
        return files[name] is None, name == SUMMARY, name.startswith(CHECKPOINTS), name != CONFIG, name != IDENTITY

    for name in sorted(files, key=get_write_order):
        if (content := files[name]) is None:
            (directory / name).unlink(missing_ok=True)
        else:
            (directory / name).parent.mkdir(exist_ok=True)
            write_atomically(directory / name, content)


def _run_remote_job(config: Config, files: Files) -> Iterator[Files | JobOutcome]:
    with tempfile.TemporaryDirectory(prefix="vsmm-") as name:
        directory, last_summary = Path(name), None
        _write_files(directory, files)
        (mirror := DirectoryMirror(directory)).collect_changes()
        process = JobProcess(directory, config)
        try:
            while not process.is_done():
                wait([process.fileno()], timeout=1)
                if last_summary != (last_summary := process.run.read_summary()):
                    yield mirror.collect_changes()
        finally:
            outcome = process.release()
        yield mirror.collect_changes()
        yield outcome


class RayJob:
    """Has the interface of `JobProcess`. The task stays in Ray's queue until a node has free resources."""

    def __init__(self, ray: Any, gpu_fraction: float, path: Path, config: Config) -> None:
        self.run, self._ray, self._outcome, self._lock, self._task = RunDir(path), ray, None, None, None
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = DirectoryLock(path)
        except DirectoryLockedError:
            self._outcome = JobOutcome("locked")
            return
        gpus = 0 if config.run.device == "cpu" else gpu_fraction
        options = {"num_cpus": config.run.threads, "num_gpus": gpus, "max_retries": 0, "scheduling_strategy": "SPREAD"}
        self._task = ray.remote(**options)(_run_remote_job).remote(config, DirectoryMirror(path).collect_changes())

    def is_done(self) -> bool:
        ray = self._ray
        while self._lock and self._task and not self._outcome and self._task.next_ready():
            try:
                message = ray.get(next(self._task))
            except ray.exceptions.RayTaskError as error:
                raise InputError(f"A Ray node cannot start a run. Every node needs this vsmm.\n{error}") from None
            except (ray.exceptions.RayError, StopIteration):
                message = JobOutcome("interrupted", "Its Ray worker or node was lost.", status=-signal.SIGKILL)
            if isinstance(message, JobOutcome):
                self._outcome = message
            else:
                _write_files(self._lock.get_directory(), message)
        return bool(self._outcome)

    def terminate(self) -> None:
        self._outcome = self._outcome or JobOutcome("interrupted")

    def request_checkpoint(self) -> None:
        """No-op: a remote run follows its own checkpoint schedule."""

    def has_stop_timed_out(self) -> bool:
        return False

    def release(self) -> JobOutcome:
        if self._task:
            self._ray.cancel(self._task)
        if self._lock:
            self._lock.close()
        return self._outcome or JobOutcome("interrupted")
