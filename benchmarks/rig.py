"""The benchmarks of faults and scale run real services with the tests' own helpers."""

import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import tomli_w

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

from faults import fault_injection
from faults.cluster import ENVIRONMENT, Cluster
from faults.hosts import Network
from faults.peers import connect_fake_actor
from support import run_command, wait_until
from wire.samples import collect_segment

from vsmm.common.config import merge_tables

__all__ = [
    "ENVIRONMENT",
    "Network",
    "collect_metrics",
    "collect_segment",
    "compute_increase",
    "connect_fake_actor",
    "make_cluster",
    "run_command",
    "wait_until",
]


@contextmanager
def make_cluster(task="memory", sleep=0.0, **sections):
    """Services for an endless run of a built-in task, each of whose steps sleeps for `sleep` seconds."""
    tables = {
        "task": {"name": fault_injection.NAME, "options": {"task": task, "sleep": sleep}} if sleep else {"name": task},
        "agent": {"method": "guided"},
        "run": {"steps": 10**11, "device": "cpu"},
        "eval": {"every": 0},
    }
    with tempfile.TemporaryDirectory() as name:
        (config := Path(name) / "config.toml").write_text(tomli_w.dumps(merge_tables(tables, sections)))
        with Cluster(Path(name), config) as cluster:
            yield cluster


def collect_metrics(cluster, batches):
    """Wait for `batches` more batches. Return the last metrics line before them, followed by their lines."""
    first = len(cluster.run.read_metrics()) - 1
    cluster.wait_for_batches(batches)
    return cluster.run.read_metrics()[first : first + batches + 1]


def compute_increase(lines, key):
    return lines[-1][key] - lines[0][key]
