"""`transformer`: Transformer-XL with gating (Parisotto et al., 2020), the baseline of Memory Gym's authors.

Each layer attends to its own inputs of the last `span` steps of the episode. The state holds those, so no gradient
reaches a step before the segment.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..layers import Dense
from ..plugins import Memory, State


class Gate(nn.Module):
    """A GRU's gating in place of a residual sum. `bias` initialises it towards the identity."""

    def __init__(self, width: int, bias: float) -> None:
        super().__init__()
        self.bias = bias
        self.from_change = Dense(width, 3 * width, bias=False)
        self.from_input, self.from_reset = Dense(width, 2 * width, bias=False), Dense(width, width, bias=False)

    def forward(self, x: Tensor, change: Tensor) -> Tensor:
        gates, candidate = self.from_change(change).split(2 * x.shape[-1], dim=-1)
        reset, update = (gates + self.from_input(x)).chunk(2, dim=-1)
        return torch.lerp(x, (candidate + self.from_reset(reset.sigmoid() * x)).tanh(), (update - self.bias).sigmoid())


class Layer(nn.Module):
    age_encodings: Tensor

    def __init__(self, width: int, heads: int, span: int, gate_bias: float) -> None:
        super().__init__()
        self.heads = heads
        self.norm, self.feed_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key_and_value = Dense(width, width), Dense(width, 2 * width, bias=False)
        self.age_key, self.out = Dense(width, width, bias=False), Dense(width, width)
        self.age_query = nn.Parameter(torch.zeros(heads, 1, width // heads))  # the paper's v; the query's bias is u
        self.feed = nn.Sequential(Dense(width, width), nn.ReLU(), Dense(width, width), nn.ReLU())
        self.attention_gate, self.feed_gate = Gate(width, gate_bias), Gate(width, gate_bias)
        angles = torch.arange(span + 1)[:, None] / (4 * span) ** torch.linspace(0, 1, width // 2)
        self.register_buffer("age_encodings", torch.cat([angles.sin(), angles.cos()], dim=1), persistent=False)

    def _split_heads(self, values: Tensor) -> Tensor:
        return values.unflatten(-1, (self.heads, -1)).transpose(-2, -3)

    def forward(self, sequence: Tensor, ages: Tensor, visible: Tensor) -> Tensor:
        """sequence: [n, span + steps, width]. ages: [steps, span + steps]. visible: [n, steps, span + steps]."""
        step_count, normalised = len(ages), self.norm(sequence)
        queries = self._split_heads(self.query(normalised[:, -step_count:]))
        keys, values = map(self._split_heads, self.key_and_value(normalised).chunk(2, dim=-1))
        age_logits = (queries + self.age_query) @ self._split_heads(self.age_key(self.age_encodings)).mT
        logits = queries @ keys.mT + age_logits.gather(3, ages.expand(*age_logits.shape[:2], -1, -1))
        weights = (logits * queries.shape[-1] ** -0.5).masked_fill(~visible[:, None], -1e9).softmax(-1)
        x = self.attention_gate(
            sequence[:, -step_count:], functional.relu(self.out((weights @ values).transpose(1, 2).flatten(2)))
        )
        return self.feed_gate(x, self.feed(self.feed_norm(x)))


class Transformer(Memory):
    def __init__(
        self, input_size: int, width: int = 64, layers: int = 2, heads: int = 4, span: int = 64, gate_bias: float = 0
    ) -> None:
        super().__init__()
        if min(width, layers, heads, span) < 1 or width % (2 * heads):
            raise ValueError("width, layers, heads and span must be 1 or more, and width a multiple of twice the heads")
        self.output_size, self.span = width, span
        self.embed, self.norm = nn.Linear(input_size, width), nn.LayerNorm(width)
        self.layers = nn.ModuleList(Layer(width, heads, span, gate_bias) for _ in range(layers))

    def initial(self, n: int) -> State:
        past = {f"past{layer}": torch.zeros(n, self.span, self.output_size) for layer in range(len(self.layers))}
        return past | {"filled": torch.zeros(n, self.span, dtype=torch.bool)}

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        outputs, state = self.unroll(x[None], x.new_zeros(1, len(x), dtype=torch.bool), state)
        return outputs[0], state

    def unroll(self, x: Tensor, first: Tensor, state: State) -> tuple[Tensor, State]:
        episodes = first.T.long().cumsum(1)  # [n, steps]; the past belongs to episode 0
        key_episodes = torch.cat([state["filled"].long() - 1, episodes], dim=1)
        times = torch.arange(self.span + len(x), device=x.device)
        ages = times[self.span :, None] - times
        visible = (episodes[..., None] == key_episodes[:, None]) & (ages >= 0) & (ages <= self.span)
        hidden, next_state = self.embed(x.transpose(0, 1)), {"filled": key_episodes[:, len(x) :] == episodes[:, -1:]}
        for layer_index, layer in enumerate(self.layers):
            sequence = torch.cat([state[f"past{layer_index}"], hidden], dim=1)
            next_state[f"past{layer_index}"] = sequence[:, len(x) :]
            hidden = layer(sequence, ages.clamp(0, self.span), visible)
        return self.norm(hidden).transpose(0, 1), next_state
