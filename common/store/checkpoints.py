"""Checkpoints: one safetensors file each, with a format version and a checksum."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from safetensors import SafetensorError
from xxhash import xxh3_128

from ..config import Config, validate_config
from ..data.arrays import Arrays, deserialise_arrays, serialise_arrays
from ..data.scores import ScoredWeights
from ..data.spaces import Spaces
from ..errors import InputError
from ..files import remove_partial_files, write_atomically
from .formats import FORMAT, migrate_checkpoint, require_format

log = logging.getLogger(__name__)

KEPT_CHECKPOINT_COUNT = 3
BEST = "best.safetensors"
# A "step" checkpoint is deleted once there are KEPT_CHECKPOINT_COUNT newer ones.
CheckpointKind = Literal["step", "kept", "best"]
CheckpointName = str | int  # "latest", "best" or a step


@dataclass(frozen=True)
class Checkpoint:
    step: int
    state: dict[str, Any]  # JSON-serialisable
    arrays: Arrays

    @property
    def config(self) -> Config:
        return validate_config(self.state["config"])

    @property
    def spaces(self) -> Spaces:
        return Spaces.parse(self.state["spaces"])

    @property
    def scores(self) -> ScoredWeights:
        return ScoredWeights.parse(self.state["scores"])

    @property
    def stage(self) -> int:
        return len(self.state["counters"].get("ended_stages", ()))

    @property
    def task_start_step(self) -> int:
        """Equal for checkpoints whose scores are comparable."""
        return self.state["counters"].get("task_start_step", -1)


class CorruptCheckpointError(Exception):
    pass


def _compute_checksum(arrays: Arrays) -> bytes:
    checksum = xxh3_128()
    for name, array in sorted(arrays.items()):
        checksum.update(f"{name}{array.dtype}{array.shape}".encode())
        checksum.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return checksum.digest()


def _list_checkpoints_newest_first(directory: Path, kind: CheckpointKind = "step") -> list[Path]:
    return sorted(directory.glob(f"{kind}-{'[0-9]' * 13}.safetensors"), reverse=True)


def _format_file_name(step: int, kind: CheckpointKind) -> str:
    return BEST if kind == "best" else f"{kind}-{step:013d}.safetensors"


def _list_step_files(directory: Path) -> list[tuple[int, Path]]:
    paths = _list_checkpoints_newest_first(directory) + _list_checkpoints_newest_first(directory, "kept")
    return [(int(path.stem[-13:]), path) for path in paths]


def get_latest_step(directory: Path) -> int:
    """Determined from the file names, without reading any file."""
    return next((int(path.stem.removeprefix("step-")) for path in _list_checkpoints_newest_first(directory)), 0)


def quarantine_checkpoints_after(directory: Path, step: int) -> None:
    for file_step, path in _list_step_files(directory):
        if file_step > step:
            path.replace(path.with_suffix(".damaged"))


def serialise_checkpoint(checkpoint: Checkpoint) -> memoryview:
    header = json.dumps({"format": FORMAT, "step": checkpoint.step, "state": checkpoint.state})
    arrays = checkpoint.arrays | {"header": np.frombuffer(header.encode(), np.uint8)}
    arrays["checksum"] = np.frombuffer(_compute_checksum(arrays), np.uint8)
    return serialise_arrays(arrays).data


def save_checkpoint(directory: Path, checkpoint: Checkpoint, kind: CheckpointKind = "step") -> None:
    directory.mkdir(exist_ok=True)
    remove_partial_files(directory)
    write_atomically(directory / _format_file_name(checkpoint.step, kind), serialise_checkpoint(checkpoint))
    for old_path in _list_checkpoints_newest_first(directory)[KEPT_CHECKPOINT_COUNT:]:
        old_path.unlink()


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        arrays = deserialise_arrays(np.fromfile(path, np.uint8))
        if arrays.pop("checksum").tobytes() != _compute_checksum(arrays):
            raise CorruptCheckpointError("its checksum does not match")
    except (SafetensorError, KeyError, ValueError, TypeError) as error:
        raise CorruptCheckpointError(str(error)) from None
    header = json.loads(arrays.pop("header").tobytes())
    require_format(header["format"], path)
    return Checkpoint(header["step"], *migrate_checkpoint(header["state"], arrays, header["format"]))


def load_best_checkpoint(directory: Path) -> Checkpoint:
    try:
        return read_checkpoint(directory / BEST)
    except FileNotFoundError:
        raise InputError(
            f"{directory} holds no best checkpoint, which is chosen by the evaluations during training (eval.every). "
            "Use the latest."
        ) from None
    except (OSError, CorruptCheckpointError) as error:
        raise InputError(f"Cannot read {directory / BEST}: {error}. Use the latest checkpoint.") from None


def load_checkpoint_file(path: Path) -> Checkpoint:
    try:
        return read_checkpoint(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except CorruptCheckpointError as error:
        raise InputError(f"{path} is damaged, or is neither a checkpoint nor from `vsmm export`: {error}.") from None


def load_step_checkpoint(directory: Path, step: int) -> Checkpoint:
    paths, best_scores = dict(_list_step_files(directory)), read_best_scores(directory)
    paths = ({best_scores.step: directory / BEST} if best_scores else {}) | paths
    if step not in paths:
        nearest_steps = sorted(sorted(paths, key=lambda other: abs(other - step))[:8])
        raise InputError(
            f"{directory} holds no checkpoint of step {step}. The nearest are of the steps {nearest_steps}. "
            "A run keeps more with run.checkpoint_every."
        )
    return load_checkpoint_file(paths[step])


def read_best_scores(directory: Path, reference: Checkpoint | None = None) -> ScoredWeights | None:
    """Read from the best checkpoint, which may be newer than the latest valid one.

    None if it is missing or corrupt, or of another stage or task than `reference`.
    """
    try:
        best = read_checkpoint(directory / BEST)
        return best.scores if reference is None or best.task_start_step == reference.task_start_step else None
    except FileNotFoundError:
        return None
    except (OSError, CorruptCheckpointError) as error:
        log.warning("Cannot read %s: %s.", directory / BEST, error)
        return None


def load_latest_checkpoint(directory: Path) -> Checkpoint | None:
    """The newest valid checkpoint, or None if there is no checkpoint at all."""
    corrupt_paths = []
    for path in _list_checkpoints_newest_first(directory):
        try:
            checkpoint = read_checkpoint(path)
        except FileNotFoundError:  # a running learner deleted it after the listing
            continue
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except CorruptCheckpointError as error:
            log.warning("The checkpoint %s is damaged: %s.", path, error)
            corrupt_paths.append(path)
            continue
        if corrupt_paths:
            log.warning("Using the checkpoint before it, %s.", path)
        return checkpoint
    if corrupt_paths:
        raise InputError(f"Every checkpoint in {directory} is damaged. Restore one from a backup, or start a new run.")
    return None
