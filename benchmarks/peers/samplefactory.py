"""Sample Factory. Arguments: `serial` or `async`, frames convolved at a time, and optionally workers."""

import os
import sys

import gymnasium as gym
import numpy as np
import torch
import without_torchscript  # noqa: F401

# isort: split
from sample_factory.algo.utils.context import global_model_factory
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.model.encoder import Encoder
from sample_factory.train import run_rl
from shared import CONFIG, ENVS, IS_RECURRENT, Features, make_batched_task, make_task

MODE, CHUNK, WORKERS = sys.argv[1], int(sys.argv[2]), int([*sys.argv, 1][3])


class FrameEncoder(Encoder):
    def __init__(self, cfg, space):
        super().__init__(cfg)
        self.features = Features(space["obs"], CHUNK)

    def forward(self, observations):
        return self.features(observations["obs"])

    def get_out_size(self):
        return self.features.size

    def type_for_input_tensor(self, name):
        return torch.uint8  # the encoder converts a few frames at a time to floats


class TupleActions(gym.Wrapper):
    """Sample Factory takes a Tuple of Discrete, and no MultiDiscrete."""

    def __init__(self, env):
        super().__init__(env)
        self.action_space = gym.spaces.Tuple([gym.spaces.Discrete(int(count)) for count in env.action_space.nvec])


class BatchedTask(gym.Env):
    """Sample Factory takes a batched environment as one with many agents."""

    is_multiagent, num_agents = True, ENVS // WORKERS

    def __init__(self):
        self.env = make_batched_task(self.num_agents, os.getpid())
        # Sample Factory expects its wrappers to forward these, as they did before Gymnasium 1.
        gym.Wrapper.is_multiagent, gym.Wrapper.num_agents = self.is_multiagent, self.num_agents
        self.observation_space = gym.spaces.Dict(obs=self.env.single_observation_space)
        self.action_space = self.env.single_action_space

    def reset(self, **_):
        return {"obs": self.env.reset()[0]}, [{}] * self.num_agents

    def step(self, actions):
        observations, *outcomes, _ = self.env.step(np.asarray(actions))
        return {"obs": observations}, *outcomes, [{}] * self.num_agents


def make_env(*_, **__):
    if CONFIG.task.vector:
        return BatchedTask()
    env = make_task()
    return TupleActions(env) if isinstance(env.action_space, gym.spaces.MultiDiscrete) else env


if __name__ == "__main__":
    register_env("task", make_env)
    global_model_factory().register_encoder_factory(FrameEncoder)
    hidden, recurrent, serial = CONFIG.agent.hidden, IS_RECURRENT, MODE == "serial"
    settings = {
        "env": "task",
        "train_dir": os.getcwd(),
        "device": "cpu" if CONFIG.run.device == "cpu" else "gpu",
        "serial_mode": serial,
        "async_rl": not serial,
        "batched_sampling": True,  # its other sampler fails under NumPy 2
        "num_workers": WORKERS,
        "num_envs_per_worker": 1 if CONFIG.task.vector else ENVS // WORKERS,
        "worker_num_splits": 1 if CONFIG.run.device == "cpu" else 2,  # one group steps while the GPU serves the other
        "rollout": CONFIG.batch.steps,
        "batch_size": CONFIG.batch.size // CONFIG.ppo.minibatches,
        "num_batches_per_epoch": CONFIG.ppo.minibatches,
        "num_epochs": CONFIG.ppo.epochs,
        "learning_rate": CONFIG.ppo.learning_rate,
        "gamma": CONFIG.ppo.gamma,
        "gae_lambda": CONFIG.ppo.gae_lambda,
        "ppo_clip_ratio": CONFIG.ppo.clip,
        "exploration_loss_coeff": CONFIG.ppo.action_entropy,
        "use_rnn": recurrent,
        "rnn_type": "lstm",
        "rnn_size": hidden,
        "recurrence": CONFIG.batch.steps if recurrent else 1,
        "normalize_input": False,
        "nonlinearity": "relu",
        "decorrelate_envs_on_one_worker": False,
        "set_workers_cpu_affinity": False,
        "heartbeat_reporting_interval": 3600,
    }
    arguments = [f"--{name}={value}" for name, value in settings.items()]
    arguments += ["--decoder_mlp_layers", *[str(hidden)] * (1 if recurrent else 2)]
    run_rl(parse_full_cfg(parse_sf_args(arguments)[0], arguments))
