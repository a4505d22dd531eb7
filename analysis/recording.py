"""Records what an agent sees, computes and does at every step, as arrays for offline analysis."""

import io
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..agent.agent import Decision
from ..agent.encoders.values import convert_to_space_values
from ..agent.policy import EPISODE_STEP
from ..common.data.actions import ActionConverter
from ..common.data.observations import convert_to_numpy
from ..common.data.spaces import Leaf
from ..common.errors import InputError
from ..common.files import write_output
from ..common.store.checkpoints import CheckpointName
from ..envs.stepping.pool import StepResult
from ..envs.tasks import select_env_function
from ..rollout.driver import Driver, Observer
from .saved import SavedRun

log = logging.getLogger(__name__)

MAX_BYTES = 2**31


def _name_leaves(prefix: str, leaves: Sequence[Leaf], tree: Any) -> dict[str, np.ndarray]:
    arrays = {}
    for leaf in leaves:
        value = tree
        for key in leaf.path:
            value = value[key]
        arrays[".".join([prefix, *map(str, leaf.path)])] = convert_to_numpy(value)
    return arrays


class _StepRecorder(Observer):
    def __init__(self, run: SavedRun, info_keys: Sequence[str], has_observations: bool) -> None:
        self._policy, self._info_keys, self._has_observations = run.policy, info_keys, has_observations
        self._action_converter, self._byte_count = ActionConverter(run.spaces), 0
        self.parts: dict[str, list[np.ndarray]] = defaultdict(list)
        self.info_values: dict[str, list[np.ndarray | None]] = defaultdict(list)

    def _add_arrays(self, arrays: dict[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            self.parts[name].append(array.copy())
            self._byte_count += array.nbytes
        if self._byte_count > MAX_BYTES:
            raise InputError("The recording exceeds the limit of 2 GiB. Lower --episodes, or pass --no-observations.")

    def _add_info(self, prefix: str, driver: Driver, env_indices: np.ndarray) -> None:
        for key in self._info_keys:
            for value in driver.pool.get_info_values(key, env_indices):
                array = None if value is None else convert_to_numpy(value).copy()
                self.info_values[f"{prefix}.{key}"].append(array)
                self._byte_count += 0 if array is None else array.nbytes

    @torch.inference_mode()
    def on_decision(self, driver: Driver, decision: Decision) -> None:
        env_indices, output, heads, spaces = (
            decision.env_indices,
            decision.output,
            self._policy.heads,
            self._policy.spaces,
        )
        episode_steps = driver.pool.lengths[env_indices]
        values = heads.compute_values(output.core_output._replace(inputs=output.inputs), output.state.get(EPISODE_STEP))
        arrays = {
            "episode_ids": driver.episode_ids[env_indices],
            "episode_steps": episode_steps,
            "values": heads.values.denormalise(values).numpy(),
            "features": output.core_output.features.numpy(),
        }
        actions = self._action_converter.convert_batch(decision.actions, np.asarray)
        arrays |= _name_leaves("actions", spaces.action, actions)
        if self._has_observations:
            components = zip(*map(driver.table.__getitem__, decision.frames.tolist()), strict=True)
            observations = convert_to_space_values(spaces, [torch.from_numpy(np.stack(x)) for x in components])
            arrays |= _name_leaves("observations", spaces.observation, observations)
        self._add_arrays(arrays | self._describe_distribution(driver, decision) | _describe_slots(driver, decision))
        self._add_info("info", driver, env_indices)

    def _describe_distribution(self, driver: Driver, decision: Decision) -> dict[str, np.ndarray]:
        heads, outputs, arrays = self._policy.heads, decision.output.outputs, {}
        if discrete_count := len(heads.discrete_action_sizes):
            masks = driver.pool.get_masks(decision.env_indices)
            mask_tensor = None if masks is None else torch.from_numpy(masks)
            arrays["action_probabilities"] = heads.compute_probabilities(outputs, mask_tensor).numpy()
        if heads.continuous_action_size:
            scale, offset = (
                self._action_converter.scale[discrete_count:],
                self._action_converter.offset[discrete_count:],
            )
            means = arrays["action_means"] = offset + scale * heads.split(outputs).means.T.numpy()
            arrays["action_deviations"] = np.broadcast_to(scale * heads.log_deviations.exp().T.numpy(), means.shape)
        if heads.pushes:
            arrays["push_probabilities"] = driver.agent.get_push_probabilities(decision)
        return arrays

    def on_step(self, driver: Driver, env_indices: np.ndarray, step_result: StepResult) -> None:
        self._add_arrays({name: getattr(step_result, name) for name in ("rewards", "terminated", "truncated")})
        self._add_info("next_info", driver, env_indices)


def _describe_slots(driver: Driver, decision: Decision) -> dict[str, np.ndarray]:
    ages = driver.agent.get_slot_ages(decision.env_indices)
    if not (slot_count := ages.shape[1]):
        return {}
    slot_steps = np.nan_to_num(driver.pool.lengths[decision.env_indices, None] - ages, nan=-1).astype(np.int32)
    if (attention := decision.attention) is None:
        return {"slot_steps": slot_steps}
    attention = np.pad(attention, ((0, 0), (0, 0), (0, slot_count - attention.shape[2])))
    return {"slot_steps": slot_steps, "attention": attention}


def _stack_info_values(name: str, values: list[np.ndarray | None]) -> np.ndarray:
    """A missing number becomes NaN, and a missing text is empty."""
    present_values = [value for value in values if value is not None]
    example = present_values[0] if present_values else np.zeros(())
    is_text = example.dtype.kind == "U"
    if not all(
        value.shape == example.shape and value.dtype.kind in ("U" if is_text else "biuf") for value in present_values
    ):
        raise InputError(f"{name} must be text or numbers of one shape. Name a nested entry as KEY.NAME.")
    filler = np.full(example.shape, "" if is_text else np.nan)
    return np.array([filler if value is None else value for value in values])


def record(
    run_dir: str | Path,
    out: str | Path | None = None,
    episodes: int = 100,
    info_keys: Sequence[str] = (),
    seed: int = 0,
    options: dict[str, Any] | None = None,
    greedy: bool = False,
    checkpoint: CheckpointName = "latest",
    env: Callable | None = None,
    vector_env: Callable | None = None,
    task: str | None = None,
    observations: bool = True,
) -> dict[str, np.ndarray]:
    """Return arrays with one row per step, ordered by episode, and write them to `out`, a .npz file, if it is given.

    The episodes are those of `evaluate` with the same arguments. docs/using.md lists the arrays.
    """
    if out is not None and (Path(out).suffix.lower() != ".npz" or not Path(out).parent.is_dir()):
        raise InputError(f"--out {out} must name a .npz file in an existing directory.")
    run = SavedRun(run_dir, options, checkpoint_name=checkpoint, env=select_env_function(env, vector_env), task=task)
    run.saved.warn_of_regression()
    info_keys = list(dict.fromkeys([info_keys] if isinstance(info_keys, str) else info_keys))
    run.play(episodes, seed, greedy, recorder := _StepRecorder(run, info_keys, observations))
    for key in info_keys:
        if all(value is None for prefix in ("info", "next_info") for value in recorder.info_values[f"{prefix}.{key}"]):
            log.warning("No step's info has the key %r, so it is recorded as NaN.", key)
    order = np.argsort(np.concatenate(recorder.parts["episode_ids"]), kind="stable")
    arrays = {name: np.concatenate(recorder.parts.pop(name))[order] for name in list(recorder.parts)}
    arrays |= {name: _stack_info_values(name, values)[order] for name, values in recorder.info_values.items()}
    if out is not None:
        np.savez(file := io.BytesIO(), allow_pickle=False, **arrays)
        write_output(Path(out), file.getbuffer())
    return arrays
