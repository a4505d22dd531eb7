"""Validation of plug-ins before training."""

from typing import Any

from ...common.compute.tensors import seed_torch
from ...common.errors import InputError
from ..losses.interfaces import AuxiliaryLoss
from ..plugins import Memory, create_plugin, list_options
from ..slots.interfaces import EvictionPolicy, SlotReader
from ..slots.registry import get_action_sizes
from .faults import EXAMPLE_SPACES
from .losses import ACTION_SIZE, FEATURE_SIZE, check_loss
from .memory import check_memory
from .slots import check_eviction_policy, check_reader

__all__ = ["check_memory", "check_plugin"]


def check_plugin(plugin_type: type, embedding_size: int = 64, **options: Any) -> None:
    """Raise an InputError that describes the defect of an eviction policy, a slot reader, a loss or a memory."""
    if not (
        isinstance(plugin_type, type) and issubclass(plugin_type, EvictionPolicy | SlotReader | AuxiliaryLoss | Memory)
    ):
        raise InputError(
            "check_plugin takes a subclass of vsmm.agent.EvictionPolicy, SlotReader, AuxiliaryLoss or Memory, "
            f"and not {plugin_type!r}."
        )
    with seed_torch(0):
        if issubclass(plugin_type, Memory):
            check_memory(plugin_type, embedding_size, **options)
        elif issubclass(plugin_type, SlotReader):
            declared_names = list_options(plugin_type, 1)
            sizes = {name: size for name, size in get_action_sizes(EXAMPLE_SPACES).items() if name in declared_names}
            check_reader(create_plugin(plugin_type, embedding_size, options=sizes | options), embedding_size)
        elif issubclass(plugin_type, EvictionPolicy):
            check_eviction_policy(create_plugin(plugin_type, embedding_size, options=options), embedding_size)
        else:
            loss = create_plugin(plugin_type, FEATURE_SIZE, embedding_size, ACTION_SIZE, options=options)
            check_loss(loss, embedding_size)
