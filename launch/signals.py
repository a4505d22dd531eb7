"""Signal handling for a run.

Ctrl-C and SIGTERM request a stop, so that a checkpoint can be written first. Ctrl-Z suspends all the run's processes.
SIGUSR1, a scheduler's usual warning, requests a checkpoint.
"""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from ..common.checkpoint_request import CHECKPOINT_REQUEST
from .process_tree import list_descendants, send_signal

log = logging.getLogger(__name__)

TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# A repeat within this interval is a duplicate: `timeout` signals the process, then its group.
DUPLICATE_SIGNAL_SECONDS = 0.03
LOG_AFTER_SECONDS = 2


def list_handled_signals() -> list[signal.Signals]:
    """Return the termination signals, excluding SIGHUP if it is ignored, as under nohup."""
    return [
        signal_number
        for signal_number in TERMINATION_SIGNALS
        if signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN
    ]


@contextmanager
def block_signals(*signal_numbers: int) -> Iterator[None]:
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal_numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@contextmanager
def stop_on_signals(stop: threading.Event) -> Iterator[list[int]]:
    """Yield the list of received signals. Outside the main thread, no handlers are installed.

    A Ctrl-C after the first signal is forwarded to the previous handler, which by default raises KeyboardInterrupt.
    SIGUSR1 sets CHECKPOINT_REQUEST and is also forwarded to the previous handler.
    """
    received_signals: list[int] = []
    done, first_signal_time = threading.Event(), 0.0

    def request_stop() -> None:
        stop.set()
        if received_signals[0] == signal.SIGINT and not done.wait(LOG_AFTER_SECONDS):
            log.warning("Stopping after the checkpoint is saved. Press Ctrl-C again to stop immediately.")

    def handle_termination(signal_number: int, frame: FrameType | None) -> None:
        nonlocal first_signal_time
        if not received_signals:
            received_signals.append(signal_number)
            first_signal_time = time.monotonic()
            # Event.set takes a lock, which the interrupted thread may be holding inside Event.wait.
            threading.Thread(target=request_stop, daemon=True).start()
        elif signal_number == signal.SIGINT and time.monotonic() - first_signal_time > DUPLICATE_SIGNAL_SECONDS:
            (
                previous_handler
                if callable(previous_handler := previous_handlers[signal.SIGINT])
                else signal.default_int_handler
            )(signal_number, frame)

    def request_checkpoint(signal_number: int, frame: FrameType | None) -> None:
        CHECKPOINT_REQUEST.is_pending = True
        if callable(previous_handler := previous_handlers[signal.SIGUSR1]):
            previous_handler(signal_number, frame)

    handlers = {}
    if threading.current_thread() is threading.main_thread():
        handlers = dict.fromkeys(list_handled_signals(), handle_termination) | {signal.SIGUSR1: request_checkpoint}
        if signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
            handlers[signal.SIGTSTP] = _suspend_process_tree
    previous_handlers = {
        signal_number: signal.signal(signal_number, handler) for signal_number, handler in handlers.items()
    }
    try:
        yield received_signals
    finally:
        done.set()
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def _suspend_process_tree(signal_number: int, frame: FrameType | None) -> None:
    """Suspend the children too: the terminal's SIGTSTP does not reach their process groups.

    They are in this session, so if this process is killed meanwhile, the kernel wakes them with a SIGHUP.
    """
    descendants = list_descendants(os.getpid())
    send_signal(descendants, signal.SIGSTOP)
    signal.raise_signal(signal.SIGSTOP)
    send_signal(descendants, signal.SIGCONT)


_fork_state = threading.local()


def _block_sigterm() -> None:
    """Python drops a signal that reaches a forked process before it has run, as when it is terminated at once."""
    _fork_state.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _restore_signal_mask() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _fork_state.mask)


def _reset_handlers() -> None:
    """Remove vsmm's handlers in a process forked by an environment, which must be able to terminate it with SIGTERM."""
    for signal_number in (*TERMINATION_SIGNALS, signal.SIGTSTP):
        if getattr(signal.getsignal(signal_number), "__module__", "").startswith("vsmm."):
            signal.set_wakeup_fd(-1)
            signal.signal(signal_number, signal.SIG_IGN if signal_number == signal.SIGINT else signal.SIG_DFL)
    _restore_signal_mask()


os.register_at_fork(before=_block_sigterm, after_in_parent=_restore_signal_mask, after_in_child=_reset_handlers)
