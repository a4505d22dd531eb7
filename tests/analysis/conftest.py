import shutil

import gymnasium as gym
import numpy as np
import pytest
from support import SMALL_BATCH, make_small_config, train_serially

from vsmm.analysis.evaluation import evaluate
from vsmm.launch import Placement, resume
from vsmm.launch.configure import configure


class Stripe(gym.Env):
    """Greyscale 20 × 60 frames whose brightness encodes the step. MultiDiscrete actions; reports no success."""

    observation_space = gym.spaces.Box(0, 255, (20, 60), np.uint8)
    action_space = gym.spaces.MultiDiscrete([2, 3])

    def __init__(self, length=7):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros((20, 60), np.uint8), {}

    def step(self, action):
        self.time += 1
        return np.full((20, 60), 30 * self.time % 256, np.uint8), float(action[0]), self.time == self.length, False, {}


gym.register("Stripe-v0", Stripe)


def train_until_solved(path, config):
    """Train until the checkpoint's evaluation success rate is at least 0.96."""
    steps = train_serially(path, config).summary["steps"]
    while evaluate(path, seed=99)["success_rate"] < 0.96:
        assert steps < config.run.steps, "the task was not solved"
        changes = {"run": {"stop_at": None}}
        steps = resume(path, steps + 10 * config.batch.size, Placement(serial=True), changes=changes).summary["steps"]
    return path


@pytest.fixture(scope="session")
def solved_maze(tmp_path_factory):
    settings = {"run": {"stop_at": 0.98, "steps": 2_000_000, "device": "cpu", "actors": 1}, "eval": {"every": 0}}
    return train_until_solved(
        tmp_path_factory.mktemp("maze") / "maze", configure({"agent": {"method": "guided"}}, settings)
    )


@pytest.fixture(scope="session")
def solved(tmp_path_factory):
    """The small task: a cue, two steps of corridor, and a decision."""
    evaluation = {"every": 4 * SMALL_BATCH, "variants": {"longer": {"length": 5}}}
    config = make_small_config(run={"stop_at": 0.98, "steps": 500_000}, eval=evaluation)
    return train_until_solved(tmp_path_factory.mktemp("solved") / "solved", config)


@pytest.fixture
def copy_of_solved(solved, tmp_path):
    return shutil.copytree(solved, tmp_path / "copy")


def train_briefly(factory, name, **sections):
    return train_serially(
        factory.mktemp(name) / name, make_small_config(run={"steps": 3 * SMALL_BATCH}, **sections)
    ).run_dir


@pytest.fixture(scope="session")
def lstm(tmp_path_factory):
    return train_briefly(tmp_path_factory, "lstm", agent={"method": "lstm"})


@pytest.fixture(scope="session")
def recall(tmp_path_factory):
    return train_briefly(
        tmp_path_factory, "recall", task={"name": "Stripe-v0"}, agent={"method": "recall", "capacity": 4}
    )


@pytest.fixture(scope="session")
def stripes(tmp_path_factory):
    agent = {"method": "vsmm-autoencoder", "capacity": 3}
    return train_briefly(tmp_path_factory, "stripes", task={"name": "Stripe-v0"}, agent=agent)
