"""Base classes for user plug-ins. They receive plain tensors, never frame indices."""

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..common.config.plugin_spec import PluginSpec
from ..common.errors import InputError, make_unknown_name_error
from ..common.plugins import load_class

MAX_METRICS = 32
PLUGIN_METRIC_PREFIX = "part_metrics."  # prefix of the metric names of user plug-ins

State = dict[str, Tensor]


class Plugin(nn.Module):
    def extra_loss(self) -> Tensor | None:
        """Added to the loss. It is called after each forward pass of training."""
        return None

    def metrics(self) -> dict[str, Tensor | float]:
        """Logged as `part_metrics`. It is called after each forward pass of training, and averaged over an update."""
        return {}


class Memory(Plugin):
    """Created as `MyMemory(input_size, **agent.options)`, which must set `output_size`."""

    output_size: int

    def initial(self, n: int) -> State:
        """The state of n environments at an episode's start. Each tensor is [n, ...]."""
        raise NotImplementedError(f"{type(self).__name__} must define initial(self, n).")

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        """x: [n, input_size]. Returns [n, output_size] and the next state, and mutates neither argument."""
        raise NotImplementedError(f"{type(self).__name__} must define step(self, x, state).")

    def unroll(self, x: Tensor, first: Tensor, state: State) -> tuple[Tensor, State]:
        """Run many steps. x: [steps, n, input_size]. first: [steps, n], true where an episode begins."""
        outputs, initial = [], {name: value.to(x.device) for name, value in self.initial(x.shape[1]).items()}
        for inputs, starts_episode in zip(x, first, strict=True):
            output, state = self.step(inputs, reset_state_where(state, starts_episode, initial))
            outputs.append(output)
        return torch.stack(outputs), state


class FramePlugin(Plugin):
    """Its `values` are [n, *space.shape] in the space's dtype, or for a Dict or a Tuple a dict or a tuple of those."""

    def observe(self, values: Any, visits: Tensor) -> None:
        """Update running statistics. `values` has each distinct frame of a batch, and `visits` its step count."""


class Encoder(FramePlugin):
    """Created as `MyEncoder(space, size)`. `forward(values)` returns [n, size]."""


class NoveltySource(FramePlugin):
    """Created as `MySource(space)`. `forward(values)` returns [n], higher for a rarer frame.

    A differentiable output, such as a prediction error, is minimised on frames sampled in proportion to their visits.
    """


def reset_state_where(state: State, mask: Tensor, initial: State) -> State:
    def reset_tensor(value: Tensor, initial_value: Tensor) -> Tensor:
        broadcast_mask = mask.view(-1, *[1] * (value.dim() - 1))
        if value.dtype == torch.bool:  # onnxruntime has no `where` for bool
            return (broadcast_mask & initial_value) | (~broadcast_mask & value)
        return torch.where(broadcast_mask, initial_value, value)

    return {name: reset_tensor(value, initial[name]) for name, value in state.items()}


def resolve_plugin[Base: nn.Module](
    spec: PluginSpec, base: type[Base], plugin_kind: str, built_in: Mapping[str, type[Base]]
) -> type[Base]:
    if spec.is_user_defined:
        return load_class(spec.name, base, plugin_kind)
    if spec.name not in built_in:
        raise InputError(
            f"{make_unknown_name_error(plugin_kind, spec.name, built_in)} For your own, write module:Class."
        )
    return built_in[spec.name]


def list_options(plugin_type: type, argument_count: int) -> list[str]:
    """The constructor's parameter names after the first `argument_count`."""
    parameters = list(inspect.signature(plugin_type.__init__).parameters.values())[1 + argument_count :]
    return [
        parameter.name
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


def create_plugin[Module: nn.Module](
    plugin_type: type[Module], *arguments: Any, options: dict[str, Any] | None = None
) -> Module:
    """`options` are the user's keyword arguments. A class that defines no constructor gets no `arguments`."""
    options, parameters = options or {}, inspect.signature(plugin_type.__init__).parameters.values()
    has_constructor = plugin_type.__init__ is not nn.Module.__init__
    if not has_constructor or all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
        for name in options.keys() - (names := list_options(plugin_type, len(arguments))):
            raise make_unknown_name_error(f"option of {plugin_type.__name__},", name, names)
    try:
        return plugin_type(*arguments, **options) if has_constructor else plugin_type()
    except (TypeError, ValueError) as error:
        description = f"{plugin_type.__name__}{f' with {options}' if options else ''}"
        raise InputError(f"Cannot create {description} from the arguments {arguments!r:.100}: {error}") from error


def find_plugins(module: nn.Module) -> Iterator[Plugin]:
    """The outermost plug-ins among the submodules of `module`."""
    for child in module.children():
        yield from [child] if isinstance(child, Plugin) else find_plugins(child)


def add_extra_loss(loss: Tensor, plugin: Plugin) -> Tensor:
    return loss if (extra_loss := plugin.extra_loss()) is None else loss + extra_loss.mean()


def get_plugin_metrics(plugin: Plugin, device: torch.device) -> dict[str, Tensor]:
    metrics = plugin.metrics()
    if len(metrics) > MAX_METRICS or not all(re.fullmatch(r"[\w.-]{1,64}", str(name), re.ASCII) for name in metrics):
        raise InputError(
            f"{type(plugin).__name__}.metrics returned the names {list(metrics)!r:.200}. The limit is {MAX_METRICS} "
            "names, each of up to 64 letters, digits, dots, dashes and underscores."
        )
    return {
        f"{PLUGIN_METRIC_PREFIX}{name}": torch.as_tensor(value, device=device).detach().float().mean()
        for name, value in metrics.items()
    }


def require_output_size(plugin: nn.Module) -> None:
    if not isinstance(getattr(plugin, "output_size", None), int):
        raise InputError(f"{type(plugin).__name__} must set self.output_size to an integer.")


def require_shape(plugin: nn.Module, method: str, result: Any, shape: tuple[int, ...]) -> None:
    if not isinstance(result, Tensor) or result.shape != shape:
        actual = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise InputError(f"{type(plugin).__name__}.{method} gave {actual}, and must give a tensor of {list(shape)}.")
