"""The dashboard's card on a run's memory: what causes its decisions, and what its slots hold."""

from collections import defaultdict
from typing import Any

from ...agent.counterfactuals import FRAMES
from ...common.data.frames import EMPTY
from ..causes.traces import Traces
from ..images import draw_frames, encode_png
from ..interventions import Explainer

EPISODE_COUNT = 64
MAX_LISTED_FRAMES = 4


def summarise_memory(explainer: Explainer) -> dict[str, Any]:
    """A memory with attention holds nearly every frame, so what it holds is not listed.

    Others may overwrite a cue once they have used it, so the frames at the last step are not enough.
    """
    traces, result = explainer.traces, explainer.summarise()
    rankings = {"causal": [causes.causal_rows[:1] for causes in explainer.causes.key]}
    if (slot_count := traces.columns["slot_ages"].shape[1]) and not traces.policy.core.has_attention:
        rankings["last"] = traces.get_slot_rows(traces.first_rows + traces.lengths - 1).tolist()
        rankings["longest"] = [
            [pair[1] for slot in range(slot_count) if (pair := traces.find_longest_residency(episode, slot))]
            for episode in range(len(traces.lengths))
        ]
    summary = {key: result[key] for key in ("step", "episodes", "intact", "without_memory", "causes")}
    return summary | {"frames": {name: _rank_frames(traces, rows) for name, rows in rankings.items()}}


def _rank_frames(traces: Traces, rows_by_episode: list[list[int]]) -> list[dict[str, Any]]:
    episodes_by_frame = defaultdict(set)
    for episode, rows in enumerate(rows_by_episode):
        for frame in traces.columns[FRAMES][[row for row in rows if row != EMPTY]].tolist():
            episodes_by_frame[frame].add(episode)
    top_frames = sorted(episodes_by_frame, key=lambda frame: -len(episodes_by_frame[frame]))[:MAX_LISTED_FRAMES]
    images = draw_frames(traces.policy.spaces, [traces.table[frame] for frame in top_frames])
    return [
        {"image": encode_png(pixels), "share": len(episodes_by_frame[frame]) / len(rows_by_episode)}
        for frame, pixels in zip(top_frames, images, strict=True)
    ]
