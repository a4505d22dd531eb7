"""Tracks this process's environment calls, to identify a hung call and distinguish it from a slow one."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...common.clock import get_active_seconds

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
SHOW_AFTER_SECONDS, LOG_AFTER_SECONDS, LOG_INTERVAL_SECONDS = 2, 10, 60
SLOW_FACTOR = 10  # multiplies the longest call so far, and the timeout while a simulator is starting


class PendingCall(NamedTuple):
    """The environment call in progress."""

    call: str | None = None  # start, reset, step or close
    seconds: float = 0.0
    longest_seconds: float = 0.0  # maximum over the previous calls
    is_starting: bool = True  # no step has returned since an environment was created

    def is_hung(self, timeout: float, report_age_seconds: float = 0.0) -> bool:
        """`report_age_seconds` is the age of this report in seconds, which grows while a call holds the GIL."""
        limit_seconds = max(timeout * (SLOW_FACTOR if self.is_starting else 1), SLOW_FACTOR * self.longest_seconds)
        return self.seconds + report_age_seconds > limit_seconds

    @property
    def waiting_for(self) -> str | None:
        is_unusual = self.call and self.seconds > max(SHOW_AFTER_SECONDS, 2 * self.longest_seconds)
        return f"an environment's {self.call}, which has taken {self.seconds:.0f} s" if is_unusual else None


class EnvWatchdog:
    """A step costs one increment of `completed_call_count`. A background thread polls it for progress."""

    def __init__(self) -> None:
        self.completed_call_count = 0  # incremented by the caller after each call
        self.pending_call = PendingCall()
        self._call: str | None = None
        self._is_starting, self._is_monitoring = True, False

    @property
    def is_starting(self) -> bool:
        return self._is_starting

    @contextmanager
    def track_call(self, call: str) -> Iterator[None]:
        if not self._is_monitoring:
            self._is_monitoring = True
            threading.Thread(target=self._monitor_calls, name="watchdog", daemon=True).start()
        self._call, self._is_starting = call, self._is_starting or call == "start"
        try:
            yield
            self._is_starting &= call != "step"
        finally:
            self._call = None
            if self.pending_call.seconds:
                self.pending_call = self.pending_call._replace(call=None, seconds=0.0)

    def _monitor_calls(self) -> None:
        last_call_count, last_progress_time, longest_seconds, log_after_seconds = (
            self.completed_call_count,
            get_active_seconds(),
            0.0,
            LOG_AFTER_SECONDS,
        )
        while True:
            time.sleep(POLL_SECONDS)
            now, call = get_active_seconds(), self._call
            if last_call_count != self.completed_call_count:
                longest_seconds = max(longest_seconds, now - last_progress_time)
            if last_call_count != self.completed_call_count or call is None:
                last_call_count, last_progress_time, log_after_seconds = (
                    self.completed_call_count,
                    now,
                    LOG_AFTER_SECONDS,
                )
            self.pending_call = PendingCall(call, now - last_progress_time, longest_seconds, self._is_starting)
            if self.pending_call.seconds > log_after_seconds and (description := self.pending_call.waiting_for):
                log_after_seconds = self.pending_call.seconds + LOG_INTERVAL_SECONDS
                log.warning("Waiting for %s.", description)


WATCHDOG = EnvWatchdog()
