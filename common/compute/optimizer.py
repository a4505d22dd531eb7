"""Adam over all of a network's parameters as one vector."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from ..data.arrays import Arrays


class Adam:
    """torch's fused Adam, without torch.optim.Optimizer around it.

    For a network this small, that class's bookkeeping for each parameter slows a whole update, and creating one imports
    torch's compiler. benchmarks/optimizer.py measures both.
    """

    def __init__(self, module: nn.Module, learning_rate: float, max_gradient_norm: float | None = None) -> None:
        self._named_parameters = {
            name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad
        }
        self._parameters = list(self._named_parameters.values())
        self._learning_rate, self._max_gradient_norm = learning_rate, max_gradient_norm
        self.weights = nn.utils.parameters_to_vector(self._parameters).detach()
        nn.utils.vector_to_parameters(self.weights, self._parameters)  # the parameters become views of `weights`
        self._first_moment, self._second_moment = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self._steps = self.weights.new_zeros(())

    def step(self, loss: Tensor, step_scale: Tensor | float = 1) -> Tensor:
        """Take one step at `step_scale` times the learning rate. Returns the gradient's norm, before any clipping."""
        gradients = torch.autograd.grad(loss, self._parameters, allow_unused=True, materialize_grads=True)
        gradient = torch.cat([part.reshape(-1) for part in gradients])
        norm = gradient.dot(gradient).sqrt()
        if self._max_gradient_norm is not None:
            # An infinite norm would silently scale the gradient to 0. 0 × ∞ makes it NaN, which is detected.
            gradient *= (self._max_gradient_norm / (norm + 1e-6)).clamp(max=1) + 0 * norm
        adam(
            [self.weights], [gradient], [self._first_moment], [self._second_moment], [], [self._steps],
            fused=True, lr=step_scale * self._learning_rate, beta1=0.9, beta2=0.999, eps=1e-5, weight_decay=0,
            amsgrad=False, maximize=False,
        )  # fmt: skip
        return norm

    def _get_state(self) -> dict[str, Tensor]:
        state, sizes = {"steps": self._steps}, [parameter.numel() for parameter in self._parameters]
        for moment, vector in (("mean", self._first_moment), ("square", self._second_moment)):
            for (name, parameter), part in zip(self._named_parameters.items(), vector.split(sizes), strict=True):
                state[f"{moment}/{name}"] = part.view(parameter.shape)
        return state

    def snapshot(self) -> Arrays:
        """Before the first step the moments are zeros, and are omitted."""
        state = self._get_state() if self._steps else {"steps": self._steps}
        return {name: tensor.cpu().numpy().copy() for name, tensor in state.items()}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """A parameter missing from `arrays`, because it was frozen, keeps its initial moments."""
        for name, tensor in self._get_state().items():
            if name in arrays:
                tensor.copy_(torch.tensor(arrays[name]))
