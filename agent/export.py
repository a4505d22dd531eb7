"""A trained agent as one ONNX graph, with its state as inputs and outputs."""

import io
import logging
import shlex
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..common.data.actions import ActionConverter
from ..common.data.frames import EMPTY
from ..common.data.masks import MASK_KEY
from ..common.data.segment import SLOT_FRAME_INDICES
from ..common.data.spaces import Leaf, ObservationComponent
from ..common.errors import InputError
from ..common.files import write_output
from ..common.store.checkpoints import CheckpointName
from .plugins import State, reset_state_where
from .policy import Policy
from .saved import SavedPolicy


def _format_leaf_name(root: str, leaf: Leaf) -> str:
    return f"{root}.{leaf.name}" if leaf.path else root


class ExportedStep(nn.Module):
    """One greedy step of one episode. Slots store embeddings, not frame indices, since the weights are frozen."""

    def __init__(self, policy: Policy, embedding_size: int) -> None:
        super().__init__()
        self.policy, self._action_converter, spaces = policy, ActionConverter(policy.spaces), policy.spaces
        state = {name: value[0].detach() for name, value in policy.create_initial_state(1).items()}
        self._slot_count = len(state.pop(SLOT_FRAME_INDICES))
        if self._slot_count:
            state |= {
                "slots": torch.zeros(self._slot_count, embedding_size),
                "filled": torch.zeros(self._slot_count, dtype=torch.bool),
            }
        inputs = {
            _format_leaf_name("observation", leaf): torch.zeros(leaf.shape, dtype=getattr(torch, leaf.dtype))
            for leaf in spaces.observation
        }
        inputs |= {"first": torch.tensor(True), "reward": torch.tensor(0.0)}
        if spaces.discrete_action_sizes:
            inputs["mask"] = torch.ones(sum(spaces.discrete_action_sizes), dtype=torch.bool)
        if policy.core.needs_frame_keys:
            inputs["key"], state["keys"] = torch.tensor(0), torch.zeros(self._slot_count, dtype=torch.int64)
        if policy.core.detect_noise_use():
            inputs["noise"] = torch.zeros(self._slot_count + 1)
        self._state_names = [name for name, value in state.items() if value.numel()]
        self.inputs = inputs | {f"state.{name}": state[name].clone() for name in self._state_names}
        self.outputs = [_format_leaf_name("action", leaf) for leaf in self._action_converter.leaves] + [
            f"next.{name}" for name in self._state_names
        ]

    def forward(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        policy, inputs = self.policy, {name: value[None] for name, value in zip(self.inputs, arguments, strict=True)}
        components = [_convert_component(component, inputs) for component in policy.spaces.components]
        embedding, entries = policy.encoder(components), policy.deltas and policy.deltas.select_entries(components[-1])
        state, initial_state = (
            {name: inputs[f"state.{name}"] for name in self._state_names},
            policy.create_initial_state(1),
        )
        # Table rows: zeros, the slots' embeddings, and the current frame's embedding.
        table = torch.cat([torch.zeros_like(embedding), *state.pop("slots", embedding[:0]), embedding])
        keys = torch.cat([inputs["key"] * 0, state.pop("keys")[0], inputs["key"]]) if "key" in inputs else None
        if self._slot_count:
            state[SLOT_FRAME_INDICES] = torch.where(
                state.pop("filled"), torch.arange(self._slot_count, dtype=torch.int32), EMPTY
            )
        state = initial_state | reset_state_where(
            policy.add_rewards(state, inputs["reward"]), inputs["first"], initial_state
        )
        frames = torch.tensor([self._slot_count], dtype=torch.int32)
        output = policy.decide(
            table, frames, state, self._combine_masks(inputs), keys, None, lambda shape: inputs["noise"], entries
        )
        next_state: State = {name: value[0] for name, value in policy.advance(frames, output).items()}
        if self._slot_count:
            rows = next_state[SLOT_FRAME_INDICES].long() + 1
            next_state |= {"slots": table[rows], "filled": rows > 0} | ({} if keys is None else {"keys": keys[rows]})
        return *self._convert_action(output.actions[0]), *(next_state[name] for name in self._state_names)

    def _combine_masks(self, inputs: dict[str, Tensor]) -> Tensor | None:
        """AND the input `mask` with the observation's mask, which is flat or has an entry per discrete action."""
        mask, root = inputs.get("mask"), f"observation.{MASK_KEY}"
        names = (
            [root]
            if root in inputs
            else [_format_leaf_name(root, leaf) for leaf in self._action_converter.leaves if leaf.kind != "Box"]
        )
        if mask is None or any(name not in inputs for name in names):
            return mask
        observation_mask = torch.cat([inputs[name].reshape(1, -1) != 0 for name in names], dim=1)
        return mask & observation_mask if observation_mask.shape == mask.shape else mask

    def _convert_action(self, row: Tensor) -> Iterator[Tensor]:
        actions = self._action_converter
        offset, scale, low, high = map(torch.tensor, (actions.offset, actions.scale, actions.low, actions.high))
        values = torch.minimum(torch.maximum(offset + scale * row.double(), low), high)
        for leaf, leaf_values in zip(actions.leaves, values.split([leaf.size for leaf in actions.leaves]), strict=True):
            dtype = getattr(torch, leaf.dtype)
            yield (leaf_values if dtype.is_floating_point else leaf_values.round()).to(dtype).reshape(leaf.shape)


def _convert_component(component: ObservationComponent, inputs: dict[str, Tensor]) -> Tensor:
    """The tensor equivalent of `ObservationConverter`, for one component."""
    values = [inputs[_format_leaf_name("observation", leaf)] for leaf in component.leaves]
    if component.kind == "numbers":
        return torch.cat([value.reshape(1, -1).to(getattr(torch, component.dtype.name)) for value in values], dim=1)
    (leaf,), (value,) = component.leaves, values
    if leaf.quantised:
        value = ((value.float() - leaf.low[0]) * (255 / (leaf.high[0] - leaf.low[0]))).round()
    value = value.to(getattr(torch, component.dtype.name))
    if component.kind == "text":
        return value
    image, (height, width, channels), factor = (
        value.permute(0, *(1 + axis for axis in leaf.axes)),
        component.shape,
        leaf.reduction,
    )
    blocks = image[:, : height * factor, : width * factor].reshape(1, height, factor, width, factor, channels)
    if factor == 1:
        return blocks.reshape(1, *component.shape)
    sums, count = blocks.float().sum((2, 4)), factor**2
    return sums / count if image.is_floating_point() else ((sums + count // 2) / count).floor().to(image.dtype)


@contextmanager
def _suppress_exporter_output() -> Iterator[None]:
    """The exporter logs each of its stages and each missing optional library."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)


def export(run_dir: str | Path, out: str | Path, checkpoint: CheckpointName = "latest") -> dict[str, Tensor]:
    """Write the run's agent to `out`: a .safetensors file for vsmm, or a .onnx file, whose inputs are returned."""
    if (suffix := Path(out).suffix.lower()) not in (".onnx", ".safetensors"):
        raise InputError(f"End the name of {out} with .safetensors or .onnx.")
    if suffix == ".safetensors":
        saved = SavedPolicy(run_dir, checkpoint)
        if saved.run and Path(out).resolve().parent == saved.run.checkpoints.resolve():
            raise InputError(f"{out} could replace a checkpoint. Choose an --out outside {saved.run.checkpoints}.")
        saved.warn_of_regression()
        write_output(Path(out), saved.serialise())
        return {}
    if not find_spec("onnxscript"):
        raise InputError(f"Exporting needs packages: {shlex.quote(sys.executable)} -m pip install onnx onnxscript")
    saved = SavedPolicy(run_dir, checkpoint)
    saved.warn_of_regression()
    step = ExportedStep(saved.get_standalone_policy().requires_grad_(False), saved.config.agent.embedding).eval()
    try:
        with _suppress_exporter_output():
            names: dict[str, Any] = {"input_names": list(step.inputs), "output_names": step.outputs}
            program = torch.onnx.export(step, tuple(step.inputs.values()), dynamo=True, verbose=False, **names)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"torch cannot export this agent: {cause:.300}") from error
    assert program is not None
    write_output(Path(out), program.model_proto.SerializeToString())
    return step.inputs
