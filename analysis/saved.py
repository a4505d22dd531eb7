"""Loads a run's saved policy and plays episodes with it."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ..agent.saved import SavedPolicy
from ..common.clock import get_active_seconds
from ..common.compute.tensors import limit_threads
from ..common.config import TaskSection
from ..common.data.arrays import select_by_prefix
from ..common.data.episodes import Episodes
from ..common.data.frames import FrameTable
from ..common.errors import InputError
from ..common.store.checkpoints import CheckpointName
from ..critic_service.sources import make_source
from ..envs.statefulness import detect_statefulness
from ..envs.tasks import register_env_function
from ..envs.vector_tasks import has_only_vector_form
from ..rollout.driver import NULL_OBSERVER, Observer
from ..rollout.play import PlayResult, play_tasks

log = logging.getLogger(__name__)

MAX_EPISODES = 1_000_000
LOG_INTERVAL_SECONDS = 10


def _select_task(section: TaskSection, name: str | None) -> TaskSection:
    """`name` may be the label of a mixture's task. Another task keeps the wrappers, which may define its spaces."""
    if name in section.mixture_labels:
        return section.list_tasks()[section.mixture_labels.index(name)]
    if name is None or (name == section.name and not section.mixture):
        return section
    is_vector = has_only_vector_form(name) or (section.vector and bool(section.wrappers))
    return section.model_copy(
        update={"name": name, "options": {}, "mixture": [], "vector": is_vector, "stateful": None}
    )


class SavedRun:
    """Read-only, so the run may be live. Its task is that of the checkpoint's curriculum stage.

    `task` replaces that task, `options` override its options, and `max_length` lowers the episode limit.
    """

    def __init__(
        self,
        run_dir: str | Path,
        options: dict[str, Any] | None = None,
        max_length: int | None = None,
        checkpoint_name: CheckpointName = "latest",
        env: Callable | None = None,
        task: str | None = None,
    ) -> None:
        self.saved = saved = SavedPolicy(run_dir, checkpoint_name)
        config, checkpoint = saved.config, saved.checkpoint
        register_env_function(config.task.name, env)
        self._checkpoint, self.policy = checkpoint, saved.policy
        self.step, self.spaces, self.options = checkpoint.step, checkpoint.spaces, options or {}
        section = _select_task(config.task.select_stage(checkpoint.stage), task)
        is_own_task = section.name == config.task.name or task in config.task.mixture_labels
        self.stage = checkpoint.stage if config.task.curriculum and is_own_task else None
        config = config.model_copy(update={"batch": config.batch.model_copy(update={"stagger": False})})
        self.config = config.replace_task(section).override_task_options(self.options)
        if max_length:
            self.config = self.config.apply_overrides({"eval": {"max_length": min(max_length, config.eval.max_length)}})
        if section.stateful is None or (options and not section.stateful):
            self.config = self.config.apply_overrides({"task": {"stateful": detect_statefulness(self.config)}})
        self.known_scores = checkpoint.state["counters"]["scores"] if is_own_task else []
        self.between_steps: Callable[[], None] = lambda: None

    @property
    def stage_field(self) -> dict[str, int]:
        """For a result's JSON."""
        return {} if self.stage is None else {"curriculum_stage": self.stage}

    def play(self, episodes: int, seed: int = 0, greedy: bool = False, observer: Observer = NULL_OBSERVER) -> Episodes:
        result = PlayResult.concatenate(self.play_tasks(episodes, seed, greedy, observer))
        return result.episodes.fill_missing_scores(self.known_scores)

    def play_tasks(
        self, episodes: int, seed: int, greedy: bool, observer: Observer = NULL_OBSERVER
    ) -> list[PlayResult]:
        if not 1 <= episodes <= MAX_EPISODES:
            raise InputError(f"--episodes must lie between 1 and {MAX_EPISODES:,}.")
        if seed < 0:
            raise InputError("--seed must be 0 or more.")
        next_log_time = get_active_seconds() + LOG_INTERVAL_SECONDS

        def check_cancelled(ended_count: int) -> None:
            nonlocal next_log_time
            self.between_steps()
            if get_active_seconds() > next_log_time:
                next_log_time = get_active_seconds() + LOG_INTERVAL_SECONDS
                limit = f"{self.config.eval.max_length:,}"
                log.info("%d of %d episodes have ended. Each is cut off after %s steps.", ended_count, episodes, limit)

        with limit_threads(1):  # steps are small: more threads only contend while training occupies the cores
            arguments = episodes, seed, greedy, observer, check_cancelled
            results = play_tasks(
                self.policy, self.config, *arguments, not self._checkpoint.state["counters"]["episodes"]
            )
        for result in results:
            self.known_scores = result.episodes.list_reported_scores(self.known_scores)
        return results

    def score_novelty(self, frames: FrameTable) -> np.ndarray | None:
        """Return the novelty of `frames` under the checkpoint's critic; None if its source does not score frames."""
        if self.config.novelty.source in ("none", "surprise"):
            return None
        source = make_source(self.config, self.spaces)
        source.restore(self._checkpoint.state["counters"]["batch"], select_by_prefix("critic", self._checkpoint.arrays))
        return source.compute_novelty(list(map(frames.get_digest, range(len(frames)))), frames.stack_frames())
