"""A user callback that receives each update's metrics. It runs in the calling thread and blocks the learner."""

import inspect
import json
import select
import socket
import threading
from collections.abc import Callable
from typing import Any

from ..common.errors import SignalExit

Callback = Callable[[dict[str, Any]], object]

MAX_MESSAGE_BYTES = 2**17  # enough for an update's metrics, whose labels are bounded


def _is_true(result: Any) -> bool:
    """Accept only True or a true NumPy or torch boolean scalar. A logging callback may return any other value."""
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError(f"The callback returned {result!r}, which is never awaited. Pass a function that is not async.")
    return result is True or (str(getattr(result, "dtype", "")).endswith("bool") and not result.shape and bool(result))


class CallbackRunner:
    """A result of True stops the run. So does an exception or `sys.exit`, which is re-raised after the checkpoint."""

    def __init__(self, callback: Callback, stop: threading.Event) -> None:
        self._callback, self._stop, self._error = callback, stop, None
        self.has_stopped = False

    def invoke(self, metrics: dict[str, Any]) -> None:
        try:
            self.has_stopped = _is_true(self._callback(json.loads(json.dumps(metrics))))
        except SignalExit:
            raise
        except (Exception, SystemExit) as error:
            self._error, self.has_stopped = error, True
        if self.has_stopped:
            self._stop.set()

    def serve_request(self, learner: socket.socket, timeout_seconds: float) -> None:
        """Wait up to `timeout_seconds` for metrics from a learner in another process, and reply."""
        if select.select([learner], [], [], timeout_seconds)[0]:
            self.invoke(metrics := json.loads(learner.recv(MAX_MESSAGE_BYTES)))
            learner.send(json.dumps([metrics["seconds"], self.has_stopped]).encode())

    def raise_error(self) -> None:
        if self._error:
            raise self._error


def create_channel() -> tuple[socket.socket, socket.socket]:
    """SOCK_SEQPACKET messages are atomic, so the channel remains usable after a learner is killed."""
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def request_callback(parent: socket.socket, stop: threading.Event, metrics: dict[str, Any]) -> None:
    """The learner's side. `metrics["seconds"]` identifies the reply, as an earlier learner may have left one unread."""
    try:
        parent.send(json.dumps(metrics).encode())
        while not stop.is_set():
            if select.select([parent], [], [], 0.1)[0]:
                run_seconds, has_stopped = json.loads(parent.recv(MAX_MESSAGE_BYTES))
                if has_stopped:
                    stop.set()
                if run_seconds == metrics["seconds"]:
                    return
    except (OSError, ValueError):  # the parent has exited
        stop.set()
