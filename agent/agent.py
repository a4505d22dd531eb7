"""Batched CPU inference over many episodes. Each frame is encoded once, and its embedding is cached."""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..common.data.frames import EMPTY, BoolArray, FrameTable, IndexArray
from ..common.data.segment import SLOT_FRAME_INDICES
from .deltas import PREVIOUS_ENTRIES
from .memories.rarer import convert_digests_to_keys
from .plugins import State
from .policy import Policy, PolicyOutput

MAX_SPARE_FRAMES, MAX_SPARE_BYTES = 4096, 2**26


def _copy_tensor(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class Decision:
    """One row per environment. In-place changes to `actions` and `writes` take effect until `Agent.advance`."""

    env_indices: np.ndarray
    frames: IndexArray
    output: PolicyOutput

    @property
    def actions(self) -> np.ndarray:
        return self.output.actions.numpy()

    @property
    def writes(self) -> IndexArray:
        return self.output.writes.numpy()

    @property
    def attention(self) -> np.ndarray | None:
        """[envs, heads, slots in use]: the attention weights, or None if the memory has no attention."""
        return None if (attention := self.output.core_output.attention) is None else attention.numpy()


class Agent:
    """Holds the episode state of each environment. With `rng=None` it selects greedy actions."""

    def __init__(self, policy: Policy, table: FrameTable, rng: np.random.Generator | None) -> None:
        self.policy, self.rng, self._table = policy, rng, table
        self.noise_rng = rng.spawn(1)[0] if rng else np.random.default_rng(0)  # independent of action sampling
        self._state: State = {}
        self.add_envs(0)
        self.invalidate_embeddings()

    def copy(self, env_count: int) -> "Agent":
        """Return an agent with the same cached embeddings, and `env_count` environments in the initial state."""
        agent = copy.copy(self)
        agent._state = {}
        agent.add_envs(env_count)
        return agent

    def invalidate_embeddings(self) -> None:
        """Call after the policy's weights or the frame table's indices change."""
        self._embed = self.policy.encoder.make_acting_embedder(self._table)
        self._embeddings: Tensor | None = None
        self._keys = torch.zeros(1, dtype=torch.int64) if self.policy.core.needs_frame_keys else None

    def compact_frame_table(self, *index_arrays: IndexArray) -> None:
        """Delete the frames that no slot and none of `index_arrays` references, if there are many. Indices change."""
        spare_count = len(self._table) - self.slot_frame_indices.size - sum(indices.size for indices in index_arrays)
        if spare_count > MAX_SPARE_FRAMES or spare_count * self.policy.spaces.frame_bytes > MAX_SPARE_BYTES:
            self._table.retain(self.slot_frame_indices, *index_arrays)
            self.invalidate_embeddings()

    @property
    def slot_frame_indices(self) -> IndexArray:
        """[envs, slots]: the frame index in each slot, as a writable view of the state."""
        return self._state[SLOT_FRAME_INDICES].numpy()

    def get_slot_ages(self, env_indices: np.ndarray) -> np.ndarray:
        """[envs, slots]: the steps since each slot's frame was observed, or NaN for an empty slot."""
        return np.where(
            self.slot_frame_indices[env_indices] == EMPTY,
            np.nan,
            self.policy.core.get_slot_ages(self._state).numpy()[env_indices],
        )

    def get_state(self, env_indices: np.ndarray) -> dict[str, np.ndarray]:
        return {name: value.numpy()[env_indices] for name, value in self._state.items()}

    @torch.inference_mode()
    def add_envs(self, count: int) -> None:
        """Append `count` environments, each in the initial state."""
        initial_state = self.policy.create_initial_state(max(1, count))
        self._state = {
            name: torch.cat([self._state.get(name, value[:0]), value[:count]]) for name, value in initial_state.items()
        }

    @torch.inference_mode()
    def reset(self, env_indices: np.ndarray) -> None:
        self.set_state(env_indices, self.policy.create_initial_state(len(env_indices)))

    @torch.inference_mode()
    def set_state(self, env_indices: np.ndarray, state: State) -> None:
        if len(env_indices) == len(self._state[SLOT_FRAME_INDICES]):
            # Copy, since a memory may return an alias of another state entry or of a parameter.
            self._state = {
                name: value if value is self._state[name] else _copy_tensor(value) for name, value in state.items()
            }
            return
        for name, value in state.items():
            self._state[name].numpy()[env_indices] = value.detach().numpy()

    def _select_state(self, env_indices: np.ndarray) -> State:
        if len(env_indices) == len(self._state[SLOT_FRAME_INDICES]):
            return self._state
        return {name: torch.from_numpy(array) for name, array in self.get_state(env_indices).items()}

    @torch.inference_mode()
    def decide(
        self,
        env_indices: np.ndarray,
        frames: IndexArray,
        masks: BoolArray | None = None,
        slot_override: IndexArray | None = None,
    ) -> Decision:
        """Select actions for `env_indices`, which must be ascending.

        `slot_override` replaces the slots' frame indices for this step only.
        """
        state = self._select_state(env_indices)
        visible_state = state if slot_override is None else self._override_slots(state, slot_override)
        output = self.run_policy(visible_state, frames, masks)
        return Decision(
            env_indices, frames, output._replace(state=output.state | {SLOT_FRAME_INDICES: state[SLOT_FRAME_INDICES]})
        )

    @torch.inference_mode()
    def run_policy(self, state: State, frames: IndexArray, masks: BoolArray | None) -> PolicyOutput:
        """Run one step from any `state`. The environments' own state is unchanged."""
        embeddings, deltas = self.update_embeddings(), self.policy.deltas
        return self.policy.decide(
            embeddings,
            torch.from_numpy(frames),
            state,
            None if masks is None else torch.from_numpy(masks),
            self._keys,
            self.rng,
            self._draw_noise,
            deltas and deltas.look_up_entries(self._table, frames),
        )

    def update_embeddings(self) -> Tensor:
        """Encode the frames that are not cached, and return the table of embeddings that core.py describes."""
        table, cached_count = self._table, 0 if self._embeddings is None else len(self._embeddings) - 1
        if self._embeddings is None or cached_count < len(table):
            new_embeddings = self._embed(cached_count)
            self._embeddings = torch.cat(
                [new_embeddings[:1] * 0 if self._embeddings is None else self._embeddings, new_embeddings]
            )
            if self._keys is not None:
                keys = convert_digests_to_keys([table.get_digest(index) for index in range(cached_count, len(table))])
                self._keys = torch.cat([self._keys, torch.from_numpy(keys)])
        return self._embeddings

    def _override_slots(self, state: State, slot_override: IndexArray) -> State:
        """The deltas reveal the previous frame, so they follow its slot: they are 0 if it is emptied or all are."""
        overrides = {SLOT_FRAME_INDICES: torch.from_numpy(slot_override)}
        if (deltas := self.policy.deltas) and slot_override.size:
            is_changed = slot_override != state[SLOT_FRAME_INDICES].numpy()
            rows, slots = np.nonzero(is_changed & (self.policy.core.get_slot_ages(state).numpy() == 1))
            frames, entries = slot_override[rows, slots], state[PREVIOUS_ENTRIES].numpy().copy()
            if len(rows):
                entries[rows] = deltas.look_up_entries(self._table, frames).numpy() * (frames != EMPTY)[:, None]
            entries[is_changed.any(1) & (slot_override == EMPTY).all(1)] = 0
            overrides[PREVIOUS_ENTRIES] = torch.from_numpy(entries)
        return state | overrides

    def _draw_noise(self, shape: tuple[int, ...]) -> Tensor:
        return torch.from_numpy(self.noise_rng.random(shape, np.float32))

    @torch.inference_mode()
    def advance(self, decision: Decision, rewards: np.ndarray) -> None:
        """Apply the decision's write, and record its actions and their `rewards` in the state."""
        state = self.policy.advance(torch.from_numpy(decision.frames), decision.output)
        self.set_state(decision.env_indices, self.policy.add_rewards(state, torch.from_numpy(rewards)))

    def get_push_probabilities(self, decision: Decision) -> np.ndarray:
        logits = self.policy.heads.split(decision.output.outputs).push_logits
        return logits[0].sigmoid().numpy() if len(logits) else (decision.writes != 0).astype(float)
