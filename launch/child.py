"""A service as a child of `vsmm train`: `python -m vsmm.launch.child ROLE`.

Its arguments, including keys, arrive as one line of JSON on standard input, where no other user can read them. The pipe
then stays open: EOF means that the parent has exited, for any reason.
"""

import base64
import gc
import json
import logging
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from ..common.errors import InputError, RunError
from ..common.wire.keys import Keys
from ..common.wire.shared_memory import SharedMemory
from ..envs.stepping.watchdog import WATCHDOG
from .process_tree import kill_group
from .signals import stop_on_signals

REPORT_PREFIX = "\x1evsmm:"  # distinguishes log records and errors from an environment's output
ORPHAN_TIMEOUT_SECONDS = 20
HEARTBEAT_SECONDS = 0.5


def send_report(**content: Any) -> None:
    try:
        os.write(sys.stderr.fileno(), f"{REPORT_PREFIX}{json.dumps(content)}\n".encode())
    except BrokenPipeError:
        return


class _ParentLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        send_report(level=record.levelno, text=record.getMessage())


def _import_torch() -> None:
    """Exclude its objects from garbage collection, which would slow the start and the exit."""
    gc.disable()
    import_module("torch")
    gc.freeze()
    gc.enable()


def _open_shared_memories(arguments: dict[str, Any]) -> list[SharedMemory]:
    memories = list(map(SharedMemory._make, arguments["shared_memories"]))
    for memory in memories:
        os.set_inheritable(memory.fd, False)
    return memories


def _run_learner(arguments: dict[str, Any], keys: Keys, stop: threading.Event) -> None:
    from ..common.data.spaces import Spaces
    from ..common.store.locks import DirectoryLock
    from ..common.store.run_writer import RunWriter
    from ..learner.service import serve
    from .callback import request_callback

    listener, metrics, *parent = (socket.socket(fileno=fd) for fd in arguments["sockets"])
    serve(
        RunWriter(DirectoryLock(Path(arguments["run"]), arguments["claim"])),
        Spaces.parse(arguments["spaces"]),
        listener,
        arguments["critic"],
        keys,
        stop,
        metrics,
        _open_shared_memories(arguments),
        arguments["linger"],
        partial(request_callback, parent[0], stop) if parent else None,
    )


def _run_critic(arguments: dict[str, Any], keys: Keys, stop: threading.Event) -> None:
    from ..critic_service.service import make_critic, serve

    listener, metrics = (socket.socket(fileno=fd) for fd in arguments["sockets"])
    serve(make_critic(arguments["redis"], arguments["device"], wait=True), listener, keys, stop, metrics)


def _run_actor(arguments: dict[str, Any], keys: Keys, stop: threading.Event) -> None:
    from ..actor.service import ActorService

    (shared_memory,) = _open_shared_memories(arguments)
    ActorService(arguments["learner"], keys, arguments["name"], shared_memory=shared_memory).serve(stop)


ROLES = {"learner": _run_learner, "critic": _run_critic, "actor": _run_actor}


def _monitor_parent(parent_pipe_fd: int, stop: threading.Event) -> None:
    while os.read(parent_pipe_fd, 1):
        pass
    stop.set()
    threading.Event().wait(ORPHAN_TIMEOUT_SECONDS)
    kill_group(os.getpid())  # hung, perhaps in an environment, with no parent to kill it


def _send_heartbeats() -> None:
    while True:
        send_report(pause=WATCHDOG.pending_call)
        time.sleep(HEARTBEAT_SECONDS)


def main() -> int:
    stop = threading.Event()
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # also after `stop_on_signals`
    with stop_on_signals(stop):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
        line = sys.stdin.buffer.readline()
        if not line:
            return 1
        arguments = json.loads(line)
        sys.path[:] = arguments["path"]
        threading.Thread(target=_monitor_parent, args=(os.dup(0), stop), daemon=True).start()
        threading.Thread(target=_send_heartbeats, daemon=True).start()
        logger = logging.getLogger("vsmm")
        logger.addHandler(_ParentLogHandler())
        logger.setLevel(logging.WARNING if sys.argv[1] != "learner" else logging.INFO)
        logger.propagate = False
        try:
            if sys.argv[1] != "critic":  # which needs no torch to count
                _import_torch()
            if arguments["defined"]:
                from ..common.plugins import LOCAL_DEFINITIONS

                LOCAL_DEFINITIONS.update(pickle.loads(base64.b64decode(arguments["defined"])))
            ROLES[sys.argv[1]](arguments, Keys(**arguments["keys"]), stop)
        except (InputError, RunError) as error:
            send_report(error=str(error), bad_input=isinstance(error, InputError))
            return 1
        except Exception:
            send_report(error=f"The {sys.argv[1]} has failed.\n{traceback.format_exc().rstrip()}", bad_input=False)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
