"""The interface of a core: the memory network between the encoder and the heads.

Two code paths compute the same outputs: `read` and `write` for one step of many environments, and `build_inputs` and
`unroll` for many steps of each. A core may store frame indices in the state entry SLOT_FRAME_INDICES. They are looked
up in a `table` of embeddings whose row 0 is zeros, for an empty slot, and whose row 1 + i is the embedding of frame i.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..common.compute.inputs import DeviceInputs, HostInputs
from ..common.compute.tensors import take_rows
from ..common.data.frames import BoolArray, IndexArray
from ..common.data.segment import SLOT_FRAME_INDICES
from ..common.errors import InputError
from .layers import Readout
from .plugins import Memory, State, require_output_size, require_shape

DrawNoise = Callable[[tuple[int, ...]], Tensor]  # shape -> uniform samples in [0, 1)
STATE_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64, torch.uint8, torch.bool)


@dataclass(frozen=True)
class StepHistory:
    """The recorded steps of several environments, in host memory. Arrays are [envs, steps, ...]."""

    frames: IndexArray
    first: BoolArray  # true at the first step of an episode
    writes: IndexArray
    previous: np.ndarray  # the previous action and reward, if they are inputs of the agent
    state: dict[str, np.ndarray]  # each [envs, ...]: before the first step

    def __getitem__(self, env_indices: np.ndarray) -> "StepHistory":
        state = {name: array[env_indices] for name, array in self.state.items()}
        return StepHistory(
            self.frames[env_indices],
            self.first[env_indices],
            self.writes[env_indices],
            self.previous[env_indices],
            state,
        )

    def renumber_frames(self, index_map: IndexArray) -> "StepHistory":
        return replace(
            self,
            frames=index_map[self.frames],
            state=self.state | {SLOT_FRAME_INDICES: index_map[self.state[SLOT_FRAME_INDICES]]},
        )


@dataclass(frozen=True)
class Novelty:
    """Novelty scores of one batch."""

    values: np.ndarray  # [frames], or [envs, steps] for novelty.source="surprise"; NaN marks an unscored entry
    digests: Sequence[bytes]
    visits: np.ndarray
    valid: BoolArray | bool = True  # [envs, steps]: false for a step that statistics must exclude


@dataclass(frozen=True)
class AuxiliaryTargets:
    """A core's intrinsic rewards and auxiliary loss targets for one batch."""

    bonuses: np.ndarray | float = 0.0  # added to the rewards
    targets: np.ndarray | float = np.nan  # [envs, steps], for `Core.compute_loss`; NaN where there is no target
    weight: float = 0.0  # for `Core.compute_loss`
    metrics: dict[str, float] = field(default_factory=dict)


def compute_decayed_weight(weight: float, half_life: int, step: int) -> float:
    """`half_life=0` disables the decay."""
    return weight * 0.5 ** (step / half_life) if half_life else weight


def count_since(totals: np.ndarray, restarts: BoolArray, initial_count: np.ndarray) -> np.ndarray:
    """[envs, steps]: the increase of the running `totals` since the last restart, or else plus `initial_count`."""
    return totals - np.maximum.accumulate(np.where(restarts, totals, -initial_count), axis=1)


def make_row_indices(steps: StepHistory) -> np.ndarray:
    return np.arange(steps.frames.size).reshape(steps.frames.shape)


class CoreOutput(NamedTuple):
    features: Tensor  # [rows, output_size]
    action_logits: Tensor | None = None  # [rows, action_size], added to the heads' logits and means
    attention: Tensor | None = None  # from `read`: [rows, heads, slots in use]
    loss_inputs: Any = None  # from `unroll`, for the core's own `compute_loss`
    joint_logits: Tensor | None = None  # [rows, combinations of the discrete entries], if the core `has_joint_logits`
    inputs: Tensor | None = None  # [rows, size]: the core's input, which `Policy.unroll` adds for the value network

    def select_rows(self, rows: Tensor) -> "CoreOutput":
        fields = {name: getattr(self, name) for name in ("features", "action_logits", "joint_logits", "inputs")}
        return self._replace(**{name: take_rows(value, rows) for name, value in fields.items() if value is not None})


