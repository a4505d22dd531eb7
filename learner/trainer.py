"""The training loop. The checkpoint is the single source of truth: every run attempt starts from one."""

import logging
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict, replace
from typing import Any

import psutil
import torch

from ..agent.policy import Policy
from ..common.checkpoint_request import CHECKPOINT_REQUEST
from ..common.clock import get_active_seconds
from ..common.compute.devices import choose_device, get_device_name
from ..common.compute.precision import resolve_precision
from ..common.compute.tensors import get_module_arrays, load_weights
from ..common.config import merge_tables, require_same_run
from ..common.data.arrays import add_prefix, select_by_prefix
from ..common.data.scores import ScoredWeights, describe_evaluation_gap, describe_regression
from ..common.data.spaces import Spaces
from ..common.errors import InputError, RunError
from ..common.prometheus import get_gpu_bytes
from ..common.store.checkpoints import Checkpoint, read_best_scores
from ..common.store.initial_weights import load_initial_checkpoint
from ..common.store.run_writer import RunWriter
from ..common.wire.messages import Setup
from ..envs.probe import require_spaces
from ..envs.stepping.watchdog import WATCHDOG
from .critic_client import CriticClient, Rollback
from .evaluator import Evaluator
from .peak_tracker import PeakTracker
from .ports import ActorPort, CollectedBatch, CriticPort, StopRequested
from .ppo import Ppo
from .progress import Progress
from .recorder import Recorder

log = logging.getLogger(__name__)

OnUpdate = Callable[[dict[str, Any]], None] | None


def compute_checkpoint_interval(max_seconds: float, run_seconds: float, save_seconds: float) -> float:
    """Weights change fastest early, so the interval is shorter in the first ten minutes if `save_seconds` is small."""
    return min(max_seconds, max(2, max_seconds / 15, max_seconds * run_seconds / 600, 50 * save_seconds))


