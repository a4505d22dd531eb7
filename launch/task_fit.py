"""Fitting a new run's image size and its number of environments to the task."""

import logging

from ..common.config import Config
from ..common.config.plugin_spec import PluginSpec
from ..envs.instance_cost import InstanceCost, measure_instance_cost
from ..envs.probe import ProbeResult, probe_task
from ..envs.tasks import is_unwrapped_builtin

log = logging.getLogger(__name__)

DEFAULT_MAX_PIXELS = 128 * 128
# `batch.envs` is divided by ENV_DIVISOR for each of these costs that one instance exceeds. The levels are far apart,
# so that a measurement's noise seldom changes the result.
COST_LIMITS = InstanceCost(seconds=0.1, resident_bytes=2**24), InstanceCost(seconds=2, resident_bytes=2**27)
ENV_DIVISOR = 4


def fit_to_task(config: Config) -> tuple[Config, ProbeResult]:
    """Resolve `task.max_pixels`, `batch.envs` and `batch.steps` where they are unset, and log what changes."""
    candidate = config
    # A user's module may be written for the original size.
    if config.task.max_pixels is None and not any(
        PluginSpec(name).is_user_defined for name in (config.agent.encoder, config.novelty.source)
    ):
        candidate = config.apply_overrides({"task": {"max_pixels": DEFAULT_MAX_PIXELS}})
    probe_result = probe_task(candidate, is_new_run=True)
    for leaf in probe_result.spaces.observation:
        if leaf.reduction > 1:
            config = candidate
            log.info(
                "The image%s is reduced from %s to %s. To change that, set task.max_pixels (now %d; 0 keeps the size).",
                f" {leaf.name!r}" if leaf.path else "",
                *(
                    "×".join(str(shape[axis]) for axis in leaf.axes[1::-1])
                    for shape in (leaf.shape, leaf.reduced_shape)
                ),
                config.task.max_pixels,
            )
    is_cheap = config.task.vector or is_unwrapped_builtin(config.task)
    return config if is_cheap or "envs" not in config.batch.unset_keys else _fit_env_count(config), probe_result


def _fit_env_count(config: Config) -> Config:
    batch, cost = config.batch, measure_instance_cost(config, COST_LIMITS[0])
    env_count = batch.envs // ENV_DIVISOR ** sum(map(cost.exceeds, COST_LIMITS))
    while env_count * batch.segments < config.ppo.minibatches:
        env_count *= 2
    if env_count >= batch.envs:
        return config
    step_count = batch.steps * (batch.envs // env_count if "steps" in batch.unset_keys else 1)
    log.info(
        "One environment takes %.2g s to start and %.0f MB, so a batch has %d environments of %d steps. "
        "To change that, set batch.envs (now %d in each of %d segments) and batch.steps.",
        *(cost.seconds, cost.resident_bytes / 1e6, env_count * batch.segments, step_count, env_count, batch.segments),
    )
    return config.apply_overrides({"batch": {"envs": env_count, "steps": step_count}})
