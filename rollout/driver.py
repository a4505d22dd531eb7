"""One agent stepping a pool of environments."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..agent.agent import Agent, Decision
from ..agent.policy import Policy
from ..common.config import Config
from ..common.data.episodes import Episodes
from ..common.data.frames import BoolArray, IndexArray
from ..envs.probe import require_spaces
from ..envs.stepping.factory import make_pool
from ..envs.stepping.pool import StepResult


class Observer:
    """Hooks that can inspect and modify the agent's inputs and actions. Frame indices are valid for one step only."""

    def before_decision(self, driver: "Driver", env_indices: np.ndarray) -> None:
        """Changes to the agent's state last."""

    def get_slot_override(self, driver: "Driver", env_indices: np.ndarray) -> IndexArray | None:
        """Frame indices that replace the agent's slots for this step, or None."""
        return None

    def on_decision(self, driver: "Driver", decision: Decision) -> None:
        """Called before the step, while the pool and the agent still hold the decision's inputs."""

    def on_step(self, driver: "Driver", env_indices: np.ndarray, step_result: StepResult) -> None:
        """Called after the step, before any reset."""


NULL_OBSERVER = Observer()


class Transition(NamedTuple):
    masks: BoolArray | None
    decision: Decision
    step_result: StepResult
    episodes: Episodes | None  # a row for each of the agent's episodes that ended, if any


class Driver:
    """An environment whose episode has ended needs `reset`. With `rng=None` the agent selects greedy actions."""

    def __init__(
        self,
        policy: Policy,
        config: Config,
        rng: np.random.Generator | None,
        max_length: int | None = None,
    ) -> None:
        self.pool = make_pool(config, policy.spaces, max_length)
        self.table = self.pool.table
        self.agent = Agent(policy, self.table, rng)
        self.episode_ids = np.zeros(0, np.int64)  # each environment's task episode ID, assigned in start order
        self.started_count = 0
        self._push_counts = np.zeros(0, np.int64)

    def add_envs(self, seeds: Sequence[int], task_description: str) -> None:
        """Add an environment per seed. `task_description` names the task in the error for mismatched spaces."""
        self.pool.add_envs(seeds)
        require_spaces(self.pool.spaces, self.agent.policy.spaces, task_description)
        self.agent.add_envs(len(seeds))
        self.episode_ids = np.append(self.episode_ids, self._allocate_episode_ids(len(seeds)))
        self._push_counts = np.append(self._push_counts, np.zeros(len(seeds), np.int64))

    def reset(self, env_indices: np.ndarray, seeds: Sequence[int] | None = None) -> None:
        if len(env_indices):
            self.agent.reset(env_indices)
            env_indices = self.pool.reset(env_indices, seeds)
            self.episode_ids[env_indices], self._push_counts[env_indices] = (
                self._allocate_episode_ids(len(env_indices)),
                0,
            )

    def _allocate_episode_ids(self, count: int) -> np.ndarray:
        self.started_count += count
        return np.arange(self.started_count - count, self.started_count)

    def step(self, env_indices: np.ndarray, observer: Observer = NULL_OBSERVER) -> Transition:
        """`env_indices` must be ascending."""
        pool, agent = self.pool, self.agent
        observer.before_decision(self, env_indices)
        masks, slot_override = pool.get_masks(env_indices), observer.get_slot_override(self, env_indices)
        decision = agent.decide(env_indices, pool.observations[env_indices], masks, slot_override)
        observer.on_decision(self, decision)
        step_result, is_push, episodes = pool.step(env_indices, decision.actions), decision.writes != 0, None
        self._push_counts[env_indices] += is_push
        if step_result.episode_scores:
            is_done = step_result.terminated | step_result.truncated
            returns, lengths, successes, completed, wrapped_returns = np.array(step_result.episode_scores).T.copy()
            pushes, ages = (
                self._push_counts[env_indices[is_done]].astype(float),
                agent.get_slot_ages(env_indices[is_done]),
            )
            unchanged_lengths = lengths / (1 + pushes - is_push[is_done])
            columns = returns, lengths, successes, completed, pushes, ages, unchanged_lengths, wrapped_returns
            episodes = Episodes(*columns, info=step_result.episode_info)
        agent.advance(decision, step_result.rewards)
        observer.on_step(self, env_indices, step_result)
        return Transition(masks, decision, step_result, episodes)

    def close(self) -> None:
        self.pool.close()
