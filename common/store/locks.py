"""An `flock` on a directory's `.lock` file.

Writes use the directory's file descriptor, so renaming or reusing its path cannot redirect them.
"""

import fcntl
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..errors import InputError, RunError

LOCK = ".lock"


class DirectoryLockedError(InputError):
    """Another process holds the directory's lock."""


class DirectoryDeletedError(RunError):
    """The directory has been deleted."""


_open_locks: set["DirectoryLock"] = set()


class DirectoryLock:
    """Released by `close` or by any process exit. A child process that receives `descriptors` shares the lock.

    A `shared` lock conflicts only with an exclusive one.
    """

    def __init__(self, path: Path, descriptors: Sequence[int] = (), shared: bool = False) -> None:
        self._original_path, self.descriptors = path, list(descriptors)
        _open_locks.add(self)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        if not descriptors:
            self._acquire(fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        self._directory = Path(f"/proc/self/fd/{self.descriptors[0]}")
        self._directory_stat, self._lock_stat = map(os.fstat, self.descriptors)

    def _acquire(self, lock_mode: int) -> None:
        try:
            self.descriptors.append(os.open(self._original_path, os.O_RDONLY | os.O_DIRECTORY))
            self.descriptors.append(os.open(LOCK, os.O_RDWR | os.O_CREAT, 0o666, dir_fd=self.descriptors[0]))
            fcntl.flock(self.descriptors[1], lock_mode | fcntl.LOCK_NB)
        except OSError as error:
            self.close()
            if isinstance(error, BlockingIOError):
                raise DirectoryLockedError(
                    f"Another process is training in {self._original_path}, or is suspended there. Stop that one first."
                ) from None
            raise InputError(f"Cannot write to {self._original_path}: {error.strerror}.") from None

    @property
    def path(self) -> Path:
        """The directory's current path, for reading and for messages."""
        return (
            self._original_path
            if _is_same_file(self._directory_stat, self._original_path)
            else self._directory.readlink()
        )

    @property
    def inode(self) -> int:
        return self._directory_stat.st_ino

    def get_directory(self) -> Path:
        """The path to write through. It resolves to this directory even if that is renamed before the write."""
        if not _is_same_file(self._lock_stat, self._directory / LOCK):
            raise DirectoryDeletedError(
                f"{self._original_path} or its {LOCK} file has been deleted, so this process stops writing."
            )
        return self._directory

    def close(self) -> None:
        _open_locks.discard(self)
        while self.descriptors:
            os.close(self.descriptors.pop())


def _is_same_file(stat: os.stat_result, path: Path) -> bool:
    with suppress(OSError):
        return os.path.samestat(stat, path.stat())
    return False


def _close_inherited_locks() -> None:
    """A process that an environment forks may outlive the run, and must not keep it locked."""
    for lock in list(_open_locks):
        lock.close()


os.register_at_fork(after_in_child=_close_inherited_locks)
