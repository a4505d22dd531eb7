"""What 10,000 actions or a vector of 100,000 entries add to a batch, beside the cost of their one large layer."""

import tempfile
import timeit
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from measure import describe_hardware

from vsmm.launch import Placement, train

BATCH_SIZE, EPOCHS, MINIBATCHES, HIDDEN_SIZE = 2048, 3, 4, 128
# The observation's entries, the actions, and the large layer's input and output sizes.
CASES = {
    "small spaces": (4, 3, None),
    "10,000 actions": (4, 10_000, (HIDDEN_SIZE, 10_000)),
    "100,000 entries": (100_000, 3, (100_000, HIDDEN_SIZE)),
}


class RandomVectors(gym.Env):
    def __init__(self, entry_count, action_count):
        self.observation_space = gym.spaces.Box(0, 1, (entry_count,))
        self.action_space = gym.spaces.Discrete(action_count)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.np_random.random(self.observation_space.shape, np.float32), {}

    def step(self, action):
        self.step_count += 1
        observation = self.np_random.random(self.observation_space.shape, np.float32)
        return observation, float(action % 3 == 0), self.step_count == 5, False, {}


def measure_batch_seconds(entry_count, action_count):
    options = {"entry_count": entry_count, "action_count": action_count}
    settings = {"task": {"options": options}, "run": {"steps": 4 * BATCH_SIZE, "device": "cpu"}, "eval": {"every": 0}}
    with tempfile.TemporaryDirectory() as directory:
        result = train(settings, Path(directory, "run"), Placement(serial=True), env=RandomVectors)
    return BATCH_SIZE / result.summary["steps_per_second"]


def measure_layer_seconds(input_size, output_size):
    """In float32 on one thread: a forward pass each for acting and for the values, and an update's gradient steps."""
    torch.set_num_threads(1)
    layer = torch.nn.Linear(input_size, output_size)
    inputs = torch.rand(BATCH_SIZE // MINIBATCHES, input_size, requires_grad=input_size == HIDDEN_SIZE)
    forward_seconds = min(timeit.repeat(lambda: layer(inputs), number=1, repeat=3))
    step_seconds = min(timeit.repeat(lambda: layer(inputs).sum().backward(), number=1, repeat=3))
    return MINIBATCHES * (2 * forward_seconds + EPOCHS * step_seconds)


if __name__ == "__main__":
    print(describe_hardware())
    for name, (entry_count, action_count, layer_sizes) in CASES.items():
        layer_text = f", its large layer alone {measure_layer_seconds(*layer_sizes):.2f} s" if layer_sizes else ""
        print(f"{name}: {measure_batch_seconds(entry_count, action_count):.2f} s a batch{layer_text}", flush=True)
