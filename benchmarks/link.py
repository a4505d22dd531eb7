"""The traffic on the actors' link, and the throughput cost of latency.

`python benchmarks/link.py bytes` gives the bytes per step of the built-in tasks, from the learner's own counters.
`python benchmarks/link.py delay` puts two actors on another host, first without added latency, then with a delay of
50 ms in each direction. It needs root, iproute2, vde-switch and vde-wirefilter.
"""

import argparse
import signal
import subprocess
import sys

from rig import Network, collect_metrics, compute_increase, make_cluster, wait_until


def measure_wire_bytes():
    print("| Task | Frame and slots as pixels | Actor to learner | Learner to actor |\n| --- | --- | --- | --- |")
    for task, batches in (("memory", 4), ("mortar", 2), ("noisy", 1)):
        with make_cluster(task, run={"lag": 0}) as cluster:
            cluster.start_critic()
            cluster.start_learner()
            actor = cluster.start_actor("actor")
            cluster.wait_for_batches(batches)
            # Once the learner waits for the stopped actor, it has trained on every batch and requested one more.
            actor.send_signal(signal.SIGSTOP)
            wait_until(lambda: cluster.read_status()["waiting_for"])
            pixels = cluster.run.load_checkpoint().spaces.frame_bytes * (1 + cluster.run.read_config().slots)
            received = cluster.scrape_metric("received_bytes_total") / cluster.scrape_metric("step")
            sent = cluster.scrape_metric("sent_bytes_total") / (
                cluster.scrape_metric("step") + cluster.run.read_config().batch.size
            )
            print(f"| `{task}` | {pixels:,} | {received:,.0f} | {sent:,.0f} |", flush=True)


def measure_round_trip(network, port):
    """Return the TCP connection time in milliseconds."""
    connect = f"socket.create_connection(({network.addresses['home']!r}, {port})).close()"
    script = f"import socket, timeit; print(min(timeit.repeat(lambda: {connect}, number=1, repeat=3)))"
    return 1000 * float(subprocess.check_output([*network.get_command_prefix("away"), sys.executable, "-c", script]))


def measure_delay_cost():
    print("| Batch | Steps a second | With the delay | Its round trip |\n| --- | --- | --- | --- |")
    for steps, batches in ((32, 12), (256, 3)):
        with Network() as network, make_cluster(batch={"steps": steps}) as cluster:
            address = cluster.get_address("learner", network.add("home"))
            network.add("away")
            cluster.start_critic(prefix=network.get_command_prefix("home"))
            cluster.start_learner(host="0.0.0.0", prefix=network.get_command_prefix("home"))
            for name in "ab":
                cluster.start_actor(name, learner=address, prefix=network.get_command_prefix("away"))
            cluster.wait_for_actors("a", "b")
            baseline_lines = collect_metrics(cluster, batches)
            network.delay("away", 50)
            cluster.wait_for_batches(2)
            rates = [
                f"{compute_increase(lines, 'step') / compute_increase(lines, 'seconds'):,.0f}"
                for lines in (baseline_lines, collect_metrics(cluster, batches))
            ]
            size, round_trip_ms = (
                cluster.run.read_config().batch.size,
                measure_round_trip(network, cluster.ports["learner"]),
            )
            print(f"| {size:,} steps | {' | '.join(rates)} | {round_trip_ms:.0f} ms |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["bytes", "delay"])
    {"bytes": measure_wire_bytes, "delay": measure_delay_cost}[parser.parse_args().measure]()
