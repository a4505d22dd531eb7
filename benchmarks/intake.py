"""One learner's ingestion throughput from 256 simulated actors: `python benchmarks/intake.py`.

A simulated actor has its own encrypted connection, sends "ready" and receives weights like a real one, and answers each
rollout request immediately with a real segment of `memory`. All of them share one process, which occupies one core.
First only the learner's ingestion runs: it sends weights, and decrypts, decodes, validates and merges the segments.
Then a full `vsmm learner` trains on them.
"""

import multiprocessing
import resource
import threading
import time
from contextlib import ExitStack, closing

import numpy as np
import torch
from rig import collect_metrics, collect_segment, compute_increase, connect_fake_actor, make_cluster, wait_until

from vsmm.actor.collector import Collector
from vsmm.agent.policy import Policy
from vsmm.common.compute.tensors import get_module_arrays
from vsmm.common.wire.messages import Heartbeat, RolloutRequest, RunAttempt, Setup
from vsmm.common.wire.sockets import listen
from vsmm.envs.probe import probe_task
from vsmm.launch.configure import configure
from vsmm.learner.actor_server import ActorServer

ACTORS, SECONDS = 256, 5
# With the default 16 environments, 256 segments would exceed the limit on a batch's pixels.
BATCH = {"segments": ACTORS, "envs": 8, "steps": 32}


def simulate_actors(address, keys):
    with ExitStack() as stack:
        actors = [
            stack.enter_context(connect_fake_actor(address, keys, f"actor-{index:03d}")) for index in range(ACTORS)
        ]
        heartbeats, segments, next_heartbeat_time = {actor: actor.make_heartbeat() for actor in actors}, {}, 0
        while True:
            if is_due := time.monotonic() > next_heartbeat_time:
                next_heartbeat_time = time.monotonic() + 0.25
            for actor in actors:
                while message := actor.client.receive(0):
                    if isinstance(message, RolloutRequest):
                        if (envs := len(message.seeds)) not in segments:
                            segments[envs] = collect_segment(message)
                        actor.client.send(actor.make_response(message, segments[envs]))
                        heartbeats[actor] = Heartbeat(
                            actor.sender, False, message.setup.attempt, message.number, message.version
                        )
                if is_due:
                    actor.client.send(heartbeats[actor])
            time.sleep(0.005)


def measure_actor_rate(request):
    torch.set_num_threads(1)
    with closing(Collector(request.setup)) as collector:
        collector.collect(request)
        start_time = time.process_time()
        return sum(collector.collect(request).rewards.size for _ in range(20)) / (time.process_time() - start_time)


def measure_ingestion(cluster):
    config = configure(cluster.config)
    spaces = probe_task(config).spaces
    policy, stop = Policy(config, spaces), threading.Event()
    weights = get_module_arrays(policy)
    with (
        listen(cluster.get_address("learner")) as listener,
        closing(ActorServer(listener, cluster.keys, config, policy.get_segment_layout(), stop)) as actor_server,
    ):
        actor_server.begin_attempt(setup := Setup(RunAttempt("intake", 0), config.model_dump_json(), spaces))
        wait_until(lambda: actor_server.get_metrics()["live_actors"] == ACTORS)
        actor_server.request_batch(0, weights)
        actor_server.take_batch()
        batches, before, start_time, cpu = 0, actor_server.get_metrics(), time.monotonic(), time.process_time()
        while time.monotonic() - start_time < SECONDS:
            actor_server.request_batch(batches := batches + 1, weights)
            actor_server.take_batch().merge()
        steps, seconds, cpu = batches * config.batch.size, time.monotonic() - start_time, time.process_time() - cpu
        after = actor_server.get_metrics()
    rate = measure_actor_rate(RolloutRequest(setup, 0, 0, np.arange(config.batch.envs), None))
    print(f"One real actor collects {rate:,.0f} steps a second of its processor time")
    print(f"Intake alone, from {after['live_actors']} actors: {steps / seconds:,.0f} steps a second")
    print(f"  {steps / cpu:,.0f} steps a second of the learner's processor time")
    for key in ("received_bytes", "sent_bytes"):
        print(f"  {key}: {(after[key] - before[key]) / steps:,.0f} a step")
    print(f"  segments dropped: {after['dropped_segments']}, messages refused: {after['refused_messages']}", flush=True)


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with make_cluster(batch=BATCH) as cluster:
        arguments = (cluster.get_address("learner"), cluster.keys.get_actor_keys())
        multiprocessing.get_context("spawn").Process(target=simulate_actors, args=arguments, daemon=True).start()
        measure_ingestion(cluster)
        cluster.start_critic()
        cluster.start_learner()
        wait_until(lambda: list(cluster.read_actor_states().values()) == ["working"] * ACTORS)
        cluster.wait_for_batches(1)
        lines = collect_metrics(cluster, 5)
        rate = compute_increase(lines, "step") / compute_increase(lines, "seconds")
        print(f"With PPO, from {lines[-1]['live_actors']} actors: {rate:,.0f} steps a second")


if __name__ == "__main__":
    main()
