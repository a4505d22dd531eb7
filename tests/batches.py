"""Real batches and scripted environments for tests of the cores."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from vsmm.actor.collector import Collector
from vsmm.common.compute.tensors import get_module_arrays
from vsmm.common.data.arrays import serialise_arrays
from vsmm.common.data.segment import merge_segments
from vsmm.common.wire.messages import RolloutRequest, RunAttempt, Setup
from vsmm.envs.probe import probe_task
from vsmm.learner.ppo import ENTROPIES, LossWeights, Ppo


class Clock(gym.Env):
    """Each frame encodes its episode ID and step. Episodes with an even ID terminate; the others are truncated."""

    made = 0

    def __init__(self, length=5, side=12):
        self.observation_space = gym.spaces.Box(0, 255, (side, side, 3), np.uint8)
        self.action_space = gym.spaces.MultiDiscrete([3, 2])
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = int(self.np_random.integers(2**16)), 0
        self.end = int(self.np_random.integers(1, self.length + 1))
        return self.frame(), {}

    def frame(self):
        return np.full(self.observation_space.shape, (*divmod(self.episode, 256), self.time), np.uint8)

    def step(self, action):
        self.time += 1
        done = self.time == self.end
        reward = float(self.np_random.normal() + action[0])
        return self.frame(), reward, done and self.episode % 2 == 0, done and self.episode % 2 == 1, {}


class Cockpit(Clock):
    """Observes an RGB image, a depth image constant per episode, numbers and text. Has mixed, masked actions."""

    def __init__(self, length=5):
        super().__init__(length)
        self._camera = self.observation_space
        self.observation_space = spaces.Dict(
            front=self._camera,
            depth=spaces.Box(0, 65535, (2, 40, 37), np.uint16),
            speed=spaces.Box(-np.inf, np.inf, (2,), np.float64),
            panel=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2), spaces.MultiDiscrete([2, 4])]),
            order=spaces.Text(20, charset="abcdefghijklmnopqrstuvwxyzü "),
        )
        self.action_space = spaces.Dict(
            gear=spaces.Discrete(3, start=1), lights=spaces.MultiBinary(2), wheel=spaces.Box(-2, np.array([2, 6]))
        )

    def frame(self):
        depth = np.full((2, 40, 37), 1000, np.uint16)
        depth[self.episode % 2, :9] = 900
        return {
            "front": np.full(self._camera.shape, (*divmod(self.episode, 256), self.time), np.uint8),
            "depth": depth,
            "speed": 1e9 + self.np_random.normal(size=2),
            "panel": (self.time % 3 - 1, np.array([self.time % 2, 1], np.int8), np.array([1, self.episode % 4])),
            "order": ["go left", "zurück to the door"][self.episode % 2],
        }

    def action_masks(self):
        return [np.array([self.time % 2, 1, 1], bool), np.array([1, 1, 1, self.time % 3], bool)]

    def step(self, action):
        assert self.action_space.contains(action), action
        gear_mask, lights_mask = self.action_masks()
        assert gear_mask[action["gear"] - 1] and lights_mask[2 + action["lights"][1]], "the action is masked"
        return super().step([action["wheel"][0]])


gym.register("Clock-v0", Clock)
gym.register("Cockpit-v0", Cockpit)


def get_images(batch):
    """Return the first image component of each frame."""
    return batch.frames[:][0]


def compute_slot_history(batch):
    """[envs, steps, slots]: the frame indices in the slots at each step, by the thesis's rule."""
    slot_history = np.empty((*batch.writes.shape, batch.state["slot_frame_indices"].shape[1]), int)
    for n, slot_frame_indices in enumerate(batch.state["slot_frame_indices"].tolist()):
        for t, frame in enumerate(batch.observations[n]):
            slot_history[n, t] = slot_frame_indices
            slot_frame_indices = (
                [frame, *slot_frame_indices][: len(slot_frame_indices)] if batch.writes[n, t] else slot_frame_indices
            )
            slot_frame_indices = [-1] * len(slot_frame_indices) if batch.done[n, t] else slot_frame_indices
    return slot_history


def make_loss_weights(ppo, config, core_weight):
    entropies = {name: getattr(config.ppo, name) for name in ENTROPIES}
    auxiliary = ppo.schedule_auxiliary_weights(0)
    return LossWeights(config.ppo.value_weight, core_weight, config.ppo.learning_rate, entropies, auxiliary)


def compute_targets(ppo, pre_update, hints=0.0):
    return ppo.compute_targets(pre_update, *ppo.compute_advantages(pre_update, pre_update.view.batch.rewards), hints)


def decode_episode_and_step(frames):
    corner = frames[..., 0, 0, :].astype(int)
    return corner[..., 0] * 256 + corner[..., 1], corner[..., 2]


def make_learner_and_batch(config, device="cpu", seed=0):
    """Return a learner with randomised weights, its second batch (which starts mid-episode) and the digests."""
    spaces = probe_task(config).spaces
    ppo = Ppo(config, spaces, torch.device(device))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():  # the noise also breaks ties between maxima, where the gradient is undefined
        heads = ppo.policy.heads.layer.weight
        heads.copy_(torch.randn(heads.shape, generator=generator) * 0.1)
        for name, parameter in ppo.policy.named_parameters():
            if name.endswith(
                (
                    "bias",
                    "gates",
                    "offset_logits",
                    "count_embeddings",
                    "time_embedding",
                    "predictor.weight",
                    "value_network.weight",
                    "pointer.query",
                    "pointer.relations",
                    "convolutions.0.weight",
                )
            ):
                parameter.add_((torch.randn(parameter.shape, generator=generator) * 0.05).to(device))
    collector = Collector(setup := Setup(RunAttempt("test", 0), config.model_dump_json(), spaces))
    seeds = seed * 1000 + np.arange(config.batch.segments * config.batch.envs)
    request = RolloutRequest(setup, 1, 0, seeds, serialise_arrays(get_module_arrays(ppo.policy)))
    ppo.policy.observe(collector.collect(request))
    request = replace(request, weights=serialise_arrays(get_module_arrays(ppo.policy)))
    return ppo, *merge_segments([collector.collect(request)])
