"""Assigns the shards of a batch to actors. It does no network I/O and reads no clock."""

import itertools
import logging
import statistics
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..common.config import Config
from ..common.data.segment import Segment
from ..common.seeds import make_training_seeds
from ..common.wire.messages import Heartbeat, RunAttempt, Sender

log = logging.getLogger(__name__)

MAX_ACTORS = 4096
EXPIRY_SECONDS = 120
BACKOFF_SECONDS = 30  # during which a slow actor is assigned a shard only if no other actor is available
AWAIT_SECONDS = 60  # maximum delay of the first batch for local actors, after the first actor is ready
SLOW_FACTOR, SLOW_SECONDS = 4, 0.5  # a request is overdue beyond both this multiple of the median and this duration


@dataclass(eq=False)
class BatchShard:
    """A subset of one batch's environments, which one actor steps together."""

    envs: int
    segments: int  # ceil(envs / batch.envs)
    result: Segment | None = None


@dataclass(eq=False)
class PendingRequest:
    """A rollout request that awaits its response."""

    number: int
    shard: BatchShard
    version: int
    sent_at: float
    creates_envs: bool  # which makes it slower than other requests
    overdue: bool = False


@dataclass(eq=False)
class Peer:
    sender: Sender
    last_contact_time: float
    lost: bool = False
    has_left: bool = False  # sent `Disconnect`; implies `lost`
    ready: bool = False
    version: int | None = None  # of its weights, in this attempt
    pending_request: PendingRequest | None = None
    seeds: list[int] = field(default_factory=list)
    backoff_until: float = 0.0
    has_shard: bool = False  # of the current batch
    segments: int = 0
    join_time: float = 0.0


