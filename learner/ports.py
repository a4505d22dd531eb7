"""The training loop's interfaces to the actors and the critic, whether remote or in-process."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from ..common.data.arrays import Arrays
from ..common.data.segment import Segment
from ..common.wire.messages import CriticResponse, RestoreRequest, ScoreRequest, Setup, SnapshotRequest


class StopRequested(Exception):
    """`stop` was set while the learner was waiting."""


class CollectedBatch(NamedTuple):
    version: int  # of the weights that collected it
    step_count: int  # of its valid steps
    merge: Callable[[], tuple[Segment, list[bytes]]]  # returns or awaits `merge_segments`, in a deterministic order


class ActorPort(Protocol):
    def begin_attempt(self, setup: Setup) -> None:
        """Start a run attempt, and discard all requests of the previous one."""

    def request_batch(self, version: int, weights: Arrays) -> None:
        """Request the next batch without blocking."""

    def take_batch(self) -> CollectedBatch:
        """Wait for the requested batch."""
        ...

    def shut_down(self) -> None:
        """Notify the actors that the run is finished, and wait until they have closed their environments."""

    def get_metrics(self) -> dict[str, Any]: ...


class CriticPort(Protocol):
    def send_request(self, request: RestoreRequest | ScoreRequest | SnapshotRequest) -> None:
        """Send a request, without waiting for the response."""

    def receive_response(self) -> CriticResponse:
        """Wait for the response to the last request. Its status is never "away"."""
        ...
