"""`gru`: a gated recurrent unit (Cho et al., 2014)."""

import torch
from torch import Tensor, nn

from ..plugins import Memory, State


class Gru(Memory):
    def __init__(self, input_size: int, width: int = 128) -> None:
        super().__init__()
        self.output_size = width
        self.inputs, self.recurrent = nn.Linear(input_size, 3 * width), nn.Linear(width, 3 * width)
        nn.init.orthogonal_(self.inputs.weight, gain=1.5)
        nn.init.orthogonal_(self.recurrent.weight, gain=1.5)
        with torch.no_grad():  # gates: reset, keep, new. Initial time constants are 1 to 20 steps.
            self.inputs.bias.zero_()[width : 2 * width] = torch.linspace(-2, 3, width)
            self.recurrent.bias.zero_()

    def initial(self, n: int) -> State:
        return {"hidden": torch.zeros(n, self.output_size)}

    def _compute_next_hidden(self, gates: Tensor, candidate: Tensor, hidden: Tensor) -> Tensor:
        recurrent_gates, recurrent_candidate = self.recurrent(hidden).split(2 * self.output_size, dim=1)
        reset, keep = (gates + recurrent_gates).sigmoid().chunk(2, dim=1)
        return torch.lerp(torch.addcmul(candidate, reset, recurrent_candidate).tanh(), hidden, keep)

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        gates, candidate = self.inputs(x).split(2 * self.output_size, dim=1)
        hidden = self._compute_next_hidden(gates, candidate, state["hidden"])
        return hidden, {"hidden": hidden}

    def unroll(self, x: Tensor, first: Tensor, state: State) -> tuple[Tensor, State]:
        """Equivalent to `Memory.unroll`, with one matrix product for the inputs of all steps."""
        hidden, outputs = state["hidden"], []
        for gates, candidate, continue_mask in zip(
            *self.inputs(x).split(2 * self.output_size, dim=2), (~first).float(), strict=True
        ):
            outputs.append(hidden := self._compute_next_hidden(gates, candidate, hidden * continue_mask[:, None]))
        return torch.stack(outputs), {"hidden": hidden}
