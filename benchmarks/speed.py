"""Compares vsmm with Stable-Baselines3, sb3-contrib, Sample Factory and PufferLib, in alternating runs.

All get the same task with vsmm's cached frames, the same network, batch and epochs, and all of the machine's cores.
The default method, `recall`, which no peer has, is timed beside each workload.
Run it on an idle machine. It installs the last two in venvs of their own.
"""

import argparse
import statistics
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from measure import Measurement, describe_hardware, measure_vsmm, monitor_command
from peers.install import install_peer

from vsmm.common.compute.precision import resolve_precision
from vsmm.common.compute.tensors import get_module_arrays
from vsmm.common.wire.messages import RunAttempt, Setup
from vsmm.envs.probe import probe_task
from vsmm.envs.tasks import make_env
from vsmm.envs.vector_tasks import make_vector_env
from vsmm.launch.configure import configure, resolve_config
from vsmm.launch.resources import get_cpu_count
from vsmm.launch.serial import SerialActors
from vsmm.learner.ppo import Ppo

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent

PEER_TIMEOUT_SECONDS = 60
RECIPES = BENCHMARK_DIRECTORY.parent / "recipes"
GUIDED = {"agent": {"method": "guided"}}
# The peers have no readers, clock, pooled encoder or inverse loss, so they are disabled. costs.py enables them.
PLAIN_MORTAR = {"agent": {"encoder": "plain", "readers": 0, "clock": 0, "hidden": 256}, "ppo": {"inverse": 0}}
NOISY = {"agent": {"capacity": 3}, "novelty": {"source": "exact"}}
LSTM = [RECIPES / "thesis-lstm.toml", {"ppo": {"minibatches": 2, "learning_rate": 2e-3}}]
PONG = {"name": "ALE/Pong-v5", "options": {"frameskip": 1}, "wrappers": ["AtariPreprocessing"]}
BATCHED_PONG = {"name": "envpool:Pong-v5", "options": {"stack_num": 1}}

# Each peer's script and its variants. The first is the fastest that --tune has found.
PEERS = {
    "Stable-Baselines3": ("stable_baselines.py", [(get_cpu_count(), 96), (get_cpu_count(), 0), (1, 48)]),
    "Sample Factory": ("samplefactory.py", [("serial", 96), ("serial", 0), ("async", 48)]),
}
SLOW_TASK_PEERS = PEERS | {"Sample Factory, two workers": ("samplefactory.py", [("async", 96, 2)])}
VECTOR_TASK_PEERS = {
    "Stable-Baselines3": ("stable_baselines.py", [(get_cpu_count(), 0), (1, 0)]),
    "Sample Factory": ("samplefactory.py", [("async", 0), ("serial", 0)]),
    "PufferLib": ("puffer.py", [(get_cpu_count(), 0), (1, 0), (1, 2)]),
}


class Workload(NamedTuple):
    task: dict
    layers: list  # the other settings of the method that the peers match
    steps: int  # over which vsmm is timed
    peers: dict = PEERS
    batches: int = 2  # over which a peer is timed


WORKLOADS = {
    "memory": Workload({}, [GUIDED], 200_000),
    "mortar": Workload({}, [RECIPES / "guided-mortar.toml", PLAIN_MORTAR], 120_000),
    "lstm": Workload({}, LSTM, 200_000),
    "noisy": Workload({"name": "noisy"}, [GUIDED, NOISY], 30_000),
    "spotlights": Workload({"name": "SearingSpotlights-v0"}, LSTM, 30_000, SLOW_TASK_PEERS),
    "pong": Workload(PONG, LSTM, 30_000, SLOW_TASK_PEERS),
    "batched-pong": Workload(BATCHED_PONG, LSTM, 30_000, SLOW_TASK_PEERS),
    "popgym": Workload({"name": "popgym-RepeatPreviousMedium-v0"}, LSTM, 200_000, VECTOR_TASK_PEERS, 40),
    "batched-vectors": Workload({"name": "envpool:CartPole-v1"}, LSTM, 200_000, VECTOR_TASK_PEERS, 40),
}


def configure_workload(workload, layers, device="cpu"):
    """Every trainer gets the same number of environments, whatever they cost."""
    common = {"run": {"steps": workload.steps, "device": device}, "eval": {"every": 0}, "task": workload.task}
    return resolve_config(configure({"batch": {"envs": 16}}, *layers, common))


