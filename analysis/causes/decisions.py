"""Recorded decisions, and how much each changes if its past steps are replaced."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...agent.counterfactuals import FRAMES, replace_slots, replay_steps
from ...agent.heads import Heads
from ...agent.plugins import State
from ...common.data.frames import EMPTY
from .traces import Traces

BATCH_STEPS = 2**14  # past steps in one pass of the network
REPLAYED_EPISODES = 256  # in one pass

Replacements = dict[int, int]  # by row: the row that stands in for it, or EMPTY


class Trial(NamedTuple):
    decision: int  # an index into `Decisions.rows`
    sources: np.ndarray  # the row that stands in for each of its `past_rows`, or EMPTY


def compute_effects(heads: Heads, outputs: Tensor, other_outputs: Tensor, masks: np.ndarray) -> np.ndarray:
    """[rows]: the probability that two policies act differently, given the same random numbers.

    It is their total variation distance for each discrete entry and for the continuous vector, taken as independent.
    """
    agreement = torch.ones(len(outputs), dtype=torch.float64)
    if sizes := heads.discrete_action_sizes:
        first, second = (heads.compute_probabilities(x, torch.from_numpy(masks)) for x in (outputs, other_outputs))
        for differences in (first - second).double().abs().split(list(sizes), dim=1):
            agreement *= 1 - differences.sum(1) / 2
    if heads.continuous_action_size:
        first, second = (heads.split(x).means.clamp(-1, 1) for x in (outputs, other_outputs))
        distances = ((first - second) / heads.log_deviations.detach().exp()).double().norm(dim=0)
        agreement *= torch.erfc(distances / 8**0.5)
    return (1 - agreement).clamp(0, 1).numpy()


class Decisions(ABC):
    """No environment runs and nothing is sampled, so a decision is compared with itself."""

    def __init__(self, traces: Traces, rows: np.ndarray, outputs: Tensor) -> None:
        self.traces, self.rows, self.outputs = traces, rows, outputs
        self.past_rows = list(map(self.list_past_rows, rows.tolist()))

    @abstractmethod
    def list_past_rows(self, row: int) -> np.ndarray:
        """The steps that a trial can replace, in ascending order."""

    @abstractmethod
    def _build_states(self, trials: Sequence[Trial]) -> State:
        """Return the agent's state before each trial's decision."""

    def _get_batch_size(self, length: int) -> int:
        return max(16, BATCH_STEPS // (length + 8))

    def make_trial(self, index: int, replacements: Replacements) -> Trial:
        return Trial(index, np.array([replacements.get(row, row) for row in self.past_rows[index].tolist()], int))

    def iterate_states(self, trials: Sequence[Trial]) -> Iterator[tuple[np.ndarray, State]]:
        """Yield batches of indices into `trials`, with their states. Similar lengths share one, which saves padding."""
        order = np.argsort([-len(trial.sources) for trial in trials], kind="stable")
        while len(order):
            batch, order = np.split(order, [self._get_batch_size(len(trials[int(order[0])].sources))])
            yield batch, self._build_states([trials[index] for index in batch.tolist()])

    def run_trials(self, trials: Sequence[Trial]) -> tuple[np.ndarray, np.ndarray]:
        """Return each trial's effect on its decision, and its most probable action."""
        traces, indices = self.traces, np.array([trial.decision for trial in trials])
        effects, actions = np.zeros(len(trials)), np.zeros((len(trials), traces.policy.spaces.action_size))
        for batch, state in self.iterate_states(trials):
            frames, masks = (traces.columns[name][self.rows[indices[batch]]] for name in (FRAMES, "masks"))
            output = traces.agent.run_policy(state, frames, masks)
            effects[batch] = compute_effects(traces.policy.heads, self.outputs[indices[batch]], output.outputs, masks)
            actions[batch] = output.actions.numpy()
        return effects, actions