class Core(nn.Module):
    output_size: int
    pushes: Literal["never", "always", "chosen", "if rarer"] = "never"  # for display only
    has_attention = False  # whether `read` returns attention weights
    has_joint_logits = False
    is_recurrent = False  # if true, backpropagation is truncated at the start of a segment
    writes = range(1)  # the valid write values
    push_bias: float | None = None  # the initial push logit; None if the heads make no push decision
    needs_frame_keys = False
    # What a slot stores besides its frame: each [n, slots, ...] state entry, and the one that `write` copies into it.
    slot_sources: Mapping[str, str] = MappingProxyType({})

    def create_initial_state(self, n: int) -> State:
        return {SLOT_FRAME_INDICES: torch.zeros(n, 0, dtype=torch.int32)}

    def read(
        self, x: Tensor, table: Tensor, state: State, frames: Tensor, draw_noise: DrawNoise
    ) -> tuple[CoreOutput, State]:
        """x: [n, size], the embedding of `frames` plus that of the previous action and reward.

        Returns the output and the changed state entries.
        """
        raise NotImplementedError

    def select_writes(self, frames: Tensor, push: Tensor | None, keys: Tensor | None, state: State) -> Tensor:
        """int32 [n]: the writes. `push` is the heads' decision. `keys` has the frame key of each `table` row."""
        return torch.full_like(frames, self.writes.start)

    def write(self, frames: Tensor, writes: Tensor, state: State) -> State:
        """Return the changed state entries."""
        return {}

    def replay_inputs(self, x: Tensor, first: Tensor, state: State) -> State:
        """Return a recurrent core's state entries after x [steps, n, size]. It resets where `first` is true."""
        raise NotImplementedError

    def get_slot_ages(self, state: State) -> Tensor:
        """[n, slots]: the steps since each slot's frame was observed."""
        return state[SLOT_FRAME_INDICES]

    def detect_noise_use(self) -> bool:
        """Whether `read` calls its `draw_noise`."""
        return False

    def check_plugins(self) -> None:
        """Raise an InputError if a user's plug-in would make inference or training incorrect."""

    def build_inputs(self, steps: StepHistory) -> tuple[HostInputs, np.ndarray]:
        """Return the inputs of `unroll`, and each step's row index in its output features: [envs, steps]."""
        raise NotImplementedError

    def unroll(self, x: Tensor, table: Tensor, inputs: DeviceInputs) -> CoreOutput:
        """x: [envs, steps, size]."""
        raise NotImplementedError

    def compute_auxiliary_targets(self, steps: StepHistory, novelty: Novelty, step: int) -> AuxiliaryTargets:
        """Called once per batch if the method has a novelty source. `step` is the run's step count."""
        return AuxiliaryTargets()

    def compute_loss(
        self, output: CoreOutput, push_logits: Tensor, targets: Tensor, weight: Tensor
    ) -> tuple[Tensor | float, Mapping[str, Tensor]]:
        """Return the core's loss term and metrics. `push_logits` and the auxiliary `targets` have one row per step."""
        return 0.0, {}


class MemoryAdapter(Core):
    """Adapts a `Memory` to the `Core` interface, with a readout layer over its output and its input."""

    PREFIX, is_recurrent = "memory.", True

    def __init__(self, size: int, memory: Memory, hidden: int, products: bool) -> None:
        super().__init__()
        require_output_size(memory)
        self.memory, self.output_size = memory, hidden
        self.layers = Readout(size, memory.output_size, hidden, products)

    def create_initial_state(self, n: int) -> State:
        state = self.memory.initial(n)
        if not isinstance(state, dict) or not all(
            isinstance(value, Tensor) and value.shape[:1] == (n,) and value.dtype in STATE_DTYPES
            for value in state.values()
        ):
            raise InputError(
                f"{type(self.memory).__name__}.initial(n) must return a dict of tensors, each with shape [n, ...] and "
                f"one of the dtypes {', '.join(map(str, STATE_DTYPES))}."
            )
        return super().create_initial_state(n) | {self.PREFIX + name: value for name, value in state.items()}

    def _select_memory_state(self, state: Mapping[str, Tensor]) -> State:
        return {name.removeprefix(self.PREFIX): value for name, value in state.items() if name.startswith(self.PREFIX)}

    def read(
        self, x: Tensor, table: Tensor, state: State, frames: Tensor, draw_noise: DrawNoise
    ) -> tuple[CoreOutput, State]:
        memory_state = self._select_memory_state(state)
        layout = {name: (value.dtype, list(value.shape)) for name, value in memory_state.items()}
        output, next_state = self.memory.step(x, memory_state)
        require_shape(self.memory, "step", output, (len(x), self.memory.output_size))
        if layout != (next_layout := {name: (value.dtype, list(value.shape)) for name, value in next_state.items()}):
            raise InputError(
                f"{type(self.memory).__name__}.step changed the state layout from {layout} to {next_layout}. "
                "Keep its form: the same keys, dtypes and shapes."
            )
        return CoreOutput(self.layers(x, output)), {self.PREFIX + name: value for name, value in next_state.items()}

    def replay_inputs(self, x: Tensor, first: Tensor, state: State) -> State:
        _, next_state = self.memory.unroll(x, first, self._select_memory_state(state))
        return {self.PREFIX + name: value for name, value in next_state.items()}

    def build_inputs(self, steps: StepHistory) -> tuple[HostInputs, np.ndarray]:
        state = {name: array for name, array in steps.state.items() if name.startswith(self.PREFIX)}
        rows = np.arange(steps.first.size).reshape(steps.first.T.shape).T
        return {"first": np.ascontiguousarray(steps.first.T), **state}, rows

    def unroll(self, x: Tensor, table: Tensor, inputs: DeviceInputs) -> CoreOutput:
        x = x.transpose(0, 1).contiguous()
        outputs, _ = self.memory.unroll(x, inputs["first"], self._select_memory_state(inputs))
        require_shape(self.memory, "unroll", outputs, (*x.shape[:2], self.memory.output_size))
        return CoreOutput(self.layers(x, outputs).flatten(0, 1))
