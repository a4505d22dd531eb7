"""Applying changed settings to a run's latest checkpoint, wherever its weights still fit."""

import logging
from dataclasses import asdict
from typing import Any

from ..agent.policy import Policy
from ..agent.saved import adapt_loss_weights
from ..common.compute.tensors import get_module_arrays
from ..common.config import Config, find_changed_settings
from ..common.data.arrays import Arrays, add_prefix, select_by_prefix
from ..common.data.scores import ScoredWeights
from ..common.data.spaces import Spaces
from ..common.errors import InputError
from ..common.store.checkpoints import Checkpoint
from ..envs.probe import require_spaces
from ..learner.progress import Progress, TrainingCounters
from ..learner.step_scale import StepScale

log = logging.getLogger(__name__)

FIXED_SETTINGS = "run.seed", "run.init_from", "run.init_checkpoint", "agent.method", "novelty.source"


def require_changeable(checkpoint: Checkpoint, config: Config) -> None:
    """The checks that need no environment."""
    for key, (old_value, new_value) in find_changed_settings(checkpoint.config, config).items():
        change = f"{key} = {new_value!r}, but the run was trained with {old_value!r}"
        if key in FIXED_SETTINGS:
            raise InputError(f"{change}, which cannot change. Restore that value, or start a new run.")
        if key in config.inapplicable_keys:
            raise InputError(f"{key} does not apply to the method {config.agent.method!r}. Leave it unchanged.")
        if checkpoint.step >= config.run.steps:
            raise InputError(f"{change}, and has made all of its {checkpoint.step:,} steps. Increase --steps too.")


def apply_setting_changes(checkpoint: Checkpoint, config: Config, spaces: Spaces) -> Checkpoint | None:
    """Return the checkpoint from which `config` continues, with the changes recorded; None if there are none."""
    old_config = checkpoint.config
    if not (changes := find_changed_settings(old_config, config)):
        return None
    require_spaces(spaces, checkpoint.spaces, "With these settings the task")
    state = checkpoint.state | {"config": config.model_dump(mode="json")}
    arrays = _fit_arrays(checkpoint, config, changes)
    counters = TrainingCounters(**state["counters"])
    counters.setting_changes = counters.setting_changes + [
        {"step": checkpoint.step, "key": key, "old": old_value, "new": new_value}
        for key, (old_value, new_value) in changes.items()
    ]
    counters.ended_stages = counters.ended_stages[: max(0, len(config.task.curriculum) - 1)]
    stage = len(counters.ended_stages)
    old_task, new_task = old_config.task.select_stage(checkpoint.stage), config.task.select_stage(stage)
    if (
        old_task.model_dump(exclude={"stateful"}) != new_task.model_dump(exclude={"stateful"})
        or old_config.agent != config.agent
        or (stage, stage + 1 >= len(config.task.curriculum))
        != (checkpoint.stage, checkpoint.stage + 1 >= len(old_config.task.curriculum))
    ):
        progress = Progress(config)
        progress.counters = counters
        progress.start_new_task()
        progress_state, progress_arrays = progress.snapshot()
        arrays = {name: array for name, array in arrays.items() if not name.startswith("episodes")} | progress_arrays
        state |= progress_state | {"scores": asdict(ScoredWeights(checkpoint.step)), "metrics": {}}
        state |= {"step_scale": asdict(StepScale()), "evaluation": state["evaluation"] | {"metrics": {}}}
    for key, (old_value, new_value) in changes.items():
        log.info("From step %s, %s = %r (was %r).", f"{checkpoint.step:,}", key, new_value, old_value)
    return Checkpoint(checkpoint.step, state | {"counters": asdict(counters)}, arrays)


def _fit_arrays(checkpoint: Checkpoint, config: Config, changes: dict[str, Any]) -> Arrays:
    """Only the auxiliary losses may gain or lose weights."""
    policy, old_weights = Policy(config, checkpoint.spaces), select_by_prefix("policy", checkpoint.arrays)
    weights = adapt_loss_weights(policy, old_weights)
    shapes, expected_shapes = ({k: v.shape for k, v in x.items()} for x in (weights, get_module_arrays(policy)))
    if shapes != expected_shapes:
        keys = [key for key in changes if key.startswith("agent.")] or list(changes)
        old_values = ", ".join(f"{key} = {changes[key][0]!r}" for key in keys)
        raise InputError(f"The run's weights fit only {old_values}. Restore that, or start a new run.")
    replaced_names = {name for name, array in old_weights.items() if weights.get(name) is not array}
    arrays = {
        key: array
        for key, array in checkpoint.arrays.items()
        if not (key.startswith(("policy/", "optimizer/")) and key.rpartition("/")[2] in replaced_names)
    }
    return arrays | add_prefix("policy", weights)
