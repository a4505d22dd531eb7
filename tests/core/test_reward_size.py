"""The reward scale adapts to the observed rewards."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scripted_envs import Cue, register_task, train_env
from support import make_small_config, train_serially

from vsmm.agent.values import TOLERANCE, ValueScale
from vsmm.learner.advantage_statistics import AdvantageStatistics

STEPS = 12_288


class Shrinking(Cue):
    def get_reward(self, is_correct):
        return is_correct * (1000.0 if self.total_steps <= 16 else 0.1)


class EarlyPenalty(Cue):
    """A third action ends the episode with a large penalty."""

    action_space = spaces.Discrete(3)

    def step(self, action):
        if action < 2:
            return super().step(action)
        self.time = self.length
        return 2, -1000.0, True, False, {"is_success": False}


@pytest.mark.parametrize(("make_env", "steps"), [(Shrinking, STEPS), (EarlyPenalty, 4 * STEPS)])
def test_a_task_is_solved_although_its_first_rewards_are_far_larger(tmp_path, make_env, steps):
    run = train_env(tmp_path / "run", make_env, steps, run={"stop_at": 0.9})
    assert run.read_summary()["solved_at_step"]


def test_weights_from_a_run_with_larger_rewards_continue_learning(tmp_path):
    source = train_env(tmp_path / "source", lambda: Cue(reward=1000))
    settings = {"init_from": str(source.path), "steps": STEPS, "stop_at": 0.9}
    config = make_small_config(task=register_task(lambda: Cue(reward=0.01)), agent={"method": "recall"}, run=settings)
    assert train_serially(tmp_path / "run", config).summary["solved_at_step"]


@pytest.mark.parametrize("factor", [1e-4, 0.1, 0.5, 10, 1e4])
def test_the_reward_size_comes_within_its_tolerance_in_one_batch(factor):
    scale, weight, bias = ValueScale(), torch.ones(4), torch.zeros(())
    rewards = np.tile([0, 0, 0, 3.0], 20)
    for batch_rewards in (rewards, rewards * factor):
        scale.observe(batch_rewards, rewards > 0, True, [weight], bias)
    assert 1 / TOLERANCE - 1e-6 <= float(scale.reward_size) / (3 * factor) <= TOLERANCE + 1e-6
    assert weight.norm() <= 2 + 1e-6


def test_one_large_penalty_does_not_shrink_later_advantages():
    statistics, advantages = AdvantageStatistics(reward_size=1), np.resize([-1.0, 1.0], 2048)
    for batch in range(20):
        statistics.observe(np.append(advantages, [-1000] * (batch == 10)), 1)
    assert statistics.variance == pytest.approx(1, abs=0.02)