def _pad_sources(trials: Sequence[Trial]) -> np.ndarray:
    """[trials, steps + 1], padded with EMPTY."""
    sources = np.full((len(trials), 1 + max(len(trial.sources) for trial in trials)), EMPTY)
    for row, trial in zip(sources, trials, strict=True):
        row[: len(trial.sources)] = trial.sources
    return sources


class DirectDecisions(Decisions):
    """A trial replaces whole records in the memory, and nothing else.

    A memory with slots gets other contents in them. Any other memory is replayed on the altered records.
    """

    def __init__(self, traces: Traces, rows: np.ndarray) -> None:
        """`rows` must be ascending and distinct."""
        parts = []
        for step_rows, decision in traces.replay(rows):
            if (is_selected := np.isin(step_rows, rows, kind="sort")).any():
                state = traces.agent.get_state(decision.env_indices[is_selected])
                parts.append((step_rows[is_selected], decision.output.outputs[torch.from_numpy(is_selected)], state))
        captured_rows, outputs, states = zip(*parts, strict=True)
        order = np.concatenate(captured_rows).argsort()
        super().__init__(traces, rows, torch.cat(outputs)[order])
        self._states = {name: np.concatenate([state[name] for state in states])[order] for name in states[0]}
        # The positions in `past_rows` of each slot's step, and then of the previous step.
        used_rows = np.column_stack([traces.get_slot_rows(rows), rows - 1])
        self._positions = np.array(
            [
                np.where(np.isin(step_rows, past_rows, kind="sort"), past_rows.searchsorted(step_rows), EMPTY)
                for step_rows, past_rows in zip(used_rows, self.past_rows, strict=True)
            ]
        )

    def list_past_rows(self, row: int) -> np.ndarray:
        return self.traces.list_remembered_rows(row)

    def _build_states(self, trials: Sequence[Trial]) -> State:
        traces, indices = self.traces, [trial.decision for trial in trials]
        state = {name: torch.from_numpy(values[indices]) for name, values in self._states.items()}
        if traces.policy.core.is_recurrent:
            sequences = [trial.sources for trial in trials]
            return replay_steps(traces.policy, state, traces.columns, traces.agent.update_embeddings(), sequences)
        sources = np.take_along_axis(_pad_sources(trials), self._positions[indices], 1)
        return replace_slots(traces.policy, state, traces.columns, sources[:, :-1], sources[:, -1])


class ReplayedDecisions(Decisions):
    """A trial replaces frames only, and the agent is replayed step by step. The rewards and the writes stay.

    If it `acts_again`, each action keeps only its recorded deviation from the greedy one.
    """

    def __init__(self, traces: Traces, rows: np.ndarray, outputs: Tensor, acts_again: bool) -> None:
        super().__init__(traces, rows, outputs)
        self._acts_again = acts_again

    def list_past_rows(self, row: int) -> np.ndarray:
        return self.traces.list_earlier_rows(row)

    def _get_batch_size(self, length: int) -> int:
        return REPLAYED_EPISODES

    def _build_states(self, trials: Sequence[Trial]) -> State:
        columns, sources, agent = self.traces.columns, _pad_sources(trials), self.traces.create_agent(len(trials))
        first_rows = self.rows[[trial.decision for trial in trials]] - (sources != EMPTY).sum(1)
        is_continuous = np.arange(columns["actions"].shape[1]) >= len(agent.policy.spaces.discrete_action_sizes)
        for step, step_sources in enumerate(sources.T[:-1]):
            rows = first_rows[indices := np.flatnonzero(step_sources != EMPTY)] + step
            decision = agent.decide(indices, columns[FRAMES][step_sources[indices]], columns["masks"][rows])
            changes = (decision.actions - columns["greedy_actions"][rows]) * self._acts_again
            np.copyto(decision.actions, columns["actions"][rows] + changes, where=is_continuous | (changes == 0))
            decision.writes[:] = columns["writes"][rows]
            agent.advance(decision, columns["rewards"][rows])
        return {name: torch.from_numpy(values) for name, values in agent.get_state(np.arange(len(trials))).items()}
