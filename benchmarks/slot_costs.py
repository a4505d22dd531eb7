"""Measures `recall`'s steps per processor second by capacity, in one process and once the slots are full.

It uses only the public API, so it also measures an earlier commit that is on PYTHONPATH. Arguments: capacities.
"""

import sys
import tempfile
import time

from vsmm.launch import Placement, train

TIMED_STEPS = 16_384
# By name: the task, and its episodes' length.
TASKS = {
    "RepeatFirstHard": ({"name": "popgym-RepeatFirstHard-v0"}, 831),
    "RepeatFirstEasy": ({"name": "popgym-RepeatFirstEasy-v0"}, 51),
    "distractor, length 3,000": ({"name": "distractor", "options": {"length": 3000}}, 3000),
}


def measure_rate(task, episode_length, capacity):
    warmup_steps, times = 64 * (min(capacity, episode_length) + 64), {}
    config = {
        "task": task,
        "agent": {"capacity": capacity},
        "batch": {"stagger": False},
        "run": {"steps": warmup_steps + TIMED_STEPS, "threads": 1, "device": "cpu"},
        "eval": {"every": 0},
    }

    def record_time(metrics):
        if metrics["step"] >= warmup_steps:
            times[metrics["step"]] = time.process_time()

    with tempfile.TemporaryDirectory() as directory:
        train(config, run_dir=f"{directory}/run", placement=Placement(serial=True), callback=record_time)
    return (max(times) - min(times)) / (times[max(times)] - times[min(times)])


if __name__ == "__main__":
    for capacity in map(int, sys.argv[1:] or (32, 128, 1280)):
        for name, (task, episode_length) in TASKS.items():
            if name != "RepeatFirstHard" or capacity <= 128:
                print(f"{name}, {capacity} slots: {measure_rate(task, episode_length, capacity):,.0f}", flush=True)
