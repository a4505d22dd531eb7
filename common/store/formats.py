"""The format version of runs and studies, and migrations from earlier versions."""

from pathlib import Path
from typing import Any

import numpy as np

from ..config import merge_tables
from ..data.arrays import Arrays, add_prefix, select_by_prefix
from ..errors import InputError

FORMAT = 3

# By format version: behaviour that was fixed in that version and is now a setting.
_IMPLIED_IN_2 = {"novelty": {"max_cells": 0}, "ppo": {"skip_forced_steps": False}}
_IMPLIED_IN_1 = {"run": {"precision": "float32"}, "task": {"quantise": True}, "ppo": {"normalise_values": False}}
IMPLIED_SETTINGS = {1: merge_tables(_IMPLIED_IN_2, _IMPLIED_IN_1), 2: _IMPLIED_IN_2}
FORMAT_2_PLUGINS = {"agent": {"slot_reader": "format-2", "eviction_policy": "format-2"}}


def require_format(version: Any, path: Path) -> None:
    if version not in range(1, FORMAT + 1):
        raise InputError(
            f"{path} has format version {version}, and this vsmm reads versions 1 to {FORMAT}. Upgrade vsmm."
        )


def migrate_config(tables: dict[str, Any], version: int) -> dict[str, Any]:
    is_recall = version <= 2 and isinstance(agent := tables.get("agent"), dict) and agent.get("method") == "recall"
    return merge_tables(IMPLIED_SETTINGS.get(version, {}), FORMAT_2_PLUGINS if is_recall else {}, tables)


def migrate_checkpoint(state: dict[str, Any], arrays: Arrays, version: int) -> tuple[dict[str, Any], Arrays]:
    """Convert a checkpoint from format `version` to the current format."""
    if version == 1:
        state, arrays = _migrate_state_from_1(state), _migrate_arrays_from_1(state, arrays)
    return _migrate_from_2(state, arrays) if version <= 2 else (state, arrays)


