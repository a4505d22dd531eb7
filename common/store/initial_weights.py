"""Loading a new run's initial weights from `run.init_from`."""

from ..config import Config, RunSection
from ..errors import InputError
from .checkpoints import Checkpoint
from .named_checkpoints import load_named_checkpoint


def load_initial_checkpoint(run: RunSection) -> Checkpoint | None:
    name = "latest" if run.init_checkpoint is None else run.init_checkpoint
    return load_named_checkpoint(run.init_from, name)[0] if run.init_from else None


def require_same_agent(config: Config, checkpoint: Checkpoint) -> None:
    checkpoint_settings = checkpoint.config.agent.model_dump()
    for key, value in config.agent.model_dump().items():
        if value != checkpoint_settings[key]:
            raise InputError(
                f"agent.{key} = {value!r}, but the weights of {config.run.init_from} are made for "
                f"{checkpoint_settings[key]!r}. Leave it out: --init-from takes the agent's settings from that run."
            )
