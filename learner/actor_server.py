"""The learner's socket to the actors, served by its own thread while PPO runs."""

import logging
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import zmq

from ..common.clock import get_active_seconds
from ..common.config import Config
from ..common.data import segment as segments
from ..common.data.arrays import Arrays, serialise_arrays
from ..common.wire.keys import Keys
from ..common.wire.messages import (
    ActorMessage,
    Disconnect,
    Failure,
    Message,
    RolloutRequest,
    RolloutResponse,
    RunAttempt,
    Setup,
    Shutdown,
    Wait,
)
from ..common.wire.shared_memory import SharedMemory
from ..common.wire.sockets import Server
from .dispatcher import Dispatcher, Peer
from .ports import CollectedBatch, StopRequested

log = logging.getLogger(__name__)

LOG_AFTER_SECONDS, LOG_INTERVAL_SECONDS = 10, 60
DISCONNECT_TIMEOUT_SECONDS = 2  # without a message, after which `shut_down` stops waiting for an actor


class ActorServer:
    def __init__(
        self,
        listener: socket.socket,
        keys: Keys,
        config: Config,
        layout: segments.SegmentLayout,
        stop: threading.Event,
        shared_memories: Sequence[SharedMemory] = (),
    ) -> None:
        """`shared_memories` has one entry per local actor."""
        self._config, self._layout, self._stop = config, layout, stop
        self._server = Server(
            listener,
            keys,
            for_actors=True,
            limit=layout.get_max_bytes(config.batch.env_count),
            shared_memories=shared_memories,
        )
        self._merge_executor = ThreadPoolExecutor(1, "merge")  # so that the next request need not wait for a merge
        self._port = listener.getsockname()[1]
        self._condition = threading.Condition()  # guards everything below
        self._dispatcher = Dispatcher(config, RunAttempt("none", 0), len(shared_memories))
        self._routes: dict[str, bytes] = {}
        self._batch: CollectedBatch | None = None
        self._shutdown_message: Shutdown | None = None
        self._is_closing = False
        self._error: BaseException | None = None
        self._waiting_since: float | None = None
        self._wakeup_writer, self._wakeup_reader = socket.socketpair()
        self._thread = threading.Thread(target=self._serve, name="actor-server", daemon=True)
        self._thread.start()

    def begin_attempt(self, setup: Setup) -> None:
        with self._condition:
            self._setup, self._batch = setup, None
            self._dispatcher = self._dispatcher.start_attempt(setup.attempt)

    def request_batch(self, version: int, weights: Arrays) -> None:
        serialised_weights = serialise_arrays(weights)
        with self._condition:
            self._version, self._weights = version, serialised_weights
            self._dispatcher.open_batch(version)
        self._wakeup_writer.send(b"!")

    def take_batch(self) -> CollectedBatch:
        with self._condition:
            self._waiting_since = get_active_seconds()
            next_log_time = self._waiting_since + LOG_AFTER_SECONDS
            try:
                while self._batch is None:
                    if self._error:
                        raise self._error
                    if self._stop.is_set():
                        raise StopRequested
                    if get_active_seconds() > next_log_time:
                        next_log_time += LOG_INTERVAL_SECONDS
                        log.warning("Waiting for %s, on port %d.", self._dispatcher.describe_wait(), self._port)
                    self._condition.wait(0.1)
            finally:
                self._waiting_since = None
            batch, self._batch = self._batch, None
            return batch

    def describe_wait(self) -> str | None:
        with self._condition:
            is_long_wait = self._waiting_since is not None and get_active_seconds() - self._waiting_since > 2
            return self._dispatcher.describe_wait() if is_long_wait else None

    def list_actor_statuses(self) -> list[dict[str, Any]]:
        with self._condition:
            return self._dispatcher.list_actor_statuses(get_active_seconds())

    def get_metrics(self) -> dict[str, Any]:
        with self._condition:
            live_peers = [peer for peer in self._dispatcher.peers.values() if not peer.lost]
            resident_bytes = [peer.sender.resident_bytes for peer in live_peers]
            return {
                "live_actors": len(live_peers),
                "idle_actors": sum(not peer.has_shard for peer in live_peers),
                "dropped_segments": self._dispatcher.dropped_segment_count,
                "refused_messages": self._server.refused,
                "received_bytes": self._server.bytes_received,
                "sent_bytes": self._server.bytes_sent,
                "resident_bytes": {"actors": sum(resident_bytes), "largest_actor": max(resident_bytes, default=0)},
            }

    def announce_finish(self) -> None:
        """Send `Shutdown` to all known actors, and to those that connect before `close`."""
        with self._condition:
            self._shutdown_message = Shutdown(finished=True)
        self._wakeup_writer.send(b"!")

    def shut_down(self) -> None:
        self.announce_finish()
        deadline = get_active_seconds() + self._config.run.hang_seconds
        with self._condition:
            while (now := get_active_seconds()) < deadline and not self._stop.is_set():
                peers = self._dispatcher.peers.values()
                if not any(
                    peer.seeds and not peer.lost and now - peer.last_contact_time < DISCONNECT_TIMEOUT_SECONDS
                    for peer in peers
                ):
                    return
                self._condition.wait(0.01)

    def close(self) -> None:
        self._is_closing = True
        self._wakeup_writer.send(b"!")
        self._thread.join()
        self._merge_executor.shutdown()
        self._server.close()
        self._wakeup_writer.close()
        self._wakeup_reader.close()

    def _serve(self) -> None:
        poller = zmq.Poller()
        poller.register(self._server.socket, zmq.POLLIN)
        poller.register(self._wakeup_reader.fileno(), zmq.POLLIN)
        try:
            while True:
                if self._wakeup_reader.fileno() in dict(poller.poll(100)):
                    self._wakeup_reader.recv(4096)
                is_closing = self._is_closing
                # Read queued messages before checking heartbeat timeouts.
                for _ in range(4 * len(self._routes) + 4):
                    if not self._server.socket.poll(0):
                        break
                    self._receive_message()
                with self._condition:
                    self._send_requests()
                if is_closing:
                    return
        except BaseException as error:
            self._error = error

    def _receive_message(self) -> None:
        if received := self._server.receive():
            with self._condition:
                self._handle_message(*received)

    def _handle_message(self, route: bytes, message: Message) -> None:
        dispatcher, now = self._dispatcher, get_active_seconds()
        try:
            if not isinstance(message, ActorMessage):
                raise ValueError(f"a learner takes no {type(message).__name__}")
            peer = dispatcher.record_contact(message.sender, now)
            self._routes[message.sender.id] = route
            if isinstance(message, Failure):
                # A local actor's error reaches the user through its parent process.
                error = "" if message.sender.name.startswith("local-") else f"\n{message.error}"
                dispatcher.mark_lost(peer, f"has failed. Its work is reassigned.{error}")
            elif isinstance(message, Disconnect):
                dispatcher.mark_lost(peer, "has left.", logging.DEBUG if self._shutdown_message else logging.INFO)
                peer.has_left = True
            elif isinstance(message, RolloutResponse):
                self._accept_response(peer, message, now)
            else:
                dispatcher.record_heartbeat(message, now)
                if not message.busy:
                    self._server.send(route, Wait(dispatcher.get_idle_reason(peer, now)))
        except ValueError as error:
            self._server.reject_message(route, str(error))

    def _accept_response(self, peer: Peer, response: RolloutResponse, now: float) -> None:
        dispatcher, envs_per_segment = self._dispatcher, self._config.batch.envs
        pending_request = dispatcher.find_pending_request(peer, response.attempt, response.request_number)
        if pending_request is None or response.version != pending_request.version:
            dispatcher.dropped_segment_count += max(
                1, response.segment.rewards.size // (envs_per_segment * self._config.batch.steps)
            )
            return
        try:
            self._layout.check(response.segment, pending_request.shard.envs)
        except ValueError as error:
            dispatcher.start_backoff(peer, now)
            raise ValueError(f"from actor {peer.sender.name}: {error}") from None
        dispatcher.record_response(peer, pending_request, response.segment, now)
        if parts := dispatcher.collect_segments():
            step_count = segments.count_valid_steps(parts)
            merge = self._merge_executor.submit(segments.merge_segments, parts)
            self._batch = CollectedBatch(self._version, step_count, merge.result)
            self._condition.notify_all()

    def _send_requests(self) -> None:
        if self._shutdown_message:
            while self._routes:
                self._server.send(self._routes.popitem()[1], self._shutdown_message)
            return
        for peer, pending_request in self._dispatcher.create_requests(get_active_seconds()):
            seeds = self._dispatcher.get_seeds(peer, pending_request)
            weights = None if peer.version == pending_request.version else self._weights
            self._server.send(
                self._routes[peer.sender.id],
                RolloutRequest(self._setup, pending_request.number, pending_request.version, seeds, weights),
            )
        for actor_id in self._routes.keys() - self._dispatcher.peers.keys():
            del self._routes[actor_id]
