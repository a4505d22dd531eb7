"""The causal analysis that `explain`, the dashboard and replays share: which past steps cause a decision."""

from collections import Counter
from collections.abc import Iterable
from statistics import median_low
from typing import Any, get_args

import numpy as np

from ...common.compute.tensors import limit_threads
from .results import Causes, Verdict
from .search import find_causes
from .selection import find_key_decisions, find_last_decisions
from .traces import Traces

MAX_LISTED_STEPS = 5


class EpisodeCauses:
    """The causes of each traced episode's `last` decision, and of its `key` decision, which depends most on memory."""

    def __init__(self, traces: Traces, seed: int) -> None:
        self._steps = traces.columns["steps"]
        with limit_threads(1):
            last_rows, key_rows = find_last_decisions(traces), find_key_decisions(traces, seed)
            results = {result.row: result for result in find_causes(traces, np.union1d(last_rows, key_rows), seed)}
        self.last, self.key = ([results[row] for row in rows.tolist()] for rows in (last_rows, key_rows))

    def list_causal_steps(self, causes: Causes) -> list[int]:
        return self._steps[causes.causal_rows].tolist()

    def describe_decision(self, causes: Causes) -> dict[str, Any]:
        return {
            "step": int(self._steps[causes.row]),
            "causal_steps": self.list_causal_steps(causes),
        } | causes.describe()

    def summarise(self) -> dict[str, Any]:
        """Of the key decisions. Each share is of all episodes."""
        verdicts, reaches = Counter(x.verdict for x in self.key), [x.reach for x in self.key if x.reach]
        return {
            "verdicts": {verdict: verdicts[verdict] / len(self.key) for verdict in get_args(Verdict)},
            "through_actions": sum(x.is_mediated for x in self.key) / len(self.key),
            "reach": {"median": median_low(reaches), "max": max(reaches)} if reaches else None,
            "steps": self._rank_values("step", (step for x in self.key for step in self.list_causal_steps(x))),
            "ages": self._rank_values("age", (x.row - row for x in self.key for row in x.causal_rows)),
        }

    def _rank_values(self, name: str, values: Iterable[int]) -> list[dict[str, float]]:
        counts = Counter(values).most_common(MAX_LISTED_STEPS)
        return [{name: value, "share": count / len(self.key)} for value, count in counts]
