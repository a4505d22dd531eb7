"""Recorded episodes, which an agent can be replayed on without an environment."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from ...agent.agent import Agent, Decision
from ...agent.counterfactuals import FRAMES, get_step_records
from ...agent.policy import Policy
from ...common.data.frames import EMPTY, BoolArray, FrameTable
from ...envs.stepping.pool import StepResult
from ...rollout.driver import Driver
from ..step_counter import StepCounter

MAX_TRACE_BYTES = 2**30


@dataclass(frozen=True)
class Traces:
    """`columns` have a row for each step, sorted by episode and step. A row index identifies a step."""

    policy: Policy
    table: FrameTable
    # A step's record, and the columns that `TraceRecorder` adds.
    columns: dict[str, np.ndarray]

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.bincount(self.columns["episodes"])

    @cached_property
    def first_rows(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    @cached_property
    def has_choice(self) -> BoolArray:
        """Whether a step's mask allows more than one action."""
        spaces = self.policy.spaces
        return (self.columns["masks"].sum(1) > len(spaces.discrete_action_sizes)) | bool(spaces.continuous_action_size)

    @cached_property
    def _reset_rows(self) -> np.ndarray:
        """The row at which each step's memory was last reset: the episode's first, or that after a lost life."""
        is_last = self.columns["is_last"]
        return np.maximum.accumulate(np.arange(len(is_last)) * np.roll(is_last, 1))

    def list_episode_rows(self, episode: int) -> np.ndarray:
        return self.first_rows[episode] + np.arange(self.lengths[episode])

    def get_slot_rows(self, rows: np.ndarray) -> np.ndarray:
        """[rows, slots]: the step that each slot holds, or EMPTY."""
        ages = self.columns["slot_ages"][rows]
        return np.where(ages, rows[:, None] - ages, EMPTY)

    def list_earlier_rows(self, row: int) -> np.ndarray:
        return np.arange(self._reset_rows[row], row)

    def list_remembered_rows(self, row: int) -> np.ndarray:
        """The earlier steps that the memory still has at `row`, in ascending order."""
        if self.policy.core.is_recurrent:
            return self.list_earlier_rows(row)
        ages = np.append(self.columns["slot_ages"][row], bool(self.policy.deltas) and row > self._reset_rows[row])
        return np.unique(row - ages[ages > 0].astype(int))

    def find_longest_residency(self, episode: int, slot: int) -> tuple[int, int] | None:
        """The middle row of a frame's longest stay in `slot`, and the row that it holds. Ties go to the later."""
        rows = self.list_episode_rows(episode)
        held_rows = self.get_slot_rows(rows)[:, slot]
        frames = np.where(held_rows == EMPTY, EMPTY, self.columns[FRAMES][held_rows])
        starts = np.flatnonzero(np.diff(frames, prepend=EMPTY - 1))
        lengths = np.diff(starts, append=len(rows)) * (frames[starts] != EMPTY)
        best = len(lengths) - 1 - lengths[::-1].argmax()
        middle = starts[best] + lengths[best] // 2
        return (int(rows[middle]), int(held_rows[middle])) if lengths[best] else None

    @cached_property
    def agent(self) -> Agent:
        """A greedy agent with an environment for each episode."""
        (agent := Agent(self.policy, self.table, None)).add_envs(len(self.lengths))
        return agent

    def create_agent(self, env_count: int) -> Agent:
        """Another, which shares the embeddings."""
        self.agent.update_embeddings()
        return self.agent.copy(env_count)

    def replay(self, last_rows: np.ndarray) -> Iterator[tuple[np.ndarray, Decision]]:
        """Replay the episodes of `last_rows` up to those. Yields the rows of each step, before `agent` advances."""
        agent, columns, lengths = self.agent, self.columns, np.zeros_like(self.lengths)
        np.maximum.at(lengths, columns["episodes"][last_rows], columns["steps"][last_rows] + 1)
        agent.reset(np.arange(len(lengths)))
        for step in range(lengths.max()):
            rows = self.first_rows[episodes := np.flatnonzero(step < lengths)] + step
            yield rows, (decision := agent.decide(episodes, columns[FRAMES][rows], columns["masks"][rows]))
            decision.actions[:], decision.writes[:] = columns["actions"][rows], columns["writes"][rows]
            agent.advance(decision, columns["rewards"][rows])
            if (is_last := columns["is_last"][rows]).any():
                agent.reset(episodes[is_last])


