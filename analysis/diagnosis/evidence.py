"""Measurements on a sample of new episodes, for diagnosing an agent that has not learned its task."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats

from ...agent.agent import Decision
from ...common.clock import get_active_seconds
from ...common.data.frames import EMPTY, FrameTable, IndexArray
from ...envs.stepping.interruption import run_interruptibly
from ...envs.stepping.pool import StepResult
from ...rollout.driver import Driver
from ..interventions.conditions import EmptyMemory
from ..saved import SavedRun

EPISODES, MAX_FRAMES, MAX_CANDIDATES = 256, 256, 2000
SIGNIFICANCE_LEVEL = 0.001


@dataclass
class EpisodeRecord:
    last_seen_steps: dict[bytes, int] = field(default_factory=dict)  # by frame digest, the last step that observed it
    stored_digests: set[bytes] = field(default_factory=set)  # in the slots at the last step
    last_decision: bytes = b""  # the last step's frame digest and action
    outcome: float = 0.0  # success, or else the last step's reward
    task_return: float = 0.0
    length: int = 0  # 0 until the episode has ended


class Cue(NamedTuple):
    age: int  # in steps, at the episode's last step
    stored_fraction: float  # of the episodes that observed it, the fraction that still store it at the last step


class _DeadlineExceededError(Exception):
    pass


class EpisodeSample(EmptyMemory):
    """The memory is emptied only `without_memory`."""

    def __init__(self, run: SavedRun, seconds: float, without_memory: bool = False) -> None:
        super().__init__(EPISODES)
        self._without_memory, self.frames = without_memory, FrameTable()
        self.records = [EpisodeRecord() for _ in range(EPISODES)]
        self.reward_threshold = -math.inf  # as the task is registered with Gymnasium
        deadline = get_active_seconds() + seconds

        def check_deadline() -> None:
            if get_active_seconds() > deadline:
                raise _DeadlineExceededError

        run.between_steps = check_deadline
        with suppress(_DeadlineExceededError):
            run_interruptibly(lambda: run.play(EPISODES, observer=self), check_deadline)
        self.ended_records = [record for record in self.records if record.length]

    def get_slot_override(self, driver: Driver, env_indices: np.ndarray) -> IndexArray | None:
        return super().get_slot_override(driver, env_indices) if self._without_memory else None

    def on_decision(self, driver: Driver, decision: Decision) -> None:
        if (threshold := getattr(driver.pool.first_env.spec, "reward_threshold", None)) is not None:
            self.reward_threshold = threshold
        self._slot_frames = driver.agent.slot_frame_indices[decision.env_indices]
        episodes = driver.episode_ids[decision.env_indices].tolist()
        for episode, index, action in zip(episodes, decision.frames.tolist(), decision.actions, strict=True):
            record, digest = self.records[episode], driver.table.get_digest(index)
            if digest not in record.last_seen_steps and len(self.frames) < MAX_FRAMES:
                self.frames.add(driver.table[index])
            record.last_seen_steps[digest], record.last_decision = (
                int(self.episode_steps[episode]),
                digest + action.tobytes(),
            )

    def on_step(self, driver: Driver, env_indices: np.ndarray, step_result: StepResult) -> None:
        super().on_step(driver, env_indices, step_result)
        episodes = driver.episode_ids[env_indices]
        rows = np.flatnonzero(step_result.terminated | step_result.truncated)
        for row, score in zip(rows, step_result.episode_scores, strict=True):
            record = self.records[episodes[row]]
            record.task_return, record.length = score.task_return, score.length
            record.outcome = step_result.rewards[row] if np.isnan(score.success) else score.success
            record.stored_digests = {
                driver.table.get_digest(index) for index in set(self._slot_frames[row].tolist()) - {EMPTY}
            }


def measure_memory_gain(intact: EpisodeSample, without_memory: EpisodeSample) -> tuple[float, float, bool] | None:
    """Return the mean return with and without memory, and whether the gain is significant; None if too few ended."""
    pairs = [
        (a.task_return, b.task_return)
        for a, b in zip(intact.records, without_memory.records, strict=True)
        if a.length and b.length
    ]
    if len(pairs) < EPISODES // 4:
        return None
    intact_returns, ablated_returns = np.array(pairs).T
    return (
        intact_returns.mean(),
        ablated_returns.mean(),
        (intact_returns - ablated_returns).mean() > 2 * stats.sem(intact_returns - ablated_returns),
    )


@torch.inference_mode()
def measure_embedding_spread(run: SavedRun, frames: FrameTable) -> float:
    """Return the maximum distance of an embedding from the mean embedding, relative to the mean norm."""
    embeddings = run.policy.encoder.make_acting_embedder(frames)(0)
    return float((embeddings - embeddings.mean(0)).norm(dim=1).max() / (embeddings.norm(dim=1).mean() + 1e-12))


def find_deciding_cue(episodes: list[EpisodeRecord]) -> Cue | None:
    """Find an earlier frame that predicts the outcome among episodes with the same last frame and action.

    An agent that used that frame would act differently in the failed episodes. Frames must recur across episodes.
    """
    if len(episodes) < EPISODES // 4:
        return None
    digests, counts = np.unique(
        [digest.hex() for record in episodes for digest in record.last_seen_steps], return_counts=True
    )
    is_candidate = (counts >= 0.1 * len(episodes)) & (counts <= 0.9 * len(episodes))
    candidates = list(map(bytes.fromhex, digests[is_candidate][:MAX_CANDIDATES]))
    strata = np.unique([record.last_decision.hex() for record in episodes], return_inverse=True)[1]
    members, outcomes = np.eye(strata.max() + 1)[strata], np.array([record.outcome for record in episodes])
    sizes = members.sum(0)
    residuals = outcomes - (outcomes @ members / sizes)[strata]
    # Require frequent failures: the cue also predicts the rare failures of a good agent.
    if not candidates or residuals.var() <= 0.1 * np.ptp(outcomes) ** 2 + 1e-12:
        return None
    contains_frame = np.array(
        [[digest in record.last_seen_steps for record in episodes] for digest in candidates], float
    )
    frame_counts = contains_frame @ members
    varies = (frame_counts > 0) & (frame_counts < sizes)
    between_squares = (
        ((contains_frame * residuals) @ members) ** 2
        * sizes
        / np.where(varies, frame_counts * (sizes - frame_counts), np.inf)
    )
    explained, degrees_of_freedom = between_squares.sum(1) / np.square(residuals).sum(), np.maximum(varies.sum(1), 1)
    p_values = stats.beta.sf(
        explained, degrees_of_freedom / 2, np.maximum(len(episodes) - len(sizes) - degrees_of_freedom, 1) / 2
    )
    predictive_indices = np.flatnonzero((explained > 0.5) & (p_values * len(candidates) < SIGNIFICANCE_LEVEL))
    cues = [_make_cue(candidates[index], episodes) for index in predictive_indices]
    return max(cues, key=lambda cue: (cue.stored_fraction, -cue.age), default=None)  # any view of the cue suffices


def _make_cue(digest: bytes, episodes: list[EpisodeRecord]) -> Cue:
    records = [record for record in episodes if digest in record.last_seen_steps]
    age = np.median([record.length - 1 - record.last_seen_steps[digest] for record in records])
    return Cue(round(age), float(np.mean([digest in record.stored_digests for record in records])))
