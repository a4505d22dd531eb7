"""The learner as a service: the training loop, its actor and critic sockets, and status publishing."""

import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from ..common.clock import get_active_seconds
from ..common.data.spaces import Spaces
from ..common.periodic import call_periodically
from ..common.prometheus import export_metrics
from ..common.store.locks import DirectoryDeletedError
from ..common.store.run_writer import RunWriter
from ..common.wire.keys import Keys
from ..common.wire.shared_memory import SharedMemory
from ..common.wire.sockets import get_socket_address
from .actor_server import ActorServer
from .critic_link import CriticLink
from .trainer import OnUpdate, Trainer

STATUS_SECONDS = 1


def serve(
    run: RunWriter,
    spaces: Spaces,
    listener: socket.socket,
    critic_address: str | None,
    keys: Keys,
    stop: threading.Event,
    metrics: socket.socket | None = None,
    shared_memories: Sequence[SharedMemory] = (),
    linger_seconds: float = 0,
    on_update: OnUpdate = None,
) -> None:
    """Train until the run is finished or `stop` is set. `shared_memories` has one entry per local actor.

    A finished learner runs for another `linger_seconds`, to notify services that are still starting and to be scraped.
    """
    with ExitStack() as stack:
        trainer = Trainer(run, spaces, stop, on_update)
        actor_server = stack.enter_context(
            closing(ActorServer(listener, keys, trainer.config, trainer.layout, stop, shared_memories))
        )
        critic = stack.enter_context(closing(CriticLink(critic_address, keys, stop))) if critic_address else None

        def get_metrics() -> dict[str, Any]:
            state_metrics = {
                "finished": trainer.state == "finished",
                "update_age_seconds": get_active_seconds() - trainer.updated_at,
                "critic_wait_seconds": critic.wait_seconds if critic else 0,
            }
            return trainer.latest | trainer.get_system_metrics(actor_server) | state_metrics

        def get_status() -> dict[str, Any]:
            return trainer.get_status(actor_server.describe_wait() or (critic.describe_wait() if critic else None)) | {
                "actors": actor_server.list_actor_statuses(),
                "metrics_url": metrics and get_socket_address(metrics).replace("tcp", "http", 1) + "/metrics",
            }

        stack.enter_context(export_metrics(metrics, get_metrics))
        stack.enter_context(publish_status_in_background(run, get_status))
        try:
            trainer.train(actor_server, critic)
        finally:
            if critic:
                critic.send_shutdown(trainer.state == "finished")
        if trainer.state == "finished":
            actor_server.announce_finish()
            _linger(critic, stop, linger_seconds)


def _linger(critic: CriticLink | None, stop: threading.Event, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not stop.wait(0.2):
        if critic:
            critic.send_shutdown(finished=True)


@contextmanager
def publish_status_in_background(run: RunWriter, get_status: Callable[[], dict[str, Any]]) -> Iterator[None]:
    """Rewrite status.json periodically. Readers interpret a stale "running" status as a killed learner."""

    def publish_status() -> None:
        with suppress(OSError, DirectoryDeletedError):  # the training loop reports those
            run.write_status(get_status() | {"time": time.time()})

    publish_status()
    with call_periodically(publish_status, STATUS_SECONDS):
        yield
