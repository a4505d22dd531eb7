"""The interface of a pool: environments stepped together, whose observations become frame table indices."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from ...common.config import Config
from ...common.data.actions import ActionConverter
from ...common.data.frames import BoolArray, Frame, FrameTable, IndexArray
from ...common.data.gym_spaces import describe_spaces
from ...common.data.info import InfoColumns, convert_number
from ...common.data.masks import MaskConverter
from ...common.data.observations import ObservationConverter
from ...common.data.segment import MAX_REWARD
from ...common.data.spaces import Spaces
from ...common.errors import InputError, SignalExit
from .calls import guard_env_call
from .meter import iterate_layers
from .watchdog import WATCHDOG

log = logging.getLogger(__name__)


class EpisodeScore(NamedTuple):
    task_return: float = 0.0
    length: int = 0  # in agent steps; 0 if no task episode has ended
    success: float = math.nan
    completed_share: float = math.nan
    wrapped_return: float = 0.0


class StepResult(NamedTuple):
    """The result of one step. Each array has one row per stepped environment."""

    rewards: np.ndarray
    terminated: BoolArray
    truncated: BoolArray
    valid: BoolArray  # as `Segment.valid`
    observations: IndexArray  # EMPTY after a termination
    episode_scores: list[EpisodeScore]  # one entry per terminated or truncated environment
    episode_info: InfoColumns  # one row for each of those


def make_reward_error(reward: Any) -> InputError:
    return InputError(
        f"The environment returned the reward {reward!r:.100}. "
        f"A reward must be one number, finite and within ±{MAX_REWARD:g}."
    )


class Pool(ABC):
    """Environments addressed by `env_index`. One whose episode has ended must be `reset` before its next step.

    Seeding an environment also seeds the global generators, so use a pool inside an `IsolatedRngState`. Observations
    are converted for a policy with `expected_spaces`. Episodes are truncated after `max_length` steps. Of a
    curriculum or a mixture, a pool has only the first task.
    """

    # If false, `add_envs` may be called once, and a reset with seeds restarts every environment. One that a step
    # omits, or that `max_length` truncates, is unusable until such a reset.
    has_independent_envs: bool

    def __init__(
        self,
        config: Config,
        expected_spaces: Spaces | None = None,
        max_length: int | None = None,
        checks_mask_order: bool = True,
    ) -> None:
        self._task, self._expected_spaces, self.max_length = config.task.list_tasks()[0], expected_spaces, max_length
        self._checks_mask_order = checks_mask_order
        self._envs: list[Any] = []  # the open Gymnasium objects
        self.table = FrameTable()
        self.observations = np.zeros(0, np.int32)
        self.lengths = np.zeros(0, np.int64)  # steps in each current agent episode
        self.info_totals = np.zeros((0, 2, len(config.task.info_keys)))  # sums and counts over all steps so far

    def __len__(self) -> int:
        return len(self.observations)

    @property
    def first_env(self) -> gym.Env | gym.vector.VectorEnv:
        return self._envs[0]

    @abstractmethod
    def add_envs(self, seeds: Sequence[int]) -> None:
        """Add an environment for each seed, and start its first episode."""

    @abstractmethod
    def reset(self, env_indices: np.ndarray, seeds: Sequence[int] | None = None) -> np.ndarray:
        """Start agent episodes. Returns those of `env_indices` in which a task episode starts too."""

    @abstractmethod
    def step(self, env_indices: np.ndarray, actions: np.ndarray) -> StepResult: ...

    @abstractmethod
    def get_masks(self, env_indices: np.ndarray) -> BoolArray | None:
        """Return valid-action masks [env_count, sum(discrete_action_sizes)], or None if no environment has one."""

    @abstractmethod
    def get_running_returns(self) -> np.ndarray:
        """Return each environment's sum of the task's rewards in an episode that has not ended, or 0."""

    @abstractmethod
    def get_info_values(self, name: str, env_indices: np.ndarray) -> list[Any]:
        """Return an entry of the `info` from each environment's last `step` or `reset`, or None if that lacks it."""

    def render(self) -> Any:
        """Return the environment's own RGB image, or one for each row of a `VectorEnv`; None if it declares none."""
        env = self.first_env
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            return None
        with guard_env_call("render"), suppress(NotImplementedError):
            if env.unwrapped.render_mode != "rgb_array":
                env.unwrapped.render_mode = "rgb_array"
            return env.render()

    @property
    def has_time_limit(self) -> bool:
        return any(
            isinstance(layer, gym.wrappers.TimeLimit) or getattr(getattr(layer, "spec", None), "max_episode_steps", 0)
            for layer in iterate_layers(self.first_env)
        )

    def _add_to_info_totals(self, env_indices: np.ndarray) -> None:
        for column, name in enumerate(self._task.info_keys):
            numbers = np.array(list(map(convert_number, self.get_info_values(name, env_indices))))
            self.info_totals[env_indices, 0, column] += np.nan_to_num(numbers)
            self.info_totals[env_indices, 1, column] += ~np.isnan(numbers)

    def get_action_names(self) -> list[str]:
        """Return the names of a Discrete action's values, if the environment exposes them."""
        return []

    def _add_rows(self, count: int, observation_space: gym.Space, action_space: gym.Space) -> None:
        task = self._task
        spaces = describe_spaces(
            observation_space, action_space, task.frame_key, task.channels, task.quantise, task.max_pixels
        )
        self.spaces = spaces = spaces.align_to(self._expected_spaces) if self._expected_spaces else spaces
        self._observation_converter, self._action_converter = ObservationConverter(spaces), ActionConverter(spaces)
        self._mask_converter = MaskConverter(spaces, self._checks_mask_order)
        self.observations, self.lengths = np.pad(self.observations, (0, count)), np.pad(self.lengths, (0, count))
        self.info_totals = np.pad(self.info_totals, ((0, count), (0, 0), (0, 0)))

    def _add_final_frame(self, env_index: int, frame: Frame | None) -> int:
        """ViZDoom returns an all-zero frame on truncation. The value is then bootstrapped from the previous frame."""
        if frame is None or (
            self.spaces.components[0].kind == "image" and not any(component.any() for component in frame)
        ):
            return int(self.observations[env_index])
        return self.table.add(frame)

    def _get_table_sizes(self) -> list[int]:
        return [len(table.values) for table in self.table.tables] or [0] * len(self.spaces.components)

    def _validate_new_frames(self, previous_sizes: list[int]) -> None:
        self._observation_converter.check(
            [table.values[size:] for table, size in zip(self.table.tables, previous_sizes, strict=True)]
        )

    def close(self) -> None:
        """Log errors instead of raising: the caller has either finished or is handling another error."""
        close_error = None
        with WATCHDOG.track_call("close"):
            while self._envs:
                try:
                    self._envs.pop().close()
                except (EOFError, ConnectionError):  # its process has already exited, as after Ctrl-C
                    pass
                except SignalExit:
                    raise
                except (Exception, SystemExit) as error:
                    close_error = error
                WATCHDOG.completed_call_count += 1
        if close_error:
            log.warning("Closing an environment raised %r.", close_error)
