"""A run as child processes of this one: the same services that Compose and Ray start."""

import os
import signal
import socket
import threading
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from ..common.checkpoint_request import CHECKPOINT_REQUEST
from ..common.config import Config
from ..common.data.spaces import Spaces
from ..common.errors import InputError
from ..common.store.checkpoints import get_latest_step
from ..common.store.run_writer import RunWriter
from ..common.wire.keys import Keys, read_keys
from ..common.wire.shared_memory import SharedMemory
from ..common.wire.sockets import get_socket_address, join_address, listen
from .callback import CallbackRunner, create_channel
from .local_definitions import require_importable, serialise_definitions
from .processes import ChildProcess, stop_children
from .ray.actors import RayActors
from .ray.cluster import connect_to_ray

CHECKPOINT_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Placement:
    """Where a run's services execute. It does not affect what is learned, so it is not saved with the run."""

    redis: str | None = None  # URL
    listen: str | None = None  # tcp://HOST:PORT, for remote actors
    key_file: Path | None = None
    metrics_port: int = 0  # the learner's, with the critic's on the next; 0 for any free ports
    serial: bool = False  # everything in the calling process
    ray: str | None = None  # the address of a Ray cluster that runs the actors


class LocalRun:
    """The constructor validates the placement and binds its ports, before any run directory or process exists."""

    def __init__(self, config: Config, placement: Placement, stack: ExitStack) -> None:
        self._config, self._placement = config, placement
        if bool(placement.listen) != bool(placement.key_file) and not placement.ray:
            raise InputError(
                "--listen and --key-file must be passed together. Create the file with `vsmm keygen FILE`."
            )
        if not config.run.actors and not placement.listen:
            raise InputError(
                "run.actors=0 starts no local actors. Set --actors to 1 or more, or pass --listen and --key-file "
                "to accept remote actors."
            )
        if placement.ray or placement.listen:
            require_importable(config, consumer="Other machines")
        self._definition_arguments = {"defined": serialise_definitions(config)}
        self._keys = read_keys(placement.key_file, service=True) if placement.key_file else Keys.generate()

        def open_listeners(address: str, metrics_port: int) -> list[socket.socket]:
            return [stack.enter_context(listen(a)) for a in (address, f"tcp://127.0.0.1:{metrics_port}")]

        port, ephemeral_address = placement.metrics_port, "tcp://127.0.0.1:0"
        self._ray = RayActors(stack.enter_context(connect_to_ray(placement.ray))) if placement.ray else None
        default_address = join_address(self._ray.host, 0) if self._ray else ephemeral_address
        self._learner_sockets = open_listeners(placement.listen or default_address, port)
        self._critic_sockets = (
            open_listeners(ephemeral_address, port and port + 1) if config.novelty.source != "none" else []
        )
        self._callback_socket, self._learner_callback_socket = map(stack.enter_context, create_channel())
        self._shared_memories: list[SharedMemory] = []  # one per local actor
        for _ in range(0 if self._ray else config.run.actors or 0):
            self._shared_memories.append(memory := SharedMemory.create())
            stack.callback(os.close, memory.fd)

    def train(
        self, run: RunWriter, spaces: Spaces, stop: threading.Event, callback_runner: CallbackRunner | None
    ) -> None:
        config, keys = self._config, self._keys
        actor_count = len(self._shared_memories)
        critic_address = get_socket_address(self._critic_sockets[0]) if self._critic_sockets else None
        arguments = self._definition_arguments | {
            "run": str(run.path),
            "claim": run.lock.descriptors,
            "spaces": asdict(spaces),
            "critic": critic_address,
            "shared_memories": self._shared_memories,
            "linger": 2 if self._placement.listen else 0,
        }
        sockets = self._learner_sockets + [self._learner_callback_socket] * bool(callback_runner)
        learner = ChildProcess("learner", "learner", keys, arguments, sockets, config.run.threads or 1)
        other_children: list[ChildProcess] = []
        try:
            if critic_address:
                arguments = self._definition_arguments | {"redis": self._placement.redis, "device": config.run.device}
                other_children.append(ChildProcess("critic", "critic", keys, arguments, self._critic_sockets))
            for actor_index, memory in enumerate(self._shared_memories):
                arguments = self._definition_arguments | {
                    "learner": get_socket_address(self._learner_sockets[0]),
                    "shared_memories": [memory],
                }
                other_children.append(
                    ChildProcess(
                        "actor", f"local-{actor_index:0{len(str(actor_count - 1))}d}", keys.get_actor_keys(), arguments
                    )
                )
            if self._ray:
                self._ray.start(
                    config.run.actors or 0, get_socket_address(self._learner_sockets[0], self._ray.host), keys
                )
            self._supervise_children(run, learner, other_children, stop, callback_runner)
        except Exception:
            self._stop_services(learner, other_children)
            raise
        else:
            self._stop_services(learner, other_children)
        finally:  # after a second Ctrl-C, without waiting
            for child in (learner, *other_children):
                child.release()
        learner.raise_error()

    @staticmethod
    def _stop_services(learner: ChildProcess, other_children: list[ChildProcess]) -> None:
        stop_children([learner], CHECKPOINT_TIMEOUT_SECONDS)  # first, since its checkpoint needs the critic
        stop_children(other_children, 2)

    def _supervise_children(
        self,
        run: RunWriter,
        learner: ChildProcess,
        other_children: list[ChildProcess],
        stop: threading.Event,
        callback_runner: CallbackRunner | None,
    ) -> None:
        while not stop.wait(0 if callback_runner else 0.05):
            if callback_runner:
                callback_runner.serve_request(self._callback_socket, 0.05)
            if CHECKPOINT_REQUEST.take():
                learner.process.send_signal(signal.SIGUSR1)
            if learner.has_ended() and learner.process.returncode == 0:
                return
            for child in (learner, *other_children):
                if not child.has_ended():  # a learner first tries to abort a hung evaluation itself
                    child.kill_if_hung(self._config.run.hang_seconds * (1 if child.role == "actor" else 2))
                # Actors and the critic exit as soon as they are notified that the run is finished, before the learner.
                elif child is learner or not (run.read_summary() or {}).get("finished"):
                    if stop.wait(0.2):  # a scheduler's signal may reach a child first
                        return
                    if child is not learner or child.process.returncode:
                        child.restart(get_latest_step(run.checkpoints))
            if self._ray:
                self._ray.check_tasks()
