"""Records one episode: the frame, slot contents and action of each step."""

from dataclasses import dataclass, field

import numpy as np

from ..agent.agent import Decision
from ..agent.counterfactuals import FRAMES
from ..common.data.actions import ActionConverter
from ..common.data.frames import Pixels
from ..common.data.spaces import Spaces
from ..rollout.driver import Driver
from .causes.traces import TraceRecorder, Traces
from .images import draw_frames
from .renderings import RenderingRecorder
from .saved import SavedRun

MAX_READS = 6
MAX_SHOWN_STEPS = 1000  # a replay stores every frame, so longer episodes are truncated


@dataclass
class Step:
    frame: int  # an index into the episode's frames
    slots: list[int | None]  # for each slot, the earlier step whose frame it holds, the newest first
    action: list[float]  # as the environment got it: the discrete entries, and then the continuous ones
    pushed: bool
    push_probability: float
    reward: float = 0.0
    reads: list[tuple[int, float]] | None = None  # the most attended steps, each with its maximum weight over heads
    dropped: int | None = None  # the step whose frame this step's push evicts


@dataclass(frozen=True)
class Episode:
    title: str
    step: int  # the checkpoint's training step
    steps: list[Step]
    frames: list[Pixels]  # the distinct frames, rendered
    novelty: list[float] | None  # per frame
    pushes: str  # the method's push mode: never, always, chosen or "if rarer"
    outcome: str  # success, failure, out of time, cut off; or "ended" if the task reports no success
    action_names: dict[int, str]  # if the environment has them
    total_reward: float  # the task's return, below any wrappers
    traces: Traces = field(repr=False)

    def format_action(self, action: list[float]) -> str:
        if self.action_names:
            return self.action_names[int(action[0])]
        return ", ".join(str(value) if isinstance(value, int) else f"{value:.2f}" for value in action)


def convert_actions(spaces: Spaces, rows: np.ndarray) -> list[list[float]]:
    """Return the agent's action `rows` as the environment gets them."""
    converter = ActionConverter(spaces)
    is_integer = [np.dtype(leaf.dtype).kind != "f" for leaf in converter.leaves for _ in range(leaf.size)]
    return [
        [round(value) if is_rounded else value for value, is_rounded in zip(row, is_integer, strict=True)]
        for row in converter.scale_rows(rows).tolist()
    ]


class _EpisodeRecorder(TraceRecorder):
    def __init__(self, run: SavedRun, renderings: RenderingRecorder | None) -> None:
        super().__init__(run.policy, 1)
        self._renderings = renderings
        self.action_names: dict[int, str] = {}
        self.push_probabilities: list[float] = []
        self.attention: list[list[float] | None] = []

    def on_decision(self, driver: Driver, decision: Decision) -> None:
        super().on_decision(driver, decision)
        if self._renderings:
            self._renderings.capture(driver.pool, len(self.attention))
        if not self.attention and (names := driver.pool.get_action_names()):
            self.action_names = dict(enumerate(names, int(driver.pool.spaces.action[0].low[0])))
        self.push_probabilities.append(float(driver.agent.get_push_probabilities(decision)[0]))
        weights = decision.attention  # of which a signed head's can exceed 1
        self.attention.append(None if weights is None else weights[0].max(0).clip(max=1).tolist())

    def list_steps(self, traces: Traces) -> list[Step]:
        columns, steps = traces.columns, []
        actions = convert_actions(traces.policy.spaces, columns["actions"])
        for index, slot_rows in enumerate(traces.get_slot_rows(traces.list_episode_rows(0)).tolist()):
            slots, write = [None if row < 0 else row for row in slot_rows], int(columns["writes"][index])
            frame, reward = int(columns[FRAMES][index]), float(columns["rewards"][index])
            newest_first = sorted(slots, key=lambda row: 1 if row is None else -row)
            step = Step(frame, newest_first, actions[index], bool(write), self.push_probabilities[index], reward)
            if (weights := self.attention[index]) is not None:
                reads = [
                    (row, round(weight, 3)) for row, weight in zip(slots, weights, strict=False) if row is not None
                ]
                step.reads = sorted(reads, key=lambda pair: -pair[1])[:MAX_READS]
                step.dropped = slots[write - 1] if write else None
            steps.append(step)
        return steps


def record_episode(
    run: SavedRun, seed: int = 0, greedy: bool = False, renderings: RenderingRecorder | None = None
) -> Episode:
    config, recorder = run.config, _EpisodeRecorder(run, renderings)
    episodes = run.play(1, seed, greedy, recorder)
    success, traces = episodes.successes[0], recorder.get_traces()
    if success == 1:
        outcome = "success"
    elif recorder.timed_out[0]:
        outcome = "cut off" if traces.lengths[0] == config.eval.max_length else "out of time"
    else:
        outcome = "failure" if success == 0 else "ended"
    options = "".join(f", {key} {value}" for key, value in run.options.items())
    options += "" if run.stage is None else f", stage {run.stage}"
    novelty, task_name = run.score_novelty(traces.table), (config.task.mixture_labels or [config.task.name])[0]
    return Episode(
        f"{config.agent.method} on {task_name}{options}, after {run.step:,} steps",
        run.step,
        recorder.list_steps(traces),
        draw_frames(run.spaces, [traces.table[index] for index in range(len(traces.table))]),
        None if novelty is None else novelty.tolist(),
        run.policy.core.pushes,
        outcome,
        recorder.action_names,
        float(episodes.returns[0]),
        traces,
    )
