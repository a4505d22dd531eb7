"""Building a complete, validated configuration from the user's settings."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from ..common.config import AgentSection, Config, TaskSection, merge_tables, validate_config
from ..common.config.parsing import read_toml
from ..common.errors import InputError
from ..common.store.checkpoints import Checkpoint
from ..common.store.initial_weights import load_initial_checkpoint, require_same_agent
from ..envs.defaults import get_default_settings
from ..envs.probe import ProbeResult, probe_task, require_spaces
from ..envs.statefulness import detect_statefulness
from .resources import check_available_memory, get_cpu_count, has_nvidia_driver
from .task_fit import fit_to_task

log = logging.getLogger(__name__)

MIN_ENVS_PER_ACTOR = 4  # with fewer, the fixed cost of a step dominates

Settings = Config | Mapping[str, Any] | str | Path


def configure(*layers: Settings) -> Config:
    """Merge `layers` (TOML files or nested tables) over the defaults. Later layers take precedence."""
    tables = [table for layer in layers for table in _convert_to_tables(layer)]
    run, initial_checkpoint = merge_tables(*tables).get("run"), None
    if isinstance(run, dict) and isinstance(run.get("init_from"), str):
        keys = {key: run[key] for key in ("init_from", "init_checkpoint") if key in run}
        initial_checkpoint = load_initial_checkpoint(
            validate_config({"run": keys, "agent": {"method": "memoryless"}}).run
        )
    if mixed_name := _find_first_mixed_name(merge_tables(*tables)):
        tables.insert(0, {"task": {"name": mixed_name}})
    if initial_checkpoint:
        tables.insert(0, _get_inherited_settings(initial_checkpoint, merge_tables(*tables)))
    user_settings = merge_tables(*tables)
    name, method, options = get_task_and_method(user_settings)
    is_vector = isinstance(task := user_settings.get("task"), dict) and task.get("vector") is True
    defaults = get_default_settings(name, method or AgentSection().method, options, is_vector)
    if isinstance(task, dict) and (task.get("mixture") or task.get("curriculum")):
        defaults.pop("eval", None)  # a default variant is relative to one task's options
    config = validate_config(merge_tables(defaults, *tables))
    unique_frame_config = validate_config(merge_tables(defaults, config.method.unique_frame_defaults, *tables))
    if unique_frame_config != config and probe_task(config.apply_overrides({"eval": {"every": 0}})).image_share > 0.5:
        config = unique_frame_config
    if initial_checkpoint:
        require_same_agent(config, initial_checkpoint)
        if config.task.max_pixels is None:  # its weights are for images of full size
            config = config.apply_overrides({"task": {"max_pixels": 0}})
        require_spaces(
            probe_task(config).spaces, initial_checkpoint.spaces, f"To start from {config.run.init_from}: the task"
        )
    try:
        tomli_w.dumps(config.to_tables())
    except TypeError as error:
        raise InputError(f"An option cannot be saved in config.toml: {error}. Use numbers, text and lists.") from None
    return config


def _find_first_mixed_name(user_settings: Mapping[str, Any]) -> str | None:
    match user_settings:
        case {"task": {"mixture": [{"name": str(name)}, *_]}}:
            return name
    return None


def _get_inherited_settings(checkpoint: Checkpoint, user_settings: Mapping[str, Any]) -> dict[str, Any]:
    """The agent, and unless a task is named, the task of the checkpoint's stage."""
    config, user_task = checkpoint.config, user_settings.get("task")
    task = config.task.select_stage(checkpoint.stage).model_dump(exclude_none=True, exclude={"stateful"})
    if isinstance(user_task, dict) and "name" in user_task:
        task = config.task.model_dump(include={"quantise", "max_pixels"})
    return {"agent": config.agent.model_dump(), "task": task}


