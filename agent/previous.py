"""The previous action and reward as network inputs."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from ..common.data.segment import Segment
from ..common.data.spaces import Spaces
from ..common.errors import InputError
from .joint_actions import JointActions, count_joint_actions
from .layers import OneHot, encode_actions, symlog
from .wide_choices import MIN_WIDE_VALUES

REWARD_SIGN_SIZE = math.log(3)  # the input for the sign of a reward
PREVIOUS_INPUTS = "previous"  # key in the agent's state: [n, discrete actions + continuous actions + the reward]


class PreviousInputLayer(nn.Module):
    """Adds a linear map of them to a frame's embedding. At an episode's start it adds zeros."""

    choice_starts: Tensor

    def __init__(self, spaces: Spaces, size: int, action: bool, reward: bool) -> None:
        super().__init__()
        self._discrete_count, self._uses_action, self._uses_reward = len(spaces.discrete_action_sizes), action, reward
        self.initial_inputs = np.array(
            [-1] * self._discrete_count + [0] * (spaces.continuous_action_size + 1), np.float32
        )
        self.one_hot = OneHot(spaces.discrete_action_sizes)
        self.action_size = self.one_hot.size + spaces.continuous_action_size
        self.joint_action_count = count_joint_actions(spaces.discrete_action_sizes)
        self.joint = JointActions(spaces.discrete_action_sizes) if self.joint_action_count else None
        self._is_wide = max(spaces.discrete_action_sizes, default=0) >= MIN_WIDE_VALUES
        self.register_buffer(
            "choice_starts", torch.tensor(np.cumsum([0, *spaces.discrete_action_sizes])[:-1]), persistent=False
        )
        self.linear = nn.Linear(self.action_size * action + reward, size, bias=False)
        nn.init.normal_(self.linear.weight, std=0.5 / spaces.action_size**0.5)

    def forward(self, embeddings: Tensor, previous: Tensor, reward_size: Tensor | None) -> Tensor:
        """With `reward_size=None` only the reward's sign is used."""
        entries = previous.flatten(0, -2).T.contiguous()  # operations over a short last axis are several times slower
        discrete_actions, continuous_actions, reward = entries.tensor_split([self._discrete_count, -1])
        result, weight, inputs = embeddings.flatten(0, -2), self.linear.weight, []
        if self._uses_action and self._is_wide:
            result, weight = result + self._look_up_columns(discrete_actions), weight[:, self.one_hot.size :]
        elif self._uses_action and self._discrete_count:
            inputs.append(self.one_hot(discrete_actions, is_transposed=True))
        if self._uses_action and len(continuous_actions):
            inputs.append(continuous_actions.clamp(-1, 1))
        if self._uses_reward:
            inputs.append(REWARD_SIGN_SIZE * reward.sign() if reward_size is None else symlog(reward / reward_size))
        return (torch.addmm(result, torch.cat(inputs).T, weight.T) if inputs else result).view_as(embeddings)

    def encode_actions(self, previous: Tensor) -> Tensor:
        return encode_actions(previous[..., :-1], self.one_hot, self._discrete_count)

    def get_joint_actions(self, previous: Tensor) -> Tensor:
        if self.joint is None:
            raise InputError(f"Joint actions need discrete actions with fewer than {MIN_WIDE_VALUES} combinations.")
        return self.joint.compute_indices(previous)

    def get_rewards[Array: (Tensor, np.ndarray)](self, previous: Array) -> Array:
        """Zeros if the reward is not an input of the agent."""
        return previous[..., -1] if self._uses_reward else previous[..., -1] * 0

    def _look_up_columns(self, discrete_actions: Tensor) -> Tensor:
        """[entries, rows] -> [rows, size]. Equals `linear` over one-hot actions, whatever their sizes."""
        indices = discrete_actions.long().clamp(min=0) + self.choice_starts[:, None]
        columns = self.linear.weight.index_select(1, indices.flatten()).view(-1, *indices.shape)
        return (columns * (discrete_actions >= 0)).sum(1).T

    def get_next_inputs(self, batch: Segment) -> np.ndarray:
        """[envs, steps, ...]: each step's action and reward, the next step's inputs unless the episode ends."""
        return np.concatenate([batch.actions, batch.rewards[..., None]], axis=2)

    def get_step_inputs(self, batch: Segment) -> np.ndarray:
        shifted = np.concatenate([batch.state[PREVIOUS_INPUTS][:, None], self.get_next_inputs(batch)[:, :-1]], axis=1)
        return np.where(batch.first[..., None], self.initial_inputs, shifted)
