"""Actors that an existing Ray cluster schedules and restarts. They send segments over ZeroMQ like other actors."""

import logging
import socket
import threading
from typing import Any

from ...common.errors import InputError, RunError
from ...common.wire.keys import Keys

log = logging.getLogger(__name__)

MAX_RESTARTS = 10  # per actor


def _run_actor(learner_address: str, keys: Keys, actor_index: int) -> None:
    from ...actor.service import ActorService

    # Ray terminates this process when the driver exits, so it needs no connection timeout.
    ActorService(learner_address, keys, f"ray-{actor_index}@{socket.gethostname()}").serve(threading.Event())


class RayActors:
    def __init__(self, ray: Any) -> None:
        self._ray = ray
        self._tasks: list[Any] = []
        self.host: str = ray.util.get_node_ip_address()  # this machine's address for the other nodes

    def start(self, actor_count: int, learner_address: str, keys: Keys) -> None:
        if actor_count > (cpu_count := self._ray.cluster_resources().get("CPU", 0)):
            log.warning(
                "The Ray cluster has %d CPUs for %d actors. The rest start when it grows.", cpu_count, actor_count
            )
        remote_function = self._ray.remote(
            num_cpus=1, max_calls=1, max_retries=MAX_RESTARTS, retry_exceptions=[RunError], scheduling_strategy="SPREAD"
        )(_run_actor)
        self._tasks = [
            remote_function.remote(learner_address, keys.get_actor_keys(), actor_index)
            for actor_index in range(actor_count)
        ]

    def check_tasks(self) -> None:
        """Raise the error of an actor that Ray no longer retries."""
        finished_tasks, self._tasks = self._ray.wait(self._tasks, timeout=0)
        try:
            self._ray.get(finished_tasks)
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            if isinstance(cause, InputError):
                raise InputError(f"On a Ray node: {cause}") from None
            raise RunError(f"A Ray actor keeps dying. Every node needs vsmm and the task.\n{cause}") from None
