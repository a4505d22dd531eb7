"""Exclusive write access to a run directory, held from a command's first check until it exits."""

import json
import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import tomli_w

from ..config import STOP_SETTINGS, Config
from ..errors import InputError, RunError
from ..files import write_atomically
from ..wire.messages import RunAttempt
from . import checkpoints
from .formats import FORMAT
from .locks import LOCK, DirectoryLock, DirectoryLockedError
from .run_dir import CHECKPOINTS, CONFIG, IDENTITY, STATUS, SUMMARY, RunDir

CREATING = ".creating"  # marks a config.toml without a run.json as left by an interrupted `create_run`


class RunWriter(RunDir):
    def __init__(self, lock: DirectoryLock) -> None:
        self.lock = lock

    @property
    def path(self) -> Path:
        return self.lock.path

    def begin_attempt(self) -> RunAttempt:
        """Start the next attempt, saving the incremented start count before anything uses it."""
        identity = self._read_identity()
        if identity["format"] != FORMAT:
            self.write_config(self.read_config())
        self._write_json(IDENTITY, identity | {"format": FORMAT, "starts": identity["starts"] + 1})
        return RunAttempt(f"{identity['id']}-{self.lock.inode:x}", identity["starts"])  # the inode tells copies apart

    def write_config(self, config: Config) -> None:
        write_atomically(self.lock.get_directory() / CONFIG, tomli_w.dumps(config.to_tables()).encode())

    def reconfigure(self, config: Config) -> None:
        """Continue with `config`, which the caller has verified to describe the same run."""
        previous_config, summary = self.read_config(), self.read_summary()
        has_new_stop_condition = any(config.get_value(key) != previous_config.get_value(key) for key in STOP_SETTINGS)
        try:
            if summary and has_new_stop_condition:
                self.write_summary(summary | {"finished": summary["steps"] >= config.run.steps})
            if config != previous_config:
                self.write_config(config)
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from None

    def recover(self) -> checkpoints.Checkpoint | None:
        """Load the checkpoint to resume from. Later corrupt ones are renamed, so that retention does not count them."""
        checkpoint = self.load_checkpoint()
        if checkpoint:
            checkpoints.quarantine_checkpoints_after(self.lock.get_directory() / CHECKPOINTS, checkpoint.step)
        return checkpoint

    def save(self, checkpoint: checkpoints.Checkpoint, kind: checkpoints.CheckpointKind = "step") -> None:
        checkpoints.save_checkpoint(self.lock.get_directory() / CHECKPOINTS, checkpoint, kind)

    def write_summary(self, summary: dict[str, Any]) -> None:
        self._write_json(SUMMARY, summary)

    def write_status(self, status: dict[str, Any]) -> None:
        self._write_json(STATUS, status, durable=False)

    @contextmanager
    def record_failure(self) -> Iterator[None]:
        """Write the message of any exception to status.json, for monitoring tools."""
        try:
            yield
        except Exception as error:
            reason = str(error) if isinstance(error, InputError | RunError) else repr(error)
            with suppress(OSError, RunError):
                self.write_status((self.read_status() or {}) | {"state": "failed", "error": reason[-2000:]})
            raise

    def _write_json(self, name: str, content: dict[str, Any], durable: bool = True) -> None:
        text = json.dumps(content, indent=2, allow_nan=False) + "\n"
        write_atomically(self.lock.get_directory() / name, text.encode(), durable)


@contextmanager
def lock_run(path: str | Path) -> Iterator[RunWriter]:
    """Lock an existing run for writing."""
    with closing(DirectoryLock(RunDir.open(path).path)) as lock:
        yield RunWriter(lock)


@contextmanager
def create_run(path: str | Path | None, config: Config) -> Iterator[RunWriter]:
    """Create a run. Without `path` it is created under runs/, named after its task, method and seed, and the time."""
    with _convert_write_errors(path or "runs"):
        path = _create_unique_directory(Path("runs"), config) if path is None else Path(path)
        path.mkdir(parents=True, exist_ok=True)
        _require_empty_directory(path)
    with closing(DirectoryLock(path)) as lock:
        with _convert_write_errors(path):
            _require_empty_directory(path)  # another process may have created a run before the lock was acquired
            run = RunWriter(lock)
            (lock.get_directory() / CREATING).touch()
            run.write_config(config)
            run._write_json(IDENTITY, {"format": FORMAT, "id": uuid.uuid4().hex, "starts": 0})
            (lock.get_directory() / CREATING).unlink()
        yield run


def is_empty_directory(path: Path) -> bool:
    names = set(os.listdir(path)) - {LOCK, "lost+found"}
    return not names or (CREATING in names and IDENTITY not in names)


def _require_empty_directory(path: Path) -> None:
    if is_empty_directory(path):
        return
    error_message = f"{path} is not empty, and a run is never overwritten."
    if (run := RunDir(path)).exists:
        raise DirectoryLockedError(
            f"{error_message} Continue it with `{run.format_command('resume')}`, or choose another --run-dir."
        )
    raise InputError(f"{error_message} Choose another --run-dir.")


@contextmanager
def _convert_write_errors(path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}. Choose another --run-dir.") from None


def _create_unique_directory(parent: Path, config: Config) -> Path:
    task, method = (re.sub(r"[^\w-]", "-", text)[:80] for text in (config.task.name, config.agent.method))
    name = f"{task}-{method}-s{config.run.seed}-{time.strftime('%Y%m%d-%H%M%S')}"
    parent.mkdir(parents=True, exist_ok=True)
    path, suffix_number = parent / name, 1
    while True:
        with suppress(FileExistsError):
            path.mkdir()
            return path
        path = parent / f"{name}-{(suffix_number := suffix_number + 1)}"
