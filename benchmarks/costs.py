"""The cost of settings such as capacity and the autoencoder, and of larger frames. Run it on an idle machine."""

import statistics
from pathlib import Path

import gymnasium as gym
import numpy as np
from measure import describe_hardware, measure_vsmm

from vsmm.envs.tasks import make_env
from vsmm.launch.configure import configure

STEPS, ROUNDS = 100_000, 3
GUIDED = {"agent": {"method": "guided"}, "run": {"steps": STEPS, "device": "cpu"}, "eval": {"every": 0}}


def make_enlarged_env():
    """`memory` with frames of 266 × 266, ten times the pixels."""
    env, rows, cache = make_env("memory"), np.arange(266) * 84 // 266, {}

    def enlarge_frame(frame):  # the task caches its frames, so `id` identifies them
        if id(frame) not in cache:
            cache[id(frame)] = np.ascontiguousarray(frame[rows][:, rows])
        return cache[id(frame)]

    return gym.wrappers.TransformObservation(env, enlarge_frame, gym.spaces.Box(0, 255, (266, 266, 3), np.uint8))


gym.register("Enlarged-v0", make_enlarged_env)

CASES = {
    "default": ({}, ROUNDS),
    "capacity 16": ({"agent": {"capacity": 16}}, ROUNDS),
    "autoencoder": ({"novelty": {"source": "autoencoder"}}, ROUNDS),
    "ten times the pixels": ({"task": {"name": "costs:Enlarged-v0", "max_pixels": 0}}, 1),
    "ten times the steps": ({"run": {"steps": 10 * STEPS}}, 1),
    "mortar with its recipe": (Path(__file__).resolve().parents[1] / "recipes/guided-mortar.toml", ROUNDS),
}

if __name__ == "__main__":
    print(describe_hardware())
    runs = {name: [] for name in CASES}
    for round_index in range(ROUNDS):
        for name, (settings, rounds) in CASES.items():
            if round_index < rounds:
                config = configure(GUIDED, settings)
                runs[name].append(measure_vsmm(config, {"PYTHONPATH": str(Path(__file__).resolve().parent)}))
    medians = {
        name: [statistics.median(column) for column in zip(*measurements, strict=True)]
        for name, measurements in runs.items()
    }
    for name, (speed, peak, startup_time) in medians.items():
        ratio = speed / medians["default"][0]
        print(
            f"{name}: {speed:,.0f} steps/s ({ratio:.0%}), peak {peak / 1e9:.2f} GB, "
            f"first update after {startup_time:.1f} s"
        )
