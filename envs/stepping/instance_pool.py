"""A pool of separate Gymnasium environments."""

from collections.abc import Sequence
from enum import EnumType
from typing import Any

import gymnasium as gym
import numpy as np

from ...common.data.frames import EMPTY, BoolArray
from ...common.data.info import collect_numbers, find_entry
from .calls import guard_env_call
from .instance import Instance
from .pool import Pool, StepResult
from .watchdog import WATCHDOG


class InstancePool(Pool):
    has_independent_envs = True

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.instances: list[Instance] = []
        self._masks: dict[int, BoolArray] = {}  # by env_index, if the last step returned a mask
        self._truncated_indices: set[int] = set()
        self._infos: dict[int, dict[str, Any] | None] = {}  # by env_index

    def add_envs(self, seeds: Sequence[int]) -> None:
        with guard_env_call("start"):
            for seed in seeds:
                self.instances.append(instance := Instance(self._task, seed))
                self._envs.append(instance.env)
                WATCHDOG.completed_call_count += 1
        self._add_rows(len(seeds), self.first_env.observation_space, self.first_env.action_space)
        self.reset(np.arange(len(self) - len(seeds), len(self)), seeds)

    def reset(self, env_indices: np.ndarray, seeds: Sequence[int] | None = None) -> np.ndarray:
        previous_sizes = self._get_table_sizes()
        for env_index in self._truncated_indices.intersection(env_indices.tolist()):
            self._replace_instance(env_index)
        with guard_env_call("reset"):
            for env_index, seed in zip(env_indices.tolist(), seeds or [None] * len(env_indices), strict=True):
                observation, info = self.instances[env_index].reset(seed)
                WATCHDOG.completed_call_count += 1
                self.observations[env_index] = self.table.add(self._observation_converter(observation))
                self._update_mask(env_index, observation, info)
                self._infos[env_index] = info
        self._validate_new_frames(previous_sizes)
        self.lengths[env_indices] = 0
        return env_indices[[self.instances[env_index].length == 0 for env_index in env_indices.tolist()]]

    def _replace_instance(self, env_index: int) -> None:
        """Recreate an environment truncated at `max_length`: not every environment supports a mid-episode reset."""
        self._truncated_indices.remove(env_index)
        with guard_env_call("start"):
            self.instances[env_index].env.close()
            self.instances[env_index] = Instance(self._task, self.instances[env_index].seed)
            self._envs[env_index] = self.instances[env_index].env
            WATCHDOG.completed_call_count += 1

    def step(self, env_indices: np.ndarray, actions: np.ndarray) -> StepResult:
        add_frame, convert_observation, infos = self.table.add, self._observation_converter, self._infos
        results, episode_scores, final_infos, previous_sizes = [], [], [], self._get_table_sizes()
        with guard_env_call("step"):
            for env_index, action in zip(env_indices.tolist(), self._action_converter(actions), strict=True):
                instance = self.instances[env_index]
                observation, reward, terminated, truncated, info = instance.step(action)
                WATCHDOG.completed_call_count += 1
                infos[env_index] = info
                is_at_limit = instance.length == self.max_length
                if is_at_limit and not (terminated or truncated):
                    truncated = True
                    self._truncated_indices.add(env_index)
                if terminated or truncated:
                    frame = None if terminated or observation is None else convert_observation(observation)
                    frame_index = EMPTY if terminated else self._add_final_frame(env_index, frame)
                    infos[env_index] = info and dict(info)  # `finish_episode` may reset, and reuse the dict
                    final_infos.append(infos[env_index])
                    episode_scores.append(instance.finish_episode(terminated and not is_at_limit))
                else:
                    frame_index = add_frame(convert_observation(observation))
                    if info or instance.has_masks or self._masks:
                        self._update_mask(env_index, observation, info)
                results.append((reward, terminated, truncated, frame_index))
        self._validate_new_frames(previous_sizes)
        rewards, terminated, truncated, observations = zip(*results, strict=True)
        self.lengths[env_indices] += 1
        self._add_to_info_totals(env_indices)
        self.observations[env_indices] = observations
        return StepResult(
            np.array(rewards),
            np.array(terminated),
            np.array(truncated),
            np.ones(len(results), bool),
            self.observations[env_indices],
            episode_scores,
            collect_numbers(final_infos),
        )

    def get_action_names(self) -> list[str]:
        """Reads them as Atari and MiniGrid expose them."""
        env, action_sizes = self.instances[0].env.unwrapped, self.spaces.discrete_action_sizes
        meanings, actions = getattr(env, "get_action_meanings", None), getattr(env, "actions", None)
        if self.instances[0].env.action_space != env.action_space or not isinstance(
            env.action_space, gym.spaces.Discrete
        ):
            return []
        names = meanings() if meanings else [*actions.__members__] if isinstance(actions, EnumType) else []
        return [str(name) for name in names] if len(names) >= action_sizes[0] else []

    def get_masks(self, env_indices: np.ndarray) -> BoolArray | None:
        if not self._masks:
            return None
        default_mask = np.ones(sum(self.spaces.discrete_action_sizes), bool)
        return np.stack([self._masks.get(env_index, default_mask) for env_index in env_indices.tolist()])

    def _update_mask(self, env_index: int, observation: Any, info: dict[str, Any] | None) -> None:
        mask = self.instances[env_index].get_mask(info)
        if mask is None:
            mask = self._mask_converter.find_in_observation(observation)
        if mask is None:
            self._masks.pop(env_index, None)
        else:
            self._masks[env_index] = self._mask_converter.convert(mask)

    def get_running_returns(self) -> np.ndarray:
        return np.array([instance.get_score().task_return for instance in self.instances])

    def get_info_values(self, name: str, env_indices: np.ndarray) -> list[Any]:
        entries = (find_entry(self._infos[env_index], name) for env_index in env_indices.tolist())
        return [table.get(key) for table, key in entries]
