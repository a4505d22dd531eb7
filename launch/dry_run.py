"""A dry run of user plug-ins, to detect their errors before the run is created."""

import traceback
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch

from ..actor.collector import Collector
from ..common.config import Config
from ..common.config.plugin_spec import PluginSpec
from ..common.data.segment import Segment, merge_segments
from ..common.data.spaces import Spaces
from ..common.errors import InputError, RunError
from ..common.wire.messages import RolloutRequest, RunAttempt, Setup
from ..critic_service.sources import make_source
from ..learner.ppo import Ppo


class SampleBatch(NamedTuple):
    config: Config  # makes `batch` exactly one gradient step
    batch: Segment
    digests: list[bytes]


def collect_sample_batch(config: Config, spaces: Spaces, env_count: int) -> SampleBatch:
    config = config.replace_task(config.task.list_tasks()[0]).apply_overrides(
        {"batch": {"segments": 1, "envs": env_count}, "ppo": {"epochs": 1, "minibatches": 1}}
    )
    setup = Setup(RunAttempt("dry-run", 0), config.model_dump_json(), spaces)
    with closing(Collector(setup)) as collector:
        return SampleBatch(
            config, *merge_segments([collector.collect(RolloutRequest(setup, 0, 0, np.arange(env_count), None))])
        )


def make_example_novelty(config: Config, batch: Segment) -> np.ndarray | None:
    """Return placeholder novelty in the critic's shape, so that an update computes the losses that need it."""
    if config.novelty.source == "none":
        return None
    novelty = 1 - batch.visits / batch.visits.sum()
    return novelty[batch.observations] if config.novelty.source == "surprise" else novelty


def run_dry_update(config: Config, spaces: Spaces) -> None:
    """Run one small update on the CPU, from a few steps of one environment."""
    try:
        config, batch, digests = collect_sample_batch(
            config.apply_overrides({"batch": {"steps": 4}}), spaces, env_count=1
        )
        if PluginSpec(config.novelty.source).is_user_defined:
            make_source(config, spaces).score(1, digests, batch.frames, batch.visits)
        ppo = Ppo(config, spaces, torch.device("cpu"))
        ppo.policy.core.check_plugins()
        ppo.policy.observe(batch)
        ppo.update(ppo.compute_pre_update_outputs(batch, digests), make_example_novelty(config, batch), 0)
    except (InputError, RunError):
        raise
    except Exception:
        raise InputError(f"A part of the agent raised an exception.\n{traceback.format_exc().rstrip()}") from None
