"""Plays the same episodes with the same random numbers under several conditions, and summarises their scores."""

from typing import Any

import numpy as np

from ...agent.agent import Decision
from ...common.data.episodes import Episodes
from ...envs.stepping.pool import StepResult
from ...rollout.driver import Driver, Observer
from ..causes.traces import TraceRecorder
from ..intervals import estimate_mean, estimate_proportion
from ..saved import SavedRun
from ..step_counter import StepCounter
from .conditions import StatePatch

Row = dict[str, Any]
Draws = dict[tuple[int, int, int], np.ndarray]  # by episode, step, and index of the call within the step


class _PairedGenerator(np.random.Generator):
    """Repeats the `draws` of an earlier play, whichever episodes share a batch now. Has the agent's samplers only."""

    def __init__(self, generator: np.random.Generator, draws: Draws, episodes: np.ndarray, steps: np.ndarray) -> None:
        super().__init__(generator.bit_generator)
        self._draws, self._keys, self._call_count = draws, list(zip(episodes.tolist(), steps.tolist(), strict=True)), 0

    def _pair(self, values: np.ndarray, row_axis: int) -> np.ndarray:
        rows, self._call_count = np.moveaxis(values, row_axis, 0), self._call_count + 1
        for index, key in enumerate(self._keys):
            rows[index] = self._draws.setdefault((*key, self._call_count), rows[index])
        return values.copy()

    def gumbel(self, *arguments: Any, **options: Any) -> Any:
        return self._pair(super().gumbel(*arguments, **options), -1)

    def standard_normal(self, *arguments: Any, **options: Any) -> Any:
        return self._pair(super().standard_normal(*arguments, **options), -1)

    def logistic(self, *arguments: Any, **options: Any) -> Any:
        return self._pair(super().logistic(*arguments, **options), -1)

    def random(self, *arguments: Any, **options: Any) -> Any:
        return self._pair(super().random(*arguments, **options), 0)


class _PairedCondition(Observer):
    def __init__(self, condition: StepCounter, action_draws: Draws, noise_draws: Draws) -> None:
        self._condition, self._action_draws, self._noise_draws = condition, action_draws, noise_draws

    def before_decision(self, driver: Driver, env_indices: np.ndarray) -> None:
        agent, episodes = driver.agent, driver.episode_ids[env_indices]
        steps = self._condition.episode_steps[episodes]
        agent.rng = agent.rng and _PairedGenerator(agent.rng, self._action_draws, episodes, steps)
        agent.noise_rng = _PairedGenerator(agent.noise_rng, self._noise_draws, episodes, steps)
        self._condition.before_decision(driver, env_indices)

    def get_slot_override(self, driver: Driver, env_indices: np.ndarray) -> np.ndarray | None:
        return self._condition.get_slot_override(driver, env_indices)

    def on_decision(self, driver: Driver, decision: Decision) -> None:
        self._condition.on_decision(driver, decision)

    def on_step(self, driver: Driver, env_indices: np.ndarray, step_result: StepResult) -> None:
        self._condition.on_step(driver, env_indices, step_result)


class PairedEvaluator:
    def __init__(self, run: SavedRun, episode_count: int, seed: int, greedy: bool) -> None:
        """Play and trace the intact episodes."""
        self.episode_count, self._run, self._seed, self._greedy = episode_count, run, seed, greedy
        self._draws: tuple[Draws, Draws] = {}, {}
        self._baseline = self._play(recorder := TraceRecorder(run.policy, episode_count))
        self._has_success = not np.isnan(self._baseline.successes).all()
        self.intact, self.traces = self._make_row(self._baseline, recorder.timed_out), recorder.get_traces()
        self._is_repeated = np.ones(episode_count, bool)

    def _play(self, condition: StepCounter) -> Episodes:
        return self._run.play(self.episode_count, self._seed, self._greedy, _PairedCondition(condition, *self._draws))

    def measure(self, condition: StepCounter) -> Row:
        return self._make_row(self._play(condition), condition.timed_out)

    def check_repetition(self) -> float:
        """Return the share of traced episodes that their seed and actions repeat. Patches omit the others."""
        results = self._play(control := StatePatch(self.traces, self.episode_count, {}))
        self._is_repeated = control.is_repeated & (results.returns == self._baseline.returns)
        return float(self._is_repeated[: len(self.traces.lengths)].mean())

    def measure_patch(self, patch: StatePatch) -> Row | None:
        """Measure the patched episodes that were repeated, with the share of their successes that became failures."""
        if not self._is_repeated[patch.episodes].any():
            return None
        results = self._play(patch)
        if not len(episodes := patch.episodes[(self._is_repeated & patch.is_repeated)[patch.episodes]]):
            return None
        results, timed_out = results[episodes], patch.timed_out[episodes]
        flip_rate, interval = estimate_proportion(
            ((results.successes != 1) & ~timed_out)[self._baseline.successes[episodes] == 1]
        )
        return self._make_row(results, timed_out) | {"flip_rate": flip_rate, "flip_interval": interval}

    def _make_row(self, results: Episodes, timed_out: np.ndarray) -> Row:
        rate, interval = estimate_proportion(results.successes == 1) if self._has_success else (None, None)
        mean, return_interval = estimate_mean(results.returns)
        return {
            "episodes": len(results),
            "success_rate": rate,
            "success_interval": interval,
            "mean_return": mean,
            "return_interval": return_interval,
            "timed_out": float(timed_out.mean()),
        }