def get_task_and_method(user_settings: Mapping[str, Any]) -> tuple[str, str | None, dict[str, Any]]:
    """Return the task name, the method and the task options from unvalidated tables."""
    task, agent = (
        section if isinstance(section := user_settings.get(name), dict) else {} for name in ("task", "agent")
    )
    method, options = agent.get("method"), task.get("options")
    name = str(task.get("name", TaskSection().name))
    return name, None if method is None else str(method), options if isinstance(options, dict) else {}


def _convert_to_tables(layer: Settings) -> list[Mapping[str, Any]]:
    if isinstance(layer, Config):  # already complete, so no default variant is added
        return [{"eval": {"variants": {}}}, layer.to_tables()]
    if not isinstance(layer, str | Path):
        return [layer]
    if not (tables := read_toml(Path(layer))):
        raise InputError(f"{layer} holds no settings. Omit it to train with the defaults.")
    return [tables]


def resolve_config(config: Config) -> Config:
    return probe_and_resolve_config(config)[0]


def probe_and_resolve_config(config: Config, is_new_run: bool = True) -> tuple[Config, ProbeResult]:
    """Probe the task and the device, and resolve automatic settings, so that config.toml reproduces the run."""
    if is_new_run:
        config.require_applicable_settings()
        config, probe_result = fit_to_task(config)
    else:
        probe_result = probe_task(config)
    config = config.apply_overrides({"batch": config.batch.model_dump()})
    if config.novelty.source == "auto":  # if no frame repeats, all counts are 1
        config = config.apply_overrides(
            {"novelty": {"source": "exact" if probe_result.frames_repeat else "autoencoder"}}
        )
    check_available_memory(config, probe_result)
    if config.task.stateful is None:
        config = config.apply_overrides({"task": {"stateful": detect_statefulness(config)}})
    if _has_custom_plugins(config):
        from .dry_run import run_dry_update

        run_dry_update(config, probe_result.spaces)
    # With mostly distinct images, collection takes about as long as learning, so both may use every core.
    run, is_image_heavy = config.run, probe_result.image_share >= 0.25
    thread_count = run.threads or (min(get_cpu_count(), 8) if is_image_heavy else 1)
    config = config.apply_overrides({"run": {"threads": thread_count}})
    device = _resolve_device(config, probe_result)
    actor_count = _choose_actor_count(config, device, is_image_heavy) if run.actors is None else run.actors
    return config.apply_overrides({"run": {"actors": actor_count, "device": device}}), probe_result


def _choose_actor_count(config: Config, device: str, is_image_heavy: bool) -> int:
    """A GPU learner is faster than one actor per segment, so it gets more, and keeps two cores for itself."""
    batch, core_count = config.batch, get_cpu_count()
    cpu_learner_count = min(batch.segments, max(1, core_count - 1 + is_image_heavy))
    gpu_learner_count = min(batch.env_count // MIN_ENVS_PER_ACTOR, core_count - 2)
    return cpu_learner_count if device == "cpu" else max(cpu_learner_count, gpu_learner_count)


def _has_custom_plugins(config: Config) -> bool:
    """Return whether validating the settings requires creating the agent."""
    has_slot_plugins = not {config.agent.slot_reader, config.agent.eviction_policy} <= {"recall", "format-2"}
    has_options = bool(config.agent.options or config.ppo.auxiliary_losses)
    return has_slot_plugins or has_options or any(spec.is_user_defined for spec in config.plugins)


def _resolve_device(config: Config, probe_result: ProbeResult) -> str:
    """torch takes seconds to import, so it is queried only if there may be a GPU."""
    name = config.run.device
    if name == "cpu" or (name == "auto" and not has_nvidia_driver()):
        return "cpu"
    if name != "auto":
        from ..common.compute.devices import choose_device

        return str(choose_device(name))
    from .gpu_trial import select_device

    name, reason = select_device(config, probe_result.spaces)
    log.info("Learning on the %s: %s.", "CPU" if name == "cpu" else "GPU", reason)
    return name
