"""Every message between the services. None depends on an earlier one, so any process may exit or join at any time."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from ..data.frames import Frames
from ..data.segment import Segment
from ..data.spaces import Spaces

Name = Annotated[str, Field(pattern=r"^[\w.:@-]{1,96}$")]
Text = Annotated[str, Field(max_length=20_000)]
Number = Annotated[int, Field(ge=0, lt=2**62)]


@dataclass(frozen=True)
class RunAttempt:
    """One start of one run. Batch numbers and weight versions are valid only within it."""

    run: Name
    restart_count: Number


@dataclass(frozen=True)
class Setup:
    attempt: RunAttempt
    config: str  # as JSON
    spaces: Spaces


# From an actor to the learner.


@dataclass(frozen=True)
class Sender:
    id: Name  # new for each process
    name: Name  # for display
    resident_bytes: Number


@dataclass(frozen=True)
class Heartbeat:
    """Signals readiness unless `busy`. Sent periodically, so that a restarted learner also receives it."""

    sender: Sender
    busy: bool
    attempt: RunAttempt | None  # of its last rollout request, as are the next two fields
    request_number: Number
    version: Number  # of its weights


@dataclass(frozen=True)
class RolloutResponse:
    """The concatenated segments of one rollout request. It also signals readiness."""

    sender: Sender
    attempt: RunAttempt
    request_number: Number
    version: Number
    segment: Segment


@dataclass(frozen=True)
class Failure:
    sender: Sender
    error: Text


@dataclass(frozen=True)
class Disconnect:
    sender: Sender


# From the learner to an actor.


@dataclass(frozen=True)
class RolloutRequest:
    setup: Setup
    number: Number
    version: Number  # how many updates the weights have had
    seeds: np.ndarray  # one per environment; an actor reuses its existing environments with these seeds
    weights: np.ndarray | None  # a safetensors file, unless the actor has this version


@dataclass(frozen=True)
class Wait:
    reason: Text


@dataclass(frozen=True)
class Shutdown:
    """To actors and to the critic."""

    finished: bool  # if not, the learner is stopping and may restart


# From the learner to the critic.


@dataclass(frozen=True)
class RestoreRequest:
    request: Number
    setup: Setup
    batch: Number  # how many batches `state` includes
    state: np.ndarray | None  # a safetensors file; None in a new run


@dataclass(frozen=True)
class ScoreRequest:
    request: Number
    attempt: RunAttempt
    batch: Number  # counted from 1
    digests: np.ndarray  # uint8 [frames, 16]
    frames: Frames | None  # None if the novelty source needs only `digests`
    visits: np.ndarray
    descriptors: np.ndarray | None = None  # float32 [any number of frames, 128], to assign to cells


@dataclass(frozen=True)
class SnapshotRequest:
    request: Number
    attempt: RunAttempt
    batch: Number


@dataclass(frozen=True)
class CriticResponse:
    """From the critic."""

    request: Number
    status: Literal["done", "out of step", "away", "failed"]
    reason: Text = ""
    payload: np.ndarray | None = None  # per-frame novelty for ScoreRequest, the state for SnapshotRequest
    metrics: dict[Name, float] | None = None
    cells: np.ndarray | None = None  # int64 [2, descriptors]: the fields of `Cells`


@dataclass(frozen=True)
class Rejection:
    """From either service, for a message that it could not use."""

    reason: Text


ActorMessage = Heartbeat | RolloutResponse | Failure | Disconnect
Message = (
    ActorMessage
    | RolloutRequest
    | Wait
    | Shutdown
    | RestoreRequest
    | ScoreRequest
    | SnapshotRequest
    | CriticResponse
    | Rejection
)
