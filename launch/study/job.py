"""One run of a study, in a process of its own, and the parent's handle on it."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import AbstractContextManager, suppress
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from ...common.clock import get_active_seconds
from ...common.config import Config
from ...common.errors import InputError, RunError, is_machine_failure
from ...common.store.locks import DirectoryDeletedError, DirectoryLockedError
from ...common.store.run_dir import RunDir
from ...envs.stepping.watchdog import WATCHDOG, PendingCall
from ..child import HEARTBEAT_SECONDS, ORPHAN_TIMEOUT_SECONDS
from ..local import Placement
from ..process_tree import kill_group, send_signal
from ..processes import STOP_TIMEOUT_SECONDS
from ..runs import resume, start_run
from ..signals import TERMINATION_SIGNALS, block_signals


class JobOutcome(NamedTuple):
    outcome: Literal["finished", "failed", "locked", "interrupted", "machine failure"]
    reason: str | None = None
    has_hung: bool = False
    status: int = 0  # exit status of the process, if interrupted


_context = multiprocessing.get_context("forkserver")


def _start_forkserver() -> None:
    """Start the server that jobs are forked from, so that torch loads once. SIGINT is blocked while it loads."""
    _context.set_forkserver_preload(["vsmm.launch.serial", __name__])
    with block_signals(signal.SIGUSR1):
        resource_tracker.ensure_running()  # first, since it unblocks SIGINT
        with block_signals(signal.SIGINT):
            forkserver.ensure_running()


class JobProcess:
    """The job writes only to its run directory. It sends heartbeats and its outcome to the parent through a pipe."""

    def __init__(self, path: Path, config: Config) -> None:
        self.run, self._has_hung = RunDir(path), False
        self._timeout = 2 * config.run.hang_seconds  # a run first tries to abort a hung evaluation itself
        _start_forkserver()
        self._pipe, child_pipe = _context.Pipe(duplex=False)
        with child_pipe:
            self._process = _context.Process(target=_run_job, args=(path, config, child_pipe))
            self._process.start()
        # multiprocessing reports a job as dead once the forkserver exits, which a signal to the study causes first.
        self._live_processes: list[psutil.Process] = []
        with suppress(psutil.Error):
            self._live_processes.append(psutil.Process(self._process.pid))
        self._outcome: JobOutcome | None = None
        self._pending_call, self._last_heartbeat_time = PendingCall(), get_active_seconds()

    def fileno(self) -> int:
        """The descriptor becomes readable when the job sends a message or exits."""
        return self._pipe.fileno()

    def is_done(self) -> bool:
        if self._has_ended() or self._is_hung(self._timeout + STOP_TIMEOUT_SECONDS):
            return True
        if self._is_hung(self._timeout) and not self._has_hung:
            self._has_hung = True
            self.terminate()  # lets it write a checkpoint, if it can
        return False

    def has_stop_timed_out(self) -> bool:
        """Return whether the job hangs, using the shorter timeout that applies after `terminate`."""
        return self._is_hung(STOP_TIMEOUT_SECONDS)

    def _has_ended(self) -> bool:
        self._receive_messages()
        with suppress(psutil.Error):
            return bool(self._outcome) or all(
                process.status() == psutil.STATUS_ZOMBIE for process in self._live_processes
            )
        return True

    def terminate(self) -> None:
        send_signal(self._live_processes, signal.SIGTERM)

    def request_checkpoint(self) -> None:
        send_signal(self._live_processes, signal.SIGUSR1)

    def _receive_messages(self) -> None:
        with suppress(EOFError, OSError):
            while self._pipe.poll():
                message, self._last_heartbeat_time = self._pipe.recv(), get_active_seconds()
                if isinstance(message, PendingCall):
                    self._pending_call = message
                else:
                    self._outcome = message

    def _is_hung(self, timeout: float) -> bool:
        self._receive_messages()
        return self._pending_call.is_hung(timeout, report_age_seconds=get_active_seconds() - self._last_heartbeat_time)

    def release(self) -> JobOutcome:
        """Kill the job and its environments' subprocesses, and return its outcome."""
        assert self._process.pid
        has_hung = self._has_hung or not self._has_ended()
        send_signal(self._live_processes, signal.SIGKILL)
        kill_group(self._process.pid)
        self._process.join()
        with self._pipe:
            self._receive_messages()
        if self._outcome and self._outcome.outcome != "interrupted":
            return self._outcome
        status = self._process.exitcode or 0
        hang_reason = "An environment hung. Raise run.hang_seconds if it is only slow."
        return JobOutcome(
            "interrupted", hang_reason if has_hung else f"Its process ended with status {status}.", has_hung, status
        )


def _run_job(path: Path, config: Config, parent: Connection) -> None:
    os.set_inheritable(parent.fileno(), False)
    os.setpgid(0, 0)  # only the parent receives Ctrl-C, which would otherwise kill environment subprocesses first
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # also discards a pending SIGINT
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # until training installs its checkpoint handler
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [*TERMINATION_SIGNALS, signal.SIGUSR1])
    send_lock = threading.Lock()
    threading.Thread(target=_send_heartbeats, args=(parent, send_lock), daemon=True).start()
    outcome = _train_or_resume(RunDir(path), config)
    with suppress(OSError), send_lock:
        sys.stdout.flush()
        parent.send(outcome)
    os._exit(0)  # an environment's thread or subprocess must not block the exit


def _train_or_resume(run: RunDir, config: Config) -> JobOutcome:
    try:
        if not run.exists:
            # The study has checked `config`, with the exemptions for one that an earlier release began.
            start_run(config, run.path, Placement(serial=True), is_new_run=False)
        elif run.read_config().equals_ignoring_hardware(config):
            resume(run.path, placement=Placement(serial=True), changes={"run": {"device": config.run.device}})
        else:
            return JobOutcome("failed", f"{run.path} holds another run. Move it away.")
    except (KeyboardInterrupt, DirectoryDeletedError):
        return JobOutcome("interrupted")
    except DirectoryLockedError:
        return JobOutcome("locked")
    except Exception as error:
        reason = str(error) if isinstance(error, InputError | RunError) else traceback.format_exc()
        return JobOutcome("machine failure" if is_machine_failure(error) else "failed", reason[-10_000:])
    return JobOutcome("finished")


def _send_heartbeats(parent: Connection, send_lock: AbstractContextManager) -> None:
    with suppress(BrokenPipeError):
        while True:
            with send_lock:
                parent.send(WATCHDOG.pending_call)
            time.sleep(HEARTBEAT_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(ORPHAN_TIMEOUT_SECONDS)
    kill_group(os.getpid())
