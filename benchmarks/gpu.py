"""The CUDA tests for every memory, then the learner alone on the CPU and on a GPU, then whole runs.

`peers` compares with Sample Factory on the GPU. `solve` times a default run to a return of 0.9, also with --device cpu.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from measure import describe_hardware, measure_vsmm
from speed import LSTM, compare_trainers, measure_rate, prepare_learner

from vsmm.common.compute.devices import choose_device, get_device_name
from vsmm.launch import train
from vsmm.launch.configure import configure, resolve_config
from vsmm.launch.resources import get_cpu_count

TESTS = Path(__file__).resolve().parents[1] / "tests/core/test_devices.py"
NOISY = {"task": {"name": "noisy"}}
WORKLOADS = {
    "recall on memory": {"agent": {"method": "recall"}},
    "guided on memory": {"agent": {"method": "guided"}},
    "lstm on memory": {"agent": {"method": "lstm"}},
    "transformer on memory": {"agent": {"method": "transformer"}},
    "recall on noisy": NOISY | {"agent": {"method": "recall"}},
    "lstm on noisy": NOISY | {"agent": {"method": "lstm"}},
}
# Full runs: the workload, its segment count if every spare core runs an actor, and the step count.
RUNS = [
    ("recall on memory", None, 200_000),
    ("recall on memory", 56, 600_000),
    ("guided on memory", None, 400_000),
    ("guided on memory", 56, 1_500_000),
    ("recall on noisy", 14, 120_000),
    ("lstm on noisy", 14, 200_000),
]


def measure_learner_rate(config, device):
    learn = prepare_learner(config, device)[1]
    for _ in range(3 * (device.type == "cuda")):  # warm-up, which captures the CUDA graphs
        learn()
    return measure_rate(learn, config.batch.size, seconds=1)


def measure_time_to_solve(device):
    def is_solved(metrics):
        nonlocal last_metrics
        last_metrics = metrics
        return (metrics["mean_return"] or 0) >= 0.9

    last_metrics, start_time = {}, time.monotonic()
    with tempfile.TemporaryDirectory() as directory:
        settings = {"task": {"name": "MortarMayhem-Grid-v0"}, "run": {"device": device, "steps": 5_000_000}}
        train(settings, Path(directory, "run"), callback=is_solved)
    print(
        f"MortarMayhem-Grid-v0: a return of {last_metrics['mean_return']:.2f} after {last_metrics['step']:,} steps "
        f"and {time.monotonic() - start_time:,.0f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["tests", "learner", "runs", "peers"], help="those, or solve")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    device, cpu = choose_device(arguments.device), torch.device("cpu")
    print(describe_hardware(), get_device_name(device), f"torch {torch.__version__}", sep=", ", flush=True)
    if "tests" in arguments.parts:
        subprocess.run([sys.executable, "-m", "pytest", "-q", f"-n{max(1, get_cpu_count() // 2)}", TESTS], check=True)
    common_settings = {"run": {"device": arguments.device}, "eval": {"every": 0}}
    for name in WORKLOADS if "learner" in arguments.parts else ():
        config = resolve_config(configure(WORKLOADS[name], common_settings))
        print(
            f"{name}, the learner alone: CPU {measure_learner_rate(config, cpu):,.0f}, "
            f"GPU {measure_learner_rate(config, device):,.0f} steps/s",
            flush=True,
        )
    for name, segments, steps in RUNS if "runs" in arguments.parts else ():
        parallel_settings = (
            {"batch": {"segments": segments}, "run": {"actors": max(1, get_cpu_count() - 2)}} if segments else {}
        )
        config = resolve_config(
            configure(WORKLOADS[name], common_settings, parallel_settings, {"run": {"steps": steps}})
        )
        rate = measure_vsmm(config).steps_per_second
        print(f"{name}, {config.run.actors} actors, batches of {config.batch.size:,}: {rate:,.0f} steps/s", flush=True)
    worker_count = max(1, get_cpu_count() - 2)
    for task in ("noisy", "SearingSpotlights-v0") if "peers" in arguments.parts else ():
        batch = {"segments": worker_count, "envs": 16}
        wide_settings = {"task": {"name": task}, "batch": batch, "run": {"actors": worker_count, "steps": 200_000}}
        config = resolve_config(configure(*LSTM, common_settings, wide_settings))
        peers = {"Sample Factory": ("samplefactory.py", [("async", 0, worker_count)])}
        compare_trainers(task, {"lstm": config}, peers, batches=10, rounds=1)
    if "solve" in arguments.parts:
        measure_time_to_solve(arguments.device)


if __name__ == "__main__":
    main()
