"""Evaluation during training, on a copy of the weights and with separate RNG state, so training is unaffected.

A failed evaluation loses only its own metrics.
"""

import logging
import threading
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from ..agent.policy import Policy
from ..common.clock import get_active_seconds
from ..common.compute.tensors import load_weights
from ..common.config import Config
from ..common.data.arrays import Arrays
from ..common.data.scores import Score
from ..common.errors import RunError
from ..envs.stepping.interruption import run_interruptibly
from ..envs.stepping.pool import StepResult
from ..envs.stepping.watchdog import WATCHDOG
from ..rollout.driver import Driver, Observer
from ..rollout.play import PlayResult, play_tasks
from .ports import StopRequested
from .progress import TrainingCounters

log = logging.getLogger(__name__)

REPORTED_METRICS = ("success_rate", "completed_share", "mean_return", "mean_length", "mean_step_reward")
INFO_METRICS = "episode_info", "step_info"
MIN_TIMEOUT_SECONDS = 30
MAX_ATTEMPTS = 2


@dataclass
class EvaluationState:
    """Saved with each checkpoint."""

    step: int | None = None  # of the last evaluation
    metrics: dict[str, Any] = field(default_factory=dict)
    attempts: int = 0  # of the due evaluation; stays above 0 only if the process dies during it


class TimeLimitError(RunError):
    pass


class PartialScore(Observer):
    """Observes an evaluation of `episode_count` episodes, so that it has a score even after a timeout."""

    def __init__(self, episode_count: int) -> None:
        self._episode_count, self._step_count = episode_count, 0
        self._ended_sums = np.zeros(3)  # success, completed share and return
        self.partial_returns: list[float] = []

    def on_step(self, driver: Driver, env_indices: np.ndarray, step_result: StepResult) -> None:
        for score in step_result.episode_scores:
            self._ended_sums += np.nan_to_num([score.success, score.completed_share, score.task_return])
        self._step_count += 1
        if self._step_count.bit_count() == 1:
            running_sum = driver.pool.get_running_returns().sum()
            self.partial_returns.append(float(self._ended_sums[2] + running_sum) / self._episode_count)

    def get_score(self) -> Score | None:
        if not self.partial_returns:
            return None
        success_rate, completed_share, _ = (self._ended_sums / self._episode_count).tolist()
        means = {"success_rate": success_rate, "completed_share": completed_share}
        return Score(means | {"mean_return": self.partial_returns[-1]}, {}, self.partial_returns, is_complete=False)


