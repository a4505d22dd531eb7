"""The actor's loop: send heartbeats, execute rollout requests, send responses."""

import logging
import math
import os
import re
import socket
import threading
import time
import traceback
import uuid
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial

import psutil
import torch
from pydantic import ValidationError

from ..common.clock import get_active_seconds
from ..common.errors import InputError, RunError
from ..common.wire.keys import Keys
from ..common.wire.messages import (
    Disconnect,
    Failure,
    Heartbeat,
    Message,
    Rejection,
    RolloutRequest,
    RolloutResponse,
    RunAttempt,
    Sender,
    Setup,
    Shutdown,
    Wait,
)
from ..common.wire.shared_memory import SharedMemory
from ..common.wire.sockets import MAX_QUEUED_MESSAGES, Client
from ..envs.stepping.interruption import run_interruptibly
from .collector import Collector

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.25


class _Cancelled(Exception):
    """Interrupts the actor's work when `stop` is set or the run is finished."""


class ActorService:
    def __init__(
        self,
        learner: str,
        keys: Keys,
        name: str | None = None,
        give_up_seconds: float = math.inf,
        shared_memory: SharedMemory | None = None,
    ) -> None:
        self._shared_memory = shared_memory
        self._address, self._keys, self._give_up_seconds = learner, keys, give_up_seconds
        self._id, self._process = uuid.uuid4().hex, psutil.Process()
        self._name = re.sub(r"[^\w.:@-]", "-", name or f"{socket.gethostname()}:{os.getpid()}", flags=re.ASCII)[-96:]
        self._collector: Collector | None = None
        self._attempt: RunAttempt | None = None
        self._request_number = self._version = 0
        self._inbox: deque[Message] = deque(maxlen=MAX_QUEUED_MESSAGES)  # messages received while busy
        self._is_finished = False

    def serve(self, stop: threading.Event) -> None:
        """Handle requests until the run is finished or `stop` is set."""
        torch.set_num_threads(1)
        self._stop = stop
        with closing(Client(self._address, self._keys, service=False)) as self._learner:
            try:
                with suppress(_Cancelled):
                    self._run_message_loop()
            finally:
                if self._collector:  # close before `Disconnect`, after which the learner opens its own environments
                    with (
                        suppress(_Cancelled),
                        self._send_heartbeats_in_background() if self._is_finished else nullcontext(),
                    ):
                        run_interruptibly(self._collector.close, self._check_cancelled)
            if self._is_finished:
                log.info("The run is finished.")
            self._learner.send(Disconnect(self._make_sender()))

    def _check_cancelled(self) -> None:
        if self._is_finished or self._stop.is_set():
            raise _Cancelled

    def _run_message_loop(self) -> None:
        last_contact_time, next_heartbeat_time, status = get_active_seconds(), 0.0, ""
        while True:
            self._check_cancelled()
            if time.monotonic() >= next_heartbeat_time and not self._inbox:
                next_heartbeat_time = time.monotonic() + (HEARTBEAT_SECONDS if self._send_heartbeat(busy=False) else 0)
            message, previous_status = self._inbox.popleft() if self._inbox else self._learner.receive(0.05), status
            match message:
                case RolloutRequest():
                    status = f"Working for {self._address}."
                    self._handle_request(message)
                    next_heartbeat_time = time.monotonic() + HEARTBEAT_SECONDS
                case Wait(reason) if reason:
                    status = f"Idle: {reason}"
                case Shutdown(finished=True):
                    self._is_finished = True
                case Rejection(reason):
                    log.warning("The learner refused a message: %s.", reason)
                case None if get_active_seconds() - last_contact_time > self._give_up_seconds:
                    raise RunError(
                        f"Timed out: no message from the learner at {self._address} within "
                        f"--give-up={self._give_up_seconds:g} s. "
                        "Check that the learner is running and the address is reachable."
                    )
                case None if get_active_seconds() - last_contact_time > 3:
                    status = f"Waiting for the learner at {self._address}, for at most {self._give_up_seconds:g} s."
            if message is not None:
                last_contact_time = get_active_seconds()
            if status != previous_status:
                log.info("%s", status)

    def _handle_request(self, request: RolloutRequest) -> None:
        self._attempt, self._request_number, self._version = request.setup.attempt, request.number, request.version
        try:
            with self._send_heartbeats_in_background():
                if self._collector is None or self._collector.setup != request.setup:
                    self._collector = self._create_collector(request.setup)
                segment = run_interruptibly(
                    partial(self._collector.collect, request, self._check_cancelled), self._check_cancelled
                )
        except Exception as error:
            if not self._is_finished:
                self._stop.wait(0.2)  # a signal may have terminated an environment's process first
            self._check_cancelled()
            error_message = str(error) if isinstance(error, InputError | RunError) else traceback.format_exc()
            self._learner.send(Failure(self._make_sender(), error_message[-10_000:]))
            raise
        self._learner.send(
            RolloutResponse(self._make_sender(), self._attempt, self._request_number, self._version, segment),
            self._shared_memory,
        )

    def _create_collector(self, setup: Setup) -> Collector:
        if self._collector:
            self._collector.close()
        try:
            return Collector(setup)
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise InputError(f"This actor cannot use the run's {key}. Install the learner's release of vsmm.") from None

    def _make_sender(self) -> Sender:
        return Sender(self._id, self._name, self._process.memory_info().rss)

    def _send_heartbeat(self, busy: bool) -> bool:
        return self._learner.send(
            Heartbeat(self._make_sender(), busy, self._attempt, self._request_number, self._version)
        )

    @contextmanager
    def _send_heartbeats_in_background(self) -> Iterator[None]:
        """Transfer the socket to a heartbeat thread, so that a slow environment causes no heartbeat timeout."""
        done = threading.Event()

        def send_heartbeats() -> None:
            while not done.wait(HEARTBEAT_SECONDS):
                self._send_heartbeat(busy=True)
                # On disconnection ZeroMQ drops unread messages, which may include the learner's `Shutdown`.
                self._inbox.extend(iter(lambda: self._learner.receive(0), None))
                self._is_finished |= Shutdown(finished=True) in self._inbox

        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(send_heartbeats)
            try:
                yield
            finally:
                done.set()
        future.result()
