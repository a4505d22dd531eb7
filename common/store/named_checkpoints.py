"""Loading a checkpoint as a user names it: a run with "latest", "best" or a step, or an exported file."""

from numbers import Integral
from pathlib import Path
from typing import Any

from ..config.parsing import parse_value
from ..errors import InputError
from . import checkpoints
from .checkpoints import Checkpoint, CheckpointName
from .run_dir import RunDir


def _parse_step(name: Any) -> int:
    value = parse_value(name.replace(",", "")) if isinstance(name, str) else name
    if isinstance(value, bool) or not (
        isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    ):
        raise InputError(f"Unknown checkpoint {name!r}. Give latest, best or a step.")
    return int(value)


def load_named_checkpoint(path: str | Path, name: CheckpointName = "latest") -> tuple[Checkpoint, RunDir | None]:
    """Also returns the run, or None if `path` is a file."""
    if Path(path).suffix.lower() == ".safetensors" and not Path(path).is_dir():
        checkpoint = checkpoints.load_checkpoint_file(Path(path))
        if name not in ("latest", checkpoint.step, str(checkpoint.step)):
            raise InputError(f"{path} holds one checkpoint, of step {checkpoint.step}. Omit --checkpoint.")
        return checkpoint, None
    run = RunDir.open(path)
    if name == "best":
        return checkpoints.load_best_checkpoint(run.checkpoints), run
    if name != "latest":
        return checkpoints.load_step_checkpoint(run.checkpoints, _parse_step(name)), run
    if checkpoint := run.load_checkpoint():
        return checkpoint, run
    raise InputError(f"{path} has no checkpoint yet. Wait for the run to start, or `{run.format_command('resume')}`.")
