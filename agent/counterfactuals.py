"""The state that an agent would have if some of its past steps had been others.

A step's record is all that the step gives the memory: its frame, and the action and reward that led to it. `sources`
are row indices into arrays of records, with EMPTY for a step that is removed.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..common.data.frames import EMPTY
from ..common.data.segment import SLOT_FRAME_INDICES
from .agent import Decision
from .deltas import PREVIOUS_ENTRIES
from .plugins import State, reset_state_where
from .policy import Policy
from .previous import PREVIOUS_INPUTS

FRAMES = "frames"  # key in a record
REPLAY_CHUNK_STEPS = 64  # a transformer's cost is quadratic in the steps of one call

Records = Mapping[str, np.ndarray]


def get_step_records(policy: Policy, decision: Decision) -> dict[str, np.ndarray]:
    state, names = decision.output.state, (PREVIOUS_INPUTS, PREVIOUS_ENTRIES, *policy.core.slot_sources.values())
    return {FRAMES: decision.frames} | {name: state[name].numpy().copy() for name in names if name in state}


def _select_records(records: Records, name: str, sources: np.ndarray) -> Tensor:
    values = records[name][sources]
    values[sources == EMPTY] = EMPTY if name == FRAMES else 0
    return torch.from_numpy(values)


def replace_slots(
    policy: Policy, state: State, records: Records, slot_sources: np.ndarray, previous_sources: np.ndarray
) -> State:
    """The slots keep their ages. `previous_sources` [n] replace the previous step in the observation deltas."""
    names = {SLOT_FRAME_INDICES: FRAMES, **policy.core.slot_sources}
    changes = {name: _select_records(records, source_name, slot_sources) for name, source_name in names.items()}
    if policy.deltas:
        changes[PREVIOUS_ENTRIES] = _select_records(records, PREVIOUS_ENTRIES, previous_sources)
    return state | changes


@torch.inference_mode()
def replay_steps(
    policy: Policy, state: State, records: Records, embeddings: Tensor, sequences: Sequence[np.ndarray]
) -> State:
    """Replace a recurrent memory's entries of `state` by its state after each row's sequence of sources."""
    sequences = [sequence[sequence != EMPTY] for sequence in sequences]
    sources = np.full((1 + max(1, *map(len, sequences)), len(sequences)), EMPTY)  # [1 + steps, n], padded at the start
    for row, sequence in enumerate(sequences):
        sources[len(sources) - len(sequence) :, row] = sequence
    memory_state = initial_state = policy.core.create_initial_state(len(sequences))
    for start in range(1, len(sources), REPLAY_CHUNK_STEPS):
        chunk, deltas = sources[start - 1 : start + REPLAY_CHUNK_STEPS], None
        if policy.deltas:
            entries = _select_records(records, PREVIOUS_ENTRIES, chunk)
            deltas, state = (
                policy.deltas.compute_deltas(entries[1:], entries[:-1]),
                state | {PREVIOUS_ENTRIES: entries[-1]},
            )
        previous = _select_records(records, PREVIOUS_INPUTS, chunk[1:]) if policy.previous else None
        x = policy.add_step_inputs(embeddings[_select_records(records, FRAMES, chunk[1:]) + 1], previous, deltas)
        memory_state = policy.core.replay_inputs(x, torch.from_numpy(chunk[:-1] == EMPTY), memory_state)
    return state | reset_state_where(memory_state, torch.from_numpy(sources[-1] == EMPTY), initial_state)
