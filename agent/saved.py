"""A saved policy, from a run or an exported file. Access is read-only, so the run may still be training."""

import logging
from dataclasses import replace
from pathlib import Path

from ..common.compute.tensors import get_module_arrays, load_weights
from ..common.config import find_changed_settings, require_same_run
from ..common.data.arrays import Arrays, select_by_prefix
from ..common.data.scores import describe_regression
from ..common.errors import InputError
from ..common.store.checkpoints import CheckpointName, read_best_scores, serialise_checkpoint
from ..common.store.named_checkpoints import load_named_checkpoint
from .policy import Policy

log = logging.getLogger(__name__)

LOSS_PREFIX = "losses."


def adapt_loss_weights(policy: Policy, weights: Arrays) -> Arrays:
    """Return `weights` with the auxiliary losses of `policy`. A loss that `weights` lack keeps its initial ones."""
    return {name: array for name, array in weights.items() if not name.startswith(LOSS_PREFIX)} | {
        name: weights[name] if name in weights and weights[name].shape == array.shape else array
        for name, array in get_module_arrays(policy).items()
        if name.startswith(LOSS_PREFIX)
    }


class SavedPolicy:
    def __init__(self, path: str | Path, checkpoint_name: CheckpointName = "latest") -> None:
        self.path, (self.checkpoint, self.run) = Path(path), load_named_checkpoint(path, checkpoint_name)
        checkpoint, run = self.checkpoint, self.run
        # The task and user plug-ins are imported by name, so use config.toml, where the user can inspect the names.
        self.config = run.read_config() if run else checkpoint.config
        if run and find_changed_settings(checkpoint.config, self.config):  # `resume` may have changed them since
            require_same_run((run.load_checkpoint() or checkpoint).config, self.config, run.config_file)
        self.policy = Policy(self.config, checkpoint.spaces)
        load_weights(self.policy, adapt_loss_weights(self.policy, select_by_prefix("policy", checkpoint.arrays)))
        self._is_step_named = checkpoint_name not in ("latest", "best")

    def warn_of_regression(self) -> str | None:
        """Log and return a warning if the latest weights are much worse than the run's best."""
        if self.run is None or self._is_step_named:
            return None
        warning = describe_regression(self.checkpoint.scores, read_best_scores(self.run.checkpoints, self.checkpoint))
        if warning:
            log.warning("%s", warning)
        return warning

    def serialise(self) -> memoryview:
        """Return a checkpoint file that needs no run directory, and names no local path of one."""
        self.get_standalone_policy()
        config = self.config.apply_overrides({"run": {"init_from": None, "init_checkpoint": None}})
        state = self.checkpoint.state | {"config": config.model_dump(mode="json")}
        return serialise_checkpoint(replace(self.checkpoint, state=state))

    def get_standalone_policy(self) -> Policy:
        """Return the policy for use without the task, which requires fully recorded spaces."""
        if self.policy.spaces.guessed:
            command = self.run.format_command("resume") if self.run else "vsmm resume"
            raise InputError(
                f"{self.path} is of format 1, which did not record the task's spaces. Run "
                f"`{command}` once where the task is installed; "
                "a finished run trains no further."
            )
        return self.policy
