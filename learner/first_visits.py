"""A bonus for the first visit to a state, a frame or its cell, in an episode. It decays as rewards accumulate.

Only states that also occur in another environment of the batch get a bonus, so observing noise is not rewarded. The
bonus is centred over the batch, so survival alone is not rewarded either.
"""

from collections.abc import Sequence

import numpy as np

from ..agent.core import compute_decayed_weight
from ..agent.surprisal import compute_novelty_surprisal
from ..common.data.frames import EMPTY, look_up
from ..common.data.segment import Segment

HALF_LIFE_REWARDS, HALF_LIFE_STEPS = 200, 1_000_000
MAX_SEEN_KEYS = 4096  # per episode; beyond that no state counts as new


def compute_bonus_weight(initial_weight: float, reward_count: int, step: int) -> float:
    return compute_decayed_weight(
        compute_decayed_weight(initial_weight, HALF_LIFE_REWARDS, reward_count), HALF_LIFE_STEPS, step
    )


def _find_shared_steps(next_states: np.ndarray) -> np.ndarray:
    """[envs, steps]: whether another environment reaches the same state. False for EMPTY."""
    rows, last_rows = np.indices(next_states.shape)[0], np.zeros(next_states.max() + 2, int)
    last_rows[next_states] = rows
    is_shared = np.zeros(len(last_rows), bool)
    is_shared[next_states[last_rows[next_states] != rows]] = True
    return is_shared[next_states] & (next_states != EMPTY)


class FirstVisits:
    """Episodes restart with each run attempt, so this state is not checkpointed."""

    def __init__(self) -> None:
        self._seen_keys: dict[int, set[bytes | int]] = {}  # by the sequence number of an environment's next segment

    def compute_bonuses(
        self, batch: Segment, keys: Sequence[bytes | int], novelty: np.ndarray | None = None
    ) -> np.ndarray:
        """[envs, steps]: the bonus for each step's next state if it is new, minus the mean. 0 for a termination.

        `keys` has each frame's state: its digest, or its cell ID, where EMPTY gets no bonus. The bonus is the frame's
        surprisal, from `novelty` or else the batch's visit counts, normalised to mean 1.
        """
        previous_keys, self._seen_keys, new_flags = self._seen_keys, {}, []
        columns = (array.tolist() for array in (batch.first, batch.observations, batch.next_observations))
        for sequence_number, *steps in zip(batch.sequence_numbers.tolist(), *columns, strict=True):
            seen_keys = previous_keys.get(sequence_number, set())
            for starts_episode, frame, next_frame in zip(*steps, strict=True):
                seen_keys = set() if starts_episode else seen_keys
                if len(seen_keys) < MAX_SEEN_KEYS:
                    seen_keys.add(keys[frame])
                new_flags.append(len(seen_keys) < MAX_SEEN_KEYS and keys[next_frame] not in seen_keys)
            self._seen_keys[sequence_number + 1] = seen_keys
        state_by_key: dict[bytes | int, int] = {EMPTY: EMPTY}
        states = np.array([state_by_key.setdefault(key, len(state_by_key)) for key in keys])
        not_terminated = ~batch.terminated
        is_shared = _find_shared_steps(look_up(states, batch.next_observations))
        is_new = np.reshape(new_flags, not_terminated.shape) & not_terminated & is_shared
        surprisal = compute_novelty_surprisal(
            novelty if novelty is not None and novelty.ndim == 1 else -batch.visits, batch.visits * (states != EMPTY)
        )
        bonuses = np.where(is_new, np.nan_to_num(surprisal, nan=1)[batch.next_observations], 0)  # NaN: unscored
        bonuses *= np.count_nonzero(bonuses) / (bonuses.sum() or 1)
        return (bonuses - bonuses.sum() / max(1, not_terminated.sum())) * not_terminated
