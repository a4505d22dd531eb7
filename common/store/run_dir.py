"""Reading a run directory. run_writer.py writes one."""

import json
import shlex
from pathlib import Path
from typing import Any

from ..config import Config, validate_config
from ..config.parsing import read_toml
from ..errors import InputError
from . import metrics_file
from .checkpoints import Checkpoint, load_latest_checkpoint
from .formats import migrate_config, require_format

CONFIG, IDENTITY, SUMMARY, STATUS = "config.toml", "run.json", "summary.json", "status.json"
METRICS, CHECKPOINTS, TENSORBOARD = "metrics.jsonl", "checkpoints", "tensorboard"


class RunDir:
    def __init__(self, path: str | Path) -> None:
        self._path = Path(path)

    @property
    def path(self) -> Path:
        return self._path

    @property
    def config_file(self) -> Path:
        return self.path / CONFIG

    @property
    def metrics_file(self) -> Path:
        return self.path / METRICS

    @property
    def checkpoints(self) -> Path:
        return self.path / CHECKPOINTS

    @property
    def exists(self) -> bool:
        return (self.path / IDENTITY).is_file()

    def format_command(self, name: str) -> str:
        """`vsmm NAME RUN`, quoted for a shell."""
        return f"vsmm {name} {quote_path(self.path)}"

    @staticmethod
    def open(path: str | Path) -> "RunDir":
        run = RunDir(path)
        try:
            require_format(run._read_identity()["format"], run.path)
        except PermissionError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except OSError:
            raise InputError(f"{path} is not a run directory: it has no run.json. Check the path.") from None
        return run

    def _read_identity(self) -> dict[str, Any]:
        try:
            identity = json.loads((self.path / IDENTITY).read_bytes())
            return {key: identity[key] for key in ("format", "id", "starts")}
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{self.path / IDENTITY} is damaged. Restore it from a backup.") from None

    @property
    def id(self) -> str:
        """Distinguishes this run from another one created at the same path."""
        return self._read_identity()["id"]

    @property
    def starts(self) -> int:
        return self._read_identity()["starts"]

    def read_config(self) -> Config:
        return validate_config(migrate_config(read_toml(self.config_file), self._read_identity()["format"]))

    def load_checkpoint(self) -> Checkpoint | None:
        """The newest valid checkpoint. None only for a run that has not made a step."""
        checkpoint = load_latest_checkpoint(self.checkpoints)
        if checkpoint is None and self.metrics_file.exists() and self.metrics_file.stat().st_size:
            raise InputError(f"{self.checkpoints} holds no checkpoint. Restore one from a backup, or start a new run.")
        return checkpoint

    def read_metrics(self) -> list[dict[str, Any]]:
        return metrics_file.read_metrics(self.metrics_file)

    def read_summary(self) -> dict[str, Any] | None:
        return self._read_json(SUMMARY)

    def read_status(self) -> dict[str, Any] | None:
        return self._read_json(STATUS)

    def _read_json(self, name: str) -> dict[str, Any] | None:
        try:
            return json.loads((self.path / name).read_bytes())
        except (FileNotFoundError, ValueError):  # both files are derived, and are rewritten at the next start
            return None


def quote_path(path: Path) -> str:
    """Quote `path` as one shell argument that cannot be parsed as a flag."""
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
