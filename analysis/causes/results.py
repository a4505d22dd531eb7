"""What the search has measured and concluded about one decision."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

MIN_EFFECT = 0.25  # a probability that the action changes

Verdict = Literal["found", "inconclusive", "independent"]
Positions = Sequence[int]  # indices into a decision's past rows


class StepEffect(NamedTuple):
    effect: float
    action: np.ndarray  # the most probable action after the swap


class Donor(NamedTuple):
    sources: np.ndarray  # another episode's past, with a row for each of the decision's own
    effect: float  # of swapping them all


@dataclass
class Causes:
    """The result for one decision. Steps are given as their rows in the traces."""

    row: int
    past_rows: np.ndarray
    verdict: Verdict = "independent"
    donors: list[Donor] = field(default_factory=list)  # the strongest first
    reach: int = 0  # the decision depends on steps that are at least this old
    step_effects: dict[int, StepEffect] = field(default_factory=dict)  # of the steps that were measured alone
    causal_rows: list[int] = field(default_factory=list)  # the strongest first
    effect: float = 0.0  # of those together
    is_mediated: bool = False  # the first of them acts through the agent's later actions

    @property
    def required_effect(self) -> float:
        """Of steps that account for the decision."""
        return max(MIN_EFFECT, self.donors[0].effect / 2)

    def describe(self) -> dict[str, Any]:
        return {"verdict": self.verdict, "effect": self.effect, "through_actions": self.is_mediated}

    def swap_steps(self, positions: Positions, donor: Donor) -> np.ndarray:
        (sources := self.past_rows.copy())[positions] = donor.sources[positions]
        return sources

    def keep_steps(self, positions: Positions, donor: Donor) -> np.ndarray:
        (sources := donor.sources.copy())[positions] = self.past_rows[positions]
        return sources

    def accept_steps(self, positions: Positions, effect: float) -> None:
        if effect >= self.required_effect:
            self.verdict, self.causal_rows, self.effect = "found", self.past_rows[positions].tolist(), float(effect)