def _migrate_from_2(state: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """Format 2 measured returns after the wrappers. Scores are derived from its metrics and its episode window."""
    evaluation = {key: value for key, value in state["evaluation"].items() if not key.startswith("best_")}
    step, window = state["tally"]["step"], select_by_prefix("episodes", arrays)
    columns = {"success_rate": "successes", "completed_share": "completed", "mean_return": "returns"}
    deviations = {key: float(np.nan_to_num(window[name]).std()) for key, name in columns.items() if len(window[name])}

    def make_score(means: dict[str, float | None], episode_count: int) -> dict[str, Any] | None:
        means = {key: value for key, value in means.items() if value is not None}
        if "mean_return" not in means:
            return None
        errors = {key: deviation / episode_count**0.5 for key, deviation in deviations.items()}
        return {"means": means | {"mean_wrapped_return": means["mean_return"]}, "standard_errors": errors}

    evaluation_metrics = evaluation["readings"] if evaluation.get("step") == step else {}
    evaluation_means = {key: evaluation_metrics[f"eval_{key}"]["task"] for key in columns} if evaluation_metrics else {}
    scores = {
        "step": step,
        "evaluation": make_score(evaluation_means, state["config"]["eval"]["episodes"]),
        "training": make_score({key: state["readings"].get(key) for key in columns}, len(window["returns"])),
    }
    state = state | {"evaluation": evaluation, "scores": scores, "config": migrate_config(state["config"], 2)}
    evaluation["metrics"], state["metrics"] = evaluation.pop("readings", {}), state.pop("readings")
    counters = state["counters"] = state.pop("tally") | {"has_masks": False}
    counters["window_is_start_ordered"] = counters.pop("window_is_fair", True)
    state["task_scores"] = [{key: counters.pop(key) for key in ("newest_rate", "recent_count") if key in counters}]
    step_scale_state = state.pop("pace")
    state["reward_counter"] = {
        "reward_count": step_scale_state.get("rewards", 0),
        "has_bonuses": step_scale_state.get("has_bonuses", False),
    }
    state["advantage_statistics"] = {"variance": step_scale_state["variance"]}
    state["step_scale"] = {
        "return_factor": min(1, 2 * step_scale_state["variance"] / (step_scale_state["peak"] or np.inf)) or 1
    }
    arrays = rename_arrays_from_2(arrays) | {"episodes/wrapped_returns": arrays["episodes/returns"]}
    arrays["episodes/unchanged_lengths"] = arrays.pop("episodes/stretches")
    return state, arrays


# Parameter name prefixes of format 2, mapped to the current ones. The first match applies.
_POLICY_2 = {
    "inverse.": "losses.inverse.layers.",
    "core.layers.ticks": "core.layers.time_embedding",
    "core.causes.": "core.input_layer.",
    "core.retention.use_by_time": "core.eviction_policy.step_bias",
    **{
        f"core.reading.{old_name}": f"core.reader.{new_name}"
        for old_name, new_name in {
            "places.by_offset": "offset_logits",
            "by_age": "age_bias",
            "by_copies": "duplicate_weights",
            "of_nothing": "null_logit",
            "values": "value_weights",
            "key": "input_factor",
            "mix": "reading_factor",
            "first": "first_layer",
            "second": "second_layer",
            "before": "successor_query",
            "by_before": "successor_weights",
            "counter.query": "count_query",
            "counter.by_count": "counter.count_embeddings",
            "ticks": "time_embedding",
            "": "",
        }.items()
    },
}


def rename_arrays_from_2(arrays: Arrays) -> Arrays:
    """Rename the policy's arrays and their optimiser moments, and split the layer that predicted use and novelty."""
    renamed = {}
    for key, array in arrays.items():
        group, _, name = key.rpartition("/")
        is_policy = group in ("policy", "optimizer/mean", "optimizer/square")
        old_prefix = next((old_prefix for old_prefix in _POLICY_2 if is_policy and name.startswith(old_prefix)), None)
        if is_policy and name.startswith("core.retention.scores."):
            for row, layer in enumerate(("core.eviction_policy.use_predictor", "core.novelty_predictor")):
                renamed[f"{group}/{layer}.{name.rpartition('.')[2]}"] = array[row : row + 1]
        else:
            renamed[
                key if old_prefix is None else f"{group}/{_POLICY_2[old_prefix]}{name.removeprefix(old_prefix)}"
            ] = array
    return renamed


def _migrate_state_from_1(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 ordered its episode window by end time, and was written after any evaluation at its step."""
    counters, config = dict(state["tally"]), migrate_config(state["config"], 1)
    counters["scores"] = ["successes"] if counters.pop("has_success") else []
    counters["solved_at_rate"] = counters["solved_at_step"] and (config["run"]["stop_at"] or 0.95)
    counters["window_is_fair"] = False

    # Format 1 stored only the sizes, which fully determine the spaces of the built-in tasks.
    frame, action_sizes = state["spaces"]["frame"], state["spaces"]["choices"]
    image = {"kind": "Box", "shape": frame, "dtype": "uint8", "high": [255], "axis": 0, "quantised": True}
    action = (
        {"kind": "Discrete", "shape": []}
        if len(action_sizes) == 1
        else {"kind": "MultiDiscrete", "shape": [len(action_sizes)]}
    )
    spaces = {
        "observation": [image | {"path": [], "low": [0]}],
        "action": [action | {"path": [], "dtype": "int64", "low": [0], "high": [count - 1 for count in action_sizes]}],
        "guessed": config["task"]["name"] not in ("memory", "noisy", "distractor", "mortar"),
    }
    return state | {"config": config, "spaces": spaces, "tally": counters, "readings": {}, "evaluation": {}}


# Parameter name prefixes of format 1, mapped to those of format 2, in the order of the optimiser's flat vector.
_POLICY_1 = {
    "encoder.convolutions": "encoder.parts.0.convolutions",
    "encoder.linear": "encoder.parts.0.linear",
    "encoder.norm": "encoder.parts.0.norm",
    "encoder.from_peaks": "encoder.parts.0.from_peaks",
    "core.ticks": "core.layers.ticks",
    "core.gates": "core.layers.gates",
    "core.attention": "core.layers.attention",
    "core.input_weight": "core.input_weight",
    "core.state_weight": "core.state_weight",
    "core.bias": "core.bias",
    "core.first": "core.layers.first",
    "core.recall": "core.layers.recall",
    "core.second": "core.layers.second",
    "heads": "heads.layer",
    "inverse": "inverse",
}
_AUTOENCODER_1 = {
    f"{layer}_{side}": f"parts.0.{layer}_{side}" for layer in ("patch", "block", "code") for side in ("in", "out")
}
_BUFFERS_1 = {"encoder.mean": "encoder.parts.0.mean", "rule.keys": "core.keys", "rule.values": "core.values"}


def _migrate_arrays_from_1(state: dict[str, Any], arrays: Arrays) -> Arrays:
    method, channels, old_policy = (
        state["config"]["agent"]["method"],
        state["spaces"]["frame"][2],
        select_by_prefix("policy", arrays),
    )
    weights, optimizer = _migrate_network_from_1(old_policy, select_by_prefix("optimizer", arrays), _POLICY_1)
    if not method.startswith(("vsmm", "guided")):  # format 1 stored an unused push logit
        for table in (weights, optimizer):
            table |= {name: np.delete(array, -2, axis=0) for name, array in table.items() if "heads." in name}
    weights |= {new_name: old_policy[name] for name, new_name in _BUFFERS_1.items() if name in old_policy}
    weights |= _make_byte_scale_arrays("encoder.parts.0", channels) | {
        "heads.values.statistics": np.array([0, 1, 1], np.float32)
    }
    if method.startswith("vsmm-"):
        weights["core.statistics"] = np.array([state["normaliser"]["mean"], state["normaliser"]["variance"]])
    critic = select_by_prefix("critic", arrays)
    if network := select_by_prefix("network", critic):
        network, moments = _migrate_network_from_1(network, select_by_prefix("optimizer", critic), _AUTOENCODER_1)
        critic = add_prefix("network", network | _make_byte_scale_arrays("parts.0", channels)) | add_prefix(
            "optimizer", moments
        )
    migrated = add_prefix("policy", weights) | add_prefix("optimizer", optimizer) | add_prefix("critic", critic)
    return migrated | add_prefix("episodes", select_by_prefix("episodes", arrays))


def _migrate_network_from_1(old_arrays: Arrays, vectors: Arrays, prefix_map: dict[str, str]) -> tuple[Arrays, Arrays]:
    """Return a network's renamed parameters, and the optimiser state of each."""
    weights, optimizer, offset = {}, {"steps": vectors["steps"]}, 0
    for old_prefix, new_prefix in prefix_map.items():
        matching_names = [name for name in old_arrays if name.startswith(old_prefix)]
        for name in sorted(matching_names, key=lambda name: (name.rpartition(".")[0], name.endswith("bias"))):
            array, new_name = old_arrays[name], new_prefix + name.removeprefix(old_prefix)
            weights[new_name] = array
            for moment in ("mean", "square"):
                optimizer[f"{moment}/{new_name}"] = vectors[moment][offset : offset + array.size].reshape(array.shape)
            offset += array.size
    return weights, optimizer


def _make_byte_scale_arrays(module_path: str, channels: int) -> Arrays:
    """The input scaling of format 1, which assumed the range 0 to 255 for every image."""
    moments = {"count": np.array(1.0), "mean": np.zeros(channels), "variance": np.ones(channels)}
    return {f"{module_path}.scale.full_range": np.array(True)} | {
        f"{module_path}.scale.moments.{k}": v for k, v in moments.items()
    }