class Evaluator:
    def __init__(self, config: Config, policy: Policy, stop: threading.Event) -> None:
        self._config, self._policy, self._stop = config, policy, stop
        self._variants = {"task": {}} | config.eval.variants
        self._is_disabled = False
        self.state = EvaluationState()
        self.progress_text: str | None = None

    def is_due(self, counters: TrainingCounters, is_last: bool) -> bool:
        interval = self._config.eval.every
        is_scheduled = (interval > 0 and is_last) or counters.has_passed_multiple(interval, self._config.batch.size)
        return is_scheduled and counters.step != self.state.step

    def evaluate(self, weights: Arrays, counters: TrainingCounters) -> tuple[dict[str, Any], Score | None]:
        """Returns metrics, with None for a variant that did not complete, and the score on the task."""
        results = self._play_variants(weights, counters, list(self._variants), counters.step)
        by_name = {name: PlayResult.concatenate(parts) for name, (parts, _) in results.items()}
        by_name |= zip(self._config.task.mixture_labels, results["task"][0], strict=False)
        means = {name: result.compute_means(self._config, counters.scores) for name, result in by_name.items()}
        self.state.step = counters.step
        self.state.metrics = {f"eval_{key}": {name: means[name][key] for name in means} for key in REPORTED_METRICS}
        self.state.metrics |= {f"eval_{key}": means["task"][key] for key in INFO_METRICS if means["task"].get(key)}
        return self.state.metrics, results["task"][1]

    def score_weights(self, weights: Arrays, step: int, counters: TrainingCounters) -> Score | None:
        """Return the task score of earlier `weights`, without updating any metric."""
        return self._play_variants(weights, counters, ["task"], step)["task"][1]

    def _play_variants(
        self, weights: Arrays, counters: TrainingCounters, names: list[str], step: int
    ) -> dict[str, tuple[list[PlayResult], Score | None]]:
        """Raises only `StopRequested`."""
        if self.state.attempts > MAX_ATTEMPTS:
            self._is_disabled = True
            log.warning("The process has died twice during evaluation. The run continues without evaluations.")
        load_weights(self._policy, weights)
        try:
            return {name: self._try_play_variant(name, counters, step) for name in names}
        finally:
            self.state.attempts, self.progress_text = 0, None

    def _try_play_variant(
        self, name: str, counters: TrainingCounters, step: int
    ) -> tuple[list[PlayResult], Score | None]:
        """Return all episodes or none, since those that end before a timeout are a biased sample."""
        partial_score, score = PartialScore(self._config.eval.episodes), None
        try:
            if not self._is_disabled:
                results = self._play_variant(name, counters, step, partial_score)
                episodes, _, is_endless = PlayResult.concatenate(results)
                counters.scores = episodes.list_reported_scores(counters.scores)
                score = Score.from_episodes(episodes.fill_missing_scores(counters.scores))
                return results, replace(
                    score, partial_returns=partial_score.partial_returns, is_complete=not is_endless
                )
        except (Exception, SystemExit) as error:
            if self._stop.wait(0.2):  # the signal may have terminated an environment's process first
                raise StopRequested from None
            variant_text = "" if name == "task" else f" of the variant {name!r}"
            reason = error if isinstance(error, RunError) else repr(error)
            log.warning("The evaluation%s at step %s has no result. %s", variant_text, f"{step:,}", reason)
            score = partial_score.get_score() if isinstance(error, TimeLimitError) else None
        return [PlayResult.create_empty(self._config)] * len(self._config.task.weights), score

    def _play_variant(self, name: str, counters: TrainingCounters, step: int, observer: Observer) -> list[PlayResult]:
        settings, run = self._config.eval, self._config.run
        timeout = settings.max_seconds or max(
            MIN_TIMEOUT_SECONDS, counters.seconds * min(1, settings.every / counters.step)
        )
        deadline = get_active_seconds() + timeout

        def check_limits() -> None:
            if self._stop.is_set():
                raise StopRequested
            if WATCHDOG.pending_call.is_hung(run.hang_seconds):
                raise RunError(
                    f"An environment's {WATCHDOG.pending_call.call} has hung. If it is slow, raise run.hang_seconds."
                )
            if get_active_seconds() > deadline:
                raise TimeLimitError(
                    f"Only {self.progress_text} in {timeout:.3g} s. Raise eval.max_seconds, or lower eval.max_length."
                )

        def check_cancelled(ended_count: int) -> None:
            self.progress_text = (
                f"{ended_count} of {settings.episodes} episodes{'' if name == 'task' else f' of {name}'} ended"
            )
            check_limits()

        check_cancelled(0)
        config = self._config.select_stage(len(counters.ended_stages)).override_task_options(self._variants[name])
        arguments = self._policy, config, settings.episodes, step + run.seed * 2**40, settings.greedy, observer
        return run_interruptibly(lambda: play_tasks(*arguments, check_cancelled, not counters.episodes), check_limits)

    def get_summary(self, step: int) -> dict[str, Any]:
        """The values are None unless the last evaluation was at `step`."""
        metrics = self.state.metrics if self.state.step == step else {}
        summary = {f"eval_{key}": metrics.get(f"eval_{key}") for key in REPORTED_METRICS}
        return summary | metrics | {"eval_episodes": self._config.eval.episodes if metrics else None}

    def snapshot(self) -> dict[str, Any]:
        return {"evaluation": asdict(self.state)}

    def restore(self, state: dict[str, Any]) -> None:
        self.state = EvaluationState(**state["evaluation"])
