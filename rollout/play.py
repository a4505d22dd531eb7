"""Whole episodes played with a policy, for evaluation. Nothing here modifies a run."""

import math
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from ..agent.policy import Policy
from ..common.config import Config
from ..common.data.episodes import Episodes, compute_step_means
from ..common.randomness import IsolatedRngState
from ..common.seeds import make_evaluation_seeds
from .driver import NULL_OBSERVER, Driver, Observer

MAX_EVALUATION_ENVS = 64
EPISODE_MEANS = "success_rate", "completed_share", "mean_return", "mean_wrapped_return", "mean_length"


class PlayResult(NamedTuple):
    """The episodes of one task."""

    episodes: Episodes
    info_totals: np.ndarray  # [2, info keys]: the sums and counts of `task.info_keys`
    is_endless: bool  # all were cut off at `eval.endless_length`

    @staticmethod
    def create_empty(config: Config) -> "PlayResult":
        return PlayResult(Episodes.create_empty(config.slots), np.zeros((2, len(config.task.info_keys))), False)

    @staticmethod
    def concatenate(parts: list["PlayResult"]) -> "PlayResult":
        episodes, info_totals, endless_flags = zip(*parts, strict=True)
        return PlayResult(Episodes.concatenate(episodes), np.stack(info_totals).sum(0), any(endless_flags))

    def compute_means(self, config: Config, known_scores: list[str]) -> dict[str, Any]:
        """Episodes that were cut off have no return, only a mean reward per step."""
        episodes = self.episodes
        totals = np.column_stack([[episodes.returns.sum(), episodes.lengths.sum()], self.info_totals])
        means = episodes.compute_means(known_scores) | compute_step_means(totals, config.task.info_keys)
        return means | {key: None for key in EPISODE_MEANS if key in means and self.is_endless}


def play_tasks(
    policy: Policy,
    config: Config,
    episode_count: int,
    seed: int = 0,
    greedy: bool = False,
    observer: Observer = NULL_OBSERVER,
    check_cancelled: Callable[[int], None] = lambda finished_count: None,
    may_be_endless: bool = False,
) -> list[PlayResult]:
    """Play `episode_count` complete episodes, which a mixture's tasks share by weight. Returns a result per task.

    Each episode has its own seed, and they are returned in seed order. It opens no more environments than a training
    batch has, and only one for a stateful task, whose episodes then run sequentially. A `VectorEnv` plays in rounds
    of one episode per row, so short episodes get no extra weight. `check_cancelled` is called before each step with the
    number of finished episodes. `may_be_endless` is whether training has seen no episode end.
    """
    seeds, rng, results = make_evaluation_seeds(seed, episode_count), np.random.default_rng(seed), []
    end_id, task_indices = 0, config.task.allocate_tasks(episode_count)
    for task_index, task in enumerate(config.task.list_tasks()):
        driver = Driver(policy, config.replace_task(task), None if greedy else rng, config.eval.max_length)
        driver.started_count, end_id = end_id, end_id + task_indices.count(task_index)
        with IsolatedRngState(), closing(driver):
            results.append(_play_task(driver, config, seeds[:end_id], observer, check_cancelled, may_be_endless))
    return results


def _play_task(
    driver: Driver,
    config: Config,
    seeds: list[int],
    observer: Observer,
    check_cancelled: Callable[[int], None],
    may_be_endless: bool,
) -> PlayResult:
    """Play the episodes with the IDs from `driver.started_count` to `len(seeds)`."""
    pool, first_id, finished_episodes, episode_ids = driver.pool, driver.started_count, [], []
    if not (episode_count := len(seeds) - first_id):
        return PlayResult.create_empty(config)
    env_count = 1 if config.task.stateful else min(MAX_EVALUATION_ENVS, config.batch.env_count)
    if not pool.has_independent_envs:  # the rounds are as equal as possible
        env_count = math.ceil(episode_count / math.ceil(episode_count / env_count))
    driver.add_envs(seeds[first_id : first_id + env_count], "The task")
    is_endless = may_be_endless and not pool.has_time_limit and config.eval.endless_length < config.eval.max_length
    if is_endless:
        pool.max_length = config.eval.endless_length
    env_indices = np.arange(len(pool))
    while len(env_indices):
        check_cancelled(driver.started_count - len(env_indices))
        driver.agent.compact_frame_table(pool.observations)
        transition = driver.step(env_indices, observer)
        if transition.episodes:
            done_indices = env_indices[transition.step_result.terminated | transition.step_result.truncated]
            has_task_ended = transition.episodes.lengths > 0
            if is_endless and not finished_episodes and (transition.episodes.lengths != pool.max_length).any():
                is_endless, pool.max_length = False, config.eval.max_length
            driver.reset(done_indices[~has_task_ended])  # only the agent's episode ended, as on a lost life
            ended_indices, started_count = done_indices[has_task_ended], driver.started_count
            finished_episodes.append(transition.episodes[has_task_ended])
            episode_ids.append(driver.episode_ids[ended_indices])
            env_indices, idle_indices = np.setdiff1d(env_indices, ended_indices), ended_indices
            if not pool.has_independent_envs:
                idle_indices = np.arange(0 if len(env_indices) else env_count)
            restart_indices = idle_indices[: len(seeds) - started_count]
            driver.reset(restart_indices, seeds[started_count : started_count + len(restart_indices)])
            env_indices = np.union1d(env_indices, restart_indices)
    episodes = Episodes.concatenate(finished_episodes)[np.argsort(np.concatenate(episode_ids))]
    return PlayResult(episodes, pool.info_totals.sum(0), is_endless)
