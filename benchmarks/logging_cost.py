"""What metrics and logging cost the learner: `python benchmarks/logging_cost.py [--task T] [--steps N]`.

Two runs' throughputs differ by more than this cost, so it is measured as CPU time within one run: a real learner, with
its critic and an actor, scraped as often as deploy/prometheus scrapes it. The cost is relative to the training loop's
CPU time, as if all of it blocked that loop, so it is an upper bound on the loss of throughput.
"""

import argparse
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from vsmm.common.store.run_writer import create_run
from vsmm.common.wire.keys import read_keys, write_keys
from vsmm.common.wire.sockets import get_socket_address, listen
from vsmm.launch.configure import configure, probe_and_resolve_config
from vsmm.learner.evaluator import Evaluator
from vsmm.learner.progress import Progress
from vsmm.learner.recorder import Recorder
from vsmm.learner.service import serve
from vsmm.learner.trainer import Trainer

SCRAPER = """
import contextlib, sys, time, urllib.request as web
while not time.sleep(5):
    with contextlib.suppress(OSError):
        web.build_opener(web.ProxyHandler({})).open(web.Request(sys.argv[1], None, {"Accept-Encoding": "gzip"})).read()
"""
METHODS = [
    (Trainer, "_run_training_loop", "loop"),
    (Evaluator, "evaluate", "evaluation"),
    (Recorder, "record", "metrics.jsonl and TensorBoard"),
    (Progress, "advance", "gathering readings"),
    (Trainer, "get_system_metrics", "gathering readings"),
]
THREADS = {"status": "status.json", "serve_forever": "scrapes", "process_request_thread": "scrapes"}


def measure_cpu_seconds(task, steps, directory):
    """CPU seconds by part, and the run's summary."""
    seconds = Counter()

    def wrap_with_timer(function, get_part):
        def wrapper(self, *arguments, **options):
            start = time.thread_time()
            try:
                return function(self, *arguments, **options)
            finally:
                seconds[get_part(self)] += time.thread_time() - start

        return wrapper

    def make_main_thread_classifier(part):
        return lambda _: part if threading.current_thread() is threading.main_thread() else None

    def classify_thread(thread):
        return next((part for name, part in THREADS.items() if name in thread.name), None)

    config, probe = probe_and_resolve_config(
        configure({"task": {"name": task}, "agent": {"method": "guided"}, "run": {"steps": steps, "actors": 1}})
    )
    key = directory / "key"
    actor_key, vsmm = write_keys(key), [sys.executable, "-P", "-m", "vsmm.cli"]
    with ExitStack() as stack:
        run = stack.enter_context(create_run(directory / "run", config))
        listener, metrics = stack.enter_context(listen()), stack.enter_context(listen())
        with listen() as placeholder:
            critic = get_socket_address(placeholder)
        for command in (
            [*vsmm, "critic", "--listen", critic, "--key-file", key],
            [*vsmm, "actor", "--learner", get_socket_address(listener), "--key-file", actor_key],
            [sys.executable, "-c", SCRAPER, get_socket_address(metrics).replace("tcp", "http") + "/metrics"],
        ):
            stack.callback(stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL)).kill)
        for owner, name, part in METHODS:
            stack.enter_context(
                patch.object(owner, name, wrap_with_timer(getattr(owner, name), make_main_thread_classifier(part)))
            )
        stack.enter_context(
            patch.object(threading.Thread, "run", wrap_with_timer(threading.Thread.run, classify_thread))
        )
        serve(run, probe.spaces, listener, critic, read_keys(key, service=True), threading.Event(), metrics)
        summary = run.read_summary()
    for thread in filter(classify_thread, threading.enumerate()):
        thread.join()
    del seconds[None]
    return seconds, summary


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="memory")
    parser.add_argument("--steps", type=int, default=500_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        seconds, summary = measure_cpu_seconds(arguments.task, arguments.steps, Path(directory))
    evaluation = seconds.pop("evaluation")
    loop = seconds.pop("loop") - evaluation
    print(f"{summary['steps']:,} steps at {summary['steps_per_second']:,.0f} a second; the loop took {loop:.1f} CPU s.")
    for part, part_seconds in [
        *sorted(seconds.items()),
        ("together", seconds.total()),
        ("evaluation, apart", evaluation),
    ]:
        print(f"{part:<32}{part_seconds:7.3f} s{part_seconds / loop:8.2%}")


if __name__ == "__main__":
    main()
