"""The study behind `vsmm benchmark`."""

import hashlib
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..common.config import merge_tables
from ..common.config.methods import METHODS
from ..common.config.parsing import read_toml
from ..common.config.plugin_spec import PluginSpec
from ..common.errors import InputError, make_unknown_name_error
from ..common.plugins import load_class
from ..envs.capabilities.suite import CAPABILITIES, Capability, Trial, format_condition_label, get_variant_name
from .configure import configure

EVALUATION_EPISODES, STOP_RATE = 320, 0.99
PRESETS = {"attention": {"agent": {"slot_reader": "attention", "eviction_policy": "fifo"}}}


def _read_method_settings(method: str) -> dict[str, Any]:
    if method in PRESETS:
        return PRESETS[method]
    if method.lower().endswith(".toml") or (method not in METHODS and Path(method).is_file()):
        tables = {name: table for name, table in read_toml(Path(method)).items() if name not in ("task", "eval")}
        if isinstance(run := tables.get("run"), dict):  # its other keys define a run's length and resources
            tables["run"] = {key: run[key] for key in ("device", "precision", "lag") if key in run}
        return tables
    if method in METHODS or PluginSpec(method).is_user_defined:
        return {"agent": {"method": method}}
    error = make_unknown_name_error("method", method, [*METHODS, *PRESETS])
    raise InputError(f"{error} For your own, write module:Class or FILE.toml.")


def _name_method_version(method: str, settings: dict[str, Any]) -> str:
    """A file or a user's module may be edited, so its name gets a digest. Its earlier results then do not apply."""
    if method in METHODS or method in PRESETS:
        return method
    digest = hashlib.sha256(repr(settings).encode())
    for spec in configure(settings, {"task": {"name": "distractor"}}).plugins:
        if spec.is_user_defined:
            digest.update(Path(inspect.getfile(load_class(spec.name, object, "class"))).read_bytes())
    return f"{method} {digest.hexdigest()[:6]}"


def _make_trial_settings(capability: Capability, trial: Trial, steps: int, form: str) -> dict[str, Any]:
    max_difficulty = max(trial.training_levels + trial.evaluation_levels)
    options = {"difficulty": list(trial.training_levels), "max_difficulty": max_difficulty, "form": form}
    variants = {get_variant_name(level): {"difficulty": level} for level in trial.evaluation_levels}
    return {
        "task": {"name": f"vsmm/{capability.task}-v0", "vector": True, "options": options},
        "run": {"steps": steps, "stop_at": STOP_RATE},
        "batch": {"stagger": False},
        "eval": {
            "every": 10**12,
            "at_peaks": False,
            "episodes": EVALUATION_EPISODES,
            "max_seconds": 3600.0,
            "variants": variants,
        },
    }


def plan_benchmark(
    methods: Sequence[str], capability_names: Sequence[str], steps: int, seed_count: int, form: str
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the tables of a study file, and each method's name in the labels of its conditions."""
    for name in (name for name in capability_names if name not in CAPABILITIES):
        raise make_unknown_name_error("capability", name, CAPABILITIES)
    conditions, version_names = {}, {}
    for method in methods:
        settings = _read_method_settings(method)
        version_names[method] = version_name = _name_method_version(method, settings)
        for name in capability_names:
            for trial in CAPABILITIES[name].trials:
                trial_settings = _make_trial_settings(CAPABILITIES[name], trial, steps, form)
                conditions[format_condition_label(version_name, name, trial)] = merge_tables(settings, trial_settings)
    return {"title": f"Capabilities with {form}", "seeds": seed_count, "conditions": conditions}, version_names
