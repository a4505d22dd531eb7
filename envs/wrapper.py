"""The visual memory as a Gymnasium wrapper, for use with any trainer."""

from collections import deque
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from ..common.data.actions import ActionConverter
from ..common.data.gym_spaces import describe_spaces
from ..common.data.observations import ObservationConverter
from ..common.errors import InputError

Observation = dict[str, np.ndarray]


class FrameMemory(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Adds `capacity` slots to an environment with image observations and Discrete or MultiDiscrete actions.

    An observation contains `frame`, `slot0` (the newest) to `slot{capacity - 1}`, and `filled`, which distinguishes an
    empty slot from a black frame. An action is the environment's, counted from 0, followed by 1 to push or 0 to skip.
    """

    def __init__(
        self, env: gym.Env, capacity: int = 1, frame_key: str | None = None, channels: str | None = None
    ) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, capacity=capacity, frame_key=frame_key, channels=channels)
        gym.Wrapper.__init__(self, env)
        if capacity < 1:
            raise InputError(f"capacity = {capacity}: it must be at least 1.")
        spaces = describe_spaces(env.observation_space, env.action_space, frame_key, channels, quantise=True)
        if spaces.continuous_action_size:
            raise InputError(f"The action space {env.action_space} is continuous. FrameMemory needs discrete actions.")
        self._observation_converter, self._action_converter = ObservationConverter(spaces), ActionConverter(spaces)
        self._image_keys = ["frame", *(f"slot{slot}" for slot in range(capacity))]
        images = {name: gym.spaces.Box(0, 255, spaces.components[0].shape, np.uint8) for name in self._image_keys}
        self.observation_space = gym.spaces.Dict({**images, "filled": gym.spaces.MultiBinary(capacity)})
        self.action_space = gym.spaces.MultiDiscrete([*spaces.discrete_action_sizes, 2])
        self._slots: deque[np.ndarray] = deque(maxlen=capacity)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, dict]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._slots.clear()
        return self._build_observation(observation), info

    def step(self, action: np.ndarray) -> tuple[Observation, SupportsFloat, bool, bool, dict]:
        action = np.asarray(action)
        if action[-1] == 1:
            self._slots.appendleft(self._frame)
        observation, reward, terminated, truncated, info = self.env.step(self._action_converter(action[None, :-1])[0])
        return self._build_observation(observation), reward, terminated, truncated, info

    def _build_observation(self, observation: Any) -> Observation:
        self._frame = self._observation_converter(observation)[0].copy()
        empty_slots = [np.zeros_like(self._frame)] * (len(self._image_keys) - 1 - len(self._slots))
        images = {
            name: image.copy()
            for name, image in zip(self._image_keys, [self._frame, *self._slots, *empty_slots], strict=True)
        }
        return images | {"filled": np.array([1] * len(self._slots) + [0] * len(empty_slots), np.int8)}
