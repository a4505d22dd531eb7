"""Stable-Baselines3's PPO, or sb3-contrib's RecurrentPPO for `lstm`. Arguments: threads, frames convolved at a time."""

import sys

import torch
from sb3_contrib import RecurrentPPO
from shared import CONFIG, ENVS, IS_RECURRENT, Features, make_batched_task, make_task
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

THREADS, CHUNK = map(int, sys.argv[1:])


class Extractor(BaseFeaturesExtractor):
    """Holds the hidden layers too, so that policy and value share them as in vsmm."""

    def __init__(self, space):
        features, hidden = Features(space, CHUNK), CONFIG.agent.hidden
        super().__init__(space, features.size if IS_RECURRENT else hidden)
        layers = [
            torch.nn.Linear(features.size, hidden),
            torch.nn.ReLU(),
            torch.nn.Linear(hidden, hidden),
            torch.nn.ReLU(),
        ]
        self.network = torch.nn.Sequential(features, *([] if IS_RECURRENT else layers))

    def forward(self, observations):
        return self.network(observations)


class BatchedTask(VecEnv):
    set_attr = env_method = env_is_wrapped = close = None  # abstract, and not called

    def __init__(self):
        self.env = make_batched_task(ENVS)
        super().__init__(ENVS, self.env.single_observation_space, self.env.single_action_space)

    def get_attr(self, attr_name, indices=None):
        return [None] * ENVS

    def reset(self):
        return self.env.reset()[0]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        observations, rewards, terminated, truncated, _ = self.env.step(self.actions)
        return observations, rewards, terminated | truncated, [{}] * ENVS


torch.set_num_threads(THREADS)
network = {"features_extractor_class": Extractor, "net_arch": []}
if IS_RECURRENT:
    hidden = CONFIG.agent.hidden
    network |= {
        "lstm_hidden_size": hidden,
        "shared_lstm": True,
        "enable_critic_lstm": False,
        "net_arch": {"pi": [hidden], "vf": []},
    }
algorithm, policy = (RecurrentPPO, "MlpLstmPolicy") if IS_RECURRENT else (PPO, "MlpPolicy")
algorithm(
    policy,
    # With cached frames, a step costs less than sending it to a subprocess.
    BatchedTask() if CONFIG.task.vector else DummyVecEnv([make_task] * ENVS),
    CONFIG.ppo.learning_rate,
    n_steps=CONFIG.batch.steps,
    batch_size=CONFIG.batch.size // CONFIG.ppo.minibatches,
    n_epochs=CONFIG.ppo.epochs,
    gamma=CONFIG.ppo.gamma,
    gae_lambda=CONFIG.ppo.gae_lambda,
    ent_coef=CONFIG.ppo.action_entropy,
    policy_kwargs=network,
    device="cpu",
).learn(10**9)
