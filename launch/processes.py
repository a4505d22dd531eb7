"""The parent's handle on a child service."""

import json
import logging
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any

from ..common.clock import get_active_seconds
from ..common.errors import InputError, RunError
from ..common.wire.keys import Keys
from ..envs.stepping.watchdog import PendingCall
from .child import REPORT_PREFIX
from .process_tree import kill_group
from .signals import block_signals

log = logging.getLogger(__name__)

MAX_CRASHES, CRASH_WINDOW_SECONDS = 4, 120
MAX_TIMEOUT_DOUBLINGS = 3
STOP_TIMEOUT_SECONDS = 5  # hang timeout of a child after SIGTERM


class ChildProcess:
    def __init__(
        self,
        role: str,
        name: str,
        keys: Keys,
        arguments: dict[str, Any],
        sockets: Sequence[socket.socket] = (),
        thread_count: int = 1,
    ) -> None:
        self.role, self.name, self._thread_count = role, name, thread_count
        self._socket_fds = [listener.fileno() for listener in sockets]
        self._arguments = arguments | {
            "name": name,
            "keys": keys.model_dump(),
            "sockets": self._socket_fds,
            "path": sys.path,
        }
        self._hang_count = 0
        self._crashes: deque[tuple[float, int]] = deque(maxlen=MAX_CRASHES)  # (time, checkpoint step)
        self._start_process()

    def _start_process(self) -> None:
        self._error: Exception | None = None
        self._pending_call, self._last_heartbeat_time = PendingCall(), get_active_seconds()
        self._hang_reason: str | None = None
        self._last_lines: deque[str] = deque(maxlen=20)
        thread_variables = {"OMP_NUM_THREADS": str(self._thread_count), "OPENBLAS_NUM_THREADS": "1"}
        # The child inherits the mask, so a request for a checkpoint cannot kill it before it has a handler.
        with block_signals(signal.SIGUSR1):
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "vsmm.launch.child", self.role],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                pass_fds=[
                    *self._socket_fds,
                    *self._arguments.get("claim", ()),
                    *(memory.fd for memory in self._arguments.get("shared_memories", ())),
                ],
                env=os.environ | thread_variables,
                process_group=0,  # only the parent receives Ctrl-C
            )
        assert self.process.stdin
        with suppress(BrokenPipeError):
            line = json.dumps(self._arguments).encode() + b"\n"
            while line:
                line = line[self.process.stdin.write(line) :]
        self._reader = threading.Thread(target=self._read_output, args=(self.process.stdout,), daemon=True)
        self._reader.start()

    def _read_output(self, output: IO[bytes]) -> None:
        with output, open(output.fileno(), errors="replace", closefd=False) as lines:
            for line in lines:
                # Time blocked in logging must not count as a missed heartbeat.
                heartbeat_time, self._last_heartbeat_time = self._last_heartbeat_time, math.inf
                printed_text, is_report, content = line.rstrip("\n").partition(REPORT_PREFIX)
                if printed_text:
                    self._last_lines.append(printed_text)
                    log.info("%s: %s", self.name, printed_text)
                report = json.loads(content) if is_report else {}
                if "error" in report:
                    self._error = (InputError if report["bad_input"] else RunError)(report["error"])
                elif "pause" in report:
                    self._pending_call = PendingCall(*report["pause"])
                elif report:
                    log.log(report["level"], "%s", report["text"])
                self._last_heartbeat_time = get_active_seconds() if "pause" in report else heartbeat_time

    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def has_hung(self, timeout: float) -> bool:
        return self._pending_call.is_hung(timeout, report_age_seconds=get_active_seconds() - self._last_heartbeat_time)

    def kill_if_hung(self, timeout: float) -> None:
        """`timeout` doubles per hang, up to MAX_TIMEOUT_DOUBLINGS times, in case the environment is only slow."""
        if not self._hang_reason and self.has_hung(timeout * 2 ** min(self._hang_count, MAX_TIMEOUT_DOUBLINGS)):
            call_text = f"in an environment's {self._pending_call.call} " if self._pending_call.call else ""
            seconds = self._pending_call.seconds + get_active_seconds() - self._last_heartbeat_time
            self._hang_reason = f"it hung {call_text}for {seconds:.0f} s; raise run.hang_seconds if that is normal"
            self._hang_count += 1
            kill_group(self.process.pid)

    def raise_error(self) -> None:
        """Raise the error that the child reported before it exited, if any."""
        self._reader.join(2)
        if self._error:
            raise self._error

    def restart(self, saved_step: int) -> None:
        """Restart the exited child, or raise if a restart would not help.

        An error reported by a learner or critic would recur. An actor's may be a rare environment error, unless it
        occurs while `saved_step` is 0.
        """
        self._reader.join(2)
        if self._error and (self.role != "actor" or isinstance(self._error, InputError) or not saved_step):
            raise self._error
        exit_code, error_lines = self.process.returncode, str(self._error or "").splitlines()
        cause = self._hang_reason or (
            error_lines[-1]
            if error_lines
            else f"exit status {exit_code}"
            if exit_code >= 0
            else signal.strsignal(-exit_code)
        )
        self._crashes.append((get_active_seconds(), saved_step))
        first_time, first_step = self._crashes[0]
        is_crash_loop = get_active_seconds() - first_time < CRASH_WINDOW_SECONDS or first_step == saved_step
        if len(self._crashes) == MAX_CRASHES and is_crash_loop:
            output = "".join(f"\n{line}" for line in error_lines or self._last_lines)
            raise RunError(f"The {self.role} process {self.name} keeps dying ({cause}).{output}")
        log.warning("The %s process %s has died (%s). Restarting it.", self.role, self.name, cause)
        self.release()
        self._start_process()

    def release(self) -> None:
        """Kill the child and its environments' subprocesses."""
        assert self.process.stdin
        if not self.process.stdin.closed:
            kill_group(self.process.pid)
            self.process.wait()
            self.process.stdin.close()


def stop_children(children: Sequence[ChildProcess], timeout_seconds: float) -> None:
    """Send SIGTERM to `children`. Kill those that hang or are still running after `timeout_seconds`."""
    deadline = get_active_seconds() + timeout_seconds
    for child in children:
        child.process.terminate()
    for child in children:
        while not (child.has_ended() or child.has_hung(STOP_TIMEOUT_SECONDS) or get_active_seconds() > deadline):
            time.sleep(0.01)
        child.release()
