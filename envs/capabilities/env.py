"""A capability task as a Gymnasium environment, batched or single."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from ...common.errors import InputError, make_unknown_name_error
from .forms import FORMS
from .scripts import CUE, KIND, QUERY, lay_out_phases
from .tasks import TASKS

MAX_BLOCK_EPISODES, BLOCK_STEPS = 256, 2**16  # of one difficulty, generated together


class CapabilityEnv(VectorEnv):
    """An episode's return is 1 if every answer is correct, and 0 on average for the best policy without memory.

    Each episode takes one of the values of `difficulty` at random. The spaces are those of `max_difficulty`, by default
    the largest of them. `info["action_mask"]` has the allowed actions; any other is a wrong answer or has no effect.
    """

    def __init__(
        self,
        num_envs: int,
        task: str,
        difficulty: int | Sequence[int] | None = None,
        max_difficulty: int | None = None,
        form: str = "vectors",
    ) -> None:
        task_type = TASKS[task]
        levels = task_type.levels if difficulty is None else np.ravel(difficulty).tolist()
        if not levels or not all(type(level) is int and level >= task_type.min_difficulty for level in levels):
            raise InputError(
                f"difficulty = {difficulty!r}: it must be one or more integers from {task_type.min_difficulty}."
            )
        if max_difficulty is not None and not (type(max_difficulty) is int and max_difficulty >= max(levels)):
            raise InputError(f"max_difficulty = {max_difficulty!r}: it must be an integer from {max(levels)}.")
        if form not in FORMS:
            raise make_unknown_name_error("form", form, FORMS)
        self._task, self._levels = task_type(max_difficulty or max(levels)), levels
        self._form = FORMS[form](self._task)
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = self._form.space
        self.single_action_space = gym.spaces.Discrete(self._task.action_count)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._rows, self._block = np.arange(num_envs), None

    def _generate_block(self) -> np.ndarray:
        """Return new episodes in random order, as a structured array."""
        rng, task = self.np_random, self._task
        count = int(np.clip(BLOCK_STEPS // max(self._levels), 1, MAX_BLOCK_EPISODES))
        scripts = [lay_out_phases(rng, task.generate_phases(rng, count, level)) for level in self._levels]
        step_count = 1 + max(steps.shape[1] for steps, _ in scripts)  # with a blank final observation
        fields = [("steps", np.int32, (step_count, 4)), ("length", int), ("chance", float), ("query_count", int)]
        block = np.zeros((len(scripts), count), fields)
        block["steps"][..., KIND + 1 :] = -1
        for episodes, level, (steps, lengths) in zip(block, self._levels, scripts, strict=True):
            episodes["steps"][:, : steps.shape[1]], episodes["length"] = steps, lengths
            episodes["chance"], episodes["query_count"] = (
                task.get_chance_accuracy(level),
                (steps[..., KIND] == QUERY).sum(1),
            )
        return block.ravel()[rng.permutation(block.size)]

    def _take_episodes(self, count: int) -> np.ndarray:
        while self._block is None or len(self._block) < count:
            self._block = (
                self._generate_block() if self._block is None else np.concatenate([self._block, self._generate_block()])
            )
        episodes, self._block = self._block[:count], self._block[count:]
        return episodes

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._block = self._block if seed is None else None
        self._episodes = self._take_episodes(self.num_envs).copy()
        self._actions = np.zeros(self._episodes["steps"].shape[:2], np.int64)
        self._times, self._correct_counts = np.zeros((2, self.num_envs), np.int64)
        self._unpaid_rewards = np.zeros(self.num_envs)
        return self._observe()

    def _observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        self._items = self._episodes["steps"][self._rows, self._times]
        return self._form.render_items(self._items, self.np_random), {
            "action_mask": self._task.compute_masks(self._items)
        }

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        task, episodes, times = self._task, self._episodes, self._times
        self._actions[self._rows, times], rewards = actions, np.zeros(self.num_envs)
        if len(rows := np.flatnonzero(self._items[:, KIND] == QUERY)):
            is_correct, chance = (
                task.check_answers(episodes["steps"][rows], self._actions[rows], times[rows]),
                episodes["chance"][rows],
            )
            self._correct_counts[rows] += is_correct
            scores = (is_correct - chance) / (1 - chance) / episodes["query_count"][rows]
            (self._unpaid_rewards if task.pays_at_end else rewards)[rows] += scores
        times += 1
        if len(rows := np.flatnonzero(times > episodes["length"])):  # these only reset
            episodes[rows] = self._take_episodes(len(rows))
            times[rows] = self._correct_counts[rows] = self._unpaid_rewards[rows] = 0
        (observations, info), terminated = self._observe(), times == episodes["length"]
        if task.cue_reward:
            rewards += task.cue_reward * (self._items[:, KIND] == CUE) - task.cue_reward * terminated
        info |= {"is_success": self._correct_counts == episodes["query_count"], "_is_success": terminated}
        return observations, rewards + self._unpaid_rewards * terminated, terminated, np.zeros_like(terminated), info


class SingleCapabilityEnv(gym.Env):
    """One row of a `CapabilityEnv`, for trainers that take no `VectorEnv`."""

    def __init__(self, **options: Any) -> None:
        self._batch = CapabilityEnv(1, **options)
        self.observation_space, self.action_space = (
            self._batch.single_observation_space,
            self._batch.single_action_space,
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        observations, info = self._batch.reset(seed=seed)
        return observations[0], {"action_mask": info["action_mask"][0]}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observations, rewards, terminated, _, info = self._batch.step(np.array([action]))
        success = {"is_success": bool(info["is_success"][0])} if terminated[0] else {}
        return (
            observations[0],
            float(rewards[0]),
            bool(terminated[0]),
            False,
            {"action_mask": info["action_mask"][0]} | success,
        )