def measure_peer(script, variant, config, batches):
    """Time a peer by its gradient steps over whole batches, starting at the first batch's second gradient step."""
    gradient_steps = batches * config.ppo.epochs * config.ppo.minibatches
    with tempfile.TemporaryDirectory() as directory:
        (timestamp_file := Path(directory, "clock")).touch()
        environment = {"PEER_CONFIG": config.model_dump_json(), "PEER_CLOCK": str(timestamp_file), "TMPDIR": directory}
        command = [install_peer(script), BENCHMARK_DIRECTORY / "peers" / script, *map(str, variant)]

        def is_done():
            if time.time() - timestamp_file.stat().st_mtime > PEER_TIMEOUT_SECONDS:  # as when a worker has crashed
                raise RuntimeError(f"{command} makes no progress:\n{Path(directory, 'log.txt').read_text()[-6000:]}")
            return timestamp_file.read_text().count("\n") > 1 + gradient_steps

        peak = monitor_command(command, directory, is_done, environment)
        times = [float(line) for line in timestamp_file.read_text().split()]
    return Measurement(batches * config.batch.size / (times[1 + gradient_steps] - times[1]), peak)


def measure_rate(function, steps, seconds=2):
    started, calls = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        function()
        calls += 1
    return calls * steps / (time.perf_counter() - started)


def prepare_learner(config, device):
    """Two functions, both warmed up: one collects a batch, and one learns from a fixed batch."""
    config = config.apply_overrides({"run": {"precision": resolve_precision(config.run.precision, device)}})
    spaces = probe_task(config).spaces
    actors, ppo = SerialActors(config, threading.Event()), Ppo(config, spaces, device)
    torch.set_num_threads(ppo.torch_threads)
    actors.begin_attempt(Setup(RunAttempt("alone", 0), config.model_dump_json(), spaces))

    def collect():
        actors.request_batch(0, get_module_arrays(ppo.policy))
        return actors.take_batch().merge()

    def learn():
        ppo.update(ppo.compute_pre_update_outputs(batch, digests), 1 - batch.visits / config.batch.size, 0)

    batch, digests = [collect(), collect()][1]
    learn()
    return collect, learn


def measure_env_rate(config):
    """Steps per second under random actions: of one environment on one core, or of a whole `VectorEnv` on all."""
    task, env_count = config.task, config.batch.env_count if config.task.vector else 1
    env = (
        make_vector_env(task.name, env_count, task.options, task.wrappers)
        if task.vector
        else make_env(task.name, task.options, task.wrappers)
    )
    env.reset(seed=0)
    actions = [action.item() if np.ndim(action := env.action_space.sample()) == 0 else action for _ in range(200)]

    def play():
        for action in actions:
            results = env.step(action)
            if not task.vector and any(results[2:4]):
                env.reset()

    with closing(env):
        return measure_rate(play, len(actions) * env_count)


def compare_trainers(name, configs, peers, batches, rounds):
    """`configs` has vsmm's configurations by label. The peers get the first."""
    runs, peer_config = {trainer: [] for trainer in (*configs, *peers)}, next(iter(configs.values()))
    for _ in range(rounds):
        for label, config in configs.items():
            runs[label].append(measure_vsmm(config))
        for peer, (script, variants) in peers.items():
            runs[peer].append(measure_peer(script, variants[0], peer_config, batches))
    medians = {trainer: statistics.median(run.steps_per_second for run in runs[trainer]) for trainer in runs}
    for trainer, measurements in runs.items():
        rates_text = ", ".join(f"{run.steps_per_second:,.0f}" for run in measurements)
        peak = max(run.peak_bytes for run in measurements) / 1e9
        print(f"{name}: {trainer}: {medians[trainer]:,.0f} steps/s ({rates_text}), peak {peak:.2f} GB")
    for label in configs if peers else ():
        print(f"{name}: {label}: " + ", ".join(f"{medians[label] / medians[peer]:.1f}× {peer}" for peer in peers))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", default=list(WORKLOADS), help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tune", action="store_true", help="try each peer's variants instead")
    parser.add_argument("--alone", action="store_true", help="time vsmm without the peers")
    arguments = parser.parse_args()
    print(describe_hardware())
    for name in arguments.work:
        workload = WORKLOADS[name]
        config = configure_workload(workload, workload.layers)
        if arguments.tune:
            for peer, (script, variants) in workload.peers.items():
                for variant in variants:
                    rate = measure_peer(script, variant, config, workload.batches).steps_per_second
                    print(f"{name}: {peer} {variant}: {rate:,.0f} steps/s", flush=True)
            continue
        default_workload = workload._replace(task=config.task.model_dump(), steps=workload.steps // 2)
        configs = {config.agent.method: config, "recall": configure_workload(default_workload, [])}
        compare_trainers(name, configs, {} if arguments.alone else workload.peers, workload.batches, arguments.rounds)
        actor_rate, learner_rate = (
            measure_rate(part, config.batch.size) for part in prepare_learner(config, torch.device("cpu"))
        )
        print(
            f"{name}: alone: environment {measure_env_rate(config):,.0f}, actor {actor_rate:,.0f}, "
            f"learner {learner_rate:,.0f} steps/s",
            flush=True,
        )


if __name__ == "__main__":
    main()
