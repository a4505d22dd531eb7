"""A run's counters, episode statistics, curriculum stage and stop conditions."""

import logging
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from ..common.clock import get_active_seconds
from ..common.config import Config
from ..common.data.arrays import Arrays, add_prefix, select_by_prefix
from ..common.data.episodes import SUCCESS_WINDOW, Episodes, compute_step_means
from ..common.data.info import MAX_INFO_KEYS
from ..common.data.scores import Score
from ..common.data.segment import Segment
from ..common.machine import get_versions
from .task_scores import Goal, TaskScores

log = logging.getLogger(__name__)

SOLVED_RATE = 0.95  # the success rate that counts as solved when the run has no stop condition
LONG_EPISODE_STEPS = 10_000
LABELLED_KEYS = "success_rate", "mean_return", "mean_step_reward"  # also reported by stage and by task


@dataclass
class TrainingCounters:
    step: int = 0
    batch: int = 0
    last_reset_steps: int = 0  # the latest batch's invalid steps, which `step` excludes
    episodes: int = 0
    seconds: float = 0.0
    timed_steps: int = 0  # with `timed_seconds`: all updates but the first of each attempt
    timed_seconds: float = 0.0
    solved_at_step: int | None = None
    solved_at_rate: float | None = None  # with `solved_at_return`: the goal that was reached at that step
    solved_at_return: float | None = None
    scores: list[str] = field(default_factory=list)  # those that the task has ever reported
    window_is_start_ordered: bool = True  # format 1 kept the last episodes to end
    has_masks: bool = False  # whether a mask has ever forbidden an action
    ended_stages: list[dict[str, Any]] = field(default_factory=list)  # the last step and scores of each
    task_start_step: int = -1  # scores up to this step are of another stage or task
    setting_changes: list[dict[str, Any]] = field(default_factory=list)

    def has_passed_multiple(self, interval: int, batch_size: int) -> bool:
        """Whether the latest batch reached or passed a multiple of `interval` steps. False for `interval=0`."""
        previous_step = self.step - batch_size + self.last_reset_steps
        return interval > 0 and self.step // interval > previous_step // interval


