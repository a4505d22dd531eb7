"""A run that has a random process killed every minute, beside an undisturbed one: `python benchmarks/chaos.py`.

Both train `recall` on `memory` with the default settings, as a learner, a critic, Redis and two actors. Each step
sleeps, so that neither run takes processor time from the other. A killed process is started again after a second, and
Redis restarts empty.
"""

import argparse
import json
import random
import statistics
import time
from collections import Counter, defaultdict

import psutil
from rig import ENVIRONMENT, make_cluster, run_command

ACTORS = ("actor-0", "actor-1")
SAMPLE_SECONDS = 5


def start_services(cluster):
    cluster.start_redis()
    cluster.start_critic()
    cluster.start_learner()
    for name in ACTORS:
        cluster.start_actor(name)


def sample_memory(cluster, sizes, progress):
    for name, process in cluster.processes.items():
        assert process.poll() is None, f"{name} exited unexpectedly:\n{cluster.read_log(name)}"
        sizes[name].append((progress, psutil.Process(process.pid).memory_info().rss / 2**20))


def print_report(title, cluster, sizes):
    lines = cluster.run.read_metrics()
    assert [line["batch"] for line in lines] == list(range(1, len(lines) + 1))
    checkpoint = cluster.run.load_checkpoint()
    evaluation = json.loads(
        run_command("eval", cluster.run.path, "--json", "--option", "sleep=0", env=ENVIRONMENT).stdout
    )
    print(f"\n{title}: {lines[-1]['step']:,} steps")
    print(f"  success: {lines[-1]['success_rate']:.3f} in training, {evaluation['success_rate']:.3f} in evaluation")
    print(
        f"  last checkpoint: step {checkpoint.step:,}, with {int(checkpoint.arrays['critic/total']):,} visits counted"
    )
    print(f"  starts from a checkpoint: {cluster.read_log('learner').count('Continuing from step')}")
    for name, samples in sizes.items():
        early, late = ([size for progress, size in samples if low <= progress < low + 1 / 6] for low in (1 / 6, 5 / 6))
        print(
            f"  {name}: {statistics.median(early):.0f} MiB in the second sixth, {statistics.median(late):.0f} in the "
            f"last, at most {max(size for _, size in samples):.0f}"
        )
    return lines[-1]["step"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--every", type=float, default=60, help="seconds between kills")
    parser.add_argument("--seed", type=int, default=0, help="chooses the victims and the moments")
    arguments = parser.parse_args()
    rng, seconds = random.Random(arguments.seed), 60 * arguments.minutes
    kill_times = [
        arguments.every * (number + rng.uniform(0.1, 0.9)) for number in range(int(seconds / arguments.every))
    ]

    settings = {"sleep": 0.002, "agent": {"method": "recall"}}
    with make_cluster(**settings) as disturbed, make_cluster(**settings) as undisturbed:
        runs = {"Disturbed": (disturbed, defaultdict(list)), "Undisturbed": (undisturbed, defaultdict(list))}
        for cluster, _ in runs.values():
            start_services(cluster)
        for cluster, _ in runs.values():
            cluster.wait_for_batches(1)
        start_time, kills = time.monotonic(), Counter()
        while (now := time.monotonic() - start_time) < seconds:
            for cluster, sizes in runs.values():
                sample_memory(cluster, sizes, now / seconds)
            time.sleep(max(0, min([now + SAMPLE_SECONDS, seconds, *kill_times[:1]]) - now))
            if kill_times and time.monotonic() - start_time >= kill_times[0]:
                target = rng.choice(sorted(disturbed.processes))
                print(
                    f"{kill_times.pop(0):6.0f} s, batch {len(disturbed.run.read_metrics())}: killing {target}",
                    flush=True,
                )
                kills[target] += 1
                disturbed.kill(target)
                time.sleep(1)
                disturbed.start(target)
        for cluster, _ in runs.values():
            cluster.processes["learner"].terminate()
        for cluster, _ in runs.values():
            cluster.wait_for_exit("learner")
        print(f"\nKilled: {dict(sorted(kills.items()))}")
        disturbed_steps, undisturbed_steps = (print_report(title, *run) for title, run in runs.items())
        print(f"\nThe disturbed run gained {disturbed_steps / undisturbed_steps:.0%} of the undisturbed run's steps.")


if __name__ == "__main__":
    main()
