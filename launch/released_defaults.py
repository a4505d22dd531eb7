"""The implicit defaults of formats 1 and 2, so that a study or service started in one resumes unchanged."""

from typing import Any

from ..common.config import SECTIONS, merge_tables
from ..common.config.methods import find_method
from ..common.store.formats import FORMAT_2_PLUGINS, IMPLIED_SETTINGS
from ..envs.adapters.by_id import find_memory_gym_id

_MORTAR = {
    "agent": {"encoder": "pooled", "readers": 2},
    "batch": {"steps": 64},
    "ppo": {"gamma": 0.97, "separation": 0, "inverse": 0.5},
}
# By task, then by method; "all" applies to every method.
_TUNED: dict[str, dict[str, dict[str, Any]]] = {
    "memory": {"lstm": {"ppo": {"minibatches": 2, "learning_rate": 2e-3}}},
    "noisy": {"guided": {"novelty": {"source": "autoencoder"}}},
    "distractor": {"guided": {"novelty": {"hint_half_life": 50_000}}},
    "MiniGrid-MemoryS11-v0": {"all": {"ppo": {"action_entropy": 0.02}}},
    "mortar": {
        "all": merge_tables(_MORTAR, {"agent": {"capacity": 3}, "ppo": {"value_weight": 3}}),
        "guided": {"agent": {"clock": 12}, "novelty": {"hint_half_life": 0}},
    },
    "MortarMayhem-Grid-v0": {
        "all": merge_tables(
            _MORTAR, {"run": {"steps": 5_000_000}, "agent": {"capacity": 11}, "ppo": {"value_weight": 30}}
        ),
        "guided": {
            "agent": {"clock": 12},
            "novelty": {"source": "surprise", "hint_weight": 0.3, "hint_half_life": 0},
        },
    },
}


_FORMAT_2 = {
    "agent": {"value_network": False, "observation_deltas": False, "initial_deviation": 0.6},
    "ppo": {
        "gae_lambda": 0.85,
        "lambda_cut": 0,
        "adapt_to_sparsity": False,
        "action_entropy": 0.02,
        "min_pace": 0.3,
        "max_kl": 0,
        "value_weight": 0.5,
        "balance_value_loss": False,
    },
}
_FORMAT_2_RECALL = {"ppo": {"epochs": 3, "learning_rate": 1e-3}}


def get_released_defaults(version: int, task: str, method: str | None) -> dict[str, Any]:
    """The defaults of format `version` that differ from the current ones."""
    if version == 1:
        return _get_format_1_defaults(task, method)
    return merge_tables(_get_format_2_defaults(method or "recall"), IMPLIED_SETTINGS[2]) if version == 2 else {}


def _get_format_2_defaults(name: str) -> dict[str, Any]:
    if name == "recall":
        return merge_tables(_FORMAT_2, FORMAT_2_PLUGINS, _FORMAT_2_RECALL)
    return _FORMAT_2 if (method := find_method(name)) and method.defaults else {}


def _get_format_1_defaults(task: str, method: str | None) -> dict[str, Any]:
    name = method or "guided"
    if (method_spec := find_method(name)) is None or method_spec.takes_options:  # methods added after format 1
        return merge_tables(_get_format_2_defaults(name), IMPLIED_SETTINGS[1])
    general_defaults = {name: SECTIONS[name]().model_dump() for name in ("agent", "batch", "ppo")}
    general_defaults["novelty"] = {"first_visit": 0}
    method_defaults = {"agent": {"method": name}} | (
        {"novelty": {"source": "exact"}} if "auto" in method_spec.sources else {}
    )
    task_defaults = _TUNED.get(find_memory_gym_id(task) or task, {})
    return merge_tables(
        general_defaults,
        method_defaults,
        IMPLIED_SETTINGS[1],
        task_defaults.get("all", {}),
        task_defaults.get(name, {}),
    )
