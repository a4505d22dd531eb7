"""The learner's socket to the critic. While the critic is unavailable, the learner waits and logs warnings."""

import logging
import threading

from ..common.clock import get_active_seconds
from ..common.errors import RunError
from ..common.wire.keys import Keys
from ..common.wire.messages import CriticResponse, Rejection, RestoreRequest, ScoreRequest, Shutdown, SnapshotRequest
from ..common.wire.sockets import Client
from .ports import StopRequested

log = logging.getLogger(__name__)

RETRY_SECONDS = 20  # a reconnection resends the request immediately; this timeout covers all other losses
LOG_AFTER_SECONDS, LOG_INTERVAL_SECONDS = 10, 60
STOP_GRACE_SECONDS = 8


class CriticLink:
    def __init__(self, address: str, keys: Keys, stop: threading.Event) -> None:
        self._client, self._stop = Client(address, keys, service=True), stop
        self._waiting_since: float | None = None
        self._stopped_at: float | None = None
        self._reason = ""

    @property
    def wait_seconds(self) -> float:
        start_time = self._waiting_since
        return 0.0 if start_time is None else get_active_seconds() - start_time

    def describe_wait(self) -> str | None:
        return f"the critic at {self._client.address}{self._reason}" if self.wait_seconds > 2 else None

    def send_request(self, request: RestoreRequest | ScoreRequest | SnapshotRequest) -> None:
        self._request = request
        self._send_request()

    def _send_request(self) -> None:
        self._connection_count = self._client.connections
        self._retry_at = get_active_seconds() + (RETRY_SECONDS if self._client.send(self._request) else 0)

    def receive_response(self) -> CriticResponse:
        self._waiting_since = get_active_seconds()
        next_log_time = self._waiting_since + LOG_AFTER_SECONDS
        try:
            while True:
                message, now = self._client.receive(0.05), get_active_seconds()
                if isinstance(message, Rejection):
                    raise RunError(f"The critic at {self._client.address} refused a request: {message.reason}.")
                if isinstance(message, CriticResponse) and message.request == self._request.request:
                    if message.status != "away":
                        return message
                    self._reason, self._retry_at = f" ({message.reason})", now + 0.5
                if now >= self._retry_at or self._client.connections != self._connection_count:
                    self._send_request()
                if now > next_log_time:
                    next_log_time += LOG_INTERVAL_SECONDS
                    log.warning("Waiting for %s.", self.describe_wait())
                if self._stop.is_set():
                    self._stopped_at = self._stopped_at or now
                    if now - max(self._stopped_at, self._waiting_since) > STOP_GRACE_SECONDS:
                        raise StopRequested
        finally:
            self._waiting_since, self._reason = None, ""

    def send_shutdown(self, finished: bool) -> None:
        """Only a currently connected critic receives the message."""
        self._client.send(Shutdown(finished))

    def close(self) -> None:
        self._client.close()
