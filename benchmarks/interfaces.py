"""Seconds for each command, from start to exit, on a small task and a large one. Run it on an idle machine."""

import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import ExitStack
from pathlib import Path
from urllib.request import urlopen

import numpy as np
from measure import VSMM, describe_hardware

from vsmm.agent import load
from vsmm.common.store.run_dir import RunDir
from vsmm.envs.tasks import make_env
from vsmm.launch.resources import get_cpu_count

TASKS = {"popgym-HigherLowerEasy-v0": 40_000, "MortarMayhem-v0": 16_000}  # with the steps to train for
STUDIES = Path(__file__).resolve().parents[1] / "studies/results"


def print_duration(name, function):
    started = time.monotonic()
    function()
    print(f"  {name:<34}{time.monotonic() - started:6.1f} s", flush=True)


def time_command(name, *arguments):
    print_duration(name, lambda: subprocess.run([*VSMM, *map(str, arguments)], check=True, capture_output=True))


def time_training(name, directory, task, steps, *flags):
    settings = "--task", task, "--steps", steps, "--set", "eval.every=0", "--run-dir", directory / name
    time_command(name, "train", *settings, *flags)
    if rate := RunDir(directory / name).read_summary()["steps_per_second"]:
        print(f"    {rate:,.0f} steps a second")


def time_watch(run):
    with subprocess.Popen(
        [*VSMM, "watch", run, "--port", "0"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as server:
        url, _, query = server.stdout.readline().decode().strip().partition("?")
        for name, path in {
            "curves": "curves?",
            "first episode": "episode?",
            "another": "episode?seed=1&",
            "causes of many episodes": "memory?",
        }.items():
            print_duration(f"watch: {name}", lambda path=path: urlopen(f"{url}api/runs/0/{path}{query}").read())
        server.terminate()


def time_acting(run, task):
    agent, env, observations = load(run), make_env(task), []
    while len(observations) < 500:
        observations.append(env.reset()[0])
        while not any((result := env.step(env.action_space.sample()))[2:4]):
            observations.append(result[0])
    seconds = timeit.timeit(lambda: [agent.act(observation, 0) for observation in observations], number=1)
    print(f"  {'act, in one long episode':<34}{1e3 * seconds / len(observations):6.2f} ms")
    agent.reset()
    batches = np.array(observations)[(np.arange(50)[:, None] + 7 * np.arange(64)) % len(observations)]
    seconds = timeit.timeit(lambda: [agent.act_batch(x, np.zeros(64, bool), np.zeros(64)) for x in batches], number=1)
    print(f"  {'act_batch, 64 episodes':<34}{1e3 * seconds / len(batches):6.2f} ms")


def time_all_commands(directory, task, steps):
    print(task)
    time_training("train one batch", directory, task, 1)
    time_training("train", directory, task, steps)
    time_training("train --serial", directory, task, steps, "--serial")
    with ExitStack() as stack:
        for _ in range(get_cpu_count()):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        time_training("the same, with all cores busy", directory, task, steps // 2, "--serial")
    run = directory / "train"
    for name, *flags in (["eval"], ["explain"], ["diagnose"], ["replay", "--out", directory / "a.gif"]):
        time_command(name, name, run, *flags)
    for name, file_name in (("replay", "a.mp4"), ("record", "a.npz"), ("export", "a.safetensors")):
        time_command(f"{name} to {file_name}", name, run, "--out", directory / file_name)
    time_command("eval of that file", "eval", directory / "a.safetensors")
    time_command("resume with a change, one batch", "resume", run, "--steps", steps + 2048, "--set", "ppo.clip=0.1")
    time_watch(run)
    time_acting(run, task)


if __name__ == "__main__":
    print(describe_hardware())
    time_command("--help", "--help")
    for task, steps in TASKS.items():
        with tempfile.TemporaryDirectory() as directory:
            time_all_commands(Path(directory), task, steps)
    for name in ("tuning-gru", "held-out", "popgym"):
        with tempfile.TemporaryDirectory() as directory:
            subprocess.run(["cp", "-r", STUDIES / name, directory], check=True)
            time_command(f"report of {name}", "report", Path(directory, name))
