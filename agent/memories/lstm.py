"""`lstm`, on torch's fused kernel.

The kernel cannot reset its state mid-sequence, and packed sequences are several times slower. So the LSTM has an extra
reset input, which closes the input and forget gates. A step with that input sets the state to exactly zero and passes
no gradient; `unroll` inserts one between episodes.
"""

import warnings

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...common.compute.inputs import DeviceInputs, HostInputs, Ragged
from ...common.compute.precision import MixedPrecisionModule
from ...common.compute.tensors import take_rows
from ..core import Core, CoreOutput, DrawNoise, StepHistory, make_row_indices
from ..layers import Readout
from ..plugins import State


class Lstm(Core, MixedPrecisionModule):
    is_recurrent = True

    def __init__(self, size: int, hidden: int, products: bool) -> None:
        super().__init__()
        self.output_size = hidden
        self.input_weight = nn.Parameter(nn.init.orthogonal_(torch.empty(4 * hidden, size), gain=2))
        self.state_weight = nn.Parameter(nn.init.orthogonal_(torch.empty(4 * hidden, hidden)))
        forget_biases = torch.linspace(0, 4, hidden)  # initial time constants of 2 to 55 steps
        self.bias = nn.Parameter(
            torch.cat([-forget_biases / 2, forget_biases, torch.zeros(2 * hidden)])
        )  # gates: i f g o
        self.layers = Readout(size, hidden, hidden, products)

    def create_initial_state(self, n: int) -> State:
        return super().create_initial_state(n) | {name: torch.zeros(n, self.output_size) for name in ("hidden", "cell")}

    def read(
        self, x: Tensor, table: Tensor, state: State, frames: Tensor, draw_noise: DrawNoise
    ) -> tuple[CoreOutput, State]:
        hidden, cell = self._step(x, state["hidden"], state["cell"])
        return CoreOutput(self.layers(x, hidden)), {"hidden": hidden, "cell": cell}

    def _step(self, x: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        weights = self.input_weight, self.state_weight, self.bias, torch.zeros_like(self.bias)
        return torch.lstm_cell(x, (hidden, cell), *weights)

    def replay_inputs(self, x: Tensor, first: Tensor, state: State) -> State:
        hidden, cell = state["hidden"], state["cell"]
        for inputs, continue_mask in zip(x, (~first).float()[..., None], strict=True):
            hidden, cell = self._step(inputs, hidden * continue_mask, cell * continue_mask)
        return {"hidden": hidden, "cell": cell}

    def build_inputs(self, steps: StepHistory) -> tuple[HostInputs, np.ndarray]:
        rows = make_row_indices(steps)
        env_indices, positions = np.arange(len(rows))[:, None], np.cumsum(1 + steps.first, axis=1)
        time_indices = positions - positions[:, :1]
        # Grid entries that hold no step point to the reset input, which `unroll` appends after the steps.
        grid = np.full((time_indices.max() + 1, len(env_indices)), rows.size)
        grid[time_indices, env_indices] = rows
        state = {name: steps.state[name][None] for name in ("hidden", "cell")}
        return {
            "grid": Ragged(grid),
            "output_indices": (time_indices * len(env_indices) + env_indices).ravel(),
            **state,
        }, rows

    def unroll(self, x: Tensor, table: Tensor, inputs: DeviceInputs) -> CoreOutput:
        x = x.flatten(0, 1)
        lstm_inputs = torch.block_diag(x, x.new_ones(1, 1))
        zeros = torch.zeros_like(self.bias)
        reset_weights = functional.pad(torch.full_like(zeros[: len(zeros) // 2], -1e4), (0, len(zeros) // 2))
        weights = [torch.cat([self.input_weight, reset_weights[:, None]], dim=1), self.state_weight, self.bias, zeros]
        weights = [weight.to(self.precision) for weight in weights]
        lstm_inputs, state = (
            lstm_inputs.to(self.precision),
            [inputs[name].to(self.precision) for name in ("hidden", "cell")],
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "RNN module weights are not part")  # cuDNN copies them; they are small
            output, *_ = torch.lstm(
                take_rows(lstm_inputs, inputs["grid"]), state, weights, True, 1, 0.0, True, False, False
            )
        return CoreOutput(self.layers(x, take_rows(output.flatten(0, 1), inputs["output_indices"]).float()))
