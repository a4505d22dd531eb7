"""`recall` as a core. Writing is not an action of the policy, and adds nothing to PPO's ratio.

A slot holds a frame's index and is encoded with the current weights, so a gradient reaches the encoder from a frame of
any age. The learner reads for all steps of a segment at once, over the steps' own frames and the slots at its start. It
replays the stored writes, and never evicts.
"""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...common.compute.inputs import DeviceInputs, HostInputs, Ragged
from ...common.compute.tensors import seed_torch, take_rows
from ...common.data.frames import EMPTY
from ...common.data.segment import SLOT_FRAME_INDICES
from ...common.data.spaces import Spaces
from ...common.errors import InputError
from ..checks.slots import check_reader, make_eviction_arguments, score_example_slots
from ..core import AuxiliaryTargets, Core, CoreOutput, DrawNoise, Novelty, StepHistory, make_row_indices
from ..layers import Readout, initialise_layer
from ..plugins import PLUGIN_METRIC_PREFIX, State, require_shape
from ..previous import PREVIOUS_INPUTS, PreviousInputLayer
from ..surprisal import compute_novelty_surprisal
from .history import compute_attention_mask, compute_step_counters
from .interfaces import ReaderOutput, SlotContext, Slots
from .registry import call_reader, create_slot_plugins, get_action_sizes

RARITY_WEIGHT = 0.05  # small, since its gradient is clipped together with the policy's
METRIC_ENV_COUNT = 4  # of a minibatch, whose attention is summarised in the metrics


def _make_core_output(output: ReaderOutput, attention: Tensor | None, loss_inputs: Any = None) -> CoreOutput:
    action_logits, joint_logits = (
        None if logits is None else logits.flatten(0, 1) for logits in (output.action_logits, output.joint_logits)
    )
    return CoreOutput(output.features.flatten(0, 1), action_logits, attention, loss_inputs, joint_logits)


