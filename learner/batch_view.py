"""Network inputs for a batch: each distinct frame of a minibatch is encoded once and then gathered."""

from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
from torch import Tensor

from ..agent.core import CoreOutput, StepHistory
from ..agent.losses.interfaces import CLUSTER_FIELDS, STEP_FIELDS, TRANSITION_FIELDS
from ..agent.policy import Policy
from ..common.compute.inputs import DeviceInputs, HostInputs, Ragged, UploadTable, make_mean_weights
from ..common.data.frames import EMPTY, BoolArray, IndexArray, find_distinct
from ..common.data.segment import SLOT_FRAME_INDICES, Segment
from .frame_clusters import cluster_recurring_frames

MAX_CLUSTER_FRAMES = 256  # in a minibatch's separation loss, whose cost is quadratic in the frame count


class BatchView:
    def __init__(
        self, policy: Policy, batch: Segment, digests: Sequence[bytes], upload_table: UploadTable, thread_count: int = 1
    ) -> None:
        self.batch, self.digests, self.steps, self._policy = batch, digests, policy.get_step_history(batch), policy
        self._encoder = policy.encoder.prepare_batch(batch.frames, upload_table, thread_count)
        self.has_masks = not batch.masks.all()

    @cached_property
    def _cluster_ids(self) -> IndexArray:
        return cluster_recurring_frames(self.batch.frames, self.batch.visits)

    def find_forced_steps(self) -> BoolArray:
        """[envs, steps]: the valid steps at which the masks leave the agent no choice; none if all valid steps do."""
        heads, batch = self._policy.heads, self.batch
        if not self.has_masks or heads.pushes or heads.continuous_action_size:
            return np.zeros_like(batch.valid)
        is_forced = batch.valid & (batch.masks.sum(-1) == len(heads.discrete_action_sizes))
        return is_forced & (is_forced != batch.valid).any()

    def compute_outputs(self, inputs: DeviceInputs) -> tuple[CoreOutput, Tensor]:
        """Return the core's output and the embeddings of the distinct frames."""
        embeddings = self._encoder.embed(inputs)
        return self._policy.unroll(embeddings, inputs), embeddings

    def build_minibatch_inputs(self, env_indices: np.ndarray, field_groups: Collection[str] = ()) -> HostInputs:
        """Inputs of `compute_outputs` for all steps of `env_indices`, with their actions and `LossBatch` fields."""
        inputs, frame_indices, index_map = self._build_inputs(self.steps[env_indices])
        batch, episode_starts = self.batch, self.steps.first[env_indices]
        valid = batch.valid[env_indices]
        inputs |= {"valid": valid, "step_weights": (valid / valid.sum()).astype(np.float32).ravel()}
        if STEP_FIELDS in field_groups:
            inputs |= {
                "rewards": batch.rewards[env_indices],
                "terminated": batch.terminated[env_indices],
                "episode_starts": episode_starts,
            }
        if CLUSTER_FIELDS in field_groups:
            cluster_ids, first_indices = np.unique(self._cluster_ids[frame_indices], return_index=True)
            frames = first_indices[cluster_ids != EMPTY][:MAX_CLUSTER_FRAMES]
            inputs |= {"cluster_frames": Ragged(frames), "cluster_weights": make_mean_weights(len(frames))}
            inputs["cluster_ids"] = self._cluster_ids[batch.observations[env_indices]]
        if TRANSITION_FIELDS in field_groups:
            frames = index_map[batch.observations[env_indices]]
            is_changed = (frames[:, :-1] != frames[:, 1:]) & ~episode_starts[:, 1:]
            pairs = np.stack([frames[:, :-1][is_changed], frames[:, 1:][is_changed]], axis=1)
            inputs |= {"transition_frames": Ragged(pairs), "transition_weights": make_mean_weights(len(pairs))}
            inputs["transition_actions"] = Ragged(batch.actions[env_indices, :-1][is_changed])
        return inputs | self._get_action_inputs(env_indices)

    def _get_action_inputs(self, env_indices: np.ndarray | slice) -> HostInputs:
        names = "actions", "writes", *["masks"] * self.has_masks
        return {name: getattr(self.batch, name)[env_indices] for name in names}

    def build_full_batch_inputs(self) -> HostInputs:
        """Inputs of `compute_outputs` for all steps. "now" has each step's row index, and "next" its successor's.

        At a truncation or the segment's end, the successor is an extra step: the final observation, with the memory
        state after the last step. After a termination the successor is arbitrary.
        """
        batch, history, previous = self.batch, self.steps, self._policy.previous
        is_cut = batch.truncated.copy()
        is_cut[:, -1] = True
        is_cut &= ~batch.terminated
        env_indices, times = np.arange(len(is_cut))[:, None], np.arange(is_cut.shape[1]) + is_cut.cumsum(1) - is_cut
        length = is_cut.shape[1] + 2 ** int(times.max() + 1 - is_cut.shape[1]).bit_length()  # limits distinct shapes

        def insert_final_steps(values: np.ndarray, final_values: np.ndarray) -> np.ndarray:
            grid = np.repeat(values[:, -1:], length, axis=1)  # padding after an environment's last step is unused
            grid[env_indices, times] = values
            grid[np.nonzero(is_cut)[0], times[is_cut] + 1] = final_values[is_cut]
            return grid

        extended_history = StepHistory(
            insert_final_steps(history.frames, batch.next_observations),
            insert_final_steps(history.first, np.zeros_like(is_cut)),
            insert_final_steps(history.writes, np.zeros_like(history.writes)),
            insert_final_steps(history.previous, previous.get_next_inputs(batch) if previous else history.previous),
            history.state,
        )
        rows = (env_indices * length + times).ravel()
        return (
            self._build_inputs(extended_history)[0]
            | self._get_action_inputs(slice(None))
            | {"now": rows, "next": rows + 1}
        )

    def _build_inputs(self, steps: StepHistory) -> tuple[HostInputs, np.ndarray, IndexArray]:
        """Return the inputs, the distinct frame indices, and the map from a frame index to its index among those."""
        frame_indices, index_map = find_distinct(
            np.concatenate([steps.frames, steps.state[SLOT_FRAME_INDICES]], axis=None), len(self.batch.frames)
        )
        inputs = self._encoder.build_inputs(frame_indices) | self._policy.build_inputs(steps.renumber_frames(index_map))
        if self._policy.deltas:
            inputs["deltas"] = self._policy.deltas.compute_step_deltas(self.batch.frames, steps).numpy()
        return inputs, frame_indices, index_map
