"""A segment is a rollout of several environments with deduplicated frames. A batch is a concatenation of segments."""

from dataclasses import dataclass, replace

import numpy as np

from .episodes import Episodes
from .frames import DIGEST_BYTES, EMPTY, BoolArray, FrameMerger, Frames, look_up
from .info import MAX_INFO_KEYS, MAX_INFO_VALUE, is_valid_key
from .spaces import Spaces

MAX_REWARD = 1e9
SLOT_FRAME_INDICES = "slot_frame_indices"  # the agent state's key for its frame indices: int32 [envs, slots]


@dataclass(frozen=True)
class Segment:
    """Arrays are [envs, steps] unless noted; observations are indices into `frames`."""

    frames: Frames
    observations: np.ndarray
    masks: np.ndarray  # [envs, steps, sum(discrete_action_sizes)]: true for an allowed value
    actions: np.ndarray  # [envs, steps, action_size]
    writes: np.ndarray  # the memory's write operation for the frame; 0 is no write
    log_probs: np.ndarray  # joint, over all of the agent's decisions
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    # False for a step in which a `VectorEnv` only reset. It is recorded as a terminated episode of one step, without
    # reward and of length 0, so that no state or return crosses it. Losses and counts must exclude it.
    valid: np.ndarray
    next_observations: np.ndarray  # the step's resulting observation, before any reset; EMPTY after a termination
    state: dict[str, np.ndarray]  # each [envs, ...]: the agent's state before the first step
    starts_episode: np.ndarray  # [envs]: whether the first step begins an episode
    # [envs]: 2³² × the environment's seed + its count of earlier segments, so consecutive segments differ by 1.
    sequence_numbers: np.ndarray
    episodes: Episodes  # those that ended in this segment, in the order of their last steps
    frozen_outputs: list[np.ndarray]  # from `FrozenCache.take_new_entries`
    task_indices: np.ndarray  # [envs]: into `task.mixture`, or 0
    # [envs, 2, 1 + info keys]: the sum over the steps and their count, of the task's own reward and `task.info_keys`.
    step_totals: np.ndarray

    @property
    def done(self) -> BoolArray:
        return self.terminated | self.truncated

    @property
    def first(self) -> BoolArray:
        """The steps that begin an episode."""
        return np.column_stack([self.starts_episode, self.done[:, :-1]])

    @property
    def visits(self) -> np.ndarray:
        """[frames]: how many steps acted on each frame."""
        return np.bincount(self.observations[self.valid], minlength=len(self.frames))

    @property
    def valid_outcomes(self) -> tuple[np.ndarray, BoolArray]:
        """`rewards` and `terminated` of the valid steps, flattened."""
        return self.rewards[self.valid], self.terminated[self.valid]

    @property
    def indices(self) -> np.ndarray:
        """All frame indices that the segment references."""
        return np.concatenate([self.observations, self.next_observations, self.state[SLOT_FRAME_INDICES]], axis=None)

    def select_envs(self, is_selected: BoolArray) -> "Segment":
        arrays = {name: value[is_selected] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        state = {name: value[is_selected] for name, value in self.state.items()}
        return replace(self, state=state, episodes=self.episodes[is_selected[self.episode_rows]], **arrays)

    @property
    def episode_rows(self) -> np.ndarray:
        """The environment of each of `episodes`."""
        return np.nonzero(self.done.T)[1]

    def renumber_frames(self, frames: Frames, position: np.ndarray) -> "Segment":
        """Return a copy that uses `frames`, with each frame index i replaced by `position[i]`."""
        return replace(
            self,
            frames=frames,
            observations=look_up(position, self.observations),
            next_observations=look_up(position, self.next_observations),
            state=self.state | {SLOT_FRAME_INDICES: look_up(position, self.state[SLOT_FRAME_INDICES])},
        )


NO_FRAMES = Frames([], np.zeros((0, 0), np.int32))


def count_valid_steps(segments: list[Segment]) -> int:
    return sum(int(segment.valid.sum()) for segment in segments)


def merge_segments(segments: list[Segment]) -> tuple[Segment, list[bytes]]:
    """Merge `segments` into one batch with deduplicated frames. Also returns the frames' digests.

    Empties `segments` incrementally: if no frame repeats, two copies of a batch may not fit in memory.
    """
    merger, parts = FrameMerger([segment.frames for segment in segments]), []
    while segments:
        segment = segments.pop(0)
        parts.append(segment.renumber_frames(NO_FRAMES, merger.add(segment.frames)))
    arrays = {
        name: np.concatenate([getattr(part, name) for part in parts])
        for name, value in vars(parts[0]).items()
        if isinstance(value, np.ndarray)
    }
    state = {name: np.concatenate([part.state[name] for part in parts]) for name in parts[0].state}
    end_steps = np.concatenate([np.nonzero(part.done.T)[0] for part in parts])
    episodes = Episodes.concatenate([part.episodes for part in parts])[np.argsort(end_steps, kind="stable")]
    frames, digests = merger.get_result()
    frozen_outputs = [table for part in parts for table in part.frozen_outputs]
    return Segment(frames=frames, state=state, episodes=episodes, frozen_outputs=frozen_outputs, **arrays), digests


@dataclass(frozen=True)
class SegmentLayout:
    """The shapes, dtypes and value ranges of a run's segments."""

    spaces: Spaces
    steps: int
    state: dict[str, np.ndarray]  # of one environment at an episode's start, each [1, ...]
    writes: range
    frozen_bytes: int = 0  # of `frozen_outputs`, per frame
    task_count: int = 1
    info_key_count: int = 0  # of `task.info_keys`

    def _get_max_frame_count(self, env_count: int) -> int:
        return env_count * (2 * self.steps + self.state[SLOT_FRAME_INDICES].size)

    def get_max_bytes(self, env_count: int) -> int:
        """The worst-case size of a segment, in which no frame repeats and every step ends an episode."""
        spaces = self.spaces
        bytes_per_step = (
            89
            + 8 * MAX_INFO_KEYS
            + 8 * self.state[SLOT_FRAME_INDICES].size
            + 4 * spaces.action_size
            + sum(spaces.discrete_action_sizes)
        )
        bytes_per_env = (
            40
            + 16 * self.info_key_count
            + self.steps * bytes_per_step
            + sum(array.nbytes for array in self.state.values())
        )
        return (
            self._get_max_frame_count(env_count) * (spaces.frame_bytes + self.frozen_bytes + 4 * len(spaces.components))
            + env_count * bytes_per_env
        )

    def check(self, segment: Segment, env_count: int) -> None:
        """Raise ValueError unless an actor could have produced `segment` from `env_count` environments."""
        self._check_shapes(segment, env_count)
        episodes, frame_count, action_sizes = (
            segment.episodes,
            len(segment.frames),
            np.array(self.spaces.discrete_action_sizes, int),
        )
        discrete_actions = segment.actions[..., : len(action_sizes)]
        rules = {
            "a frame index is out of range": lambda: (
                _is_within(segment.indices, EMPTY, frame_count)
                and _is_within(segment.observations, 0, frame_count)
                and _is_within(segment.next_observations[~segment.terminated], 0, frame_count)
            ),
            "a number is not finite": lambda: (
                all(np.isfinite(values).all() for values in (segment.log_probs, segment.rewards, segment.actions))
                and all((np.isfinite(segment.state[k]) | (segment.state[k] == v)).all() for k, v in self.state.items())
            ),
            "an action is out of range": lambda: (
                _is_within(discrete_actions, 0, action_sizes) and (discrete_actions == discrete_actions.round()).all()
            ),
            "an action is not allowed by its mask": lambda: np.take_along_axis(
                segment.masks, discrete_actions.astype(int) + action_sizes.cumsum() - action_sizes, axis=2
            ).all(),
            "it has more frames than its steps can reference": lambda: (
                frame_count <= self._get_max_frame_count(env_count)
            ),
            "a frozen module's output is malformed or not finite": lambda: all(
                table.dtype == np.uint8
                and table.ndim == 2
                and table.shape[1] > DIGEST_BYTES
                and np.isfinite(np.ascontiguousarray(table[:, DIGEST_BYTES:]).view(np.float32)).all()
                for table in segment.frozen_outputs
            ),
            "a reward is too large": lambda: (np.abs(segment.rewards) <= MAX_REWARD).all(),
            "an episode's summary is out of range": lambda: (
                all(_is_within(returns, -1e100, 1e100) for returns in (episodes.returns, episodes.wrapped_returns))
                and all(
                    _is_within(counts, 0, 1e15)
                    for counts in (episodes.lengths, episodes.pushes, episodes.unchanged_lengths)
                )
                and all(_is_nan_or_within(fractions, 0, 1) for fractions in (episodes.successes, episodes.completed))
                and _is_nan_or_within(episodes.ages, 0, 1e15)
            ),
            "its task indices or its numbers from `info` are out of range": lambda: (
                _is_within(segment.task_indices, 0, self.task_count)
                and _is_within(segment.step_totals, -1e101, 1e101)
                and _is_within(segment.step_totals[:, 1], 0, self.steps + 1)
                and len(episodes.info) <= MAX_INFO_KEYS
                and all(map(is_valid_key, episodes.info))
                and all(_is_nan_or_within(x, -MAX_INFO_VALUE, MAX_INFO_VALUE) for x in episodes.info.values())
            ),
            "the writes do not fit the method": lambda: _is_within(segment.writes, self.writes.start, self.writes.stop),
            "an invalid step is not a whole episode, or no step is valid": lambda: (
                (segment.valid | (segment.first & segment.terminated)).all() and segment.valid.any()
            ),
            "an observation does not follow from the one before": lambda: (
                (segment.observations[:, 1:] == segment.next_observations[:, :-1]) | segment.done[:, :-1]
            ).all(),
        }
        for error_message, is_satisfied in rules.items():
            if not is_satisfied():
                raise ValueError(error_message)

    def _check_shapes(self, segment: Segment, env_count: int) -> None:
        step_shape, spaces = (env_count, self.steps), self.spaces
        segment.frames.validate_components(spaces.components)
        _require_dtypes_and_shapes(
            vars(segment),
            observations=(np.int32, step_shape),
            masks=(np.bool_, (*step_shape, sum(spaces.discrete_action_sizes))),
            actions=(np.float32, (*step_shape, spaces.action_size)),
            writes=(np.int32, step_shape),
            log_probs=(np.float32, step_shape),
            rewards=(np.float32, step_shape),
            terminated=(np.bool_, step_shape),
            truncated=(np.bool_, step_shape),
            valid=(np.bool_, step_shape),
            next_observations=(np.int32, step_shape),
            starts_episode=(np.bool_, (env_count,)),
            sequence_numbers=(np.int64, (env_count,)),
            task_indices=(np.int64, (env_count,)),
            step_totals=(np.float64, (env_count, 2, 1 + self.info_key_count)),
        )
        if segment.state.keys() != self.state.keys():
            raise ValueError("the agent's state has other entries than the method's")
        _require_dtypes_and_shapes(
            segment.state,
            **{name: (initial.dtype, (env_count, *initial.shape[1:])) for name, initial in self.state.items()},
        )
        episode_shape = (int(segment.done.sum()),)
        columns = dict.fromkeys(arrays := segment.episodes.to_arrays(), (np.float64, episode_shape))
        _require_dtypes_and_shapes(
            arrays,
            **columns | {"ages": (np.float64, (*episode_shape, self.state[SLOT_FRAME_INDICES].size))},
        )


def _is_within(values: np.ndarray, low: float, high: object) -> bool:
    return bool(((values >= low) & (values < high)).all())


def _is_nan_or_within(values: np.ndarray, low: float, high: float) -> bool:
    return _is_within(values[~np.isnan(values)], low, np.nextafter(high, np.inf))


def _require_dtypes_and_shapes(
    arrays: dict[str, np.ndarray], /, **expected: tuple[type | np.dtype, tuple[int, ...]]
) -> None:
    for name, (dtype, shape) in expected.items():
        array = arrays[name]
        if array.dtype != dtype or array.shape != shape:
            raise ValueError(f"{name} is {array.dtype}{list(array.shape)}, not {np.dtype(dtype)}{list(shape)}")
