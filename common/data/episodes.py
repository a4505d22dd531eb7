"""Summaries of finished episodes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .arrays import Arrays, add_prefix, select_by_prefix
from .info import InfoColumns, concatenate_columns

COLUMNS = "returns", "lengths", "successes", "completed", "pushes", "ages", "unchanged_lengths", "wrapped_returns"
SUCCESS_WINDOW = 300
MAX_AGES = 32
SCORES = ("successes", "completed")  # optional: a task may not report them


@dataclass(frozen=True)
class Episodes:
    """float64 arrays with one row per episode. NaN marks a value that the task or the method does not provide."""

    returns: np.ndarray  # of the task's reward before any wrappers, excluding the intrinsic reward
    lengths: np.ndarray  # 0 if a wrapper ended the agent's episode but not the task's; such rows are ignored
    successes: np.ndarray  # 0 or 1
    completed: np.ndarray  # fraction of the subtasks, such as Mortar Mayhem's commands
    pushes: np.ndarray
    ages: np.ndarray  # [episodes, slots]: at the last step, steps since each slot's frame was observed; NaN if empty
    unchanged_lengths: np.ndarray  # mean number of consecutive steps with unchanged memory
    wrapped_returns: np.ndarray  # of the reward after the wrappers, on which the agent trains
    info: InfoColumns = field(default_factory=dict)  # the numbers in the last step's `info`

    def __len__(self) -> int:
        return len(self.returns)

    def __getitem__(self, rows: Any) -> "Episodes":
        info = {key: column[rows] for key, column in self.info.items()}
        return Episodes(*(getattr(self, name)[rows] for name in COLUMNS), info=info)

    @staticmethod
    def create_empty(slots: int) -> "Episodes":
        return Episodes(*(np.zeros((0, slots) if name == "ages" else 0) for name in COLUMNS), info={})

    @staticmethod
    def concatenate(parts: Sequence["Episodes"]) -> "Episodes":
        info = concatenate_columns([part.info for part in parts], list(map(len, parts)))
        return Episodes(*(np.concatenate([getattr(part, name) for part in parts]) for name in COLUMNS), info=info)

    def to_arrays(self) -> Arrays:
        return {name: getattr(self, name) for name in COLUMNS} | add_prefix("info", self.info)

    @staticmethod
    def from_arrays(arrays: Arrays) -> "Episodes":
        return Episodes(
            *(arrays[name] for name in COLUMNS), info=dict(sorted(select_by_prefix("info", arrays).items()))
        )

    def list_reported_scores(self, known_scores: Collection[str] = ()) -> list[str]:
        """Names of the scores that these episodes report or that are in `known_scores`."""
        return [name for name in SCORES if name in known_scores or not np.isnan(getattr(self, name)).all()]

    def fill_missing_scores(self, known_scores: Collection[str] = ()) -> "Episodes":
        """Replace NaN with 0 in each reported score, since some environments omit a score while it is 0."""
        return replace(
            self, **{name: np.nan_to_num(getattr(self, name)) for name in self.list_reported_scores(known_scores)}
        )

    def compute_means(self, known_scores: Collection[str] = ()) -> dict[str, Any]:
        """The episode metrics, None where they do not apply. The wrapped return is omitted unless it differs."""
        has_slots, filled_episodes = self.ages.shape[1] > 0, self.fill_missing_scores(known_scores)
        is_wrapped = not np.allclose(self.returns, self.wrapped_returns, atol=0)
        return ({"mean_wrapped_return": _compute_mean(self.wrapped_returns)} if is_wrapped else {}) | {
            "success_rate": _compute_mean(filled_episodes.successes),
            "completed_share": _compute_mean(filled_episodes.completed),
            "mean_return": _compute_mean(self.returns),
            "mean_length": _compute_mean(self.lengths),
            "pushes_per_episode": _compute_mean(self.pushes) if has_slots else None,
            "unchanged_length": _compute_mean(self.unchanged_lengths) if has_slots else None,
            "slot_occupancy": _compute_mean(np.isfinite(self.ages).astype(float)),
            "slot_age": self._compute_slot_ages(),
            "episode_info": {key: _compute_mean(self.info[key]) for key in sorted(self.info)},
        }

    def _compute_slot_ages(self) -> dict[str, float | None]:
        """Mean age per slot, youngest first. Beyond MAX_AGES slots: only index 0, powers of two and the last."""
        ages, slot_count = np.sort(self.ages, axis=1), self.ages.shape[1]
        slots = [
            slot
            for slot in range(slot_count)
            if slot_count <= MAX_AGES or slot & (slot - 1) == 0 or slot == slot_count - 1
        ]
        return {str(slot): _compute_mean(ages[:, slot]) for slot in slots}


def compute_step_means(totals: np.ndarray, info_keys: Sequence[str]) -> dict[str, Any]:
    """`totals` is [2, 1 + info keys], as a row of `Segment.step_totals`."""
    reward, *means = (total / count if count else None for total, count in totals.T.tolist())
    return {"mean_step_reward": reward} | ({"step_info": dict(zip(info_keys, means, strict=True))} if means else {})


def _compute_mean(values: np.ndarray) -> float | None:
    valid_values = values[~np.isnan(values)]
    return float(valid_values.sum()) / len(valid_values) if len(valid_values) else None
