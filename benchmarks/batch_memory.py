"""Memory use with large frames: `python benchmarks/batch_memory.py [ENVS]`.

Frames of 640×480 that never repeat and do not compress, in batches of 4 × ENVS × 32 (16 by default, the largest that is
allowed). It prints the peak of all processes together, beyond that of the same run with tiny frames, in batches.
"""

import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
from measure import VSMM, describe_hardware, monitor_command

SHAPE = (480, 640, 3)
CASES = [["--actors", "1"], ["--actors", "4"], ["--serial"], ["--actors", "1", "--set", "novelty.source=autoencoder"]]


class NoiseEnv(gym.Env):
    action_space = gym.spaces.Discrete(2)

    def __init__(self, shrink=1):
        self.observation_space = gym.spaces.Box(0, 255, (SHAPE[0] // shrink, SHAPE[1] // shrink, 3), np.uint8)

    def make_frame(self):
        shape = self.observation_space.shape
        return self.np_random.bit_generator.random_raw(np.prod(shape) // 8).view(np.uint8).reshape(shape)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.make_frame(), {}

    def step(self, action):
        return self.make_frame(), 0.0, self.np_random.random() < 0.02, False, {}


gym.register("Static-v0", NoiseEnv)


def measure_peak_bytes(flags, envs, shrink):
    settings = [
        f"batch.envs={envs}",
        "agent.method=guided",
        "eval.every=0",
        "task.max_pixels=0",
        "ppo.epochs=1",
        f"run.steps={3 * 128 * envs}",
        f"task.options.shrink={shrink}",
    ]
    command = [
        *VSMM,
        "train",
        "--task",
        "batch_memory:Static-v0",
        *flags,
        *(f"--set={setting}" for setting in settings),
    ]
    with tempfile.TemporaryDirectory() as directory:
        return monitor_command(command, directory, lambda: False, {"PYTHONPATH": str(Path(__file__).resolve().parent)})


if __name__ == "__main__":
    envs = int(sys.argv[1]) if sys.argv[1:] else 16
    batch_bytes = 128 * envs * np.prod(SHAPE)
    print(f"{describe_hardware()}; a batch's frames are {batch_bytes / 1e9:.2f} GB")
    for flags in CASES:
        large, tiny = measure_peak_bytes(flags, envs, 1), measure_peak_bytes(flags, envs, 40)
        print(f"{' '.join(flags)}: {large / 1e9:.1f} GB, {(large - tiny) / batch_bytes:.1f} batches", flush=True)