class TraceRecorder(StepCounter):
    """Whenever its arrays exceed MAX_TRACE_BYTES, it drops the later half of the episodes, but never the first."""

    def __init__(self, policy: Policy, episode_count: int) -> None:
        super().__init__(episode_count)
        self._policy, self._table, self._kept_count = policy, FrameTable(), episode_count
        self._chunks: list[dict[str, np.ndarray]] = []
        self._byte_count = 0

    def prepend(self, traces: Traces) -> None:
        """Put the episodes of `traces` before those that it records."""
        frames = np.array([self._table.add(traces.table[index]) for index in traces.columns[FRAMES].tolist()], np.int32)
        episodes = traces.columns["episodes"] - len(traces.lengths)
        self._chunks.append(traces.columns | {FRAMES: frames, "episodes": episodes})

    @torch.inference_mode()
    def on_decision(self, driver: Driver, decision: Decision) -> None:
        env_indices, action_count = decision.env_indices, sum(self._policy.spaces.discrete_action_sizes)
        episodes, masks = driver.episode_ids[env_indices], driver.pool.get_masks(env_indices)
        greedy_actions, _ = self._policy.heads.select_actions(
            decision.output.outputs, None if masks is None else torch.from_numpy(masks), None
        )
        self._columns = get_step_records(self._policy, decision) | {
            "episodes": episodes,
            "steps": self.episode_steps[episodes],
            "actions": decision.actions,
            "greedy_actions": greedy_actions.numpy(),
            "writes": decision.writes,
            "masks": np.ones((len(episodes), action_count), bool) if masks is None else masks.copy(),
            "slot_ages": np.nan_to_num(driver.agent.get_slot_ages(env_indices)).astype(np.int32),  # 0 if empty
        }

    def on_step(self, driver: Driver, env_indices: np.ndarray, step_result: StepResult) -> None:
        super().on_step(driver, env_indices, step_result)
        outcomes = {"rewards": step_result.rewards, "is_last": step_result.terminated | step_result.truncated}
        if chunk := self._select_kept_rows(self._columns | outcomes):
            chunk[FRAMES][:] = [self._table.add(driver.table[index]) for index in chunk[FRAMES].tolist()]
            self._chunks.append(chunk)
            self._byte_count += _count_bytes(chunk)
        frame_bytes = len(self._table) * self._policy.spaces.frame_bytes
        if self._byte_count + frame_bytes > MAX_TRACE_BYTES and self._kept_count > 1:
            self._kept_count //= 2
            self._chunks = list(filter(None, map(self._select_kept_rows, self._chunks)))
            self._table.retain(*(chunk[FRAMES] for chunk in self._chunks))
            self._byte_count = sum(map(_count_bytes, self._chunks))

    def _select_kept_rows(self, chunk: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        is_kept = chunk["episodes"] < self._kept_count
        return {name: values[is_kept] for name, values in chunk.items()} if is_kept.any() else {}

    def get_traces(self) -> Traces:
        columns = {name: np.concatenate([chunk[name] for chunk in self._chunks]) for name in self._chunks[0]}
        columns["episodes"] -= columns["episodes"].min()
        order = np.argsort(columns["episodes"], kind="stable")
        return Traces(self._policy, self._table, {name: values[order] for name, values in columns.items()})


def _count_bytes(chunk: dict[str, np.ndarray]) -> int:
    return sum(values.nbytes for values in chunk.values())
