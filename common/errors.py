"""Exceptions that deliberately terminate a command."""

import difflib
import errno
import re
import signal
from collections.abc import Iterable

MACHINE_ERRNOS = {
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS, errno.ESTALE),
    *(errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EAGAIN),
}
# torch, cuBLAS, cuDNN and threading raise a RuntimeError for these.
MACHINE_MESSAGES = re.compile(
    r"out of memory|can't allocate memory|ALLOC_FAILED|ALLOCATION_FAILED|can't start new thread"
    r"|CUDA error: (?!device-side assert)|CUDA driver|No CUDA GPUs"
)


class InputError(Exception):
    """Invalid user input. The message states the cause and a fix; the command exits with status 2."""


class RunError(Exception):
    """A started run cannot continue. The command exits with status 1."""


class ResourceError(InputError):
    """This machine lacks the memory or the device for a run, which another machine or a later attempt may have."""


class SignalExit(SystemExit):
    """Raised by the command's signal handler. Unlike an environment's `sys.exit`, this is not a failure."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped a run after its checkpoint was saved. The exit status is 128 plus the signal `number`."""

    def __init__(self, message: str, number: int = signal.SIGTERM) -> None:
        super().__init__(message)
        self.signal_number = number


def is_machine_failure(error: BaseException | None) -> bool:
    """Whether `error` or an exception in its chain indicates a machine failure or resource exhaustion."""
    if error is None:
        return False
    return (
        isinstance(error, MemoryError | ResourceError)
        or (isinstance(error, OSError) and error.errno in MACHINE_ERRNOS)
        or (isinstance(error, RuntimeError) and bool(MACHINE_MESSAGES.search(str(error))))
        or type(error).__name__ == "OutOfMemoryError"
        or is_machine_failure(error.__cause__ or error.__context__)
    )


def make_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> InputError:
    """Build the error for a `name` that is not in `valid_names`, suggesting the closest match."""
    names = sorted(valid_names)
    closest_matches = difflib.get_close_matches(name, names, n=1, cutoff=0)
    suggestion = f" Did you mean {closest_matches[0]!r}?" if closest_matches else ""
    listing = f" Valid: {', '.join(names)}." if 1 < len(names) <= 12 else ""
    return InputError(f"Unknown {kind} {name!r}.{suggestion}{listing}")