class Trainer:
    def __init__(self, run: RunWriter, spaces: Spaces, stop: threading.Event, on_update: OnUpdate = None) -> None:
        self._run, self._stop, self._on_update = run, stop, on_update
        self._saved_at, self._save_seconds = get_active_seconds(), 0.0
        self.config = run.read_config()
        reference = run.load_checkpoint() or load_initial_checkpoint(self.config.run)
        self.spaces = spaces = spaces.align_to(reference.spaces) if reference else spaces
        self._device = choose_device(self.config.run.device)
        if (precision := resolve_precision(self.config.run.precision, self._device)) != self.config.run.precision:
            self.config = self.config.apply_overrides({"run": {"precision": precision}})
            run.reconfigure(self.config)
        policy = Policy(self.config, spaces)
        self.layout, self._evaluator = policy.get_segment_layout(), Evaluator(self.config, policy, stop)
        self._process = psutil.Process()
        self.state = "running"  # then finished, stopped or failed
        self.latest: dict[str, Any] = {}  # the latest value of each metric
        self.updated_at = get_active_seconds()

    def train(self, actors: ActorPort, critic: CriticPort | None) -> None:
        """Train until the run is finished or `stop` is set."""
        self._actors, self._critic = actors, CriticClient(critic, self.config)
        try:
            self.state = "finished" if self._run_with_rollbacks() else "stopped"
        except BaseException as error:
            self.state = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
            raise

    def get_status(self, waiting_for: str | None) -> dict[str, Any]:
        status = {"state": self.state, "evaluating": self._evaluator.progress_text, "latest": self.latest}
        return status | {"waiting_for": waiting_for or WATCHDOG.pending_call.waiting_for}

    def _run_with_rollbacks(self) -> bool:
        """Returns whether the run is finished."""
        while True:
            try:
                self._run_attempt()
                if self._stop.is_set() or not self._progress.is_stage_complete:
                    return self._progress.finished
            except Rollback as reason:
                log.warning("Going back to the last checkpoint: %s.", reason)
            except StopRequested:
                log.warning("Stopped without a new checkpoint, since the critic is unavailable. The last one is kept.")
                return False
            except OSError as error:
                self._run.lock.get_directory()  # raises a more specific error if the run has been deleted
                raise RunError(
                    f"Cannot write to {self._run.path}: {error.strerror}. The last checkpoint is unharmed; "
                    f"free disk space, then continue with `{self._run.format_command('resume')}`."
                ) from None

    def _run_attempt(self) -> None:
        checkpoint = self._load_state()
        progress, is_due = self._progress, self._is_evaluation_due()
        if self._stop.is_set() or (progress.finished and not is_due):
            return
        if checkpoint and progress.is_stage_complete and not is_due:
            self._start_next_stage()
        setup = Setup(
            self._run.begin_attempt(), self.config.select_stage(progress.stage).model_dump_json(), self.spaces
        )
        # An update's metrics line includes its evaluation, so that line is rewritten.
        with closing(
            Recorder(self._run, setup.attempt.restart_count, progress.counters.step - is_due)
        ) as self._recorder:
            if checkpoint and is_due:
                self._evaluate_checkpoint(checkpoint)
            if not self._should_stop():
                self._initialise_services(setup, checkpoint)
                self._run_training_loop()

    def _start_next_stage(self) -> None:
        """Each stage is a run attempt of its own, so no episode, segment or score belongs to two."""
        progress = self._progress
        progress.start_next_stage()
        self._ppo.reset_step_scale()
        self._evaluator.state.metrics = {}
        self._metrics, self.latest, self._scores, self._best_scores = (
            {},
            {},
            ScoredWeights(progress.counters.step),
            None,
        )
        options = self.config.task.curriculum[progress.stage].options
        log.info("Curriculum stage %d starts at step %s: %s.", progress.stage, f"{progress.counters.step:,}", options)

    def _load_state(self) -> Checkpoint | None:
        self._progress, self._metrics, self._peak_tracker = Progress(self.config), {}, PeakTracker()
        self._ppo = Ppo(self.config, self.spaces, self._device)
        torch.set_num_threads(self._ppo.torch_threads)
        checkpoint = self._run.recover()
        self._scores, self._best_scores = ScoredWeights(0), read_best_scores(self._run.checkpoints, checkpoint)
        if checkpoint:
            require_same_run(checkpoint.config, self.config, self._run.config_file)
            require_spaces(self.spaces, checkpoint.spaces, "The task now")
            self._ppo.restore(checkpoint.state, checkpoint.arrays)
            self._progress.restore(checkpoint.state, checkpoint.arrays)
            self._evaluator.restore(checkpoint.state)
            self._metrics, self._scores = checkpoint.state["metrics"], checkpoint.scores
            self._write_summary()
            if checkpoint.spaces.guessed:
                checkpoint = replace(checkpoint, state=checkpoint.state | {"spaces": asdict(self.spaces)})
                self._run.save(checkpoint)
        elif initial_checkpoint := load_initial_checkpoint(self.config.run):
            self._ppo.start_from(initial_checkpoint.state, initial_checkpoint.arrays)
            log.info(
                "Starting from the weights of %s at step %s.", self.config.run.init_from, f"{initial_checkpoint.step:,}"
            )
        return checkpoint

    def _initialise_services(self, setup: Setup, checkpoint: Checkpoint | None) -> None:
        self._actors.begin_attempt(setup)
        self._request_batch()
        self._critic.restore(
            setup, self._progress.counters.batch, select_by_prefix("critic", checkpoint.arrays) if checkpoint else {}
        )
        if checkpoint is None:
            self._save_checkpoint(self._build_checkpoint())
        elif self._metrics or not self.config.task.curriculum:
            log.info("Continuing from step %s.", f"{checkpoint.step:,}")

    def _should_stop(self) -> bool:
        return self._progress.finished or self._progress.is_stage_complete or self._stop.is_set()

    def _is_evaluation_due(self) -> bool:
        is_last = self._progress.finished or self._progress.is_stage_complete
        return bool(self._metrics) and self._evaluator.is_due(self._progress.counters, is_last)

    def _is_kept_step(self) -> bool:
        return self._progress.counters.has_passed_multiple(self.config.run.checkpoint_every, self.config.batch.size)

    def _run_training_loop(self) -> None:
        while not self._should_stop():
            try:
                collected_batch = self._actors.take_batch()
            except StopRequested:
                break
            except (InputError, RunError):  # raised by an in-process environment
                self._save_final_checkpoint()
                raise
            self._learn_batch(collected_batch)
            del collected_batch  # which holds the frames
            if self._is_evaluation_due():
                self._evaluate_checkpoint(self._build_checkpoint())
                if self._should_stop():
                    return
                continue
            self._recorder.record(self._metrics)
            self._invoke_callback(self._metrics)
            if self._is_peak_evaluation_due():
                self._evaluate_peak(self._build_checkpoint())
            max_seconds, run_seconds = self.config.run.checkpoint_seconds, self._progress.counters.seconds
            if CHECKPOINT_REQUEST.take():
                self._save_checkpoint(self._build_checkpoint())
                log.info("Saved a checkpoint at step %s.", f"{self._progress.counters.step:,}")
            elif self._is_kept_step() or get_active_seconds() - self._saved_at >= compute_checkpoint_interval(
                max_seconds, run_seconds, self._save_seconds
            ):
                self._save_checkpoint(self._build_checkpoint())
        self._save_final_checkpoint()

    def _request_batch(self) -> None:
        self._requested_step, self._requested_weights = (
            self._progress.counters.step,
            get_module_arrays(self._ppo.policy),
        )
        self._actors.request_batch(self._progress.counters.batch, self._requested_weights)

    def _learn_batch(self, collected_batch: CollectedBatch) -> None:
        counters, run = self._progress.counters, self.config.run
        rollout_step, rollout_weights = self._requested_step, self._requested_weights
        if run.lag == 1 and counters.step + collected_batch.step_count < run.steps:
            self._request_batch()
        batch, digests = collected_batch.merge()
        self._critic.request_novelty(counters.batch + 1, batch, digests, self._ppo.get_bonus_weight(counters.step) > 0)
        self._ppo.policy.observe(batch)
        pre_update = self._ppo.compute_pre_update_outputs(batch, digests)
        novelty, cells, critic_metrics = self._critic.receive_scores()
        ppo_metrics = self._ppo.update(pre_update, novelty, counters.step, cells)
        batch_metrics = {"distinct_frames": len(digests), "policy_lag": counters.batch - collected_batch.version}
        counters.has_masks |= pre_update.view.has_masks
        self._peak_tracker.add_weights(rollout_step, rollout_weights, self._progress.time)
        metrics = merge_tables(self._progress.advance(batch), critic_metrics, ppo_metrics, batch_metrics)
        self._scores = ScoredWeights(counters.step, training=self._progress.score)
        if self._progress.score:
            self._peak_tracker.add_score(self._progress.score, self._progress.settled_time)
        if self._progress.at_stop_goal:  # keep the weights that reached it; the newer ones have played no episode
            load_weights(self._ppo.policy, rollout_weights)
        if run.lag == 0 and not self._progress.finished:
            self._request_batch()
        self._metrics = metrics | self.get_system_metrics(self._actors)
        self.latest, self.updated_at = self.latest | self._metrics, get_active_seconds()

    def _evaluate_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Save `checkpoint` first, so that a crash loses no training. An interrupted evaluation stays due."""
        evaluator, results = self._evaluator, {}
        evaluator.state.attempts += 1
        self._save_checkpoint(checkpoint)
        if self._progress.finished:
            self._actors.shut_down()
        with suppress(StopRequested):
            results, score = evaluator.evaluate(select_by_prefix("policy", checkpoint.arrays), self._progress.counters)
            self._scores = replace(self._scores, evaluation=score)
            if score:
                self._save_if_best(checkpoint, self._scores)
        self._recorder.record(self._metrics | results, is_last=self._should_stop())
        self.latest = self.latest | self._metrics | results
        self._save_checkpoint(checkpoint)
        peak, score = self._peak_tracker.peak, self._scores.evaluation or self._scores.training
        if peak and score and score.is_complete and peak.score.find_gap(score, min_gap=0):
            self._evaluate_peak(checkpoint)
        self._invoke_callback(self._metrics | results)

    def _is_peak_evaluation_due(self) -> bool:
        peak, score, counters = self._peak_tracker.peak, self._progress.score, self._progress.counters
        if not (peak and score and self.config.eval.every and self.config.eval.at_peaks):
            return False
        return counters.solved_at_step == counters.step or bool(peak.score.find_gap(score))

    def _evaluate_peak(self, checkpoint: Checkpoint) -> None:
        """`checkpoint` is of the current step. If the evaluation has no result, the training score is used instead."""
        peak, self._peak_tracker.peak, best, score = self._peak_tracker.peak, None, self._best_scores, None
        assert peak
        if best and best.training and best.training.find_gap(peak.score):  # a local peak well below the best
            return
        self._evaluator.state.attempts += 1
        self._save_checkpoint(checkpoint)
        with suppress(StopRequested):
            score = self._evaluator.score_weights(peak.weights, peak.step, self._progress.counters)
        arrays = checkpoint.arrays | add_prefix("policy", peak.weights)
        self._save_if_best(Checkpoint(peak.step, checkpoint.state, arrays), ScoredWeights(peak.step, score, peak.score))
        self._save_checkpoint(checkpoint)

    def _save_if_best(self, checkpoint: Checkpoint, scores: ScoredWeights) -> None:
        """Ties go to the later checkpoint. A training score has selection bias, so it must be much higher to win."""
        if self._best_scores and (best_score := self._best_scores.evaluation or self._best_scores.training):
            if scores.evaluation:
                is_best = not best_score.ranks_above(scores.evaluation)
            else:
                is_best = scores.training and scores.training.find_gap(best_score)
            if not is_best:
                return
        arrays = {name: array for name, array in checkpoint.arrays.items() if not name.startswith("optimizer/")}
        self._run.save(Checkpoint(checkpoint.step, self._build_checkpoint_state(checkpoint, scores), arrays), "best")
        self._best_scores = scores

    def _invoke_callback(self, metrics: dict[str, Any]) -> None:
        if self._on_update:
            self._on_update(metrics)

    def get_system_metrics(self, actors: ActorPort) -> dict[str, Any]:
        metrics = actors.get_metrics()
        resident = {"learner": self._process.memory_info().rss} | metrics.get("resident_bytes", {})
        return metrics | {"resident_bytes": resident, "gpu_bytes": get_gpu_bytes("learner")}

    def _build_checkpoint(self) -> Checkpoint:
        counters = self._progress.counters
        state: dict[str, Any] = {"spaces": asdict(self.spaces), "metrics": self._metrics}
        arrays = add_prefix("critic", self._critic.snapshot(counters.batch))
        for part_state, part_arrays in (self._ppo.snapshot(), self._progress.snapshot()):
            state |= part_state
            arrays |= part_arrays
        return Checkpoint(counters.step, state, arrays)

    def _save_final_checkpoint(self) -> None:
        if self._metrics:
            self._recorder.record(self._metrics, is_last=True)
        self._save_checkpoint(self._build_checkpoint())

    def _build_checkpoint_state(self, checkpoint: Checkpoint, scores: ScoredWeights) -> dict[str, Any]:
        """Return `checkpoint.state` with current values for the entries that an evaluation changes."""
        current = {"config": self.config.model_dump(mode="json"), "counters": asdict(self._progress.counters)}
        return checkpoint.state | current | self._evaluator.snapshot() | {"scores": asdict(scores)}

    def _save_checkpoint(self, checkpoint: Checkpoint) -> None:
        start_time = get_active_seconds()
        self._recorder.sync()
        checkpoint = replace(checkpoint, state=self._build_checkpoint_state(checkpoint, self._scores))
        self._run.save(checkpoint)
        if self._is_kept_step():
            self._run.save(checkpoint, "kept")
        self._write_summary()
        self._saved_at, self._save_seconds = get_active_seconds(), get_active_seconds() - start_time

    def _write_summary(self) -> None:
        summary = self._progress.get_summary() | self._evaluator.get_summary(self._progress.counters.step)
        scores, is_stateful = self._scores, bool(self.config.task.stateful)
        warnings = (
            describe_regression(scores, self._best_scores),
            describe_evaluation_gap(
                scores.evaluation, None if self.config.eval.greedy else scores.training, is_stateful
            ),
        )
        summary |= {"best_step": self._best_scores and self._best_scores.step, "warnings": list(filter(None, warnings))}
        self._run.write_summary(
            summary | {"device": get_device_name(self._device), "precision": self.config.run.precision}
        )
