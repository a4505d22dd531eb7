"""`vsmm explain`: finds the causes of decisions, and tests in the environment whether they decide the outcome."""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import cycle
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np

from ...agent.counterfactuals import FRAMES
from ...common.data.frames import EMPTY
from ...common.errors import InputError
from ...common.store.checkpoints import CheckpointName
from ...envs.tasks import select_env_function
from ..causes import EpisodeCauses
from ..causes.decisions import Replacements
from ..causes.results import Causes
from ..saved import SavedRun
from .conditions import EmptyMemory, StatePatch
from .paired_evaluation import PairedEvaluator, Row

MAX_EPISODES = 10_000


class Explainer:
    def __init__(self, run: SavedRun, episode_count: int, seed: int = 0, greedy: bool = False) -> None:
        """Play the episodes with the memory and without."""
        self._run, self._seed, self._rng = run, seed, np.random.default_rng(seed)
        self._evaluator = evaluator = PairedEvaluator(run, episode_count, seed, greedy)
        self.traces, has_memory = evaluator.traces, run.config.slots or run.policy.core.is_recurrent
        self._without_memory = evaluator.measure(EmptyMemory(episode_count)) if has_memory else None

    @cached_property
    def causes(self) -> EpisodeCauses:
        return EpisodeCauses(self.traces, self._seed)

    def summarise(self) -> dict[str, Any]:
        """It needs no environment."""
        evaluator, causes = self._evaluator, self.causes
        untraced = [None] * (evaluator.episode_count - len(causes.last))
        return {
            "method": self._run.config.agent.method,
            "step": self._run.step,
            **self._run.stage_field,
            "episodes": evaluator.episode_count,
            "success_rate": evaluator.intact["success_rate"],
            "success_rate_without_memory": self._without_memory and self._without_memory["success_rate"],
            "intact": evaluator.intact,
            "without_memory": self._without_memory,
            "causal_steps": [*map(causes.list_causal_steps, causes.last), *untraced],
            "key_decisions": [*map(causes.describe_decision, causes.key), *untraced],
            "causes": causes.summarise(),
        }

    def measure_interventions(self) -> dict[str, Any]:
        queue_length = 0 if self._run.policy.core.has_attention else self._run.config.slots
        found = [causes for causes in self.causes.key if causes.causal_rows]
        return {
            "repeated_share": self._evaluator.check_repetition() if found or queue_length else None,
            "slots": list(map(self._measure_slot, range(queue_length))),
            "frames": self._measure_causal_steps(found),
        }

    def _measure_patches(self, patches: dict[int, Replacements]) -> Row | None:
        if not patches:
            return None
        return self._evaluator.measure_patch(StatePatch(self.traces, self._evaluator.episode_count, patches))

    def _measure_replacements(self, all_replacements: Iterable[Replacements]) -> Row | None:
        """An episode's take effect at the step after the last one that they replace."""
        return self._measure_patches({max(rows) + 1: rows for rows in all_replacements if rows})

    def _measure_causal_steps(self, results: list[Causes]) -> dict[str, Any] | None:
        if not results:
            return None
        other_rows = [
            self._rng.permutation(np.setdiff1d(x.past_rows, x.causal_rows))[: len(x.causal_rows)].tolist()
            for x in results
        ]
        return {
            "count": median_low(len(causes.causal_rows) for causes in results),
            "steps": self.causes.summarise()["steps"],
            "emptied": self._measure_replacements(dict.fromkeys(causes.causal_rows, EMPTY) for causes in results),
            "others_emptied": self._measure_replacements(dict.fromkeys(rows, EMPTY) for rows in other_rows),
            "swapped": self._measure_replacements(map(self._select_donor_causes, results)),
        }

    def _select_donor_causes(self, causes: Causes) -> Replacements:
        """Replace the causal steps by those of the strongest donor's episode that has any."""
        donor_results = (self.causes.key[self.traces.columns["episodes"][donor.sources[0]]] for donor in causes.donors)
        donor_rows = next(filter(None, (result.causal_rows for result in donor_results)), [])
        return dict(zip(causes.causal_rows, cycle(donor_rows), strict=False))

    def _measure_slot(self, slot: int) -> dict[str, Any]:
        emptied = self._without_memory
        if self._run.config.slots > 1:
            emptied = self._evaluator.measure(EmptyMemory(self._evaluator.episode_count, slot))
        return {"slot": slot, "emptied": emptied, "swapped": self._measure_slot_swap(slot)}

    def _measure_slot_swap(self, slot: int) -> Row | None:
        """Replace the frame that stays longest in `slot` by another episode's, halfway through its stay.

        At an earlier step the agent may still observe the original frame and push it again.
        """
        traces, frames = self.traces, self.traces.columns[FRAMES]
        residencies = [traces.find_longest_residency(episode, slot) for episode in range(len(traces.lengths))]
        if not any(residencies):
            return None
        rows, held_rows = np.array(list(filter(None, residencies))).T
        first_frames, patches = frames[rows - traces.columns["steps"][rows]], {}
        for row, held_row, first_frame in zip(rows.tolist(), held_rows.tolist(), first_frames, strict=True):
            is_candidate = frames[held_rows] != frames[held_row]
            # Several frames may encode one cue, and episodes with the same first frame likely share the cue.
            if (is_preferred := is_candidate & (first_frames != first_frame)).any():
                is_candidate = is_preferred
            if is_candidate.any():
                patches[row] = {held_row: self._rng.choice(held_rows[is_candidate])}
        return self._measure_patches(patches)


def explain(
    run_dir: str | Path,
    episodes: int = 100,
    seed: int = 0,
    options: dict[str, Any] | None = None,
    greedy: bool = False,
    checkpoint: CheckpointName = "latest",
    env: Callable | None = None,
    vector_env: Callable | None = None,
) -> dict[str, Any]:
    """Find the past steps that cause each episode's decisions, and measure the scores with the memory altered.

    docs/watching.md describes the result. Intervals are at 95%.
    """
    if not 1 <= episodes <= MAX_EPISODES:
        raise InputError(f"--episodes must lie between 1 and {MAX_EPISODES:,}.")
    run = SavedRun(run_dir, options, checkpoint_name=checkpoint, env=select_env_function(env, vector_env))
    explainer = Explainer(run, episodes, seed, greedy)
    return explainer.summarise() | explainer.measure_interventions()
