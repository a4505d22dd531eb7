"""How often `vsmm explain` finds the cues of the scorecard's tasks, and how long the command takes.

    vsmm benchmark recall --seeds 1
    python benchmarks/causes.py runs/benchmark-vectors-*/runs/*

An episode is a hit if its `causal_steps` include a cue that the last answer depends on. In `capacity` a key that was
never shown has no such cue, so that episode is left out.
The untrained agent has the run's settings, and its initial weights.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measure import VSMM, describe_hardware

from vsmm.analysis.interventions import explain
from vsmm.analysis.saved import SavedRun
from vsmm.analysis.step_counter import StepCounter
from vsmm.common.store.run_dir import RunDir
from vsmm.envs.capabilities.scripts import CUE, KEY, KIND, QUERY
from vsmm.launch import Placement, train

EPISODES = 100


class ItemRecorder(StepCounter):
    def __init__(self):
        super().__init__(EPISODES)
        self.items = [[] for _ in range(EPISODES)]

    def on_decision(self, driver, decision):
        items = driver.pool.first_env.unwrapped._items[decision.env_indices]
        for episode, item in zip(driver.episode_ids[decision.env_indices], items, strict=True):
            self.items[episode].append(item)


def list_cue_steps(task_name, items):
    steps, query = np.flatnonzero(items[:, KIND] == CUE), items[items[:, KIND] == QUERY][-1]
    if task_name in ("Capacity", "Association"):
        return steps[items[steps, KEY] == query[KEY]]
    return {"Updating": steps[-1:], "Forwards": steps[-1:], "Backwards": steps[:1]}.get(task_name, steps)


def count_untrained_claims(config):
    with tempfile.TemporaryDirectory() as directory:
        settings = {"run": {"steps": 1, "stop_at": None}, "ppo": {"learning_rate": 1e-12}, "eval": {"every": 0}}
        run = train(config.apply_overrides(settings), Path(directory, "run"), Placement(serial=True))
        return sum(map(bool, explain(run.run_dir, EPISODES)["causal_steps"]))


def measure_run(path):
    start_time = time.monotonic()
    result = json.loads(subprocess.run([*VSMM, "explain", path, "--json"], check=True, capture_output=True).stdout)
    seconds, run = time.monotonic() - start_time, SavedRun(path)
    run.play(EPISODES, observer=(recorder := ItemRecorder()))
    task_name = run.config.task.name.removeprefix("vsmm/").removesuffix("-v0")
    pairs = [
        (steps, cues)
        for steps, items in zip(result["causal_steps"], recorder.items, strict=True)
        if len(cues := list_cue_steps(task_name, np.array(items)))
    ]
    hit_rate = np.mean([np.isin(steps, cues).any() for steps, cues in pairs])
    precision = np.mean([step in cues for steps, cues in pairs for step in steps] or [np.nan])
    claim_count = count_untrained_claims(RunDir(path).read_config())
    return (
        f"| {task_name} | `{result['method']}` | {result['intact']['mean_return']:.2f} | {hit_rate:.0%} "
        f"| {precision:.0%} | {claim_count} | {seconds:.0f} s |"
    )


if __name__ == "__main__":
    print(describe_hardware())
    print("| Task | Method | Return | Hits | Claimed steps that are cues | Claims when untrained | Time |")
    print("| --- " * 7 + "|")
    for run_path in sys.argv[1:]:
        print(measure_run(run_path), flush=True)