class Dispatcher:
    """Serves one attempt of a run.

    A batch's environments are partitioned evenly among the ready actors in name order, so the same actors get the
    same shards each time. When an actor times out or is slow, its shard is also requested from another actor, and the
    first response is used.
    """

    def __init__(self, config: Config, attempt: RunAttempt, local_actor_count: int = 0) -> None:
        """Delay the first batch until `local_actor_count` actors are ready, for at most `AWAIT_SECONDS` after the
        first is. If that count is nonzero, no request is overdue before `run.patience_seconds`.
        """
        self._config, self._attempt, self._local_actor_count = config, attempt, local_actor_count
        self._awaited_actor_count, self._startup_time = local_actor_count, None
        self._timeout = config.run.patience_seconds
        self.peers: dict[str, Peer] = {}
        self._shards: list[BatchShard] | None = None  # None without an open batch, and empty until it is partitioned
        self._version = self._created_env_count = self._live_count = 0
        self._request_numbers = itertools.count(1)
        self._durations: deque[float] = deque(maxlen=64)  # seconds per environment, of recent requests
        self.dropped_segment_count = 0

    def start_attempt(self, attempt: RunAttempt) -> "Dispatcher":
        """Return the dispatcher for `attempt`: the same peers, without their requests, weight versions or seeds."""
        successor = Dispatcher(self._config, attempt, self._local_actor_count)
        successor.peers = {
            actor_id: Peer(peer.sender, peer.last_contact_time, peer.lost, peer.has_left, join_time=peer.join_time)
            for actor_id, peer in self.peers.items()
        }
        successor.dropped_segment_count = self.dropped_segment_count
        return successor

    def open_batch(self, version: int) -> None:
        self._shards, self._version = [], version

    def collect_segments(self) -> list[Segment] | None:
        """Close the batch and return its segments, or return None if a shard has no result yet."""
        if not self._shards or any(shard.result is None for shard in self._shards):
            return None
        segments, self._shards = [shard.result for shard in self._shards if shard.result], None
        return segments

    def record_contact(self, sender: Sender, now: float) -> Peer:
        peer = self.peers.get(sender.id)
        if peer is None:
            if len(self.peers) >= MAX_ACTORS:
                raise ValueError(f"a learner takes at most {MAX_ACTORS} actors")
            peer = self.peers[sender.id] = Peer(sender, now, join_time=now)
            log.log(logging.DEBUG if self._awaited_actor_count else logging.INFO, "Actor %s has joined.", sender.name)
        elif peer.lost:
            log.info("Actor %s is back.", sender.name)
        peer.sender, peer.last_contact_time, peer.lost, peer.has_left = sender, now, False, False
        return peer

    def record_heartbeat(self, heartbeat: Heartbeat, now: float) -> Peer:
        peer, is_current = self.record_contact(heartbeat.sender, now), heartbeat.attempt == self._attempt
        if (pending_request := peer.pending_request) and not heartbeat.busy:
            # An idle heartbeat may race with a request in transit. One with the request's number means that the
            # response was lost; one that arrives after the timeout means that the request was lost.
            if (
                is_current and heartbeat.request_number == pending_request.number
            ) or now - pending_request.sent_at > self._timeout:
                peer.pending_request = None
            else:
                return peer
        peer.ready, peer.version = not heartbeat.busy, heartbeat.version if is_current else None
        return peer

    def find_pending_request(self, peer: Peer, attempt: RunAttempt, request_number: int) -> PendingRequest | None:
        return (
            peer.pending_request
            if attempt == self._attempt and peer.pending_request and peer.pending_request.number == request_number
            else None
        )

    def record_response(self, peer: Peer, pending_request: PendingRequest, segment: Segment, now: float) -> None:
        shard = pending_request.shard
        peer.pending_request, peer.ready, peer.version = None, True, pending_request.version
        if not (pending_request.creates_envs or pending_request.overdue):
            self._durations.append((now - pending_request.sent_at) / shard.envs)
        if shard.result is None and shard in (self._shards or ()):
            shard.result = segment
            peer.segments += shard.segments
        else:
            self.dropped_segment_count += shard.segments

    def start_backoff(self, peer: Peer, now: float) -> None:
        """After a rejected response, give other actors priority over `peer` for `BACKOFF_SECONDS`."""
        peer.pending_request, peer.backoff_until = None, now + BACKOFF_SECONDS

    def mark_lost(self, peer: Peer, reason: str, level: int = logging.WARNING) -> None:
        if not peer.lost:
            log.log(level, "Actor %s %s", peer.sender.name, reason)
        peer.lost, peer.ready = True, False

    def create_requests(self, now: float) -> list[tuple[Peer, PendingRequest]]:
        """Return the requests to send at time `now`."""
        self._check_timeouts(now)
        if self._shards is None:
            return []
        ready_peers = [peer for peer in self.peers.values() if peer.ready and not peer.pending_request]
        ready_peers.sort(key=lambda peer: (peer.backoff_until > now, peer.sender.name, peer.sender.id))
        if not self._shards:
            if not ready_peers or self._is_awaiting_actors(len(ready_peers), now):
                return []
            self._partition_batch(sum(peer.backoff_until <= now for peer in ready_peers) or len(ready_peers))
        assigned_shards = {
            peer.pending_request.shard
            for peer in self.peers.values()
            if peer.pending_request and not (peer.lost or peer.pending_request.overdue)
        }
        unassigned_shards = [shard for shard in self._shards if shard.result is None and shard not in assigned_shards]
        return [
            (peer, self._assign_shard(peer, shard, now))
            for peer, shard in zip(ready_peers, unassigned_shards, strict=False)
        ]

    def _is_awaiting_actors(self, ready_count: int, now: float) -> bool:
        if self._startup_time is None:
            self._startup_time = now
        return ready_count < self._awaited_actor_count and now - self._startup_time < AWAIT_SECONDS

    def _partition_batch(self, actor_count: int) -> None:
        batch = self._config.batch
        env_counts = [
            len(range(shard_index, batch.env_count, actor_count))
            for shard_index in range(min(actor_count, batch.env_count))
        ]
        self._shards = [BatchShard(env_count, -(-env_count // batch.envs)) for env_count in env_counts]
        self._awaited_actor_count = 0
        for peer in self.peers.values():
            peer.has_shard = False

    def _assign_shard(self, peer: Peer, shard: BatchShard, now: float) -> PendingRequest:
        if self._config.task.vector and len(peer.seeds) != shard.envs:
            peer.seeds = []  # a `VectorEnv` cannot add or pause rows, so new seeds make the actor replace it
        new_env_count = max(0, shard.envs - len(peer.seeds))
        peer.seeds += make_training_seeds(
            self._config.run.seed, self._attempt.restart_count, self._created_env_count, new_env_count
        )
        self._created_env_count += new_env_count
        peer.pending_request = PendingRequest(
            next(self._request_numbers), shard, self._version, now, creates_envs=new_env_count > 0
        )
        peer.ready, peer.has_shard = False, True
        return peer.pending_request

    def get_seeds(self, peer: Peer, pending_request: PendingRequest) -> np.ndarray:
        """Return the seeds of the environments that the request steps; the actor's other environments stay idle."""
        return np.array(peer.seeds[: pending_request.shard.envs], np.int64)

    def _check_timeouts(self, now: float) -> None:
        # The lower median, so that with two actors the faster one is the reference.
        median_seconds = statistics.median_low(self._durations) if self._durations else None
        has_ready_peer = any(peer.ready for peer in self.peers.values())
        for actor_id, peer in list(self.peers.items()):
            silent_seconds, pending_request = now - peer.last_contact_time, peer.pending_request
            if silent_seconds > self._timeout:
                self.mark_lost(peer, f"has been silent for {self._timeout:g} s. Its work is reassigned.")
                if silent_seconds > self._timeout + EXPIRY_SECONDS:
                    del self.peers[actor_id]
            elif pending_request and not (pending_request.overdue or peer.lost) and has_ready_peer:
                min_seconds = self._timeout if pending_request.creates_envs or self._local_actor_count else SLOW_SECONDS
                timeout = (
                    max(min_seconds, SLOW_FACTOR * pending_request.shard.envs * median_seconds)
                    if median_seconds
                    else 4 * self._timeout
                )
                if now - pending_request.sent_at > timeout:
                    pending_request.overdue, peer.backoff_until = True, now + BACKOFF_SECONDS
                    log.warning("Actor %s is slow. Its work is reassigned for %d s.", peer.sender.name, BACKOFF_SECONDS)
        self._live_count = sum(not peer.lost for peer in self.peers.values())

    def get_idle_reason(self, peer: Peer, now: float) -> str:
        if peer.has_shard or peer.lost:
            return ""
        if peer.backoff_until > now:
            return "its last segments were late or rejected. It will be retried."
        batch, live_count = self._config.batch, self._live_count
        if live_count <= batch.env_count:
            return ""
        segment_count = -(-live_count // batch.envs)
        return (
            f"a batch has {batch.env_count} environments for {live_count} actors; "
            f"batch.segments = {segment_count} would use all."
        )

    def describe_wait(self) -> str:
        live_peers = [peer for peer in self.peers.values() if not peer.lost]
        if len(live_peers) < max(self._awaited_actor_count, 1):
            return "an actor to connect"
        return "segments from " + ", ".join(peer.sender.name for peer in live_peers if not peer.ready)[:200]

    def list_actor_statuses(self, now: float) -> list[dict[str, Any]]:
        """An actor that has been silent since another of its name joined was restarted, and is left out."""
        join_times = {peer.sender.name: peer.join_time for peer in self.peers.values()}  # of the latest to join

        def get_state(peer: Peer) -> str:
            if peer.lost:
                return "left" if peer.has_left else "lost"
            return "slow" if peer.backoff_until > now else "working" if peer.has_shard else "idle"

        return [
            {
                "name": peer.sender.name,
                "state": get_state(peer),
                "reason": self.get_idle_reason(peer, now),
                "segments": peer.segments,
                "resident_bytes": peer.sender.resident_bytes,
            }
            for peer in sorted(self.peers.values(), key=lambda peer: peer.sender.name)
            if peer.last_contact_time >= join_times[peer.sender.name]
        ]
