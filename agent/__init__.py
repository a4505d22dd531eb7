"""The policy network and its plug-in API. It does not depend on environment pools, sockets or services."""

from .checks import check_memory, check_plugin
from .losses.interfaces import AuxiliaryLoss, LossBatch
from .plugins import Encoder, Memory, NoveltySource
from .slots.interfaces import EvictionPolicy, ReaderOutput, SlotContext, SlotReader, Slots
from .trained import TrainedAgent, load

__all__ = [
    "AuxiliaryLoss",
    "Encoder",
    "EvictionPolicy",
    "LossBatch",
    "Memory",
    "NoveltySource",
    "ReaderOutput",
    "SlotContext",
    "SlotReader",
    "Slots",
    "TrainedAgent",
    "check_memory",
    "check_plugin",
    "load",
]
