"""Compares vsmm's flat-vector Adam with torch.optim.Adam(fused=True) plus clip_grad_norm_, over full updates."""

import statistics
import time

import torch
from measure import describe_hardware
from speed import measure_rate, prepare_learner

from vsmm.launch.configure import configure, resolve_config
from vsmm.learner import ppo

VSMM_ADAM = ppo.Adam


class TorchAdam:
    def __init__(self, module, learning_rate, max_gradient_norm):
        self._parameters, self._norm = list(module.parameters()), max_gradient_norm
        self._adam = torch.optim.Adam(self._parameters, learning_rate, eps=1e-5, fused=True)
        self.weights = torch.zeros(1)

    def step(self, loss, step_scale):
        self._adam.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, self._norm, foreach=True)
        self._adam.step()
        return norm


if __name__ == "__main__":
    print(describe_hardware())
    started = time.perf_counter()
    TorchAdam(torch.nn.Linear(1, 1), 1e-3, 1)
    print(f"Making torch's first optimizer takes {time.perf_counter() - started:.1f} s")
    for task in ("memory", "distractor"):
        config, learners = resolve_config(configure({"task": {"name": task}, "agent": {"method": "guided"}})), []
        for ppo.Adam in (VSMM_ADAM, TorchAdam):
            learners.append(prepare_learner(config, torch.device("cpu"))[1])
        rounds = [[measure_rate(learn, config.batch.size, 1) for learn in learners] for _ in range(7)]
        vsmm_rate, torch_rate = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{task}: {vsmm_rate:,.0f} steps/s, and {torch_rate:,.0f} with torch's: "
            f"{vsmm_rate / torch_rate - 1:.0%} more"
        )
