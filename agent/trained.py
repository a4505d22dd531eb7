"""Inference with a trained agent in user code."""

import math
import warnings
from pathlib import Path
from typing import Any, SupportsFloat

import numpy as np

from ..common.compute.tensors import limit_threads
from ..common.data.actions import ActionConverter
from ..common.data.frames import BoolArray, Frame, FrameTable
from ..common.data.masks import MaskConverter
from ..common.data.observations import ObservationConverter, convert_reward, convert_to_numpy
from ..common.errors import InputError
from ..common.store.checkpoints import CheckpointName
from .agent import Agent, Decision
from .saved import SavedPolicy

OMITTED: Any = object()


class TrainedAgent:
    """Keeps its memory state until `reset`. It runs one episode with `act`, or several with `act_batch`."""

    def __init__(self, saved: SavedPolicy, seed: int | None = None) -> None:
        self._policy = policy = saved.get_standalone_policy()
        self._action_converter, self._mask_converter = ActionConverter(policy.spaces), MaskConverter(policy.spaces)
        self._needs_reward = saved.config.agent.previous_reward
        self._needs_mask = saved.checkpoint.state["counters"]["has_masks"]
        self._rng = np.random.default_rng(seed)
        self._create_agent(())

    def _create_agent(self, batch_shape: tuple[int, ...]) -> None:
        self._batch_shape, self._table = batch_shape, FrameTable()
        self._observation_converter = ObservationConverter(self._policy.spaces, batch_shape)
        self._agent, self._env_indices = Agent(self._policy, self._table, self._rng), np.arange(math.prod(batch_shape))
        self._agent.add_envs(len(self._env_indices))
        self._pending_decision: Decision | None = None  # applied once its reward is known

    def reset(self) -> None:
        """Call at the start of each episode of `act`, and before a batch of another size."""
        self._agent.reset(self._env_indices)
        self._pending_decision = None

    def act(
        self, observation: Any, reward: SupportsFloat | None = None, greedy: bool = False, mask: Any = OMITTED
    ) -> Any:
        """Return an action for the environment. `reward` is the previous step's. `mask` is true for allowed actions.

        After an episode's first step, each of the two is required if the agent was trained with it. `mask=None` allows
        every action.
        """
        self._require_batch_shape(())
        frame = [values[None] for values in self._observation_converter(observation)]
        mask = self._find_masks(mask, observation, "act(..., mask=mask)")
        masks = None if mask is None else self._mask_converter.convert(mask)[None]
        rewards = None if reward is None else np.array([convert_reward(reward)])
        return self._action_converter(self._decide(frame, np.zeros(1, bool), rewards, greedy, masks))[0]

    def act_batch(
        self, observations: Any, episode_starts: Any, rewards: Any = None, greedy: bool = False, masks: Any = OMITTED
    ) -> Any:
        """As `act`, for observations and actions that are batched as those of a `VectorEnv`.

        `episode_starts` has a boolean for each row: whether its observation is an episode's first.
        """
        starts = convert_to_numpy(episode_starts)
        if starts.ndim != 1 or not len(starts) or starts.dtype.kind not in "biuf" or (starts != (starts != 0)).any():
            raise InputError(f"episode_starts must have one boolean for each row, and is {episode_starts!r:.80}.")
        self._require_batch_shape(starts.shape)
        if rewards is not None and (rewards := convert_to_numpy(rewards).astype(float).ravel()).shape != starts.shape:
            raise InputError(f"There are {len(rewards)} rewards for {len(starts)} rows.")
        masks = self._find_masks(masks, observations, "act_batch(..., masks=masks)")
        masks = None if masks is None else self._mask_converter.convert_batch(masks, np.ones(len(starts), bool))
        actions = self._decide(self._observation_converter(observations), starts != 0, rewards, greedy, masks)
        return self._action_converter.convert_batch(actions, np.asarray)

    def _require_batch_shape(self, batch_shape: tuple[int, ...]) -> None:
        if batch_shape != self._batch_shape:
            if self._pending_decision:
                raise InputError("Call reset() before changing the batch's size, or between act and act_batch.")
            self._create_agent(batch_shape)

    def _decide(
        self, frames: Frame, starts: BoolArray, rewards: np.ndarray | None, greedy: bool, masks: BoolArray | None
    ) -> np.ndarray:
        """Validates before it changes any state."""
        self._observation_converter.check(list(map(list, frames)))
        if rewards is None and self._pending_decision and self._needs_reward and not starts.all():
            raise InputError(
                "The agent was trained to see its last reward. Call act(observation, reward), and reset() at the "
                "start of each episode; or pass rewards to act_batch."
            )
        if rewards is not None and not np.isfinite(rewards).all():
            raise InputError(f"The reward must be a finite number, and not {rewards[~np.isfinite(rewards)][0]}.")
        agent = self._agent
        if self._pending_decision:
            agent.advance(self._pending_decision, np.zeros(len(starts)) if rewards is None else rewards)
        if starts.any():
            agent.reset(np.flatnonzero(starts))
        agent.compact_frame_table()
        agent.rng = None if greedy else self._rng
        frame_indices = np.array(self._table.add_batch(frames, range(len(starts))), np.int32)
        with limit_threads(1):  # one step is too small to parallelise
            self._pending_decision = agent.decide(self._env_indices, frame_indices, masks)
        return self._pending_decision.actions

    def _find_masks(self, masks: Any, observations: Any, example_call: str) -> Any:
        is_omitted = masks is OMITTED
        if is_omitted or masks is None:
            masks = self._mask_converter.find_in_observation(observations, *self._batch_shape)
        if masks is None and is_omitted and self._needs_mask:
            message = (
                f"The agent was trained with action masks. Pass the current one as {example_call}, "
                f"or mask{'s' * len(self._batch_shape)}=None to allow every action."
            )
            if self._pending_decision:
                raise InputError(message)
            warnings.warn(message, stacklevel=3)
        return masks


def load(run_dir: str | Path, checkpoint: CheckpointName = "latest", seed: int | None = None) -> TrainedAgent:
    """Load a run's checkpoint ("latest", "best" or a step), or a .safetensors file from `vsmm export`.

    No environment is needed. `seed` seeds action sampling.
    """
    saved = SavedPolicy(run_dir, checkpoint)
    saved.warn_of_regression()
    return TrainedAgent(saved, seed)
