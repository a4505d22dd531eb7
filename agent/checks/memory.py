"""Validation of a `Memory` before training."""

from typing import Any

import torch
from torch import Tensor

from ...common.compute.tensors import seed_torch
from ...common.errors import InputError
from ..core import MemoryAdapter
from ..plugins import Memory, State, require_shape, reset_state_where
from .faults import tensors_differ

STEP_COUNT, ENV_COUNT = 12, 3
RESET_STEP = 5  # the step at which environment 0 begins another episode


def check_memory(kind: type[Memory], input_size: int = 64, **options: Any) -> None:
    """Raise an InputError that describes the defect of `kind(input_size, **options)`, if it has one."""
    if not (isinstance(kind, type) and issubclass(kind, Memory)):
        raise InputError(f"check_memory takes a subclass of vsmm.agent.Memory, and not {kind!r}.")
    with seed_torch(0):
        memory_type: Any = kind
        memory = memory_type(input_size, **options).eval()
        x, other_inputs = torch.randn(2, STEP_COUNT, ENV_COUNT, input_size)
        core = MemoryAdapter(input_size, memory, hidden=1, products=False)
        # `read` validates the shapes.
        core.read(x[0], torch.zeros(0), core.create_initial_state(ENV_COUNT), torch.zeros(0), torch.rand)
        if error_message := _find_output_error(memory, x, other_inputs) or _find_gradient_error(memory, x):
            raise InputError(f"{kind.__name__}: {error_message}")


def _run_stepwise(memory: Memory, x: Tensor, first: Tensor, state: State) -> Tensor:
    outputs = []
    for inputs, starts_episode in zip(x, first, strict=True):
        output, state = memory.step(
            inputs, reset_state_where(state, starts_episode, memory.initial(len(starts_episode)))
        )
        outputs.append(output)
    return torch.stack(outputs)


def _copy_state(state: State) -> State:
    return {name: value.clone() for name, value in state.items()}


@torch.no_grad()
def _find_output_error(memory: Memory, x: Tensor, other_inputs: Tensor) -> str | None:
    first = torch.zeros(STEP_COUNT, ENV_COUNT, dtype=torch.bool)
    first[RESET_STEP, 0] = True
    start_state = memory.initial(ENV_COUNT)
    for inputs in other_inputs[:3]:  # a segment may begin in the middle of an episode
        input_state, (inputs_copy, state_copy) = start_state, (inputs.clone(), _copy_state(start_state))
        start_state = memory.step(inputs, dict(input_state))[1]
        if not all(value.isnan().logical_not().all() for value in start_state.values()):
            return "its state is not finite."
        if not torch.equal(inputs, inputs_copy) or not all(
            torch.equal(input_state[k], state_copy[k]) for k in state_copy
        ):
            return "step changes its arguments in place, which corrupts the gradients. Return new tensors."

    def run_unroll(inputs: Tensor) -> Tensor:
        outputs = memory.unroll(inputs, first, _copy_state(start_state))[0]
        require_shape(memory, "unroll", outputs, (STEP_COUNT, ENV_COUNT, memory.output_size))
        return outputs

    def unroll_with_replacement(index: Any) -> Tensor:
        inputs = x.clone()
        inputs[index] = other_inputs[index]
        return run_unroll(inputs)

    outputs = run_unroll(x)
    if not outputs.isfinite().all():
        return "its output is not finite."
    if tensors_differ(outputs, run_unroll(x)):
        return "outputs differ for the same inputs and state. Store all recurrent data in the state, and not in self."
    if tensors_differ(outputs[RESET_STEP:, 0], unroll_with_replacement((slice(RESET_STEP), 0))[RESET_STEP:, 0]):
        return "an episode's inputs leak across a reset. unroll must start from initial(n) where `first` is true."
    if tensors_differ(outputs[:, 1:], unroll_with_replacement((slice(None), 0))[:, 1:]):
        return "one environment's inputs leak into another's outputs. Process the n rows independently."
    if tensors_differ(outputs[:-1], unroll_with_replacement(-1)[:-1]):
        return "unroll lets an input change the outputs before it, which violates causality."
    if tensors_differ(outputs, _run_stepwise(memory, x, first, start_state)):
        return "step and unroll return different outputs, so inference and training would not match."
    if not tensors_differ(outputs[1:], unroll_with_replacement(0)[1:]):
        return "no output depends on an earlier input, so it remembers nothing."
    return None


def _find_gradient_error(memory: Memory, x: Tensor) -> str | None:
    x, parameters = (
        x.clone().requires_grad_(),
        [parameter for parameter in memory.parameters() if parameter.requires_grad],
    )
    outputs = memory.train().unroll(x, torch.zeros(STEP_COUNT, ENV_COUNT, dtype=torch.bool), memory.initial(ENV_COUNT))[
        0
    ][1:]
    if not outputs.requires_grad:
        return "its output is detached, so it receives no gradient."
    loss = (outputs * torch.randn_like(outputs)).sum()
    input_gradient, *parameter_gradients = torch.autograd.grad(
        loss, [x, *parameters], allow_unused=True, materialize_grads=True
    )
    if not all(gradient.isfinite().all() for gradient in (input_gradient, *parameter_gradients)):
        return "its gradients are not finite."
    if not input_gradient[0].any():
        return "no gradient reaches an earlier input, so it cannot learn what to store. Is the state detached?"
    if parameters and not any(gradient.any() for gradient in parameter_gradients):
        return "no gradient reaches any of its parameters."
    return None
