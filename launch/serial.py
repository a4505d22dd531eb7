"""A run inside the calling process, for a debugger or for many concurrent runs.

It learns exactly the same weights as a multi-process run. Actors and the critic therefore use one thread here too: the
thread count determines the summation order.
"""

import logging
import threading
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

import torch

from ..actor.collector import Collector
from ..common.compute.tensors import limit_threads
from ..common.config import Config
from ..common.data.arrays import Arrays, serialise_arrays
from ..common.data.segment import count_valid_steps, merge_segments
from ..common.data.spaces import Spaces
from ..common.errors import RunError
from ..common.store.run_writer import RunWriter
from ..common.wire.messages import (
    CriticResponse,
    Heartbeat,
    RestoreRequest,
    RolloutRequest,
    ScoreRequest,
    Sender,
    Setup,
    SnapshotRequest,
)
from ..critic_service.critic import Critic
from ..critic_service.service import make_critic
from ..envs.stepping.interruption import run_interruptibly
from ..envs.stepping.watchdog import WATCHDOG
from ..learner.dispatcher import Dispatcher
from ..learner.ports import CollectedBatch, StopRequested
from ..learner.service import publish_status_in_background
from ..learner.trainer import Trainer
from .callback import CallbackRunner

log = logging.getLogger(__name__)


class SerialActors:
    def __init__(self, config: Config, stop: threading.Event) -> None:
        self._config, self._actor_count, self._stop = config, config.run.actors or 1, stop
        self._collectors: dict[str, Collector] = {}

    def begin_attempt(self, setup: Setup) -> None:
        self.shut_down()
        self._setup, self._dispatcher = setup, Dispatcher(self._config, setup.attempt, self._actor_count)
        self._collectors = {f"{actor_index:04d}": Collector(setup) for actor_index in range(self._actor_count)}
        for name in self._collectors:
            self._dispatcher.record_heartbeat(Heartbeat(Sender(name, name, 0), False, None, 0, 0), now=0)

    def request_batch(self, version: int, weights: Arrays) -> None:
        self._version, self._weights = version, serialise_arrays(weights)
        self._dispatcher.open_batch(version)

    def take_batch(self) -> CollectedBatch:
        """Waits for a hung environment until `stop` is set, since it may be at a debugger breakpoint."""
        try:
            with limit_threads(1):
                run_interruptibly(self._collect_segments, self._check_stop)
        except RunError:
            self._stop.wait(0.2)  # Ctrl-C also reaches an environment's subprocess, and may terminate it first
            self._check_stop()
            raise
        segments = self._dispatcher.collect_segments() or []
        return CollectedBatch(self._version, count_valid_steps(segments), partial(merge_segments, segments))

    def _collect_segments(self) -> None:
        for peer, pending_request in self._dispatcher.create_requests(now=0):
            seeds = self._dispatcher.get_seeds(peer, pending_request)
            rollout_request = RolloutRequest(
                self._setup, pending_request.number, pending_request.version, seeds, self._weights
            )
            segment = self._collectors[peer.sender.id].collect(rollout_request, self._check_stop)
            self._dispatcher.record_response(peer, pending_request, segment, now=0)

    def _check_stop(self) -> None:
        if self._stop.is_set():
            raise StopRequested

    def get_metrics(self) -> dict[str, Any]:
        return {}

    def shut_down(self) -> None:
        def check_cancelled() -> None:
            if self._stop.is_set() or WATCHDOG.pending_call.is_hung(self._config.run.hang_seconds):
                raise StopRequested

        while self._collectors:
            with suppress(StopRequested):
                run_interruptibly(self._collectors.popitem()[1].close, check_cancelled)


class SerialCritic:
    def __init__(self, critic: Critic, stop: threading.Event) -> None:
        self._critic, self._stop = critic, stop
        self.describe_wait: str | None = None

    def send_request(self, request: RestoreRequest | ScoreRequest | SnapshotRequest) -> None:
        self._request = request

    def receive_response(self) -> CriticResponse:
        with limit_threads(1):
            while (response := self._critic.answer(self._request)).status == "away":
                if not self.describe_wait:
                    log.warning("Waiting for the counts (%s).", response.reason)
                self.describe_wait = f"the counts ({response.reason})"
                if self._stop.wait(0.5):
                    raise StopRequested
            self.describe_wait = None
            self._critic.learn()
        return response


def train(
    run: RunWriter, spaces: Spaces, stop: threading.Event, callback_runner: CallbackRunner | None, redis_url: str | None
) -> None:
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        trainer = Trainer(run, spaces, stop, callback_runner.invoke if callback_runner else None)
        actors = SerialActors(trainer.config, stop)
        stack.callback(actors.shut_down)
        critic = SerialCritic(stack.enter_context(closing(make_critic(redis_url, trainer.config.run.device))), stop)
        stack.enter_context(
            publish_status_in_background(run, lambda: trainer.get_status(critic.describe_wait) | {"actors": []})
        )
        trainer.train(actors, critic)
