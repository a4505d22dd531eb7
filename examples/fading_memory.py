"""A memory of your own: traces of the input that fade at learned rates.

vsmm train --task distractor --method fading_memory:Fading --set agent.options.width=32 --stop-at 0.95
"""

import torch
from torch import nn

from vsmm.agent import Memory, check_memory


class Fading(Memory):
    def __init__(self, input_size, width=64):
        super().__init__()
        self.output_size = width
        self.write = nn.Linear(input_size, width)
        self.keep = nn.Parameter(torch.linspace(0, 5, width))  # logits of the share that stays each step

    def initial(self, n):
        return {"traces": torch.zeros(n, self.output_size)}

    def step(self, x, state):
        traces = self.keep.sigmoid() * state["traces"] + self.write(x)
        return nn.functional.layer_norm(traces, traces.shape[1:]), {"traces": traces}

    def metrics(self):
        return {"kept_share": self.keep.sigmoid().mean()}


if __name__ == "__main__":
    check_memory(Fading)
    print("Fading passes.")
