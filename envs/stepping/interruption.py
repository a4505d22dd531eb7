"""Interrupting an environment call that does not return."""

import signal
import threading
from collections.abc import Callable
from types import FrameType

from .watchdog import POLL_SECONDS, WATCHDOG

WAKE_SIGNAL = signal.SIGURG  # ignored by default, so late delivery is harmless
GRACE_SECONDS, CLOSE_GRACE_SECONDS = 1, 5


class _CallAborted(BaseException):
    """Not an Exception, which an environment might catch."""


def _call_abortable[Result](function: Callable[[], Result]) -> Result:
    return function()


def _abort_call(signal_number: int, frame: FrameType | None) -> None:
    while frame:
        if frame.f_code is _call_abortable.__code__:
            raise _CallAborted
        frame = frame.f_back


def run_interruptibly[Result](function: Callable[[], Result], check_cancelled: Callable[[], None]) -> Result:
    """Call `function`. If `check_cancelled` raises, abort an environment call older than 1 s with that exception.

    Between environment calls, `function` must check for cancellation itself. Like Ctrl-C, this interrupts only Python
    code and waits on a pipe, socket, lock or timer in the main thread. Hung native code requires killing the process.
    """
    if threading.current_thread() is not threading.main_thread():
        return function()
    done, errors = threading.Event(), []

    def monitor_calls() -> None:
        while not done.wait(POLL_SECONDS):
            pending_call = WATCHDOG.pending_call
            if pending_call.seconds > (CLOSE_GRACE_SECONDS if pending_call.call == "close" else GRACE_SECONDS):
                try:
                    check_cancelled()
                except Exception as error:
                    errors.append(error)
                    signal.pthread_kill(threading.main_thread().ident or 0, WAKE_SIGNAL)
                    done.wait(GRACE_SECONDS)

    previous_handler = signal.signal(WAKE_SIGNAL, lambda *arguments: _abort_call(*arguments) if errors else None)
    threading.Thread(target=monitor_calls, name="interruption", daemon=True).start()
    try:
        return _call_abortable(function)
    except _CallAborted:
        raise errors[0] from None
    finally:
        done.set()
        signal.signal(WAKE_SIGNAL, previous_handler or signal.SIG_DFL)
