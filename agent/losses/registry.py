"""Creating the auxiliary losses that the settings name."""

from torch import nn

from ...common.config import Config
from ...common.config.schedules import Schedule
from ..plugins import create_plugin, resolve_plugin
from .interfaces import AuxiliaryLoss
from .inverse import InverseDynamicsLoss
from .separation import SeparationLoss

LOSSES = {"separation": SeparationLoss, "inverse": InverseDynamicsLoss}


class AuxiliaryLosses(nn.Module):
    """Each loss is a submodule registered under its name without the module prefix."""

    def __init__(self, config: Config, feature_size: int, action_size: int) -> None:
        super().__init__()
        self.entries: dict[str, tuple[AuxiliaryLoss, Schedule]] = {}  # each with its weight
        for spec, weight in config.weighted_losses:
            loss_type = resolve_plugin(spec, AuxiliaryLoss, "auxiliary loss", LOSSES)
            sizes = feature_size, config.agent.embedding, action_size
            loss = create_plugin(loss_type, *sizes, *spec.arguments, options=spec.keywords)
            self.add_module(spec.short_name, loss)
            self.entries[spec.short_name] = loss, weight
