"""This machine's available CPUs and memory, and a run's memory requirement."""

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from ..common.config import Config
from ..common.config.methods import needs_frames
from ..common.errors import InputError, ResourceError
from ..envs.probe import ProbeResult

GIB = 2**30
MAX_BATCH_PIXEL_BYTES = 2 * GIB
BASE_BYTES = GIB  # a run's memory without its frames
# Peak copies of a batch's distinct frames over all processes, measured by benchmarks/batch_memory.py.
FRAME_COPIES, CRITIC_FRAME_COPIES = 4.5, 3
CGROUP_ROOT, PROC_CGROUP_FILE = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _iterate_cgroups(controller: str) -> Iterator[tuple[Path, bool]]:
    """Yield this process's cgroup directories and their ancestors, each with whether it is cgroup v2."""
    for line in PROC_CGROUP_FILE.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroup_directory = CGROUP_ROOT / controllers / group.lstrip("/")
            yield from ((directory, not controllers) for directory in (cgroup_directory, *cgroup_directory.parents))


def get_cpu_count() -> int:
    """Return the size of this process's CPU affinity set, capped by any cgroup CPU quota."""
    counts = [len(os.sched_getaffinity(0))]
    for directory, is_version_2 in _iterate_cgroups("cpu"):
        with suppress(OSError, ValueError):  # the cgroup does not exist, or has no limit
            names = ["cpu.max"] if is_version_2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            quota, period = (int(word) for name in names for word in (directory / name).read_text().split())
            counts += [math.ceil(quota / period)] * (quota > 0)
    return min(counts)


def has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def get_available_bytes() -> int:
    """Return the machine's available memory, capped by the cgroup limit of a container or scheduler job."""
    available_bytes = [psutil.virtual_memory().available]
    for directory, is_version_2 in _iterate_cgroups("memory"):
        limit_file, usage_key = ("memory.max", "anon") if is_version_2 else ("memory.limit_in_bytes", "total_rss")
        with suppress(OSError, ValueError):  # the cgroup does not exist, or has no limit
            stat = dict(row.split() for row in (directory / "memory.stat").read_text().splitlines())
            available_bytes.append(int((directory / limit_file).read_text()) - int(stat[usage_key]))
    return min(available_bytes)


def _count_max_frames(config: Config) -> int:
    """Return the maximum frame count of a batch: one per step, plus the initial slot contents."""
    return config.batch.size + config.batch.env_count * config.slots


def estimate_required_bytes(config: Config, probe_result: ProbeResult) -> float:
    copies = FRAME_COPIES + CRITIC_FRAME_COPIES * needs_frames(config.novelty.source)
    return BASE_BYTES + copies * _count_max_frames(config) * probe_result.spaces.frame_bytes * max(
        probe_result.image_share, 1 / 32
    )


def check_available_memory(config: Config, probe_result: ProbeResult) -> None:
    batch, required_bytes, available_bytes = (
        config.batch,
        estimate_required_bytes(config, probe_result),
        get_available_bytes(),
    )
    pixel_bytes, frame_memory_bytes = batch.size * probe_result.spaces.frame_bytes, required_bytes - BASE_BYTES
    # The fraction of this batch that would fit. A run with small frames is always attempted.
    batch_fraction = min(
        MAX_BATCH_PIXEL_BYTES / pixel_bytes, max(available_bytes - BASE_BYTES, GIB / 4) / frame_memory_bytes
    )
    if batch_fraction >= 1:
        return
    cause = (
        f"can take {pixel_bytes / GIB:.1f} GiB, and the limit is 2 GiB"
        if pixel_bytes > MAX_BATCH_PIXEL_BYTES
        else f"needs about {required_bytes / GIB:.1f} GiB of memory to learn from, "
        f"and {available_bytes / GIB:.1f} GiB are free"
    )
    env_count = max(int(batch.envs * batch_fraction), -(-config.ppo.minibatches // batch.segments))
    step_count = int(batch.steps * min(1, batch_fraction * batch.envs / env_count))
    settings = [f"batch.envs={env_count}"] * (env_count < batch.envs) + [f"batch.steps={step_count}"] * (
        step_count < batch.steps
    )
    suggestion = (
        f", or start a run with {' '.join(f'--set {setting}' for setting in settings)}" if step_count >= 3 else ""
    )
    raise (InputError if pixel_bytes > MAX_BATCH_PIXEL_BYTES else ResourceError)(
        f"A batch of {batch.size:,} frames of {probe_result.spaces.frame_bytes:,} bytes {cause}. "
        f"Make the frames smaller{suggestion}."
    )
