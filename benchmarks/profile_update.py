"""Profiles one update by torch operator. The arguments are a key of speed.py's `WORKLOADS`, and optionally `recall`."""

import sys

import torch
from speed import WORKLOADS, configure_workload, prepare_learner

workload = WORKLOADS[sys.argv[1]]
config = configure_workload(workload, [] if sys.argv[2:] == ["recall"] else workload.layers)
_, learn = prepare_learner(config, torch.device("cpu"))
with torch.profiler.profile() as profile:
    for _ in range(3):
        learn()
times = {event.key: event.self_cpu_time_total for event in profile.key_averages()}
for name in sorted(times, key=times.get, reverse=True)[:8]:
    print(f"{times[name] / sum(times.values()):6.1%}  {name}")
