"""The policy network: an encoder, a core, and heads. Episode state is stored in `Agent`."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..common.compute.inputs import DeviceInputs, HostInputs
from ..common.compute.tensors import seed_torch, take_rows
from ..common.config import Config
from ..common.config.plugin_spec import PluginSpec
from ..common.data.segment import Segment, SegmentLayout
from ..common.data.spaces import Spaces
from ..common.plugins import load_class
from .core import Core, CoreOutput, DrawNoise, MemoryAdapter, StepHistory, count_since
from .deltas import PREVIOUS_ENTRIES, DeltaLayer, find_delta_entries
from .encoders.frames import make_encoder
from .heads import Heads
from .losses.registry import AuxiliaryLosses
from .plugins import Memory, State, create_plugin, list_options
from .previous import PREVIOUS_INPUTS, PreviousInputLayer
from .values import ValueNetwork

EPISODE_STEP = "episode_step"  # key in the state and in the inputs of a pass, with `agent.value_network`


class PolicyOutput(NamedTuple):
    """Each tensor has one row per environment."""

    outputs: Tensor
    actions: Tensor
    writes: Tensor
    state: State  # after the read, before the write
    core_output: CoreOutput
    inputs: Tensor  # of the core


def _create_core(config: Config, spaces: Spaces) -> Core:
    method, size = config.method, config.agent.embedding
    settings = {key.partition(".")[2]: config.get_value(key) for key in method.settings}
    base = Memory if PluginSpec(config.agent.method).is_user_defined else nn.Module
    memory_type = load_class(method.memory, base, "memory")
    if issubclass(memory_type, Memory):
        return MemoryAdapter(size, create_plugin(memory_type, size, options=settings.pop("options")), **settings)
    core = memory_type(size, **settings | ({"spaces": spaces} if "spaces" in list_options(memory_type, 1) else {}))
    assert isinstance(core, Core)
    return core


class Policy(nn.Module):
    """Stays in torch's evaluation mode, except during gradient steps."""

    def __init__(self, config: Config, spaces: Spaces) -> None:
        super().__init__()
        agent, size, self.spaces, self._config = config.agent, config.agent.embedding, spaces, config
        with seed_torch(config.run.seed):
            self.encoder = make_encoder(agent.encoder, spaces, size)
            self.core = _create_core(config, spaces)
            value_network = ValueNetwork(size, self.core.output_size, agent.hidden) if agent.value_network else None
            self.heads = Heads(
                self.core.output_size,
                spaces,
                self.core.push_bias,
                agent.initial_deviation,
                self.core.has_joint_logits,
                value_network,
            )
            self.losses = AuxiliaryLosses(config, self.core.output_size, self.heads.action_size)
            previous_input_flags = agent.previous_action, agent.previous_reward
            self.previous = (
                PreviousInputLayer(spaces, size, *previous_input_flags) if any(previous_input_flags) else None
            )
            # A user's encoder may hide entries, which their deltas would reveal.
            has_deltas = agent.observation_deltas and not PluginSpec(agent.encoder).is_user_defined
            entry_indices = find_delta_entries(spaces)
            self.deltas = DeltaLayer(entry_indices, size) if has_deltas and len(entry_indices) else None
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.heads.layer.weight.device

    def create_initial_state(self, n: int) -> State:
        previous = (
            {PREVIOUS_INPUTS: torch.from_numpy(np.tile(self.previous.initial_inputs, (n, 1)))} if self.previous else {}
        )
        clock = {EPISODE_STEP: torch.zeros(n, dtype=torch.int64)} if self._config.agent.value_network else {}
        entries = {PREVIOUS_ENTRIES: self.deltas.create_initial_state(n)} if self.deltas else {}
        return self.core.create_initial_state(n) | previous | clock | entries

    def get_segment_layout(self) -> SegmentLayout:
        state = {name: value.detach().cpu().numpy() for name, value in self.create_initial_state(1).items()}
        step_count, task, frozen_bytes = (
            self._config.batch.steps,
            self._config.task,
            self.encoder.frozen_cache.frame_bytes,
        )
        return SegmentLayout(
            self.spaces, step_count, state, self.core.writes, frozen_bytes, len(task.weights), len(task.info_keys)
        )

    def decide(
        self,
        table: Tensor,
        frames: Tensor,
        state: State,
        masks: Tensor | None,
        keys: Tensor | None,
        rng: np.random.Generator | None,
        draw_noise: DrawNoise,
        entries: Tensor | None = None,
    ) -> PolicyOutput:
        """Run one step. `table` and `keys` are described in core.py, and `frames` is int32 [n].

        `entries` are the frames' `DeltaLayer.select_entries`, if the policy has `deltas`.
        """
        deltas = None
        if self.deltas:
            assert entries is not None
            deltas = self.deltas.compute_deltas(entries, state[PREVIOUS_ENTRIES])
            state = state | {PREVIOUS_ENTRIES: entries}
        x = self.add_step_inputs(table.index_select(0, frames + 1), state.get(PREVIOUS_INPUTS), deltas)
        output, changes = self.core.read(x, table, state, frames, draw_noise)
        outputs, state = self.heads(output), state | changes
        actions, push = self.heads.select_actions(outputs, masks, rng)
        return PolicyOutput(outputs, actions, self.core.select_writes(frames, push, keys, state), state, output, x)

    def add_step_inputs(self, embeddings: Tensor, previous: Tensor | None, deltas: Tensor | None) -> Tensor:
        """Return the core's input. `previous` and `deltas` are ignored unless the policy has their layers."""
        if self.previous:
            embeddings = self.previous(embeddings, previous, self.heads.values.reward_size)
        return self.deltas(embeddings, deltas) if self.deltas else embeddings

    def advance(self, frames: Tensor, output: PolicyOutput) -> State:
        """Return the state for the next step, without the reward, which `add_rewards` fills in."""
        previous = {PREVIOUS_INPUTS: functional.pad(output.actions, (0, 1))} if self.previous else {}
        clock = {EPISODE_STEP: output.state[EPISODE_STEP] + 1} if EPISODE_STEP in output.state else {}
        return output.state | self.core.write(frames, output.writes, output.state) | previous | clock

    def add_rewards(self, state: State, rewards: Tensor) -> State:
        if not self.previous:
            return state
        return state | {PREVIOUS_INPUTS: torch.cat([state[PREVIOUS_INPUTS][:, :-1], rewards.float()[:, None]], dim=1)}

    def get_step_history(self, batch: Segment) -> StepHistory:
        previous = self.previous.get_step_inputs(batch) if self.previous else batch.actions[..., :0]
        return StepHistory(batch.observations, batch.first, batch.writes, previous, batch.state)

    def build_inputs(self, steps: StepHistory) -> HostInputs:
        core_inputs, rows = self.core.build_inputs(steps)
        if EPISODE_STEP in steps.state:
            indices = np.arange(steps.first.shape[1])
            core_inputs[EPISODE_STEP] = count_since(indices, steps.first, steps.state[EPISODE_STEP][:, None]).ravel()
        return core_inputs | {"frames": steps.frames, "previous": steps.previous, "rows": rows.ravel()}

    def unroll(self, embeddings: Tensor, inputs: DeviceInputs) -> CoreOutput:
        """The output's `features` and `action_logits` are [envs × steps, size]."""
        x = self.add_step_inputs(take_rows(embeddings, inputs["frames"]), inputs["previous"], inputs.get("deltas"))
        output = self.core.unroll(x, functional.pad(embeddings, (0, 0, 1, 0)), inputs).select_rows(inputs["rows"])
        return output._replace(inputs=x.flatten(0, 1))

    @torch.no_grad()
    def observe(self, batch: Segment) -> None:
        """Update the running statistics of inputs and rewards, and cache the outputs of frozen modules."""
        self.encoder.frozen_cache.add_entries(batch.frozen_outputs)
        self.encoder.observe(batch.frames, batch.visits, self.device)
        if self.deltas:
            self.deltas.moments.observe(self.deltas.compute_step_deltas(batch.frames, self.get_step_history(batch)))
        self.heads.observe_rewards(*batch.valid_outcomes, self._config.ppo.normalise_values)
