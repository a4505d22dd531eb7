"""Running a study with one process per run, on this machine or on a Ray cluster."""

import os
import re
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from ...common.errors import InputError
from ...common.store.locks import LOCK, DirectoryLock
from ...common.store.results import StudyDir
from ..ray.cluster import connect_to_ray
from ..resources import get_available_bytes, get_cpu_count
from .file import Study, read_study
from .job import JobProcess
from .ray_job import RayJob
from .scheduler import Job, ProgressCallback, Scheduler


def run_study(
    path: str | Path,
    out: str | Path,
    jobs: int | None = None,
    retry_failed: bool = False,
    on_progress: ProgressCallback = lambda done, total, running: None,
    shard: str | None = None,
    ray: str | None = None,
) -> int:
    """Execute the runs that have no result in `out` yet. Returns the number of unfinished runs.

    `on_progress` is called periodically with the completed count, the total count and the active directories.
    `shard`, as "I/N", restricts the runs and counts to every N-th run. `ray` is the address of a cluster.
    """
    shard_index, shard_count = _parse_shard(shard or "0/1")
    with ExitStack() as stack:
        cluster = None if ray is None else stack.enter_context(connect_to_ray(ray))
        study, directory = read_study(Path(path), out), StudyDir(out)
        _create_study_directory(directory)
        all_jobs = [Job(c, seed, study.configs[c.name, seed]) for c in study.plan.conditions for seed in c.seeds]
        # Ordered by seed, so that an interrupted study has results for every condition.
        shard_jobs = sorted(all_jobs[shard_index::shard_count], key=lambda job: job.condition.seeds.index(job.seed))
        lock = stack.enter_context(closing(DirectoryLock(directory.path, shared=shard_count > 1)))
        pending_jobs = [job for job in shard_jobs if _is_pending(directory, job, retry_failed)]
        StudyDir(lock.get_directory()).write_plan(study.plan)
        scheduler = Scheduler(lock, pending_jobs, len(shard_jobs), on_progress)
        if cluster:
            start_job = partial(RayJob, cluster, 1 / study.max_jobs)
            scheduler.run(start_job, lambda: jobs or 1 + int(cluster.cluster_resources().get("CPU", 0)))
        else:
            max_concurrency = min(jobs or _estimate_max_concurrency(study), study.max_jobs)
            scheduler.run(JobProcess, lambda: max_concurrency)
        results = [StudyDir(lock.path).read_result(job.condition, job.seed) for job in shard_jobs]
    return sum(result is None or result.status == "failed" for result in results)


def _parse_shard(text: str) -> tuple[int, int]:
    """Return (index, count). Shard N equals shard 0, so that a job array may be 0-based or 1-based."""
    match = re.fullmatch("([0-9]{1,9})/([1-9][0-9]{0,8})", text)
    if not match or int(match[1]) > int(match[2]):
        raise InputError(f"--shard {text!r}: write I/N for the I-th of N jobs, such as 3/8.")
    return int(match[1]) % int(match[2]), int(match[2])


def _create_study_directory(directory: StudyDir) -> None:
    """Tolerates the plan's temporary file, which another shard may be writing concurrently."""
    try:
        directory.path.mkdir(parents=True, exist_ok=True)
        plan_name, names = directory.plan_file.name, set(os.listdir(directory.path)) - {LOCK, "lost+found"}
        if any(not name.startswith(f".{plan_name}") for name in names) and not directory.plan_file.exists():
            raise InputError(f"{directory.path} contains files that are not a study's. Choose another --out.")
    except OSError as error:
        raise InputError(f"Cannot write to {directory.path}: {error.strerror}. Choose another --out.") from None


def _estimate_max_concurrency(study: Study) -> int:
    thread_count = max(config.run.threads or 1 for config in study.configs.values())
    return max(1, min(get_cpu_count() // thread_count, int(get_available_bytes() / study.bytes_per_run)))


def _is_pending(directory: StudyDir, job: Job, retry_failed: bool) -> bool:
    recorded_config = directory.read_config(job.condition, job.seed)
    if recorded_config and not recorded_config.equals_ignoring_hardware(job.config):
        raise InputError(
            f"{directory.path} holds {job.condition.label!r}, seed {job.seed}, with other settings than the study has "
            "now. Choose another --out, or remove that condition's files from results/ and runs/."
        )
    result = directory.read_result(job.condition, job.seed)
    return result is None or (retry_failed and result.status == "failed")
