"""A pool whose environments are the rows of one `gymnasium.vector.VectorEnv`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from ...common.data.frames import EMPTY, BoolArray, Frame
from ...common.data.masks import MASK_KEY
from ...common.data.observations import ObservationConverter
from ...common.data.segment import MAX_REWARD
from ...common.errors import InputError
from ...common.randomness import seed_globals
from ...common.seeds import convert_to_vector_seed
from ..adapters.stock_wrappers import separate_video_directories
from ..vector_tasks import make_vector_env
from .calls import guard_env_call
from .meter import find_task_layer, iterate_layers
from .pool import EpisodeScore, Pool, StepResult, make_reward_error
from .vector_info import select_numbers, select_values
from .vector_meter import VectorMeter, convert_column, get_presence
from .watchdog import WATCHDOG


def _resets_in_next_step(env: VectorEnv) -> bool:
    mode = getattr(mode := env.metadata.get("autoreset_mode"), "value", mode)
    if mode not in (AutoresetMode.NEXT_STEP.value, AutoresetMode.SAME_STEP.value):
        raise InputError(
            f"The VectorEnv's metadata['autoreset_mode'] is {mode}. It must reset its environments by itself, and "
            "declare when: set it to gymnasium.vector.AutoresetMode.NEXT_STEP or SAME_STEP."
        )
    return mode == AutoresetMode.NEXT_STEP.value


def _find_mask_method(env: VectorEnv) -> Callable[[], Any] | None:
    for layer in iterate_layers(env):
        if callable(method := getattr(layer, "action_masks", None)):
            return method
        if isinstance(layer, SyncVectorEnv | AsyncVectorEnv) and all(layer.call("has_wrapper_attr", "action_masks")):
            return lambda layer=layer: list(layer.call("action_masks"))
    return None


def _make_array_converter(observation: Any) -> Callable[[np.ndarray], Any]:
    """Return a conversion to the array type of `observation`, since an environment takes the type that it returns."""
    while isinstance(observation, Mapping | tuple):
        observation = next(iter(observation.values() if isinstance(observation, Mapping) else observation))
    if hasattr(observation, "requires_grad"):
        import torch

        return partial(torch.as_tensor, device=observation.device)
    return observation.__array_namespace__().asarray if hasattr(observation, "__array_namespace__") else np.asarray


class VectorPool(Pool):
    """The `VectorEnv` resets a row by itself, so `reset` without seeds only makes that episode the current one.

    With AutoresetMode.NEXT_STEP, the row first spends a step on that reset, which `step` reports as not `valid`.
    """

    has_independent_envs = False

    def add_envs(self, seeds: Sequence[int]) -> None:
        assert not self._envs
        task, env_count, seed = self._task, len(seeds), convert_to_vector_seed(seeds[0])
        with guard_env_call("start"):
            seed_globals(seed)
            self._envs.append(env := make_vector_env(task.name, env_count, task.options, task.wrappers, seed))
            separate_video_directories(env, seed)
            self._resets_in_next_step, self._mask_method = _resets_in_next_step(env), _find_mask_method(env)
            WATCHDOG.completed_call_count += 1
        self._add_rows(env_count, env.single_observation_space, env.single_action_space)
        self._batch_converter = ObservationConverter(self.spaces, (env_count,))
        self._task_meter = self._wrapped_meter = VectorMeter(env_count)
        if (task_layer := find_task_layer(env)) is not env:
            self._task_meter = VectorMeter(env_count)
            self._task_meter.attach(task_layer)
        self.reset(np.arange(env_count), seeds)

    def reset(self, env_indices: np.ndarray, seeds: Sequence[int] | None = None) -> np.ndarray:
        if seeds:
            self._reset_all(convert_to_vector_seed(seeds[0]))
        previous_sizes, rows = self._get_table_sizes(), env_indices[~self._is_resetting[env_indices]]
        self.observations[rows] = self.table.add_batch(self._frames, rows.tolist())
        self._validate_new_frames(previous_sizes)
        self.lengths[env_indices], self._is_running[env_indices] = 0, True
        self._clear_scores(env_indices)
        return env_indices

    def _reset_all(self, seed: int) -> None:
        self._is_resetting = np.zeros(len(self), bool)  # the row's next step only resets it
        self._is_running = np.zeros(len(self), bool)
        with guard_env_call("reset"):
            seed_globals(seed)
            observation, info = self.first_env.reset(seed=seed)
            WATCHDOG.completed_call_count += 1
            self._convert_array = _make_array_converter(observation)
            self._read_observation(observation, info)

    def _clear_scores(self, rows: np.ndarray) -> None:
        for meter in {self._task_meter, self._wrapped_meter}:
            meter.clear_rows(rows)

    def _read_observation(self, observation: Any, info: Mapping[str, Any]) -> None:
        self._frames: Frame = self._batch_converter(observation)  # valid until the environment's next call
        self._info = info
        is_present = ~self._is_resetting  # an episode's final mask may allow nothing
        if self._mask_method:
            masks = self._mask_method()
        elif MASK_KEY in info:
            masks, is_present = info[MASK_KEY], is_present & get_presence(info, MASK_KEY, len(self))
        else:
            masks = self._mask_converter.find_in_observation(observation, len(self))
        self._masks = None if masks is None else self._mask_converter.convert_batch(masks, is_present)

    def get_masks(self, env_indices: np.ndarray) -> BoolArray | None:
        return None if self._masks is None else self._masks[env_indices]

    def get_running_returns(self) -> np.ndarray:
        return np.where(self._is_running, self._task_meter.returns, 0)

    def get_info_values(self, name: str, env_indices: np.ndarray) -> list[Any]:
        values = select_values(self._info, name, env_indices, len(self))
        if "final_info" not in self._info:
            return values
        final_values = select_values(self._info["final_info"], name, env_indices, len(self))
        return [
            pair[is_running]
            for *pair, is_running in zip(final_values, values, self._is_running[env_indices].tolist(), strict=True)
        ]

    def _fill_omitted_rows(self, env_indices: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The `VectorEnv` steps every row, so each needs an allowed action."""
        if len(env_indices) == len(self):
            return actions
        all_actions = np.zeros((len(self), self.spaces.action_size), np.float32)
        if self._masks is not None and (discrete_count := len(self.spaces.discrete_action_sizes)):
            all_actions[:, :discrete_count] = self._mask_converter.select_first_allowed(self._masks)
        all_actions[env_indices] = actions
        return all_actions

    def step(self, env_indices: np.ndarray, actions: np.ndarray) -> StepResult:
        env_count, valid, previous_sizes = len(self), ~self._is_resetting[env_indices], self._get_table_sizes()
        action = self._action_converter.convert_batch(
            self._fill_omitted_rows(env_indices, actions), self._convert_array
        )
        with guard_env_call("step"):
            observation, rewards, terminated, truncated, info = result = self._envs[0].step(action)
            WATCHDOG.completed_call_count += 1
            self._wrapped_meter.record_step(result)
            terminated = convert_column(terminated, env_count, "terminations").astype(bool)
            truncated = convert_column(truncated, env_count, "truncations").astype(bool)
            if self._resets_in_next_step:
                self._require_next_step_reset(terminated | truncated, info)
                self._is_resetting = terminated | truncated
            self._read_observation(observation, info)
            rewards = np.where(valid, convert_column(rewards, env_count, "rewards")[env_indices].astype(float), 0)
            if not (is_allowed := np.abs(rewards) <= MAX_REWARD).all():
                raise make_reward_error(rewards[~is_allowed][0].item())
            self.lengths[env_indices] += valid
            # Both flags mean truncation, as for a single environment.
            is_final, has_ended = truncated & (not self._resets_in_next_step), terminated[env_indices] | ~valid
            truncated = truncated[env_indices] | ((self.lengths[env_indices] == self.max_length) & ~has_ended)
            terminated, frame_indices = has_ended & ~truncated, np.full(len(env_indices), EMPTY, np.int32)
            continuing_rows = env_indices[is_continuing := ~(terminated | truncated)]
            for position in np.flatnonzero(truncated).tolist():
                row = int(env_indices[position])
                frame = self._get_final_frame(info, row) if is_final[row] else [part[row] for part in self._frames]
                frame_indices[position] = self._add_final_frame(row, frame)
            frame_indices[is_continuing] = self.table.add_batch(self._frames, continuing_rows.tolist())
        self._validate_new_frames(previous_sizes)
        # A row whose episode has ended keeps its last acted frame, as the observation of its invalid step.
        self.observations[continuing_rows] = frame_indices[is_continuing]
        episode_scores = self._finish_episodes(ended_rows := env_indices[~is_continuing])
        episode_info, has_episode = {}, valid[~is_continuing]
        if has_episode.any():
            episode_info = select_numbers(info.get("final_info", info), ended_rows, has_episode, env_count)
        if self._task.info_keys:
            self._add_to_info_totals(env_indices[valid])
        return StepResult(rewards, terminated, truncated, valid, frame_indices, episode_scores, episode_info)

    def _require_next_step_reset(self, is_done: BoolArray, info: Mapping[str, Any]) -> None:
        if "final_obs" in info or "final_info" in info or (is_done & self._is_resetting).any():
            raise InputError(
                "The VectorEnv declares AutoresetMode.NEXT_STEP, but returned a final_obs or final_info, or ended "
                "an episode in a step that should only reset. Correct its metadata['autoreset_mode']."
            )

    def _get_final_frame(self, info: Mapping[str, Any], row: int) -> Frame | None:
        """`final_obs` is an object array of single observations, as Gymnasium's, or else a batched observation."""
        if not get_presence(info, "final_obs", len(self))[row]:
            return None
        observations = info["final_obs"]
        if isinstance(observations, list) or (isinstance(observations, np.ndarray) and observations.dtype == object):
            return None if observations[row] is None else self._observation_converter(observations[row])
        return [part[row] for part in self._batch_converter(observations)]

    def _finish_episodes(self, rows: np.ndarray) -> list[EpisodeScore]:
        """Values that the task layer omits fall back to the wrappers'. An invalid step gives a length of 0."""
        if not len(rows):
            return []
        task_meter, wrapped_meter, self._is_running[rows] = self._task_meter, self._wrapped_meter, False
        scores = np.where(np.isnan(task_meter.scores[rows]), wrapped_meter.scores[rows], task_meter.scores[rows])
        columns = task_meter.returns[rows], self.lengths[rows], *scores.T, wrapped_meter.returns[rows]
        episode_scores = map(EpisodeScore, *(column.tolist() for column in columns))
        return [score if score.length else EpisodeScore() for score in episode_scores]
