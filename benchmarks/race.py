"""Seconds from the command until `mortar` is solved: vsmm's default, and a peer's LSTM with recipes/lstm-mortar.toml.

Solved is 95% success over 300 training episodes. Run it on an idle machine.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from measure import VSMM, describe_hardware, monitor_command
from peers.install import install_peer
from speed import BENCHMARK_DIRECTORY, PEERS, RECIPES

from vsmm.common.data.episodes import SUCCESS_WINDOW
from vsmm.common.store.run_dir import RunDir
from vsmm.launch.configure import configure


def time_vsmm(seed):
    with tempfile.TemporaryDirectory() as directory:
        started = time.monotonic()
        flags = "--task", "mortar", "--stop-at", "0.95", "--seed", str(seed), "--run-dir", "run"
        monitor_command([*VSMM, "train", *flags], directory, lambda: False)
        seconds, step = time.monotonic() - started, RunDir(Path(directory, "run")).read_summary()["solved_at_step"]
    print(f"vsmm, seed {seed}: {seconds:.1f} s, solved at step {step}", flush=True)
    return seconds if step else float("inf")


def time_peer(peer, timeout_seconds):
    (script, variants), config = PEERS[peer], configure(RECIPES / "lstm-mortar.toml")
    with tempfile.TemporaryDirectory() as directory:
        files, started = {name: Path(directory, name) for name in ("PEER_CLOCK", "PEER_SCORES")}, time.monotonic()

        def read_success_rate():
            return sum(map(float, files["PEER_SCORES"].read_text().split()[-SUCCESS_WINDOW:])) / SUCCESS_WINDOW

        for file in files.values():
            file.touch()
        command = [install_peer(script), BENCHMARK_DIRECTORY / "peers" / script, *map(str, variants[0])]
        environment = {"PEER_CONFIG": config.model_dump_json(), "TMPDIR": directory} | files
        monitor_command(
            command,
            directory,
            lambda: read_success_rate() >= 0.95 or time.monotonic() - started > timeout_seconds,
            environment,
        )
        batches = files["PEER_CLOCK"].read_text().count("\n") // (config.ppo.epochs * config.ppo.minibatches)
        print(f"{peer}: {read_success_rate():.0%} success after {time.monotonic() - started:.0f} s", end=" ")
        print(f"and {batches * config.batch.size:,} steps")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="*", default=list(PEERS))
    parser.add_argument("--times", type=float, default=50, help="a peer's timeout, as a multiple of vsmm's median")
    arguments = parser.parse_args()
    print(describe_hardware())
    median = statistics.median(map(time_vsmm, range(3)))
    for peer in arguments.peers:
        time_peer(peer, arguments.times * median)
