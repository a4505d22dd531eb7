"""Wall time per batch with 1 to 16 actors on an environment that sleeps: `python benchmarks/scaling.py`.

A batch is one step of the default 64 environments of `distractor`, and a step sleeps for 75 ms. The actors are forked
from this process, so that torch is loaded once; each is the service that `vsmm actor` runs.
"""

import multiprocessing
import statistics
import threading
from itertools import pairwise

import psutil
from rig import collect_metrics, compute_increase, make_cluster, wait_until

from vsmm.actor.service import ActorService
from vsmm.envs.tasks import make_env

SLEEP, BATCH = 0.075, {"segments": 4, "envs": 16, "steps": 1}


def run_actor(cluster, name):
    ActorService(cluster.get_address("learner"), cluster.keys.get_actor_keys(), name).serve(threading.Event())


def get_cpu_seconds():
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def main():
    with make_cluster("distractor", SLEEP, batch=BATCH, ppo={"minibatches": 2, "epochs": 2}) as cluster:
        cluster.start_critic()
        cluster.start_learner()
        # Load the environment's imports too before forking.
        make_env("faults.fault_injection:FaultInjection-v0", {"task": "distractor"}).close()
        names, single_actor_seconds = [], None
        print("| Actors | Seconds a batch | Speed-up | Processor seconds a batch |\n| --- | --- | --- | --- |")
        for actor_count in (1, 2, 4, 8, 16):
            while len(names) < actor_count:
                names.append(f"actor-{len(names):02d}")
                multiprocessing.get_context("fork").Process(
                    target=run_actor, args=(cluster, names[-1]), daemon=True
                ).start()
            wait_until(lambda: [cluster.read_actor_states().get(name) for name in names] == ["working"] * len(names))
            cluster.wait_for_batches(1)  # warm-up, in which the new actors create their environments
            before = get_cpu_seconds()
            lines = collect_metrics(cluster, batches := 1 + actor_count // 2)
            cpu_seconds = (get_cpu_seconds() - before) / batches
            seconds = statistics.median(compute_increase(pair, "seconds") for pair in pairwise(lines))
            single_actor_seconds = single_actor_seconds or seconds
            print(
                f"| {actor_count} | {seconds:.3f} | {single_actor_seconds / seconds:.1f} | {cpu_seconds:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
