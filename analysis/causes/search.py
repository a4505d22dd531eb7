"""Finds the past steps that cause each decision, by swapping them with the steps of other episodes."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from .decisions import Decisions, DirectDecisions, ReplayedDecisions, Trial
from .results import MIN_EFFECT, Causes, Donor, Positions, StepEffect
from .traces import Traces

NEIGHBOUR_COUNT = 32  # the episodes of the most similar length, from which the candidates for donors are drawn
CANDIDATE_COUNT, MEDIATED_CANDIDATE_COUNT, DONOR_COUNT = 12, 4, 3
BEAM_WIDTH, RETRY_BEAM_WIDTH = 3, 16
SET_SIZES = 2, 3, 5, 8, 16
NEGLIGIBLE_FRACTION = 0.02  # of the strongest effect
MAX_SHIFT = 8  # in positions, between a step and the donor's step that replaces it
MIN_LEAD = 2  # the ratio of a step's effect to the next one's, from which it is tried with shifts
MAX_MEDIATED_STEPS = 256


class _Search:
    """Each stage measures the trials of all decisions together. Dictionaries are keyed by the decision's index."""

    def __init__(self, decisions: Decisions, rng: np.random.Generator) -> None:
        self._decisions, self._rng = decisions, rng
        self.results = list(map(Causes, decisions.rows.tolist(), decisions.past_rows))
        self._dependent: dict[int, Causes] = {}

    def _measure(self, swaps: dict[int, list[np.ndarray]]) -> dict[int, list[StepEffect]]:
        trials = [Trial(index, sources) for index, all_sources in swaps.items() for sources in all_sources]
        results = map(StepEffect, *self._decisions.run_trials(trials))
        return {index: [next(results) for _ in all_sources] for index, all_sources in swaps.items()}

    def _measure_sets(self, sets: dict[int, Sequence[Positions]]) -> dict[int, list[StepEffect]]:
        """A set's effect is its necessity or its sufficiency, whichever is larger, with the donor where that is least.

        Necessity is the effect of swapping the set. Sufficiency is how much of the effect of swapping all steps is
        undone by keeping the set; it finds a cue that has duplicates, or whose answer is also the agent's guess.
        The minimum discards a step that matters only because one donor has its own cue there.
        """
        swaps = {
            index: [
                make_sources(positions, donor)
                for positions in sets[index]
                for donor in self.results[index].donors
                for make_sources in (self.results[index].swap_steps, self.results[index].keep_steps)
            ]
            for index in sets
        }
        effects = {}
        for index, trials in self._measure(swaps).items():
            donor_effects = [donor.effect for donor in self.results[index].donors]
            swapped, kept = np.reshape([trial.effect for trial in trials], (-1, len(donor_effects), 2)).T
            set_effects = np.maximum(swapped.T, donor_effects - kept.T).min(1)
            strongest = 2 * (swapped.argmax(0) + len(donor_effects) * np.arange(len(set_effects)))
            effects[index] = [StepEffect(x, trials[i].action) for x, i in zip(set_effects, strongest, strict=True)]
        return effects

    def _draw_candidates(self, result: Causes, count: int) -> list[np.ndarray]:
        """Return pasts of other episodes at the same fraction of their length, resampled to the decision's own."""
        traces, lengths, candidates = self._decisions.traces, self._decisions.traces.lengths, []
        episode, step = traces.columns["episodes"][result.row], traces.columns["steps"][result.row]
        order = np.argsort(np.abs(lengths - lengths[episode]) + self._rng.random(len(lengths)))
        for other in self._rng.permutation(order[order != episode][:NEIGHBOUR_COUNT])[:count]:
            other_row = traces.first_rows[other] + round(step * (lengths[other] - 1) / (lengths[episode] - 1))
            if len(rows := self._decisions.list_past_rows(other_row)):
                candidates.append(rows[np.linspace(0, len(rows) - 1, len(result.past_rows)).round().astype(int)])
        return candidates

    def find_steps(self, indices: Sequence[int], beam_width: int) -> None:
        self.select_donors(indices, CANDIDATE_COUNT)
        self.measure_reach()
        self._confirm_steps(self._rank_steps(beam_width))

    def select_donors(self, indices: Sequence[int], candidate_count: int) -> None:
        """Keep the decisions that another past changes, and for each the pasts that change it most."""
        self._dependent = {}
        swaps = {
            index: [result.past_rows, *self._draw_candidates(result, candidate_count)]
            for index in indices
            if len((result := self.results[index]).past_rows) and self._decisions.traces.has_choice[result.row]
        }
        for index, (control, *trials) in self._measure(swaps).items():
            result, effects = self.results[index], [float(trial.effect) for trial in trials]
            donors = sorted(map(Donor, swaps[index][1:], effects), key=lambda donor: -donor.effect)[:DONOR_COUNT]
            if control.effect > MIN_EFFECT / 10 or not donors:
                result.verdict = "inconclusive"
            elif donors[0].effect >= MIN_EFFECT:
                result.donors = [donor for donor in donors if donor.effect >= 0.8 * donors[0].effect]
                result.verdict, self._dependent[index] = "inconclusive", result

    def measure_reach(self) -> dict[int, int]:
        """Bisect for the fewest oldest steps with half the strongest donor's effect. Returns the last's position."""
        results = self._dependent
        bounds = {index: [0, len(result.past_rows)] for index, result in results.items()}
        while middles := {index: (low + high) // 2 for index, (low, high) in bounds.items() if high - low > 1}:
            swaps = {i: [results[i].swap_steps(range(end), results[i].donors[0])] for i, end in middles.items()}
            for index, (trial,) in self._measure(swaps).items():
                bounds[index][int(trial.effect >= results[index].donors[0].effect / 2)] = middles[index]
        for index, (last, _) in bounds.items():
            results[index].reach = results[index].row - int(results[index].past_rows[last])
        return {index: last for index, (last, _) in bounds.items()}

    def _rank_steps(self, beam_width: int) -> dict[int, list[int]]:
        """A beam search: split the past into blocks, and halve those of the largest effect down to single steps."""
        effects: dict[int, dict[range, float]] = {index: {} for index in self._dependent}
        blocks = {index: _split(range(len(self.results[index].past_rows)), 2 * beam_width) for index in effects}
        while blocks := {index: ranges for index, ranges in blocks.items() if ranges}:
            for index, trials in self._measure_sets(dict(blocks)).items():
                result, leaves = self.results[index], effects[index]
                for block, trial in zip(blocks[index], trials, strict=True):
                    leaves[block] = trial.effect
                    if len(block) == 1:
                        result.step_effects[int(result.past_rows[block.start])] = trial
                best = [block for block in _list_strongest(leaves)[:beam_width] if len(block) > 1]
                effects[index] = {block: effect for block, effect in leaves.items() if block not in best}
                blocks[index] = [half for block in best for half in _split(block, 2)]
        return {
            index: _list_strongest({block.start: effect for block, effect in leaves.items() if len(block) == 1})
            for index, leaves in effects.items()
        }

    def _confirm_steps(self, rankings: dict[int, list[int]]) -> None:
        """Try the steps that have MIN_EFFECT alone, then one that leads all others, and then ever more top steps."""
        effects = {
            index: [self.results[index].step_effects[row].effect for row in self.results[index].past_rows[ranking]]
            for index, ranking in rankings.items()
        }
        strong_counts = {index: sum(effect >= MIN_EFFECT for effect in effects[index]) for index in rankings}
        self.confirm_sets({index: rankings[index][:count] for index, count in strong_counts.items() if count})
        pending = [index for index in rankings if not self.results[index].causal_rows]
        self._confirm_with_shifts(
            {i: rankings[i][0] for i in pending if effects[i][0] > MIN_LEAD * sum(effects[i][1:2])}
        )
        for smaller_size, size in pairwise((1, *SET_SIZES)):
            pending = [i for i in pending if not self.results[i].causal_rows and len(rankings[i]) > smaller_size]
            self.confirm_sets({index: rankings[index][:size] for index in pending})

    def _confirm_with_shifts(self, positions: dict[int, int]) -> None:
        """Swap a step for each of the donor's steps around it, one of which may be that episode's cue."""
        swaps = {}
        for index, position in positions.items():
            result = self.results[index]
            rows = result.donors[0].sources[max(0, position - MAX_SHIFT) : position + MAX_SHIFT + 1]
            swaps[index] = [
                np.where(result.past_rows == result.past_rows[position], row, result.past_rows) for row in rows
            ]
        for index, trials in self._measure(swaps).items():
            result, trial = self.results[index], max(trials, key=lambda trial: trial.effect)
            result.accept_steps([positions[index]], trial.effect)
            result.step_effects |= dict.fromkeys(result.causal_rows, trial)

    def confirm_sets(self, sets: dict[int, list[int]]) -> None:
        for index, (trial,) in self._measure_sets({index: [positions] for index, positions in sets.items()}).items():
            self.results[index].accept_steps(sets[index], trial.effect)


def _list_strongest[Key](effects: dict[Key, float]) -> list[Key]:
    """In descending order, without those that are negligible beside the first."""
    keys = sorted(effects, key=effects.__getitem__, reverse=True)
    return [key for key in keys if effects[key] >= NEGLIGIBLE_FRACTION * effects[keys[0]]]


def _split(block: range, count: int) -> list[range]:
    edges = [block.start + len(block) * index // count for index in range(count + 1)]
    return [range(start, end) for start, end in pairwise(edges) if start < end]


def _add_mediated_causes(results: list[Causes], direct: Decisions, rng: np.random.Generator) -> None:
    """Unless frames alone account for a decision, look for one that acts through the agent's later actions."""
    replayed = ReplayedDecisions(direct.traces, direct.rows, direct.outputs, acts_again=False)
    indices = [index for index, rows in enumerate(replayed.past_rows) if len(rows) <= MAX_MEDIATED_STEPS]
    trials = [
        replayed.make_trial(index, dict(zip(results[index].past_rows.tolist(), donor.sources.tolist(), strict=True)))
        for index in indices
        for donor in results[index].donors[:1]
    ]
    effects = dict(zip((trial.decision for trial in trials), replayed.run_trials(trials)[0], strict=True))
    indices = [index for index in indices if index not in effects or effects[index] < results[index].required_effect]
    search = _Search(ReplayedDecisions(direct.traces, direct.rows, direct.outputs, acts_again=True), rng)
    search.select_donors(indices, MEDIATED_CANDIDATE_COUNT)
    search.confirm_sets({index: [position] for index, position in search.measure_reach().items()})
    for result, mediated in zip(results, search.results, strict=True):
        if mediated.causal_rows:
            result.causal_rows = list(dict.fromkeys(mediated.causal_rows + result.causal_rows))
            result.verdict, result.effect, result.is_mediated = "found", mediated.effect, True
        elif result.verdict == "independent":
            result.verdict = mediated.verdict
        result.donors, result.reach = result.donors or mediated.donors, max(result.reach, mediated.reach)


def find_causes(traces: Traces, rows: np.ndarray, seed: int, beam_width: int = BEAM_WIDTH) -> list[Causes]:
    """Explain the decisions at `rows`, which must be ascending and distinct.

    If a memory has at most 2 × `beam_width` steps, each is measured alone.
    """
    search = _Search(decisions := DirectDecisions(traces, rows), rng := np.random.default_rng(seed))
    search.find_steps(range(len(rows)), beam_width)
    if traces.policy.previous:
        _add_mediated_causes(search.results, decisions, rng)
    inconclusive = [index for index, result in enumerate(search.results) if result.verdict == "inconclusive"]
    search.find_steps(inconclusive, max(beam_width, RETRY_BEAM_WIDTH))  # with other donors
    return search.results
