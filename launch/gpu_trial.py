"""One real gradient step on a GPU and on the CPU, to see whether they agree and which is faster."""

import time
from typing import NamedTuple

import numpy as np
import torch

from ..common.compute.devices import get_device_name, get_gpu_error
from ..common.compute.tensors import limit_threads
from ..common.config import Config
from ..common.data.arrays import select_by_prefix
from ..common.data.spaces import Spaces
from ..learner.ppo import Ppo
from .dry_run import SampleBatch, collect_sample_batch, make_example_novelty
from .resources import GIB

TOLERANCE = 0.05  # of the gradient's norm; cuDNN's TF32 keeps three digits


class TrialResult(NamedTuple):
    gradient: np.ndarray
    seconds: float


def _collect_minibatch(config: Config, spaces: Spaces) -> SampleBatch:
    return collect_sample_batch(config, spaces, config.batch.env_count // config.ppo.minibatches)


def _time_gradient_step(sample: SampleBatch, spaces: Spaces, device: torch.device) -> TrialResult:
    """Return the first step's gradient and the minimum time of the later steps. A GPU needs two warm-up steps."""
    ppo, gradient, durations = (
        Ppo(sample.config.apply_overrides({"run": {"precision": "float32"}}), spaces, device),
        np.zeros(0),
        [],
    )
    with limit_threads(ppo.torch_threads):
        ppo.policy.observe(sample.batch)
        for _ in range(2 if device.type == "cpu" else 4):
            pre_update_outputs, start_time = (
                ppo.compute_pre_update_outputs(sample.batch, sample.digests),
                time.perf_counter(),
            )
            ppo.update(pre_update_outputs, make_example_novelty(sample.config, sample.batch), 0)
            durations.append(time.perf_counter() - start_time)
            if len(durations) == 1:  # Adam's first moment is now 0.1 * gradient
                gradient = np.concatenate(
                    list(select_by_prefix("optimizer/mean", ppo.snapshot()[1]).values()), axis=None
                )
    return TrialResult(gradient, min(durations[1:]))


def select_device(config: Config, spaces: Spaces) -> tuple[str, str]:
    """Return the training device and the reason for selecting it."""
    if gpu_error := get_gpu_error("cuda"):
        return "cpu", gpu_error
    sample, device = _collect_minibatch(config, spaces), torch.device("cuda")
    name, cpu_result = get_device_name(device), _time_gradient_step(sample, spaces, torch.device("cpu"))
    try:
        gpu_result = _time_gradient_step(sample, spaces, device)
    except Exception as error:  # a user's class may also fail on the GPU
        return "cpu", f"a gradient step on {name} raised {error!r:.200}"
    finally:
        torch.cuda.empty_cache()
    if not np.linalg.norm(gpu_result.gradient - cpu_result.gradient) <= TOLERANCE * np.linalg.norm(cpu_result.gradient):
        return "cpu", f"a gradient on {name} differed from the CPU's. If that is from dropout, pass --device cuda"
    timing_text = (
        f"a gradient step took {1e3 * gpu_result.seconds:.1f} ms on {name} "
        f"and {1e3 * cpu_result.seconds:.1f} ms on the CPU"
    )
    return "cuda" if gpu_result.seconds < cpu_result.seconds else "cpu", timing_text


def count_runs_per_gpu(config: Config, spaces: Spaces) -> int:
    """Return how many runs of `config` fit in GPU memory. Each needs a CUDA context and all minibatches of a batch."""
    device = torch.device(config.run.device)
    torch.cuda.reset_peak_memory_stats(device)
    _time_gradient_step(_collect_minibatch(config, spaces), spaces, device)
    required_bytes = GIB + config.ppo.minibatches * torch.cuda.max_memory_reserved(device)
    torch.cuda.empty_cache()
    return max(1, torch.cuda.mem_get_info(device)[0] // required_bytes)
