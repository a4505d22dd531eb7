import gymnasium as gym
import numpy as np
import pytest
import torch
from batches import decode_episode_and_step
from gymnasium.utils.env_checker import check_env
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from vsmm.envs.tasks import make_env
from vsmm.envs.wrapper import FrameMemory


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped version")
@pytest.mark.parametrize("task", ["memory", "mortar", "Clock-v0"])
def test_frame_memory_passes_gymnasiums_check(task):
    env = FrameMemory(make_env(task), capacity=2)
    check_env(env, skip_render_check=True)
    assert env.reset(seed=0)[0] in env.observation_space


def test_slots_store_the_frames_that_were_acted_on_and_are_empty_after_a_reset():
    env, rng = FrameMemory(gym.make("Clock-v0", length=60), capacity=2), np.random.default_rng(0)
    observation, expected_slots = env.reset(seed=0)[0], []
    for _ in range(400):
        assert observation["filled"].tolist() == [slot < len(expected_slots) for slot in range(2)]
        assert [
            decode_episode_and_step(observation[f"slot{slot}"]) for slot in range(len(expected_slots))
        ] == expected_slots
        pushed = rng.random() < 0.1
        expected_slots = (
            [decode_episode_and_step(observation["frame"]), *expected_slots][:2] if pushed else expected_slots
        )
        observation, _, terminated, truncated, _ = env.step([0, 0, pushed])
        if terminated or truncated:
            observation, expected_slots = env.reset()[0], []


class SubsamplingExtractor(BaseFeaturesExtractor):
    """Subsamples every 12th pixel of each image, which suffices for the task and keeps the test fast."""

    def __init__(self, space):
        super().__init__(space, features_dim=2 * 27)

    def forward(self, observation):
        return torch.cat([observation[name][:, :, ::12, ::12].flatten(1) for name in ("frame", "slot0")], dim=1) * 2 - 1


def test_stable_baselines3_learns_to_use_the_memory():
    env = Monitor(FrameMemory(make_env("distractor", {"length": 1, "rate": 0.0})))
    policy = {"features_extractor_class": SubsamplingExtractor}
    model = PPO("MultiInputPolicy", env, 3e-3, n_steps=256, batch_size=256, seed=0, device="cpu", policy_kwargs=policy)
    for _ in range(20):
        model.learn(512, reset_num_timesteps=False)
        if (score := evaluate_policy(model, env, n_eval_episodes=30)[0]) == 1:
            break
    assert score == 1
