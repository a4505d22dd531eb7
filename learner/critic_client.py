"""The learner's requests to the critic."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..common.config import Config
from ..common.config.methods import needs_frames
from ..common.config.plugin_spec import PluginSpec
from ..common.data.arrays import Arrays, add_prefix, deserialise_arrays, select_by_prefix, serialise_arrays
from ..common.data.cells import Cells, CellTable
from ..common.data.frames import DIGEST_BYTES, EMPTY
from ..common.data.segment import Segment
from ..common.data.thumbnails import compute_descriptors
from ..common.errors import RunError
from ..common.metrics import nest_metrics
from ..common.wire.messages import CriticResponse, RestoreRequest, ScoreRequest, Setup, SnapshotRequest
from .frame_clusters import are_mostly_unique
from .ports import CriticPort
from .transitions import Transitions


class Rollback(Exception):
    """The critic's state does not match the learner's, so both must roll back to the checkpoint."""


class CriticScores(NamedTuple):
    novelty: np.ndarray | None  # NaN for a frame that was not sampled
    cells: Cells | None
    metrics: dict[str, Any]


class CriticClient:
    """With `novelty.source='none'` it sends no requests and needs no critic, and assigns cells itself."""

    def __init__(self, port: CriticPort | None, config: Config) -> None:
        self._port = None if config.novelty.source == "none" else port
        self._needs_frames = needs_frames(config.novelty.source)
        # A plug-in source is guaranteed to receive every frame.
        self._max_scored_frames = (
            None if PluginSpec(config.novelty.source).is_user_defined else config.method.max_scored_frames
        )
        self._scores_transitions = config.novelty.source == "surprise"
        self._request_numbers = itertools.count()
        self._learning_rate, self._max_cells = config.novelty.learning_rate, config.novelty.max_cells

    def restore(self, setup: Setup, batch: int, state: Arrays) -> None:
        self._attempt, self._discrete_action_count = setup.attempt, len(setup.spaces.discrete_action_sizes)
        self._has_images = any(component.kind == "image" for component in setup.spaces.components)
        if self._port is None:
            self._cell_table = CellTable(self._max_cells, select_by_prefix("cells", state))
        else:
            self._port.send_request(
                RestoreRequest(next(self._request_numbers), setup, batch, serialise_arrays(state) if state else None)
            )
            _require_success(self._port.receive_response())

    def request_novelty(self, batch_number: int, batch: Segment, digests: Sequence[bytes], has_bonus: bool) -> None:
        """`has_bonus` is whether the first-visit bonus applies, which needs cells if images rarely repeat."""
        needs_cells = has_bonus and self._max_cells and self._has_images and are_mostly_unique(batch.visits)
        self._batch_number, self._descriptors = batch_number, compute_descriptors(batch.frames) if needs_cells else None
        self._transitions = (
            Transitions(batch, digests, self._discrete_action_count) if self._scores_transitions else None
        )
        keys, visits = (
            (self._transitions.keys, self._transitions.visits) if self._transitions else (digests, batch.visits)
        )
        frames, self._key_count = batch.frames if self._needs_frames else None, len(keys)
        self._scored_indices = np.arange(len(keys))
        if frames and self._max_scored_frames and len(keys) > self._max_scored_frames:
            visited_indices = np.random.default_rng(batch_number).permutation(np.flatnonzero(visits))
            self._scored_indices = np.sort(visited_indices[: self._max_scored_frames])
            frames = frames.select(self._scored_indices)
        if self._port:
            digest_rows = np.frombuffer(b"".join(keys), np.uint8).reshape(-1, DIGEST_BYTES)[self._scored_indices]
            self._port.send_request(
                ScoreRequest(
                    next(self._request_numbers),
                    self._attempt,
                    batch_number,
                    digest_rows,
                    frames,
                    visits[self._scored_indices],
                    self._descriptors,
                )
            )

    def receive_scores(self) -> CriticScores:
        response = _require_success(self._port.receive_response()) if self._port else None
        novelty, metrics = (self._read_novelty(response), response.metrics or {}) if response else (None, {})
        if (descriptors := self._descriptors) is None:
            return CriticScores(novelty, None, nest_metrics(metrics))
        if response is None:
            cells = self._cell_table.assign_cells(self._batch_number, descriptors)
        elif response.cells is not None and response.cells.shape == (2, len(descriptors)):
            cells = Cells(*response.cells)
        else:
            raise RunError(f"The critic returned no cells for {len(descriptors)} descriptors.")
        is_matched = cells.ids != EMPTY
        cell_metrics = {"distinct_cells": len(np.unique(cells.ids[is_matched])), "cell_share": float(is_matched.mean())}
        return CriticScores(novelty, cells, nest_metrics(metrics | cell_metrics))

    def _read_novelty(self, response: CriticResponse) -> np.ndarray:
        novelty = np.full(self._key_count, np.nan)
        actual_shape, expected_shape = getattr(response.payload, "shape", None), self._scored_indices.shape
        if response.payload is None or actual_shape != expected_shape:
            raise RunError(f"The critic returned novelty of shape {actual_shape}; expected {expected_shape}.")
        if nonfinite_count := np.count_nonzero(~np.isfinite(response.payload)):
            raise RunError(
                f"The critic returned {nonfinite_count} non-finite novelty values. "
                f"Reduce novelty.learning_rate (now {self._learning_rate})."
            )
        novelty[self._scored_indices] = response.payload
        return self._transitions.compute_surprise(novelty) if self._transitions else novelty

    def snapshot(self, batch: int) -> Arrays:
        if self._port is None:
            return add_prefix("cells", self._cell_table.snapshot())
        self._port.send_request(SnapshotRequest(next(self._request_numbers), self._attempt, batch))
        state = _require_success(self._port.receive_response()).payload
        arrays = {} if state is None else deserialise_arrays(state)
        if not arrays or not all(np.isfinite(array).all() for array in arrays.values()):
            raise RunError("The critic's state is not finite, and was not saved. Reduce novelty.learning_rate.")
        return arrays


def _require_success(response: CriticResponse) -> CriticResponse:
    if response.status == "out of step":
        raise Rollback(response.reason)
    if response.status != "done":
        raise RunError(f"The critic cannot serve this run: {response.reason}")
    return response
