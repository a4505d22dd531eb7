"""A FIFO queue of slots: a push inserts the frame at the front and evicts the oldest."""

import numpy as np
import torch
from torch import Tensor

from ...common.compute.inputs import DeviceInputs, HostInputs, Ragged
from ...common.compute.tensors import take_rows
from ...common.data.frames import EMPTY, IndexArray, view_rows_as_items
from ...common.data.segment import SLOT_FRAME_INDICES
from ..core import Core, CoreOutput, DrawNoise, StepHistory
from ..plugins import State
from .slot_layers import ConcatenatedSlotLayers, MixedSlotLayers


class QueueMemory(Core):
    """An empty slot is as old as the episode. So the first slot's age is the clock: the steps since the last push."""

    def __init__(self, size: int, hidden: int, products: bool, capacity: int, readers: int, clock: int) -> None:
        super().__init__()
        self.output_size, self.capacity = hidden, capacity
        layer_arguments = size, hidden, products, capacity, clock
        self.layers = (
            MixedSlotLayers(*layer_arguments, readers) if readers else ConcatenatedSlotLayers(*layer_arguments)
        )

    def create_initial_state(self, n: int) -> State:
        shape = n, self.capacity
        return {
            SLOT_FRAME_INDICES: torch.full(shape, EMPTY, dtype=torch.int32),
            "ages": torch.zeros(shape, dtype=torch.int64),
        }

    def read(
        self, x: Tensor, table: Tensor, state: State, frames: Tensor, draw_noise: DrawNoise
    ) -> tuple[CoreOutput, State]:
        return CoreOutput(self.layers(x, table, state[SLOT_FRAME_INDICES] + 1, state["ages"])), {}

    def write(self, frames: Tensor, writes: Tensor, state: State) -> State:
        slot_frame_indices, ages, is_push = state[SLOT_FRAME_INDICES], state["ages"], writes.bool()[:, None]
        return {
            SLOT_FRAME_INDICES: torch.where(
                is_push, torch.cat([frames[:, None], slot_frame_indices[:, :-1]], dim=1), slot_frame_indices
            ),
            "ages": torch.where(is_push, torch.constant_pad_nd(ages[:, :-1], (1, 0)), ages) + 1,
        }

    def get_slot_ages(self, state: State) -> Tensor:
        return state["ages"]

    def build_inputs(self, steps: StepHistory) -> tuple[HostInputs, np.ndarray]:
        """Steps with identical inputs are computed once."""
        row_count, clock = steps.frames.size, self.layers.clock
        slots = compute_slot_frame_indices(steps).reshape(row_count, -1)
        steps_since_push = (
            count_steps_since_push(steps).clip(0, clock) if clock else np.zeros_like(steps.frames)
        ).reshape(row_count, 1)
        previous = steps.previous.reshape(row_count, -1).view(np.int32)
        step_inputs = np.concatenate(
            [steps.frames.reshape(row_count, 1), slots, steps_since_push, previous], axis=1, dtype=np.int32
        )
        as_bytes = view_rows_as_items(step_inputs).ravel()
        _, distinct_steps, rows = np.unique(as_bytes, return_index=True, return_inverse=True)
        arrays = {
            "distinct_steps": distinct_steps,
            "slots": slots[distinct_steps] + 1,
            "steps_since_push": steps_since_push[distinct_steps],
        }
        return {name: Ragged(array) for name, array in arrays.items()}, rows.reshape(steps.frames.shape)

    def unroll(self, x: Tensor, table: Tensor, inputs: DeviceInputs) -> CoreOutput:
        return CoreOutput(
            self.layers(
                take_rows(x.flatten(0, 1), inputs["distinct_steps"]), table, inputs["slots"], inputs["steps_since_push"]
            )
        )


def compute_slot_frame_indices(steps: StepHistory, after: bool = False) -> IndexArray:
    """[envs, steps, slots]: the slots that each step reads, or with `after` those after its write, before resets."""
    initial_slots, is_push = steps.state[SLOT_FRAME_INDICES], steps.writes != 0
    capacity, env_indices = initial_slots.shape[1], np.arange(len(initial_slots))[:, None]
    # Each environment's frames in push order. A step reads the most recently pushed ones.
    pushed_frames = np.concatenate(
        [initial_slots[:, ::-1], steps.frames[env_indices, np.argsort(~is_push, axis=1, kind="stable")]], axis=1
    )
    queue_lengths = capacity + is_push.cumsum(1) - is_push
    min_indices = np.maximum.accumulate(queue_lengths * steps.first, axis=1)
    queue_indices = (queue_lengths + after * is_push)[..., None] - 1 - np.arange(capacity)
    return np.where(
        queue_indices >= min_indices[..., None], pushed_frames[env_indices[..., None], queue_indices], EMPTY
    )


def count_steps_since_push(steps: StepHistory) -> np.ndarray:
    """[envs, steps]: the steps since the last push, or else since the episode began."""
    times, start = np.arange(steps.frames.shape[1]), -steps.state["ages"][:, :1]
    pushed_at = np.concatenate([start, np.where(steps.writes != 0, times, start)[:, :-1]], axis=1)
    return times - np.maximum.accumulate(np.where(steps.first, times, pushed_at), axis=1)


class FrameStack(QueueMemory):
    pushes, writes = "always", range(1, 2)


class Memoryless(QueueMemory):
    def __init__(self, size: int, hidden: int) -> None:
        super().__init__(size, hidden, products=False, capacity=0, readers=0, clock=0)

    def write(self, frames: Tensor, writes: Tensor, state: State) -> State:
        return {}
