"""A run as the separate `vsmm` commands that a user would start, each with its own log."""

import os
import subprocess
import urllib.request
from contextlib import suppress

from faults import fault_injection
from support import (
    ROOT,
    TIMEOUT_SECONDS,
    VSMM,
    find_executable,
    find_free_port,
    is_port_open,
    wait_until,
    write_small_config,
)

from vsmm.common.store.run_dir import RunDir
from vsmm.common.wire.keys import read_keys, write_keys

# With the tests directory on the path, for the task in fault_injection.py.
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests")])),
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
INACTIVE_STATES = ("lost", "left")


def make_fault_config(directory, sleep=2e-4, **sections):
    """Write a config for an unbounded run of the small task, with `sleep` seconds per step to limit CPU use."""
    (fault_directory := directory / "faults").mkdir(exist_ok=True)
    options = {"task": "distractor", "length": 2, "rate": 0.0, "sleep": sleep, "directory": str(fault_directory)}
    run = {"steps": 10**9, "checkpoint_seconds": 0.5, "patience_seconds": 2} | sections.pop("run", {})
    return write_small_config(directory, task={"name": fault_injection.NAME, "options": options}, run=run, **sections)


class Cluster:
    def __init__(self, directory, config, run_dir=None):
        self.directory, self.config, self.run = directory, config, RunDir(run_dir or directory / "run")
        self.key_file = directory / "key"
        self.actor_key_file = write_keys(self.key_file)
        self.keys = read_keys(self.key_file, service=True)
        self.ports = {}
        for name in ("learner", "critic", "redis", "learner-metrics", "critic-metrics"):
            self.ports[name] = wait_until(lambda: (port := find_free_port()) not in self.ports.values() and port)
        self.processes, self._commands = {}, {}

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for name in self.processes:
            self.kill(name)

    def get_address(self, service, host="127.0.0.1"):
        return f"tcp://{host}:{self.ports[service]}"

    def start(self, name, *command):
        """Start the process `name`. If `command` is empty, reuse its previous command."""
        command = self._commands[name] = command or self._commands[name]
        with (self.directory / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=ENVIRONMENT
            )
        return self.processes[name]

    def _start_service(self, service, flags, host, prefix):
        base_flags = ["--listen", self.get_address(service, host), "--metrics-port", self.ports[f"{service}-metrics"]]
        return self.start(service, *prefix, *VSMM, service, *base_flags, "--key-file", self.key_file, *flags)

    def start_learner(self, *flags, host="127.0.0.1", prefix=()):
        base_flags = [self.config, "--critic", self.get_address("critic"), "--run-dir", self.run.path]
        return self._start_service("learner", [*base_flags, *flags], host, prefix)

    def start_critic(self, *flags, prefix=()):
        redis = ["--redis", f"redis://127.0.0.1:{self.ports['redis']}"] if "redis" in self.processes else []
        return self._start_service("critic", [*redis, *flags], "127.0.0.1", prefix)

    def start_actor(self, name, *flags, learner=None, prefix=()):
        base_flags = [
            "--learner",
            learner or self.get_address("learner"),
            "--key-file",
            self.actor_key_file,
            "--name",
            name,
        ]
        return self.start(name, *prefix, *VSMM, "actor", *base_flags, *flags)

    def start_redis(self):
        """Start Redis with automatic snapshots disabled."""
        flags = ["--bind", "127.0.0.1", "--port", self.ports["redis"], "--save", "", "--dir", self.directory]
        self.start("redis", find_executable("redis-server"), *flags)
        wait_until(lambda: is_port_open(self.ports["redis"]), description="Redis")

    def kill(self, name):
        self.processes[name].kill()
        self.processes[name].wait()

    def wait_for_exit(self, name):
        return self.processes[name].wait(TIMEOUT_SECONDS)

    def read_log(self, name):
        return (self.directory / f"{name}.log").read_text()

    def expect_log(self, text, name="learner"):
        """Return a function that waits for a new occurrence of `text` in the log of the process `name`."""
        initial_count = self.read_log(name).count(text)
        return lambda: wait_until(
            lambda: self.read_log(name).count(text) > initial_count, description=f"{text!r} in {name}.log"
        )

    def read_status(self):
        return self.run.read_status() or {"actors": [], "latest": {}, "waiting_for": None}

    def read_actor_states(self):
        return {actor["name"]: actor["state"] for actor in self.read_status()["actors"]}

    def scrape_metric(self, name, service="learner"):
        """Scrape the current value of the metric `name`, or return None if it is unavailable."""
        url = f"http://127.0.0.1:{self.ports[f'{service}-metrics']}/metrics"
        with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
            rows = dict(line.rsplit(" ", 1) for line in response.read().decode().splitlines())
            return float(rows[f"vsmm_{name}"]) if f"vsmm_{name}" in rows else None

    def wait_for_batches(self, batches=5):
        """Wait until the run has trained on `batches` more batches."""
        target_count = len(self.run.read_metrics()) + batches
        wait_until(lambda: len(self.run.read_metrics()) >= target_count, description=f"batch {target_count}")

    def wait_for_actors(self, *actors):
        """Wait until all of `actors` are active and the run has trained on two more batches."""
        wait_until(
            lambda: all(self.read_actor_states().get(name, "lost") not in INACTIVE_STATES for name in actors),
            description=str(actors),
        )
        self.wait_for_batches(2)
