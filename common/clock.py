"""A clock that excludes process suspensions, so that they neither lower throughput nor trigger peer timeouts."""

import threading
import time
from functools import cache

TICK_SECONDS, MAX_TICK_SECONDS = 0.1, 0.5


class _Clock:
    """Polled by a thread. A gap of MAX_TICK_SECONDS or more counts for at most its CPU time plus one tick."""

    def __init__(self) -> None:
        self._lock, self._active_seconds = threading.Lock(), 0.0
        self._wall_time, self._cpu_time = time.monotonic(), time.process_time()
        threading.Thread(target=self._poll_forever, name="clock", daemon=True).start()

    def _poll_forever(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            self.get_seconds()

    def get_seconds(self) -> float:
        with self._lock:
            wall_time, cpu_time = time.monotonic(), time.process_time()
            gap = wall_time - self._wall_time
            self._active_seconds += (
                gap if gap < MAX_TICK_SECONDS else min(gap, cpu_time - self._cpu_time + TICK_SECONDS)
            )
            self._wall_time, self._cpu_time = wall_time, cpu_time
            return self._active_seconds


_get_clock = cache(_Clock)


def get_active_seconds() -> float:
    """Monotonic seconds excluding suspensions. The origin is arbitrary, so only differences are meaningful."""
    return _get_clock().get_seconds()
