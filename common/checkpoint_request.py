"""A flag that requests a checkpoint after the current update. It is process-wide because SIGUSR1 sets it."""

from dataclasses import dataclass


@dataclass
class CheckpointRequest:
    is_pending: bool = False  # not a threading.Event, whose lock a signal handler must not acquire

    def take(self) -> bool:
        """Clear the flag and return its previous value."""
        if not self.is_pending:
            return False
        self.is_pending = False
        return True


CHECKPOINT_REQUEST = CheckpointRequest()
