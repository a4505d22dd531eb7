"""Starting a study's runs as capacity becomes available, restarting them, and recording their results."""

import logging
import signal
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ...common.checkpoint_request import CHECKPOINT_REQUEST
from ...common.clock import get_active_seconds
from ...common.config import Config
from ...common.errors import Interrupted
from ...common.store.checkpoints import get_latest_step
from ...common.store.locks import DirectoryLock
from ...common.store.results import Condition, RunResult, StudyDir, extract_curves
from ...common.store.run_dir import RunDir
from ..local import CHECKPOINT_TIMEOUT_SECONDS
from ..processes import MAX_CRASHES
from ..runs import describe_outcome
from ..signals import TERMINATION_SIGNALS, stop_on_signals
from .job import JobOutcome, JobProcess
from .ray_job import RayJob

log = logging.getLogger(__name__)

JobHandle = JobProcess | RayJob
ProgressCallback = Callable[[int, int, list[Path]], None]


class Job(NamedTuple):
    condition: Condition
    seed: int
    config: Config

    @property
    def name(self) -> str:
        return f"{self.condition.label}, seed {self.seed}"


class Scheduler:
    """An interruption or machine failure is never a result: the run restarts from its checkpoint, or stays pending."""

    def __init__(self, lock: DirectoryLock, jobs: list[Job], total_count: int, on_progress: ProgressCallback) -> None:
        self._lock, self._pending, self._total_count, self._on_progress = lock, deque(jobs), total_count, on_progress
        self._running: dict[JobHandle, Job] = {}
        self._crash_counts: Counter[tuple[str, int]] = Counter()  # by (job name, checkpoint step)
        self._hang_counts: Counter[str] = Counter()
        self._locked_job_names: set[str] = set()
        self._stop = threading.Event()

    def run(self, start_job: Callable[[Path, Config], JobHandle], get_max_concurrency: Callable[[], int]) -> None:
        with stop_on_signals(self._stop) as signals:
            try:
                while (self._pending or self._running) and not signals:
                    while self._pending and len(self._running) < get_max_concurrency() and not signals:
                        self._launch_job(self._pending.popleft(), start_job)
                    self._poll_jobs()
            except Exception:
                self._stop_jobs()
                if not signals:  # a signal may have killed the forkserver while it started a job
                    raise
            else:
                self._stop_jobs()
            finally:  # after a second Ctrl-C, without waiting
                for process in self._running:
                    process.release()
        if signals:
            raise Interrupted("Stopped. The same command continues the study.", signals[0])

    def _launch_job(self, job: Job, start_job: Callable[[Path, Config], JobHandle]) -> None:
        result_file = StudyDir(self._lock.get_directory()).get_result_file(job.condition, job.seed)
        result_file.unlink(missing_ok=True)  # the result of a failed run that is being retried
        self._running[start_job(StudyDir(self._lock.path).get_run_dir(job.condition, job.seed), job.config)] = job

    def _poll_jobs(self) -> None:
        remaining_count = len(self._pending) + len(self._running)
        self._on_progress(
            self._total_count - remaining_count, self._total_count, [process.run.path for process in self._running]
        )
        time.sleep(0.1)
        for process in self._running if CHECKPOINT_REQUEST.take() else ():
            process.request_checkpoint()
        for process in [process for process in self._running if process.is_done()]:
            self._handle_job_exit(process, self._running.pop(process))

    def _stop_jobs(self) -> None:
        deadline = get_active_seconds() + CHECKPOINT_TIMEOUT_SECONDS
        for process in self._running:
            process.terminate()
        for process in self._running:
            while not (process.is_done() or process.has_stop_timed_out() or get_active_seconds() > deadline):
                time.sleep(0.02)

    def _handle_job_exit(self, process: JobHandle, job: Job) -> None:
        outcome, error, *_ = job_outcome = process.release()
        if outcome == "finished":
            self._record_result(job, None)
        elif self._stop.wait(0.5):  # the signal may have reached the run, or its environment, first
            return
        elif outcome == "failed":
            self._record_result(job, error)
        elif outcome == "machine failure":
            log.warning("%s: it stays pending, since the machine failed and not the run. %s", job.name, error)
        elif outcome == "locked":
            if job.name not in self._locked_job_names:
                self._locked_job_names.add(job.name)
                log.warning("%s: waiting for another process to unlock %s.", job.name, process.run.path)
            self._pending.appendleft(job)
        else:
            self._restart_job(job, job_outcome, get_latest_step(process.run.checkpoints))

    def _restart_job(self, job: Job, job_outcome: JobOutcome, step: int) -> None:
        _, cause, has_hung, exit_code = job_outcome
        self._crash_counts[job.name, step] += 1
        self._hang_counts[job.name] += has_hung
        if max(self._crash_counts[job.name, step], self._hang_counts[job.name]) < MAX_CRASHES:
            log.warning("%s: %s Going on from step %s.", job.name, cause, f"{step:,}")
            self._pending.appendleft(job)
        elif not has_hung and -exit_code in (*TERMINATION_SIGNALS, signal.SIGKILL):
            log.warning("%s: its process keeps being killed, perhaps for lack of memory. It stays pending.", job.name)
        else:
            self._record_result(job, cause)

    def _record_result(self, job: Job, error: str | None) -> None:
        run = RunDir(StudyDir(self._lock.path).get_run_dir(job.condition, job.seed))
        result = RunResult(
            status="failed" if error else "finished",
            error=error,
            config=job.config.to_tables(),
            summary=run.read_summary() or {},
            curves=extract_curves(run.read_metrics()),
        )
        try:
            StudyDir(self._lock.get_directory()).write_result(job.condition, job.seed, result)
        except OSError as write_error:
            log.warning("%s: it stays pending, since its result cannot be written: %s.", job.name, write_error.strerror)
            return
        if error:
            log.warning("%s: failed. %s", job.name, error)
        else:
            log.info("%s: %s", job.name, describe_outcome(result.summary) or "Finished.")
