"""The critic's core: handles the learner's requests, without network I/O."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import numpy as np
from safetensors import SafetensorError

from ..common.config import Config
from ..common.config.methods import needs_frames
from ..common.data.arrays import add_prefix, deserialise_arrays, select_by_prefix, serialise_arrays
from ..common.data.cells import CellTable
from ..common.data.frames import DIGEST_BYTES
from ..common.data.spaces import ObservationComponent
from ..common.data.thumbnails import DESCRIPTOR_SIZE
from ..common.errors import InputError
from ..common.wire.codec import InvalidMessageError
from ..common.wire.messages import CriticResponse, RestoreRequest, ScoreRequest, Setup, SnapshotRequest
from .counts import BatchMismatchError, CountStore, StoreUnavailableError
from .sources import Source, make_source

Request = RestoreRequest | ScoreRequest | SnapshotRequest
RESERVATION_SECONDS = 30  # after a run's last request, during which other runs are rejected


class Critic:
    def __init__(self, make_store: Callable[[str, int], CountStore] | None = None, device: str = "cpu") -> None:
        """`make_store` takes the run ID and the maximum key count. If it is None, counts are stored in memory."""
        self._make_store = make_store and lru_cache(maxsize=1)(make_store)  # a run keeps its store through rollbacks
        self._device = device
        self._source: Source | None = None
        self._setup: Setup | None = None
        self._last_score_response: CriticResponse | None = None
        self._needs_frames, self._last_request_time = False, 0.0
        self.batch = 0

    @property
    def metrics(self) -> dict[str, float]:
        return (self._last_score_response and self._last_score_response.metrics) or {}

    def answer(self, request: Request) -> CriticResponse:
        try:
            response = self._restore(request) if isinstance(request, RestoreRequest) else self._handle_request(request)
        except BatchMismatchError as error:
            return CriticResponse(request.request, "out of step", str(error))
        except StoreUnavailableError as error:
            return CriticResponse(request.request, "away", str(error))
        except InputError as error:
            return CriticResponse(request.request, "failed", str(error))
        self._last_request_time = time.monotonic()
        return response

    def learn(self) -> None:
        if self._source:
            self._source.learn()

    def _restore(self, request: RestoreRequest) -> CriticResponse:
        if request.batch and request.state is None:
            raise InvalidMessageError(f"it has no state for batch {request.batch}")
        run_id = request.setup.attempt.run
        if self._setup and self._setup.attempt.run != run_id:
            if time.monotonic() - self._last_request_time < RESERVATION_SECONDS:
                raise StoreUnavailableError("it is serving another run; start one critic for each run")
            self.close()
        try:
            config = Config.model_validate_json(request.setup.config)
            store = self._make_store(run_id, config.novelty.max_counts) if self._make_store else None
            source = make_source(config, request.setup.spaces, store, self._device)
            state = None if request.state is None else deserialise_arrays(request.state)
            source.restore(request.batch, state)
            self._cell_table = CellTable(config.novelty.max_cells, select_by_prefix("cells", state or {}))
        except (ValueError, TypeError, KeyError, RuntimeError, SafetensorError) as error:
            raise InvalidMessageError(f"its configuration or state cannot be used: {error!r:.300}") from None
        self._source, self._setup, self.batch, self._last_score_response = source, request.setup, request.batch, None
        self._needs_frames = needs_frames(config.novelty.source)
        return CriticResponse(request.request, "done")

    def _handle_request(self, request: ScoreRequest | SnapshotRequest) -> CriticResponse:
        if self._source is None or self._setup is None or self._setup.attempt != request.attempt:
            raise BatchMismatchError("the critic has been restarted")
        if isinstance(request, SnapshotRequest) and request.batch == self.batch:
            state = self._source.snapshot(self.batch) | add_prefix("cells", self._cell_table.snapshot())
            return CriticResponse(request.request, "done", payload=serialise_arrays(state))
        if isinstance(request, ScoreRequest) and request.batch == self.batch and self._last_score_response:
            return replace(self._last_score_response, request=request.request)
        if isinstance(request, SnapshotRequest) or request.batch != self.batch + 1:
            raise BatchMismatchError(f"the critic is at batch {self.batch}")
        _validate_score_request(request, self._setup.spaces.components if self._needs_frames else None)
        digests = list(map(bytes, request.digests))
        novelty, metrics = self._source.score(request.batch, digests, request.frames, request.visits)
        descriptors, self.batch = request.descriptors, request.batch
        cells = None if descriptors is None else np.stack(self._cell_table.assign_cells(self.batch, descriptors))
        self._last_score_response = CriticResponse(request.request, "done", "", novelty, metrics, cells)
        return self._last_score_response

    def close(self) -> None:
        if self._source:
            self._source.close()
        self._source = self._setup = None


def _validate_score_request(request: ScoreRequest, components: tuple[ObservationComponent, ...] | None) -> None:
    frame_count, visits, frames = request.visits.size, request.visits, request.frames
    if components and frames is not None:
        try:
            frames.validate_components(components)
        except ValueError as error:
            raise InvalidMessageError(str(error)) from None
    if not (
        (visits.dtype, visits.shape) == (np.int64, (frame_count,))
        and ((visits >= 0) & (visits < 2**31)).all()
        and visits.any()
        and (request.digests.dtype, request.digests.shape) == (np.uint8, (frame_count, DIGEST_BYTES))
        and (components is None or (frames is not None and len(frames) == frame_count))
    ):
        raise InvalidMessageError("its digests, frames and visits do not fit together")
    if (descriptors := request.descriptors) is not None and not (
        (descriptors.dtype, descriptors.shape[1:]) == (np.float32, (DESCRIPTOR_SIZE,))
        and len(descriptors)
        and np.isfinite(descriptors).all()
    ):
        raise InvalidMessageError(f"its descriptors are not finite float32[frames, {DESCRIPTOR_SIZE}]")
