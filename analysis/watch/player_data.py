"""An episode as the player shows it, and the causes of its decisions."""

from functools import cached_property
from typing import Any

import numpy as np

from ...agent.counterfactuals import FRAMES
from ...common.compute.tensors import limit_threads
from ...common.data.actions import ActionConverter
from ...common.data.spaces import Leaf
from ..causes.results import Causes
from ..causes.search import find_causes
from ..causes.traces import TraceRecorder, Traces
from ..episode import convert_actions, record_episode
from ..images import encode_data_url, encode_png
from ..renderings import RenderingRecorder
from ..saved import SavedRun

DONOR_EPISODES = 16
SLOT_BEAM_WIDTH, RECURRENT_BEAM_WIDTH = 64, 6
RENDERING_TIME_SCALE, RENDERING_QUALITY = 0.5, 75
MAX_ENTRY_TRACES = 32  # of the observation, and of the action


def _name_entries(prefix: str, leaves: list[Leaf] | tuple[Leaf, ...]) -> list[str]:
    return [
        (leaf.name or prefix) + (f"[{','.join(map(str, index))}]" if leaf.size > 1 else "")
        for leaf in leaves
        for index in np.ndindex(leaf.shape)
    ]


class PlayerEpisode:
    def __init__(self, run: SavedRun, seed: int, greedy: bool = False) -> None:
        """The environment is rendered only if the agent sees no image."""
        self.run, self._seed, self._greedy = run, seed, greedy
        self._renderings = RenderingRecorder(RENDERING_TIME_SCALE, RENDERING_QUALITY)
        has_image = run.spaces.components[0].kind == "image"
        self.episode = record_episode(run, seed, greedy, None if has_image else self._renderings)

    def to_json(self) -> dict[str, Any]:
        episode, renderings = self.episode, self._renderings
        return {name: getattr(episode, name) for name in ("title", "step", "novelty", "pushes", "outcome")} | {
            "steps": [vars(step) | {"action": episode.format_action(step.action)} for step in episode.steps],
            "frames": list(map(encode_png, episode.frames)),
            "side": max(episode.frames[0].shape[:2]),
            "is_recurrent": self.run.policy.core.is_recurrent,
            "renderings": {step: encode_data_url(jpeg, "jpeg") for step, jpeg in renderings.images.items()},
            "rendering_error": renderings.note if renderings.has_failed else None,
            "entries": self._list_entry_traces(),
        }

    def _list_entry_traces(self) -> list[dict[str, Any]]:
        """Of the continuous entries that change."""
        traces, spaces, groups = self.episode.traces, self.run.spaces, []
        if (component := spaces.components[-1]).kind == "numbers":
            values = np.array([traces.table[index][-1] for index in traces.columns[FRAMES].tolist()])
            is_shown = np.equal(component.codes, 0) & ~np.isin(values, (0, 1)).all(0)
            groups.append((_name_entries("observation", component.leaves), values, is_shown))
        actions = np.array([step.action for step in self.episode.steps])
        is_continuous = np.arange(spaces.action_size) >= len(spaces.discrete_action_sizes)
        groups.append((_name_entries("action", ActionConverter(spaces).leaves), actions, is_continuous))
        return [
            {"name": names[index], "values": [float(f"{value:.6g}") for value in values[:, index].tolist()]}
            for names, values, is_shown in groups
            for index in np.flatnonzero(is_shown & (values != values[0]).any(0))[:MAX_ENTRY_TRACES]
        ]

    @cached_property
    def traces(self) -> Traces:
        """The episode's, and then those of other episodes, which this plays."""
        (recorder := TraceRecorder(self.run.policy, DONOR_EPISODES)).prepend(self.episode.traces)
        self.run.play(DONOR_EPISODES, self._seed + 1, self._greedy, recorder)
        return recorder.get_traces()

    def explain_steps(self, start: int, end: int) -> dict[int, dict[str, Any]]:
        rows = self.episode.traces.list_episode_rows(0)[start:end]
        beam_width = RECURRENT_BEAM_WIDTH if self.run.policy.core.is_recurrent else SLOT_BEAM_WIDTH
        with limit_threads(1):
            results = find_causes(self.traces, rows, self._seed, beam_width) if len(rows) else []
        return {causes.row: self._describe_causes(causes) for causes in results}

    def _describe_causes(self, causes: Causes) -> dict[str, Any]:
        """`step_effects` has each earlier step's effect, and the most probable action once that step is swapped."""
        step_effects = {
            row: [
                round(float(effect), 3),
                self.episode.format_action(convert_actions(self.run.spaces, action[None])[0]),
            ]
            for row, (effect, action) in causes.step_effects.items()
        }
        return causes.describe() | {
            "causal_steps": causes.causal_rows,
            "step_effects": step_effects,
        }
