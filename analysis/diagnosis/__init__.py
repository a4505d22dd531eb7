"""Diagnoses why a run has not learned, from its metrics and from a sample of new episodes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean, quantiles
from typing import TYPE_CHECKING

from ...common.config import MAX_CAPACITY
from ...common.errors import InputError
from ...common.store.results import SCORES
from ...common.store.run_dir import RunDir
from ...envs.tasks import select_env_function
from ...learner.progress import SOLVED_RATE

if TYPE_CHECKING:  # imported lazily: it loads torch, which findings from the metrics do not need
    from ..saved import SavedRun
    from .evidence import Cue, EpisodeSample

MIN_UPDATES = 15
MIN_EPISODES, MIN_STEPS = 1000, 100_000  # below both, a sparse reward may simply not have been found often enough
MIN_GAIN = 0.05  # absolute for rates; for returns, a fraction of the curve's range
MAX_SUCCESS_DROP = 0.15  # a larger drop in the success rate counts as a regression
MAX_SHORTFALL = 0.25  # of the return's rise; a return that is further below one known to be possible has stalled
MIN_SPREAD, MIN_ENTROPY_RATIO, MIN_EXPLAINED_VARIANCE = 0.02, 0.03, 0.05


@dataclass(frozen=True)
class Finding:
    name: str
    evidence: str
    advice: str


class RunDiagnoser:
    """`iterate_findings` yields the main finding first, and plays episodes only if the metrics are inconclusive."""

    def __init__(self, run_dir: str | Path, env: Callable | None = None, seconds: float = 10) -> None:
        self._run, self._env, self._seconds = RunDir.open(run_dir), env, seconds
        self._config, self._lines = self._run.read_config(), self._run.read_metrics()
        self._stage = self._lines[-1].get("curriculum_stage") if self._lines else None
        self._lines = [line for line in self._lines if line.get("curriculum_stage") == self._stage]
        summary = self._run.read_summary() or {}
        self._solved_at, self._solved_return = summary.get("solved_at_step"), summary.get("solved_at_return")
        self._start_step = summary["stages"][-2]["last_step"] if len(summary.get("stages", ())) > 1 else 0
        keys = *SCORES[::-1], "mean_return", "mean_step_reward"
        self._score_key = next((key for key in keys if self._get_values(key)), "mean_return")

    def _get_values(self, key: str, start: float = 0, end: float = 1) -> list[float]:
        """Return the values of `key` between the fractions `start` and `end` of the last stage's steps."""
        last_step = self._lines[-1]["step"] if self._lines else 0
        low, high = (self._start_step + share * (last_step - self._start_step) for share in (start, end))
        values = (line.get(key) for line in self._lines if low <= line["step"] <= high)
        return [value for value in values if value is not None]

    def _compute_late_mean(self, key: str) -> float:
        return fmean(self._get_values(key, 0.85) or [math.nan])

    @cached_property
    def _last_success(self) -> float:
        """The final success rate. Training's lags with long episodes, so an evaluation at the last step caps it."""
        eval_rate = (self._lines[-1].get("eval_success_rate") or {}).get("task") if self._lines else None
        return min(
            (self._get_values("success_rate") or [1])[-1], 1 if eval_rate is None else eval_rate + MAX_SUCCESS_DROP
        )

    @property
    def is_solved(self) -> bool:
        if self._solved_return is not None and (returns := self._get_values("mean_return")):
            return returns[-1] >= self._solved_return - MAX_SUCCESS_DROP * abs(self._solved_return - returns[0])
        return (
            bool(self._solved_at) and self._last_success >= (self._config.run.stop_at or SOLVED_RATE) - MAX_SUCCESS_DROP
        )

    @cached_property
    def _noise_level(self) -> float:
        """The estimated random variation of the score's curve."""
        values = self._get_values(self._score_key) or [0]
        if self._score_key in SCORES:
            return MIN_GAIN
        differences = [after - before for before, after in zip(values, values[3:], strict=False)]
        return max(
            MIN_GAIN * (max(values) - min(values)), 3 * sorted(map(abs, differences or [0]))[len(differences) // 2]
        )

    @property
    def has_learned(self) -> bool:
        """For tasks without a success rate: whether the return has risen by more than twice the noise level."""
        values = self._get_values(self._score_key)
        return (
            self._score_key not in SCORES
            and bool(values)
            and self._compute_late_mean(self._score_key) - values[0] > 2 * self._noise_level
        )

    def iterate_findings(self) -> Iterator[Finding]:
        if not self._lines:
            raise InputError(f"{self._run.path} has made no update yet, so there is nothing to diagnose.")
        if self.is_solved:
            return
        if finding := self._find_conclusive_finding():
            yield finding
            return
        from ..saved import SavedRun
        from .evidence import EpisodeSample

        intact = EpisodeSample(run := SavedRun(self._run.path, env=self._env), self._seconds)
        findings = list(self._diagnose_episodes(run, intact))
        yield from findings
        if (shortfall := self._describe_shortfall(intact)) or not self.has_learned:
            yield from self._diagnose_training()
            if not findings:
                yield self._describe_stall(shortfall, run, intact)

    @property
    def _has_enough_experience(self) -> bool:
        return self._lines[-1]["episodes"] >= MIN_EPISODES or self._lines[-1]["step"] >= MIN_STEPS

    def _describe_shortfall(self, intact: "EpisodeSample") -> str:
        """Say what shows that a higher return is possible, if anything does."""
        values, late_mean = self._get_values(self._score_key) or [0], self._compute_late_mean(self._score_key)
        window = max(1, len(values) // 10)
        peak = max(fmean(values[start : start + window]) for start in range(len(values) - window + 1))
        bounds = {"it was {:.3g} earlier": peak}
        if self._score_key == "mean_return":
            returns = [record.task_return for record in intact.ended_records]
            bounds["the task counts as solved at {:.3g}"] = intact.reward_threshold
            bounds["a tenth of its episodes get {:.3g}"] = (
                quantiles(returns, n=10)[-1] if len(returns) >= 20 else -math.inf
            )
        limit = late_mean + max(self._noise_level, MAX_SHORTFALL * (late_mean - values[0]))
        return next((f", though {text.format(bound)}" for text, bound in bounds.items() if bound > limit), "")

    def _describe_stall(self, shortfall: str, run: "SavedRun", intact: "EpisodeSample") -> Finding:
        name, level = self._score_key.replace("_", " "), self._compute_late_mean(self._score_key)
        text, advice = f"The {name} has levelled off at {level:.3g}{shortfall}.", "Train longer, or try another seed."
        if memory_text := self._describe_missing_gain(run, intact):
            text += f"{memory_text} The task may need no memory, or the agent has not found what to remember."
            advice = self._advise_on_memory(run.policy.core.has_attention, has_cue=False)
        return Finding("stalled", text, advice)

    def _describe_missing_gain(self, run: "SavedRun", intact: "EpisodeSample") -> str:
        from .evidence import EpisodeSample, measure_memory_gain

        gain = measure_memory_gain(intact, EpisodeSample(run, self._seconds, without_memory=True))
        return (
            f" The return is {gain[0]:.3g} with the memory and {gain[1]:.3g} without." if gain and not gain[2] else ""
        )

    def _find_conclusive_finding(self) -> Finding | None:
        """Return a finding from the metrics that makes further checks unnecessary, if there is one."""
        last_line = self._lines[-1]
        resume_command = (
            f"{self._run.format_command('resume')} --steps {max(3 * last_line['step'], 100 * self._config.batch.size)}"
        )
        steps, values = f"{last_line['step']:,} steps", self._get_values(self._score_key)
        if self._solved_at:
            advice = "Use --checkpoint best, or stop a run once it is solved with --stop-at."
            return Finding("lost", f"It was solved at step {self._solved_at:,}, and has lost that since.", advice)
        if (update_count := last_line["batch"] - self._lines[0]["batch"] + 1) < MIN_UPDATES:
            stage_text = "" if self._stage is None else f" in stage {self._stage}"
            evidence = f"It has made only {update_count} updates{stage_text}."
            return Finding("too short", evidence, f"Train on: {resume_command}")
        if not last_line["episodes"] and not self._has_rewards():
            steps_per_env = last_line["step"] // self._config.batch.env_count
            advice = "If the task has no end of its own, give it one with --option max_episode_steps=N."
            return Finding(
                "no episode ends",
                f"No episode has ended and no reward was seen, in {steps_per_env:,} steps of each environment.",
                advice,
            )
        if not self._has_rewards() and not self._has_enough_experience:
            evidence = f"No reward has been seen yet, but {steps} are too few for a sparse one."
            return Finding("too short", evidence, f"Train on: {resume_command}")
        if not self._has_rewards():
            advice = "Check that random actions can earn one. If they rarely do, train on an easier form of the task, "
            advice += "and start from that run with --init-from."
            return Finding(
                "no reward", f"No reward was ever seen, in {steps} and {last_line['episodes']:,} episodes.", advice
            )
        earlier_mean, late_mean = (
            fmean(self._get_values(self._score_key, 0.6, 0.75) or values[:1] or [math.nan]),
            self._compute_late_mean(self._score_key),
        )
        if late_mean - earlier_mean > self._noise_level:
            name = self._score_key.replace("_", " ")
            evidence = f"It is still improving: the {name} has lately risen from {earlier_mean:.3g} to {late_mean:.3g}."
            return Finding("still improving", evidence, f"Train on: {resume_command}")
        return None

    def _has_rewards(self) -> bool:
        if any(self._get_values("mean_return") + self._get_values("mean_step_reward")):
            return True
        checkpoint = self._run.load_checkpoint()  # mean_return covers only some of the episodes
        return bool(checkpoint and checkpoint.state["reward_counter"].get("reward_count"))

    def _diagnose_episodes(self, run: "SavedRun", intact: "EpisodeSample") -> Iterator[Finding]:
        from . import evidence

        if not self.has_learned and (frame_count := len(intact.frames)):
            if frame_count == 1:
                advice = (
                    "Look at what it sees with `vsmm replay`. Check task.frame_key, task.quantise and your wrappers."
                )
                yield Finding("frames alike", "Every step showed the agent the same observation.", advice)
                return
            if (spread := evidence.measure_embedding_spread(run, intact.frames)) < MIN_SPREAD:
                text = (
                    f"The encoder cannot tell frames apart: {frame_count} different ones "
                    f"have embeddings within {spread:.2%}."
                )
                advice = "Lower ppo.learning_rate, raise ppo.separation, and check the observation space's bounds."
                yield Finding("frames alike", text, advice)
                return
        if (cue := evidence.find_deciding_cue(intact.ended_records)) and (
            finding := self._check_capacity(cue, run.policy.core.is_recurrent)
        ):
            yield finding
        elif cue:
            text = f"The memory is not used. A frame from {cue.age} steps before the end tells which action is right, "
            text += f"and the agent ignores it.{self._describe_missing_gain(run, intact)}"
            yield Finding("memory unused", text, self._advise_on_memory(run.policy.core.has_attention, has_cue=True))

    def _check_capacity(self, cue: "Cue", is_recurrent: bool) -> Finding | None:
        config, text = self._config, f"What decides an episode was last seen {cue.age} steps before its end"
        if config.slots and cue.stored_fraction < 0.5:
            text += f", and the memory of {config.slots} slots still holds it in {cue.stored_fraction:.0%} of them."
            advice = f"Give --method recall --capacity {min(MAX_CAPACITY, 2 * cue.age + 2)}."
            return Finding(
                "beyond capacity", text, advice if cue.age <= MAX_CAPACITY else "Train with a shorter delay first."
            )
        if is_recurrent and cue.age > config.batch.steps:
            text += f", and gradients go back at most {config.batch.steps}."
            return Finding("beyond capacity", text, f"Give --method recall, or --set batch.steps={2 * cue.age}.")
        return None

    def _advise_on_memory(self, has_attention: bool, has_cue: bool) -> str:
        slot_count, length = self._config.slots, self._compute_late_mean("mean_length")
        if not has_attention:
            return "Try --method recall, or train longer."
        if not has_cue and length > slot_count:
            return f"Episodes last {length:.0f} steps and it has {slot_count} slots. Raise --capacity, or train longer."
        return "Train longer, since learning to remember often starts suddenly."

    def _diagnose_training(self) -> Iterator[Finding]:
        config, initial_entropy = self._config, (self._get_values("action_entropy") or [0])[0]
        if (entropy := self._compute_late_mean("action_entropy")) < MIN_ENTROPY_RATIO * initial_entropy:
            text = (
                f"The actions' entropy has collapsed from {initial_entropy:.2f} to {entropy:.3f}, "
                "so it tries nothing new."
            )
            advice = f"Start again with --set ppo.action_entropy={max(0.05, 3 * config.ppo.action_entropy):.3g}."
            yield Finding("entropy collapsed", text, advice)
        entropy_drop = (self._get_values("continuous_entropy") or [0])[0] - self._compute_late_mean(
            "continuous_entropy"
        )
        if (
            entropy_drop > 0
            and (checkpoint := self._run.load_checkpoint())
            and entropy_drop > 3 * checkpoint.spaces.continuous_action_size
        ):
            text = "The continuous actions' deviation has fallen to under a twentieth, so it tries nothing new."
            yield Finding("entropy collapsed", text, "Start again with --set ppo.continuous_entropy=0.01.")
        explained = self._compute_late_mean("explained_variance")
        if explained < MIN_EXPLAINED_VARIANCE and self._has_enough_experience:
            text = f"The value explains nothing: {max(0, explained):.0%} of the returns' variance."
            advice = "Check that the reward depends on what the agent has seen. If it is noisy, raise batch.envs."
            yield Finding("value explains nothing", text, advice)


def diagnose(run_dir: str | Path, env: Callable | None = None, vector_env: Callable | None = None) -> list[Finding]:
    """Return the findings, the main one first; none for a healthy run.

    `env` or `vector_env` is required if the run's environment was passed as a function.
    """
    return list(RunDiagnoser(run_dir, select_env_function(env, vector_env)).iterate_findings())
