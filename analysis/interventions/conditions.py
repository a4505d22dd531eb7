"""Interventions on the memory of an agent that plays in its environment."""

from collections.abc import Mapping

import numpy as np

from ...agent.agent import Decision
from ...agent.counterfactuals import FRAMES
from ...common.data.frames import EMPTY, IndexArray
from ...common.data.segment import SLOT_FRAME_INDICES
from ...rollout.driver import Driver
from ..causes.decisions import DirectDecisions, Replacements
from ..causes.traces import Traces
from ..step_counter import StepCounter


class EmptyMemory(StepCounter):
    """Hides `slots` at every step; frames still shift through them. A recurrent memory is reset instead."""

    def __init__(self, episode_count: int, slots: int | slice = slice(None)) -> None:
        super().__init__(episode_count)
        self._slots = slots

    def get_slot_override(self, driver: Driver, env_indices: np.ndarray) -> IndexArray | None:
        if driver.agent.policy.core.is_recurrent:
            return driver.agent.reset(env_indices)
        slot_override = driver.agent.slot_frame_indices[env_indices]  # a copy
        slot_override[:, self._slots] = EMPTY
        return slot_override


class StatePatch(StepCounter):
    """Repeats an episode up to its row in `patches`. There the agent's memory is altered, and it acts freely.

    An episode without a patch is repeated to its end. `is_repeated` is false if its frames differ from the trace's.
    """

    def __init__(self, traces: Traces, episode_count: int, patches: Mapping[int, Replacements]) -> None:
        super().__init__(episode_count)
        self._traces, self._states, rows = traces, {}, np.array(sorted(patches), int)
        self._end_steps = np.pad(traces.lengths, (0, episode_count - len(traces.lengths)))
        self.is_repeated, self.episodes = self._end_steps > 0, traces.columns["episodes"][rows]
        self._end_steps[self.episodes] = traces.columns["steps"][rows]
        if patches:
            decisions = DirectDecisions(traces, rows)
            trials = [decisions.make_trial(index, patches[row]) for index, row in enumerate(rows.tolist())]
            for indices, states in decisions.iterate_states(trials):
                for position, episode in enumerate(self.episodes[indices].tolist()):
                    self._states[episode] = {name: value[position, None] for name, value in states.items()}

    def before_decision(self, driver: Driver, env_indices: np.ndarray) -> None:
        traces = self._traces
        for env_index, episode in zip(env_indices.tolist(), driver.episode_ids[env_indices].tolist(), strict=True):
            step, end_step = self.episode_steps[episode], self._end_steps[episode]
            if step > end_step or not self.is_repeated[episode]:
                continue
            self.is_repeated[episode] = step < traces.lengths[episode] and (
                driver.table.get_digest(driver.pool.observations[env_index])
                == traces.table.get_digest(int(traces.columns[FRAMES][traces.first_rows[episode] + step]))
            )
            if step == end_step and self.is_repeated[episode]:
                driver.agent.set_state(np.array([env_index]), self._states[episode])
                slots = self._states[episode][SLOT_FRAME_INDICES][0].tolist()
                driver.agent.slot_frame_indices[env_index] = [
                    EMPTY if index == EMPTY else driver.table.add(traces.table[index]) for index in slots
                ]

    def on_decision(self, driver: Driver, decision: Decision) -> None:
        episodes, columns = driver.episode_ids[decision.env_indices], self._traces.columns
        is_forced = (self.episode_steps < self._end_steps)[episodes] & self.is_repeated[episodes]
        rows = self._traces.first_rows[episodes[is_forced]] + self.episode_steps[episodes[is_forced]]
        decision.actions[is_forced], decision.writes[is_forced] = columns["actions"][rows], columns["writes"][rows]
