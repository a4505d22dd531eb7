"""The time and memory that one more instance of a task costs."""

from contextlib import closing, suppress
from typing import NamedTuple

import psutil

from ..common.clock import get_active_seconds
from ..common.config import Config
from ..common.randomness import IsolatedRngState
from .stepping.factory import make_pool


class InstanceCost(NamedTuple):
    seconds: float  # to create it and start its first episode
    resident_bytes: float  # including its subprocesses

    def exceeds(self, limit: "InstanceCost") -> bool:
        return self.seconds > limit.seconds or self.resident_bytes > limit.resident_bytes


_costs_by_task: dict[str, InstanceCost] = {}


def _get_resident_bytes() -> dict[int, int]:
    """Return the resident size of this process and its descendants, by process ID."""
    sizes = {}
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            sizes[process.pid] = process.memory_info().rss
    return sizes


def measure_instance_cost(config: Config, limit: InstanceCost) -> InstanceCost:
    """Call after an earlier instance has paid for imports and shared caches. A cost above `limit` is measured twice.

    A task is measured once per process, so that all conditions of a study get the same result.
    """
    if (key := config.task.model_dump_json(exclude={"stateful", "max_pixels"})) not in _costs_by_task:
        cost = _measure_once(config)
        _costs_by_task[key] = InstanceCost(*map(min, cost, _measure_once(config))) if cost.exceeds(limit) else cost
    return _costs_by_task[key]


def _measure_once(config: Config) -> InstanceCost:
    with IsolatedRngState(), closing(make_pool(config)) as pool:
        sizes_before, start_time = _get_resident_bytes(), get_active_seconds()
        pool.add_envs([0])
        seconds = get_active_seconds() - start_time
        return InstanceCost(
            seconds, sum(max(0, size - sizes_before.get(pid, 0)) for pid, size in _get_resident_bytes().items())
        )