class Progress:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.counters = TrainingCounters()
        self._clear_scores()
        self._update_times: deque[float] = deque(maxlen=11)
        self._last_time = get_active_seconds()
        self._logged_warnings: set[str] = set()

    def _clear_scores(self) -> None:
        self._tasks = [TaskScores(Episodes.create_empty(self._config.slots)) for _ in self._config.task.weights]
        self._update_means()

    def advance(self, batch: Segment) -> dict[str, Any]:
        """Add `batch` to the counters. Returns metrics."""
        counters, batch_size, now = self.counters, int(batch.valid.sum()), get_active_seconds()
        counters.last_reset_steps = batch.valid.size - batch_size
        counters.seconds += now - self._last_time
        if self._update_times:
            counters.timed_steps += batch_size
            counters.timed_seconds += now - self._last_time
        self._last_time = now
        self._update_times.append(now)
        ended_episodes = batch.episodes[batch.episodes.lengths > 0]
        counters.step += batch_size
        counters.batch += 1
        counters.episodes += len(ended_episodes)
        counters.scores = ended_episodes.list_reported_scores(counters.scores)
        if not counters.window_is_start_ordered:
            counters.window_is_start_ordered = True
            self._clear_scores()
        for index, task in enumerate(self._tasks):
            task.add(batch.select_envs(batch.task_indices == index) if len(self._tasks) > 1 else batch)
        self._update_means()
        self._update_solved_step()
        for text in self._iterate_warnings():
            if text not in self._logged_warnings:
                self._logged_warnings.add(text)
                log.warning("%s", text)
        elapsed = now - self._update_times[0]
        return {
            "step": counters.step,
            "batch": counters.batch,
            "episodes": counters.episodes,
            "seconds": counters.seconds,
            "steps_per_second": batch_size * (len(self._update_times) - 1) / elapsed if elapsed else None,
            **self._means,
        }

    def _update_means(self) -> None:
        """A mixture's tasks count by weight, however long their episodes are."""
        task, scores = self._config.task, self.counters.scores
        parts = [part.window.recent_episodes for part in self._tasks]
        totals = [part.sum_step_totals(len(task.info_keys)) for part in self._tasks]
        unit = min(len(part) / weight for part, weight in zip(parts, task.weights, strict=True))
        counts = np.ceil(unit * np.array(task.weights) - 1e-9).astype(int)
        episodes = Episodes.concatenate([part[len(part) - n :] for part, n in zip(parts, counts, strict=True)])
        episodes = episodes.fill_missing_scores(scores)
        self.score = Score.from_episodes(episodes) if len(episodes) else None
        self._means = episodes.compute_means() | compute_step_means(np.sum(totals, axis=0), task.info_keys)
        if task.mixture:
            means = {
                label: part.compute_means(scores) | compute_step_means(total, task.info_keys)
                for label, part, total in zip(task.mixture_labels, parts, totals, strict=True)
            }
            self._means |= {f"task_{key}": {label: means[label][key] for label in means} for key in LABELLED_KEYS}
        if task.curriculum:
            self._means["curriculum_stage"] = self.stage
            self._means |= {f"stage_{key}": {str(self.stage): self._means[key]} for key in LABELLED_KEYS}

    @property
    def time(self) -> int:
        """Per-environment steps since the start of this run attempt."""
        return self._tasks[0].window.now

    @property
    def _longest_running(self) -> int:
        return max(task.window.longest_running for task in self._tasks)

    @property
    def settled_time(self) -> int:
        """The time before which every started episode has ended."""
        return self.time - self._longest_running

    @property
    def stage(self) -> int:
        return len(self.counters.ended_stages)

    @property
    def _is_last_stage(self) -> bool:
        return self.stage >= len(self._config.task.curriculum) - 1

    def _has_reached(self, goal: Goal) -> bool:
        return all(task.has_reached(goal) for task in self._tasks)

    @property
    def is_stage_complete(self) -> bool:
        """A stage has at least one batch."""
        if self._is_last_stage or self.finished or self.counters.step <= self.counters.task_start_step:
            return False
        stage = self._config.task.curriculum[self.stage]
        has_reached_step = self.counters.step >= (stage.until_step or np.inf)
        return has_reached_step or self._has_reached(Goal(stage.until_success_rate, stage.until_return))

    def _describe_stage(self) -> dict[str, Any]:
        scores = {key: self._means[key] for key in LABELLED_KEYS}
        return {"curriculum_stage": self.stage, "last_step": self.counters.step} | scores

    def start_next_stage(self) -> None:
        self.counters.ended_stages.append(self._describe_stage())
        self.start_new_task()

    def start_new_task(self) -> None:
        """Discard the scores so far, which are not comparable with those to come."""
        counters = self.counters
        counters.task_start_step = counters.step
        counters.solved_at_step = counters.solved_at_rate = counters.solved_at_return = None
        self._clear_scores()

    @property
    def _stop_goal(self) -> Goal:
        return Goal(self._config.run.stop_at, self._config.run.stop_at_return)

    def _update_solved_step(self) -> None:
        counters, goal = self.counters, self._stop_goal
        goal = Goal(SOLVED_RATE, None) if goal == (None, None) else goal
        if counters.solved_at_step is None and self._is_last_stage and self._has_reached(goal):
            counters.solved_at_step, (counters.solved_at_rate, counters.solved_at_return) = counters.step, goal

    def _iterate_warnings(self) -> Iterator[str]:
        counters, has_long_episode, task = self.counters, self._longest_running >= LONG_EPISODE_STEPS, self._config.task
        if not counters.episodes and (has_long_episode or self.finished):
            yield (
                "No episode has ended, so the only score is mean_step_reward. For a return and a success rate, train "
                "for longer, or set a time limit with --option max_episode_steps=N."
            )
        elif has_long_episode:
            yield (
                f"An episode has run for {LONG_EPISODE_STEPS:,} steps. The training return and success rate are not "
                "updated until it ends."
            )
        if "successes" not in counters.scores and counters.episodes >= SUCCESS_WINDOW:
            has_stage_rate = any(stage.until_success_rate for stage in task.curriculum)
            if setting := "--stop-at" if self._config.run.stop_at else has_stage_rate and "until_success_rate":
                yield f"No episode has reported info['is_success'] or info['success'] yet; {setting} needs one."
        if len(self._means["episode_info"]) >= MAX_INFO_KEYS:
            yield f"Only the first {MAX_INFO_KEYS} numbers of an episode's last info are logged."
        missing_keys = [key for key, mean in self._means.get("step_info", {}).items() if mean is None]
        if missing_keys and (len(self._update_times) == self._update_times.maxlen or self.finished):
            yield f"task.info_keys: no recent step's info has a number for {', '.join(map(repr, missing_keys))}."

    @property
    def at_stop_goal(self) -> bool:
        return self._is_last_stage and self._has_reached(self._stop_goal)

    @property
    def finished(self) -> bool:
        return self.counters.step >= self._config.run.steps or self.at_stop_goal

    def get_summary(self) -> dict[str, Any]:
        counters = self.counters
        stages = {"stages": [*counters.ended_stages, self._describe_stage()]} if self._config.task.curriculum else {}
        return {
            "finished": self.finished,
            "steps": counters.step,
            "episodes": counters.episodes,
            "seconds": counters.seconds,
            "steps_per_second": counters.timed_steps / counters.timed_seconds if counters.timed_seconds else None,
            "solved_at_step": counters.solved_at_step,
            "solved_at_rate": counters.solved_at_rate,
            "solved_at_return": counters.solved_at_return,
            **self._means,
            **stages,
            "setting_changes": counters.setting_changes,
            "versions": get_versions(),
        }

    def snapshot(self) -> tuple[dict[str, Any], Arrays]:
        states, arrays = [], {}
        for index, (task_state, task_arrays) in enumerate(task.snapshot() for task in self._tasks):
            states.append(task_state)
            arrays |= add_prefix(_format_array_prefix(index), task_arrays)
        return {"counters": asdict(self.counters), "task_scores": states}, arrays

    def restore(self, state: dict[str, Any], arrays: Arrays) -> None:
        self.counters = counters = TrainingCounters(**state["counters"])
        rate, mean_return = self._stop_goal
        is_rate_raised = rate is not None and rate > (counters.solved_at_rate or 0)
        solved_return = -np.inf if counters.solved_at_return is None else counters.solved_at_return
        if is_rate_raised or (mean_return is not None and mean_return > solved_return):
            counters.solved_at_step = counters.solved_at_rate = counters.solved_at_return = None
        self._tasks = [
            TaskScores(Episodes.from_arrays(select_by_prefix(_format_array_prefix(index), arrays)), task_state)
            for index, task_state in enumerate(state["task_scores"])
        ]
        self._update_means()
        if self.at_stop_goal:
            self._update_solved_step()


def _format_array_prefix(task_index: int) -> str:
    return f"episodes{task_index or ''}"
