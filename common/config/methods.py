"""The table of methods: each is a memory, with the settings and the novelty sources that it accepts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .plugin_spec import PluginSpec

SOURCES = ("none", "auto", "exact", "phash", "autoencoder", "surprise")


@dataclass(frozen=True)
class Method:
    memory: str  # module:Class
    settings: tuple[str, ...] = ("agent.hidden", "agent.products")  # passed without the section prefix
    sources: tuple[str, ...] = ("none",)  # the first is the default
    other_settings: tuple[str, ...] = ()  # METHOD_SETTINGS that apply but are not passed to the memory
    required_values: Mapping[str, Any] = field(default_factory=dict)  # by setting
    # If a sample suffices: the maximum frames per batch to score with a source that needs pixels.
    max_scored_frames: int | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)  # override the general defaults on every task
    # Override `defaults` if images rarely repeat, since each slot then adds a frame to send and to encode.
    unique_frame_defaults: Mapping[str, Any] = field(default_factory=dict)

    @property
    def takes_options(self) -> bool:
        return "agent.options" in self.settings


_MEMORIES_PACKAGE = "vsmm.agent.memories."
_HIDDEN = "agent.hidden", "agent.products"
_RECALL = "agent.capacity", "agent.slot_reader", "agent.eviction_policy", "agent.options"
_PUSH = ("ppo.push_entropy",)
_SLOTS = *_HIDDEN, "agent.capacity", "agent.readers", "agent.clock"
_LEARNED_WRITE = *_SLOTS, "agent.push_bias"
_REWARD = *_LEARNED_WRITE, "novelty.beta", "novelty.decay", "novelty.warmup_steps"
_HINT = *_LEARNED_WRITE, "novelty.source", "novelty.hint_weight", "novelty.hint_half_life", "novelty.surprise_below"
_FRAME_SOURCES = "auto", "exact", "phash", "autoencoder"
# Defaults shared by `recall`, the baselines and user-defined memories, so that they are comparable.
_SHARED_DEFAULTS = {
    "agent": {
        "encoder": "palette",
        "previous_action": True,
        "previous_reward": True,
        "value_network": True,
        "observation_deltas": True,
        "initial_deviation": 0.4,
    },
    "batch": {"stagger": True},
    "novelty": {"first_visit": 0.05},
    "ppo": {
        "action_entropy": 0.04,
        "lambda_cut": 0.9,
        "adapt_to_sparsity": True,
        "min_pace": 0.001,
        "max_kl": 0.1,
        "value_weight": 0.05,
        "balance_value_loss": True,
        "steady_advantages": True,
        "inverse": 1,
        "separation": 0.2,
        "separation_half_life": 30,
    },
}


def _extend_shared_defaults(**sections: dict[str, Any]) -> dict[str, Any]:
    return {name: _SHARED_DEFAULTS.get(name, {}) | sections.get(name, {}) for name in (*_SHARED_DEFAULTS, *sections)}


def _make_adapter_method(memory: str, **sections: dict[str, Any]) -> Method:
    return Method(memory, (*_HIDDEN, "agent.options"), defaults=_extend_shared_defaults(**sections))


METHODS = {
    "recall": Method(
        "vsmm.agent.slots.core:SlotMemory",
        ("agent.hidden", "agent.previous_reward", "novelty.source", *_RECALL),
        (*_FRAME_SOURCES, "none"),
        required_values={"agent.previous_action": True},  # since its slots hold actions
        max_scored_frames=256,
        defaults=_extend_shared_defaults(agent={"capacity": 128}, ppo={"epochs": 2, "learning_rate": 1.5e-3}),
        unique_frame_defaults={"agent": {"capacity": 32}},
    ),
    "memoryless": Method(_MEMORIES_PACKAGE + "queue:Memoryless", ("agent.hidden",)),
    "stack": Method(_MEMORIES_PACKAGE + "queue:FrameStack", _SLOTS),
    "lstm": Method(_MEMORIES_PACKAGE + "lstm:Lstm", defaults=_extend_shared_defaults(ppo={"learning_rate": 2.5e-3})),
    "gru": _make_adapter_method(_MEMORIES_PACKAGE + "gru:Gru", ppo={"learning_rate": 2.5e-3}),
    "transformer": _make_adapter_method(_MEMORIES_PACKAGE + "transformer:Transformer", ppo={"minibatches": 8}),
    "vsmm": Method(_MEMORIES_PACKAGE + "learned_write:LearnedWriteMemory", _LEARNED_WRITE, other_settings=_PUSH),
    "vsmm-frequency": Method(
        _MEMORIES_PACKAGE + "intrinsic_reward:FrequencyRewardMemory", _REWARD, ("phash", "exact"), _PUSH
    ),
    "vsmm-autoencoder": Method(
        _MEMORIES_PACKAGE + "intrinsic_reward:ReconstructionRewardMemory", _REWARD, ("autoencoder",), _PUSH
    ),
    "guided": Method(_MEMORIES_PACKAGE + "learned_write:GuidedMemory", _HINT, (*_FRAME_SOURCES, "surprise"), _PUSH),
    "rarer": Method(_MEMORIES_PACKAGE + "rarer:RarerFrameMemory", _SLOTS, _FRAME_SOURCES),
}


# The settings that apply only to the methods that list them, and those that apply only with a novelty source.
METHOD_SETTINGS = tuple(key for key in dict.fromkeys((*_RECALL, *_REWARD, *_HINT, *_PUSH)) if key != "novelty.source")
SOURCE_SETTINGS = "novelty.max_counts", "novelty.norm", "novelty.learning_rate", "novelty.samples"


def find_method(name: str) -> Method | None:
    return METHODS.get(name) or (_make_adapter_method(name) if PluginSpec(name).is_user_defined else None)


def needs_frames(source: str) -> bool:
    """Whether the novelty `source` needs frame contents rather than only their digests."""
    return source in ("phash", "autoencoder") or PluginSpec(source).is_user_defined
