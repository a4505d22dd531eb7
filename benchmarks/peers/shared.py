"""Shared by all peers: vsmm's cached tasks, its memory wrapper, and its encoder's plain layers, channels last."""

import os
import time

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from vsmm.agent.encoders.numbers import HIDDEN_SIZE
from vsmm.agent.encoders.pictures import PictureEncoder
from vsmm.common.config import Config
from vsmm.envs.tasks import make_env
from vsmm.envs.vector_tasks import make_vector_env
from vsmm.envs.wrapper import FrameMemory

CONFIG = Config.model_validate_json(os.environ["PEER_CONFIG"])
IS_RECURRENT = CONFIG.agent.method == "lstm"
ENVS = CONFIG.batch.segments * CONFIG.batch.envs


class SuccessLogger(gym.Wrapper):
    """Adds a line with each episode's success to the file PEER_SCORES."""

    def step(self, action):
        *_, terminated, truncated, info = result = self.env.step(action)
        if terminated or truncated:
            with open(os.environ["PEER_SCORES"], "a") as scores:
                scores.write(f"{float(info.get('is_success', info.get('success', 0)))}\n")
        return result


def make_task(*_, **__):
    """Images are [1 + slots, H, W, C]. With four axes, no library detects them as images and transposes them."""
    env = make_env(CONFIG.task.name, CONFIG.task.options, CONFIG.task.wrappers)
    env = SuccessLogger(env) if "PEER_SCORES" in os.environ else env
    if isinstance(env.observation_space, gym.spaces.Discrete):
        codes = np.eye(env.observation_space.n, dtype=np.float32)
        return gym.wrappers.TransformObservation(env, codes.__getitem__, gym.spaces.Box(0, 1, codes.shape[1:]))
    if len(env.observation_space.shape) == 2:
        env = gym.wrappers.ReshapeObservation(env, (*env.observation_space.shape, 1))
    space = gym.spaces.Box(0, 255, (1 + CONFIG.slots, *env.observation_space.shape), np.uint8)
    if not CONFIG.slots:
        return gym.wrappers.TransformObservation(env, lambda frame: frame[None], space)
    names = ["frame", *(f"slot{slot}" for slot in range(CONFIG.slots))]
    stack_frames = lambda observation: np.stack([observation[name] for name in names])  # noqa: E731
    return gym.wrappers.TransformObservation(FrameMemory(env, CONFIG.slots), stack_frames, space)


def make_batched_task(env_count, seed=0):
    """A `VectorEnv` whose observations are as `make_task`'s. A peer counts its reset steps as steps."""
    env = make_vector_env(CONFIG.task.name, env_count, CONFIG.task.options, seed=seed)
    shape = env.single_observation_space.shape
    if len(shape) == 1:
        return env
    spaces = (gym.spaces.Box(0, 255, (*rows, *shape, 1), np.uint8) for rows in ((env_count,), ()))
    return gym.wrappers.vector.TransformObservation(env, lambda frames: frames[..., None], *spaces)


class Features(nn.Module):
    """[frame, slots, frame × Σ slots], which is what vsmm's first layer reads."""

    def __init__(self, space, chunk):
        super().__init__()
        size, self.chunk = CONFIG.agent.embedding, chunk
        if len(space.shape) == 1:
            layers = nn.Linear(space.shape[0], HIDDEN_SIZE), nn.ReLU(), nn.Linear(HIDDEN_SIZE, size), nn.LayerNorm(size)
            self.encoder = nn.Sequential(*layers)
        else:
            self.encoder = PictureEncoder(gym.spaces.Box(0, 255, space.shape[1:], np.uint8), size)
        self.size = CONFIG.agent.embedding * (1 + CONFIG.slots + (CONFIG.slots > 0))

    def forward(self, observations):
        if torch.is_grad_enabled() and len(observations) > ENVS:
            with open(os.environ["PEER_CLOCK"], "a") as clock:  # one line per gradient step, to time the peer
                clock.write(f"{time.time()}\n")
        if observations.ndim == 2:
            return self.encoder(observations.float())
        frames = observations.flatten(0, 1)
        embeddings = torch.cat([self.encoder(part) for part in frames.split(self.chunk or len(frames))])
        embeddings = embeddings.unflatten(0, observations.shape[:2])
        products = [embeddings[:, 0] * embeddings[:, 1:].sum(1)] if CONFIG.slots else []
        return torch.cat([embeddings.flatten(1), *products], dim=1)