class SlotMemory(Core):
    """A write is 1 + the index of the slot that takes the frame, or 0 if the frame itself is evicted."""

    pushes, has_attention = "always", True
    slot_sources = MappingProxyType({"previous_inputs": PREVIOUS_INPUTS, "duplicate_counts": "duplicate_count"})

    def __init__(
        self,
        size: int,
        spaces: Spaces,
        hidden: int,
        capacity: int,
        previous_reward: bool,
        source: str,
        slot_reader: str,
        eviction_policy: str,
        options: dict[str, Any],
    ) -> None:
        super().__init__()
        self.capacity, self.writes = capacity, range(capacity + 1)
        self._size, self._spaces = size, spaces
        core_options = {"duplicate_sharpness": 50.0, "token_inputs": True, "rarity_weight": RARITY_WEIGHT}
        self._duplicate_sharpness, self._has_token_inputs, self._rarity_weight = (
            options.get(name, default) for name, default in core_options.items()
        )
        self.input_layer = PreviousInputLayer(spaces, size, action=True, reward=previous_reward)
        sizes = {"hidden_size": hidden} | get_action_sizes(spaces)
        self.reader, self.eviction_policy = create_slot_plugins(
            slot_reader, eviction_policy, size, sizes, options, list(core_options)
        )
        self.has_joint_logits = self.reader.has_joint_logits
        if source == "none" and self.eviction_policy.requires_novelty:
            raise InputError(f"agent.eviction_policy = {eviction_policy!r} needs a novelty.source other than 'none'.")
        self.novelty_predictor = None if source == "none" else initialise_layer(nn.Linear(size, 1), 0.01)
        self.output_size = self.reader.output_size if self.reader.has_hidden_layers else hidden
        if not self.reader.has_hidden_layers:
            self.first_layer = Readout(size, self.reader.output_size, hidden, products=True)
            self.second_layer = initialise_layer(nn.Linear(hidden, hidden))

    def create_initial_state(self, n: int) -> State:
        shape = n, self.capacity
        return {
            SLOT_FRAME_INDICES: torch.full(shape, EMPTY, dtype=torch.int32),
            "episode_steps": torch.zeros(shape, dtype=torch.int64),
            "duplicate_counts": torch.zeros(shape),
            "previous_inputs": torch.zeros(*shape, len(self.input_layer.initial_inputs)),
            "attention_sum": torch.zeros(shape),
            "step_counters": torch.zeros(n, 3, dtype=torch.int64),
            # From `read` to `write`:
            "duplicate_count": torch.zeros(n),
            "write": torch.zeros(n, dtype=torch.int32),
        }

    def get_slot_ages(self, state: State) -> Tensor:
        return state["step_counters"][:, :1] - state["episode_steps"]

    def _make_slots(self, embeddings: Tensor, steps: Tensor, duplicate_counts: Tensor, inputs: Tensor) -> Slots:
        tokens = embeddings
        if self._has_token_inputs:
            tokens = self.input_layer(embeddings, inputs, reward_size=None)
        return Slots(tokens, steps, duplicate_counts, inputs, self.input_layer)

    def _make_context(self, counters: Tensor, duplicate_count: Tensor, inputs: Tensor) -> SlotContext:
        step, reward_count, steps_since_reward = counters.unbind(-1)
        return SlotContext(
            step, reward_count, steps_since_reward, duplicate_count, self.capacity, inputs, self.input_layer
        )

    @torch.no_grad()
    def _count_duplicates(self, current: Tensor, stored: Tensor, mask: Tensor) -> Tensor:
        """Σ exp(sharpness × (cosine − 1)) over the visible slots: [N, T]."""
        scales = self._duplicate_sharpness / (torch.linalg.vector_norm(stored, dim=-1)[:, None] + 1e-6)
        exponents = (functional.normalize(current, dim=-1) @ stored.mT).mul_(scales).sub_(self._duplicate_sharpness)
        return exponents.clamp_(min=-20).exp_().mul_(mask).sum(-1)

    def _predict_novelty(self, slots: Slots) -> Tensor:
        """The tokens are detached, so no gradient reaches the encoder."""
        if self.novelty_predictor is None:
            return torch.zeros_like(slots.duplicate_counts)
        return self.novelty_predictor(slots.tokens.detach())[..., 0]

    def _read_slots(self, x: Tensor, slots: Slots, mask: Tensor, context: SlotContext) -> ReaderOutput:
        """Call the reader. The returned `features` are the input of the heads."""
        output = call_reader(self.reader, x, slots, mask, context)
        if self.reader.has_hidden_layers:
            return output
        return output._replace(features=self.second_layer(self.first_layer(x, output.features)).relu_())

    def read(
        self, x: Tensor, table: Tensor, state: State, frames: Tensor, draw_noise: DrawNoise
    ) -> tuple[CoreOutput, State]:
        step, reward_count, steps_since_reward = state["step_counters"].unbind(1)
        has_reward = self.input_layer.get_rewards(state[PREVIOUS_INPUTS]) != 0
        counters = torch.stack([step, reward_count + has_reward, steps_since_reward * ~has_reward], dim=1)
        # Slots fill in order, so the first few are often all that is in use.
        slot_count = self.capacity if torch.compiler.is_exporting() else min(self.capacity, int(step.max()))
        # The current frame is appended as a masked slot, so that the reader and the eviction policy share the tokens.
        indices, episode_steps, previous_inputs = (
            torch.cat([state[name][:, :slot_count], value[:, None]], dim=1)
            for name, value in (
                (SLOT_FRAME_INDICES, frames),
                ("episode_steps", step),
                ("previous_inputs", state[PREVIOUS_INPUTS]),
            )
        )
        embeddings = functional.embedding(indices + 1, table)
        mask = ((indices != EMPTY) & (torch.arange(slot_count + 1) < slot_count))[:, None]
        duplicate_count = self._count_duplicates(embeddings[:, -1:], embeddings, mask)
        duplicate_counts = torch.cat([state["duplicate_counts"][:, :slot_count], duplicate_count], dim=1)
        slots = self._make_slots(embeddings, episode_steps, duplicate_counts, previous_inputs)
        context = self._make_context(counters[:, None], duplicate_count, previous_inputs[:, -1:])
        output = self._read_slots(x[:, None], slots, mask, context)
        assert output.attention_weights is not None
        attention = output.attention_weights[:, :, 0, : max(1, slot_count)]
        attention_sum = state["attention_sum"] + functional.pad(
            attention.mean(1), (0, self.capacity - attention.shape[2])
        )

        slot_index = step
        if slot_count == self.capacity:
            candidates = replace(
                slots,
                novelty=self._predict_novelty(slots),
                attention_sum=functional.pad(attention_sum, (0, 1)),
                draw_noise=draw_noise,
            )
            context = self._make_context(counters, duplicate_count[:, 0], state[PREVIOUS_INPUTS])
            scores = self.eviction_policy(candidates, context)
            require_shape(self.eviction_policy, "forward", scores, (len(x), self.capacity + 1))
            slot_index = torch.where(step < self.capacity, step, scores.float().argmin(1))
        changes = {
            "step_counters": counters,
            "attention_sum": attention_sum,
            "duplicate_count": duplicate_count[:, 0],
            "write": torch.where(slot_index < self.capacity, slot_index + 1, 0).int(),
        }
        return _make_core_output(output, attention), changes

    def select_writes(self, frames: Tensor, push: Tensor | None, keys: Tensor | None, state: State) -> Tensor:
        return state["write"].clone()

    def write(self, frames: Tensor, writes: Tensor, state: State) -> State:
        is_written = writes[:, None] == torch.arange(1, self.capacity + 1)
        return {
            SLOT_FRAME_INDICES: torch.where(is_written, frames[:, None], state[SLOT_FRAME_INDICES]),
            "episode_steps": torch.where(is_written, state["step_counters"][:, :1], state["episode_steps"]),
            "duplicate_counts": torch.where(is_written, state["duplicate_count"][:, None], state["duplicate_counts"]),
            "previous_inputs": torch.where(
                is_written[..., None], state[PREVIOUS_INPUTS][:, None], state["previous_inputs"]
            ),
            "attention_sum": torch.where(is_written, 0, state["attention_sum"]),
            "step_counters": state["step_counters"] + torch.tensor([1, 0, 1]),
        }

    def _dry_run_eviction_policy(self) -> Slots:
        with seed_torch(0):
            slots, context = make_eviction_arguments(self._size, self._spaces, self.capacity)
            score_example_slots(self.eviction_policy, slots, context)
        return slots

    def detect_noise_use(self) -> bool:
        return "noise" in vars(self._dry_run_eviction_policy())

    def check_plugins(self) -> None:
        self._dry_run_eviction_policy()
        with seed_torch(0):
            check_reader(self.reader, self._size, self._spaces)

    def build_inputs(self, steps: StepHistory) -> tuple[HostInputs, np.ndarray]:
        """The steps' own frames come first, and then the slots that are in use at the start."""
        state, slot_count = steps.state, int(steps.state["step_counters"][:, 0].max().clip(0, self.capacity))
        counters = compute_step_counters(steps, self.input_layer.get_rewards(steps.previous) != 0)
        step_columns = {
            SLOT_FRAME_INDICES: steps.frames,
            "previous_inputs": steps.previous,
            "episode_steps": counters[..., 0],
            "duplicate_counts": np.zeros_like(counters[..., 0]),
        }
        columns = {
            name: np.concatenate([array, state[name][:, :slot_count]], axis=1, dtype=state[name].dtype)
            for name, array in step_columns.items()
        }
        columns[SLOT_FRAME_INDICES] += 1
        return {name: Ragged(array, axis=1) for name, array in columns.items()} | {
            "step_counters": counters,
            "attention_mask": Ragged(compute_attention_mask(steps, slot_count), axis=2),
        }, make_row_indices(steps)

    def unroll(self, x: Tensor, table: Tensor, inputs: DeviceInputs) -> CoreOutput:
        step_count, mask, embeddings = (
            x.shape[1],
            inputs["attention_mask"],
            take_rows(table, inputs[SLOT_FRAME_INDICES]),
        )
        duplicate_count = self._count_duplicates(embeddings[:, :step_count], embeddings, mask)
        duplicate_counts = torch.cat([duplicate_count, inputs["duplicate_counts"][:, step_count:].clamp(min=0)], dim=1)
        slots = self._make_slots(embeddings, inputs["episode_steps"], duplicate_counts, inputs["previous_inputs"])
        context = self._make_context(inputs["step_counters"], duplicate_count, slots.previous_inputs[:, :step_count])
        output = self._read_slots(x, slots, mask, context)
        return _make_core_output(output, output.attention_weights, (slots, context, mask, output.loss))

    def compute_auxiliary_targets(self, steps: StepHistory, novelty: Novelty, step: int) -> AuxiliaryTargets:
        return AuxiliaryTargets(targets=compute_novelty_surprisal(novelty.values, novelty.visits)[steps.frames])

    def compute_loss(
        self, output: CoreOutput, push_logits: Tensor, targets: Tensor, weight: Tensor
    ) -> tuple[Tensor | float, Mapping[str, Tensor]]:
        slots, context, mask, reader_loss = output.loss_inputs
        assert output.attention is not None
        novelty = targets.view(mask.shape[:2])
        novelty = functional.pad(novelty, (0, mask.shape[2] - mask.shape[1]), value=torch.nan)
        slots = replace(slots, novelty=(predictions := self._predict_novelty(slots)))
        eviction_loss = self.eviction_policy.compute_loss(slots, context, mask, output.attention, novelty)
        is_known = ~novelty.isnan()
        rarity_loss = ((predictions - novelty.nan_to_num()).square() * is_known).sum() / is_known.sum().clamp(min=1)

        total = self._rarity_weight * rarity_loss
        metrics = {"rarity_loss": rarity_loss} if self.novelty_predictor else {}
        for plugin, method, loss in (
            (self.reader, "forward's loss", reader_loss),
            (self.eviction_policy, "compute_loss", eviction_loss),
        ):
            if loss is not None:
                require_shape(plugin, method, loss, ())
                total, metrics[PLUGIN_METRIC_PREFIX + type(plugin).__name__] = total + plugin.loss_weight * loss, loss
        peaks = output.attention[:METRIC_ENV_COUNT].amax(1)
        ages = context.episode_step[:METRIC_ENV_COUNT, :, None] - slots.episode_steps[:METRIC_ENV_COUNT, None]
        return total, metrics | {
            "retention_loss": total / RARITY_WEIGHT,
            "read_age": (peaks * ages).sum() / (peaks.sum() + 1e-6),
            "read_peak": peaks.amax(-1).mean(),
        }
