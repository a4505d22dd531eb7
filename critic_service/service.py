"""The critic's loop: respond to a request, then train while the learner runs PPO."""

import logging
import socket
import threading
import time
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import psutil

from ..common.metrics import nest_metrics
from ..common.prometheus import export_metrics, get_gpu_bytes
from ..common.wire.codec import InvalidMessageError
from ..common.wire.keys import Keys
from ..common.wire.messages import RestoreRequest, ScoreRequest, Shutdown, SnapshotRequest
from ..common.wire.sockets import Server
from .critic import Critic

log = logging.getLogger(__name__)

# Once `stop` is set, the critic serves until LINGER_SECONDS after the last request, so that a learner stopped at the
# same time can finish its batch and fetch the state for its checkpoint. MAX_LINGER_SECONDS bounds the total delay.
LINGER_SECONDS, MAX_LINGER_SECONDS = 5, 8


def make_critic(redis_url: str | None, device: str, wait: bool = False) -> Critic:
    """With `wait`, an unavailable Redis server is not an error: the learner will wait for it."""
    if redis_url is None:
        return Critic(device=device)
    from .redis_counts import RedisCounts, connect

    return Critic(partial(RedisCounts, connect(redis_url, check=not wait)), device)


def serve(
    critic: Critic, listener: socket.socket, keys: Keys, stop: threading.Event, metrics: socket.socket | None = None
) -> None:
    """Serve until the run is finished or `stop` is set."""
    with ExitStack() as stack:
        stack.callback(critic.close)
        server = stack.enter_context(closing(Server(listener, keys, for_actors=False)))

        def get_metrics() -> dict[str, Any]:
            memory_metrics = {
                "resident_bytes": {"critic": psutil.Process().memory_info().rss},
                "gpu_bytes": get_gpu_bytes("critic"),
            }
            return (
                memory_metrics
                | nest_metrics(critic.metrics)
                | {"critic_batches": critic.batch, "critic_refused_messages": server.refused}
            )

        stack.enter_context(export_metrics(metrics, get_metrics))
        linger_deadline, exit_deadline = 0.0, float("inf")
        while not stop.is_set() or time.monotonic() < min(linger_deadline, exit_deadline):
            if stop.is_set():
                exit_deadline = min(exit_deadline, time.monotonic() + MAX_LINGER_SECONDS)
            route, message = server.receive(0.1) or (b"", None)
            if isinstance(message, RestoreRequest | ScoreRequest | SnapshotRequest):
                try:
                    server.send(route, critic.answer(message))
                except InvalidMessageError as error:
                    server.reject_message(route, str(error))
                critic.learn()
                linger_deadline = time.monotonic() + LINGER_SECONDS
            elif isinstance(message, Shutdown):
                if message.finished:
                    log.info("The run is finished.")
                    return
                linger_deadline = 0.0
            elif message is not None:
                server.reject_message(route, f"a critic takes no {type(message).__name__}")
