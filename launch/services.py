"""One service in this process, for a machine or a container of its own. They may be started in any order."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..common.config import Config, require_same_run
from ..common.errors import InputError, Interrupted
from ..common.store.run_dir import RunDir
from ..common.store.run_writer import RunWriter, create_run, lock_run
from ..common.wire.keys import read_keys
from ..common.wire.sockets import listen, replace_port, split_address
from .signals import stop_on_signals

if TYPE_CHECKING:
    from .runs import Result

log = logging.getLogger(__name__)


def configure_learner(layers: list[Any], run_dir: Path | None) -> Config:
    """Use a release's defaults if they match the run in `run_dir`, so that its original command still resumes it."""
    from .configure import configure
    from .released_defaults import get_released_defaults

    if run_dir and RunDir(run_dir).exists:
        recorded_config = RunDir.open(run_dir).read_config()
        for version, default_method in ((1, "guided"), (2, "recall")):
            with suppress(InputError):
                defaults = get_released_defaults(version, recorded_config.task.name, recorded_config.agent.method)
                released_config = configure(defaults, {"agent": {"method": default_method}}, *layers)
                is_auto = released_config.novelty.source == "auto"
                resolved = {"novelty": {"source": recorded_config.novelty.source}} if is_auto else {}
                require_same_run(recorded_config, released_config.apply_overrides(resolved), run_dir)
                return released_config
        return configure(*layers).adopt_task_fit(recorded_config)
    return configure(*layers)


def run_learner(
    config: Config,
    run_dir: Path | None,
    address: str,
    critic_address: str | None,
    key_file: Path,
    metrics_port: int | None,
    linger_seconds: float,
) -> "Result":
    """Train the run that `config` describes, or resume it if `run_dir` contains it."""
    keys = read_keys(key_file, service=True)
    if critic_address:
        split_address(critic_address)
    elif config.novelty.source != "none":
        raise InputError(f"The method {config.agent.method} needs a critic. Start `vsmm critic`, and pass --critic.")
    with _open_listeners(address, metrics_port) as (listener, metrics):
        from .configure import probe_and_resolve_config
        from .runs import get_result

        (config, probe_result), stop = (
            probe_and_resolve_config(config, is_new_run=not (run_dir and RunDir(run_dir).exists)),
            threading.Event(),
        )
        with stop_on_signals(stop) as signals, _create_or_lock_run(config, run_dir) as run:
            run.reconfigure(config)
            if (run.read_summary() or {}).get("finished"):
                log.info(
                    "The run in %s is finished. To start another, pass another --run-dir (with Compose: "
                    "VSMM_RUN=NAME docker compose up). To train this one further, raise --steps or --stop-at.",
                    run.path,
                )
            else:
                log.info("Training %s on %s in %s, on %s.", config.agent.method, config.task.name, run.path, address)
            from ..learner.service import serve

            with run.record_failure():
                serve(
                    run,
                    probe_result.spaces,
                    listener,
                    critic_address,
                    keys,
                    stop,
                    metrics,
                    linger_seconds=linger_seconds,
                )
            return get_result(run, signals, "Continue with the same command.")


def _create_or_lock_run(config: Config, path: Path | None) -> AbstractContextManager[RunWriter]:
    if path is None or not RunDir(path).exists:
        return create_run(path, config)
    require_same_run(RunDir.open(path).read_config(), config, f"{path} holds another run. This command")
    return lock_run(path)


def run_critic(address: str, key_file: Path, redis_url: str | None, device: str, metrics_port: int | None) -> None:
    """Serve until the run is finished."""
    keys = read_keys(key_file, service=True)
    with _open_listeners(address, metrics_port) as (listener, metrics), _run_until_signal() as stop:
        from ..critic_service.service import make_critic, serve

        if device not in ("auto", "cpu"):
            from ..common.compute.devices import choose_device  # torch takes seconds to load

            choose_device(device)
        critic = make_critic(redis_url, device, wait=True)
        log.info("Serving on %s, with counts in %s.", address, "Redis" if redis_url else "memory")
        serve(critic, listener, keys, stop, metrics)


def run_actor(learner_address: str, key_file: Path, name: str | None, give_up_seconds: float) -> None:
    """Collect until the run is finished."""
    keys = read_keys(key_file, service=False)
    split_address(learner_address)
    with _run_until_signal() as stop:
        from ..actor.service import ActorService

        ActorService(learner_address, keys, name, give_up_seconds).serve(stop)


@contextmanager
def _open_listeners(address: str, metrics_port: int | None) -> Iterator[tuple[socket.socket, socket.socket | None]]:
    with ExitStack() as stack:
        listener = stack.enter_context(listen(address))
        yield (
            listener,
            None if metrics_port is None else stack.enter_context(listen(replace_port(address, metrics_port))),
        )


@contextmanager
def _run_until_signal() -> Iterator[threading.Event]:
    stop = threading.Event()
    with stop_on_signals(stop) as signals:
        yield stop
    if signals:
        raise Interrupted("Stopped.", signals[0])
