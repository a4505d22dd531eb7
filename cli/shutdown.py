"""Shutdown on a signal: no traceback, no leftover processes, and an immediate exit on a second Ctrl-C.

Python runs a signal handler only when the main thread returns from native code, which a hung simulator never does. It
does write each signal to the wakeup pipe on arrival. This module also runs as a guard process that reads that pipe.
"""

import atexit
import os
import select
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from ..common.errors import SignalExit
from ..launch.process_tree import kill_descendants
from ..launch.signals import DUPLICATE_SIGNAL_SECONDS, TERMINATION_SIGNALS, list_handled_signals

EXIT_GRACE_SECONDS = 0.8  # before the guard kills the command


@contextmanager
def handle_termination_signals() -> Iterator[None]:
    first_signal_time = None

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        nonlocal first_signal_time
        if first_signal_time and time.monotonic() - first_signal_time < DUPLICATE_SIGNAL_SECONDS:
            return
        # If another handler is installed, it has forwarded a second Ctrl-C.
        is_second = signal_number == signal.SIGINT and (
            first_signal_time or signal.getsignal(signal_number) is not handle_signal
        )
        # An exception raised during an import can surface as another type, or abort the process.
        is_importing = any(
            "importlib._bootstrap" in stack_frame.f_code.co_filename for stack_frame, _ in traceback.walk_stack(frame)
        )
        if is_second or is_importing:
            _clean_up(os.getpid(), print_message=bool(is_second))
            os._exit(128 + signal_number)
        if not first_signal_time:
            first_signal_time = time.monotonic()
            raise SignalExit(128 + signal_number)

    for signal_number in list_handled_signals():
        signal.signal(signal_number, handle_signal)
    _start_guard()
    try:
        yield
    except SystemExit as exit_error:
        if exit_error.code in [128 + signal_number for signal_number in TERMINATION_SIGNALS]:
            _clean_up(os.getpid(), print_message=False)
        raise


def _clean_up(pid: int, print_message: bool) -> None:
    kill_descendants(pid)
    with suppress(OSError):
        if os.isatty(2):
            os.write(2, b"\x1b[?25h" + b"\n" * print_message)  # show the cursor that the progress bar hid
        if print_message:
            os.write(2, b"Stopped at once. Previously saved files are intact.\n")


def _start_guard() -> None:
    read_fd, write_fd = os.pipe()
    os.set_blocking(write_fd, False)
    signal.set_wakeup_fd(write_fd, warn_on_full_buffer=False)
    command = [sys.executable, "-P", "-m", __name__, str(os.getpid())]
    guard = subprocess.Popen(command, stdin=read_fd, stdout=subprocess.DEVNULL, process_group=0)
    os.close(read_fd)
    os.register_at_fork(after_in_child=lambda: os.dup2(os.open(os.devnull, os.O_WRONLY), write_fd, inheritable=False))
    atexit.register(guard.wait)  # runs last, since an environment's thread or child process can block the exit
    atexit.register(guard.kill)


def _run_guard(command_pid: int) -> None:
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    for signal_number in TERMINATION_SIGNALS:  # a scheduler may signal every process of a job
        signal.signal(signal_number, signal.SIG_IGN)
    first_signal_time = None
    while signal_byte := os.read(0, 1):
        if (
            signal_byte[0] == signal.SIGINT
            and first_signal_time
            and time.monotonic() - first_signal_time > DUPLICATE_SIGNAL_SECONDS
        ):
            deadline = time.monotonic() + EXIT_GRACE_SECONDS
            while select.select([0], [], [], max(0, deadline - time.monotonic()))[0]:
                if not os.read(0, 64):
                    return
            _clean_up(command_pid, print_message=True)
            os.kill(command_pid, signal.SIGKILL)
            return
        if signal_byte[0] in TERMINATION_SIGNALS:
            first_signal_time = first_signal_time or time.monotonic()


if __name__ == "__main__":
    _run_guard(int(sys.argv[1]))
