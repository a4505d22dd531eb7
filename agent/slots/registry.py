"""Creating the reader and the eviction policy that the settings name, and calling a reader."""

import math
from typing import Any

from torch import Tensor

from ...common.config.plugin_spec import PluginSpec
from ...common.data.spaces import Spaces
from ...common.errors import InputError, make_unknown_name_error
from ..joint_actions import count_joint_actions
from ..plugins import create_plugin, list_options, require_output_size, require_shape, resolve_plugin
from .eviction.format_2 import Format2Eviction
from .eviction.recall import RecallEviction
from .eviction.rules import FifoEviction, LeastAttendedEviction, LeastNovelEviction, RandomEviction, ReservoirEviction
from .interfaces import EvictionPolicy, ReaderOutput, SlotContext, SlotReader, Slots
from .readers.attention import AttentionReader
from .readers.format_2 import Format2Reader
from .readers.recall import RecallReader

READERS = {"recall": RecallReader, "attention": AttentionReader, "format-2": Format2Reader}
EVICTION_POLICIES = {
    "recall": RecallEviction,
    "fifo": FifoEviction,
    "random": RandomEviction,
    "reservoir": ReservoirEviction,
    "least-attended": LeastAttendedEviction,
    "least-novel": LeastNovelEviction,
    "format-2": Format2Eviction,
}


def get_action_sizes(spaces: Spaces) -> dict[str, int]:
    """A reader receives those that its constructor declares."""
    joint_action_count = count_joint_actions(spaces.discrete_action_sizes)
    return {"joint_action_count": joint_action_count, "continuous_action_size": spaces.continuous_action_size}


def create_slot_plugins(
    reader: str,
    eviction_policy: str,
    embedding_size: int,
    sizes: dict[str, int],
    options: dict[str, Any],
    core_option_names: list[str],
) -> tuple[SlotReader, EvictionPolicy]:
    """Each plug-in receives the `options`, and the `sizes`, that its constructor declares."""
    plugins, option_names = [], list(core_option_names)
    for text, base, plugin_kind, built_in in (
        (reader, SlotReader, "slot reader", READERS),
        (eviction_policy, EvictionPolicy, "eviction policy", EVICTION_POLICIES),
    ):
        spec = PluginSpec.parse(text, plugin_kind)
        plugin_type = resolve_plugin(spec, base, plugin_kind, built_in)
        option_names += (names := list_options(plugin_type, 1 + len(spec.arguments)))
        keywords = {name: value for name, value in (sizes | options).items() if name in names}
        keywords |= spec.keywords
        if not spec.is_user_defined:
            _require_numbers(keywords)
        plugins.append(create_plugin(plugin_type, embedding_size, *spec.arguments, options=keywords))
    _require_numbers({name: options[name] for name in core_option_names if name in options})
    for name in options.keys() - option_names:
        raise make_unknown_name_error("option of the memory, its reader or its eviction policy,", name, option_names)
    require_output_size(plugins[0])
    return plugins[0], plugins[1]


def _require_numbers(options: dict[str, Any]) -> None:
    """Every built-in option is a boolean, a number or a list of numbers. Text such as "no" would count as true."""
    for name, value in options.items():
        entries = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(entry, int | float) and math.isfinite(entry) for entry in entries):
            raise InputError(f"The option {name} = {value!r} must be true, false or a number, as its default is.")


def call_reader(reader: SlotReader, inputs: Tensor, slots: Slots, mask: Tensor, context: SlotContext) -> ReaderOutput:
    """Return the reader's output, with validated shapes and detached attention weights."""
    output = reader(inputs, slots, mask, context)
    if not isinstance(output, ReaderOutput):
        raise InputError(
            f"{type(reader).__name__}.forward returned a {type(output).__name__}; expected a ReaderOutput "
            f"with features of shape {[*inputs.shape[:2], reader.output_size]}."
        )
    env_count, step_count, slot_count = mask.shape
    require_shape(reader, "forward's features", output.features, (env_count, step_count, reader.output_size))
    if output.action_logits is not None:
        expected_shape = env_count, step_count, slots.input_layer.action_size
        require_shape(reader, "forward's action_logits", output.action_logits, expected_shape)
    if reader.has_joint_logits != (output.joint_logits is not None):
        raise InputError(f"{type(reader).__name__}.forward must return joint_logits if and only if has_joint_logits.")
    if output.joint_logits is not None:
        expected_shape = env_count, step_count, slots.input_layer.joint_action_count
        require_shape(reader, "forward's joint_logits", output.joint_logits, expected_shape)
    if (weights := output.attention_weights) is None:
        weights = (mask / mask.sum(-1, keepdim=True).clamp(min=1))[:, None]
    head_count = weights.shape[1] if isinstance(weights, Tensor) and weights.dim() == 4 else 1
    require_shape(reader, "forward's attention_weights", weights, (env_count, head_count, step_count, slot_count))
    return output._replace(attention_weights=weights.detach())
