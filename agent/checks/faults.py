"""Helpers shared by the plug-in checks."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ...common.data.spaces import Leaf, Spaces
from ...common.errors import InputError

EXAMPLE_SPACES = Spaces((), (Leaf((), "Discrete", (), "int64", (0,), (2,)),))


def tensors_differ(first: Tensor, second: Tensor) -> bool:
    return not torch.allclose(first.double(), second.double(), rtol=1e-3, atol=1e-4)


def require_condition(condition: object, plugin: nn.Module, message: str) -> None:
    """`message` begins with the name of the failing method."""
    if not condition:
        raise InputError(f"{type(plugin).__name__}.{message}")


@contextmanager
def report_exceptions(plugin: nn.Module, method: str, tensors: dict[str, Tensor]) -> Iterator[None]:
    """Add the shapes of the input `tensors` to an exception, and require that none is changed in place."""
    copies = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
        raise InputError(f"{type(plugin).__name__}.{method} raised {error!r}. Input shapes: {shapes}.") from error
    for name, tensor in tensors.items():
        is_unchanged = torch.equal(tensor.nan_to_num(), copies[name].nan_to_num())
        require_condition(is_unchanged, plugin, f"{method} changes {name} in place. Compute a new tensor.")


def check_gradients(plugin: nn.Module, method: str, loss: Tensor, inputs: list[Tensor]) -> None:
    """`loss` must reach the plug-in's parameters if it has any, and otherwise `inputs`."""
    parameters = [parameter for parameter in plugin.parameters() if parameter.requires_grad]
    require_condition(loss.requires_grad, plugin, f"{method} returns a result without a gradient. Is it detached?")
    gradients = torch.autograd.grad(loss, parameters + inputs, allow_unused=True, materialize_grads=True)
    are_finite = all(gradient.isfinite().all() for gradient in gradients)
    require_condition(are_finite, plugin, f"{method} has gradients that are not finite.")
    has_gradient = any(gradient.any() for gradient in gradients[: len(parameters) or None])
    target = "any of its parameters" if parameters else "its inputs"
    require_condition(has_gradient, plugin, f"{method} propagates no gradient to {target}.")
