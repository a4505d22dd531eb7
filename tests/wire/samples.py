"""Builders of valid and corrupted messages."""

import struct
from contextlib import closing
from dataclasses import replace

import msgpack
import numpy as np
import zstandard

from vsmm.actor.collector import Collector
from vsmm.common.wire import codec


def collect_segment(request):
    with closing(Collector(request.setup)) as collector:
        return collector.collect(request)


def frame_message(header, blobs=b"", protocol=codec.PROTOCOL):
    packed = msgpack.packb(header)
    return struct.pack("!4sHI", b"vsmm", protocol, len(packed)) + packed + blobs


def make_array_message(dtype, shape, blob, compressed=False):
    """Return a CriticResponse whose payload header declares `dtype`, `shape` and `compressed`."""
    array = msgpack.ExtType(codec.ARRAY, msgpack.packb([dtype, shape, compressed, len(blob)]))
    return frame_message(["CriticResponse", {"request": 0, "status": "done", "payload": array}], blob)


def make_compression_bomb(size=2**30):
    """Return `size` zero bytes, compressed to a few kilobytes."""
    compressor = zstandard.ZstdCompressor(level=1).compressobj(size)
    return b"".join([*(compressor.compress(bytes(2**20)) for _ in range(size // 2**20)), compressor.flush()])


def replace_first_element(segment, name, value):
    """Return a copy of `segment` with the first element of array `name` set to `value`."""
    array = getattr(segment, name).copy()
    array.flat[0] = value
    return replace(segment, **{name: array})


# Pairs of the learner's expected error message and a function that corrupts a segment.
CORRUPTIONS = [
    ("index is out of range", lambda segment: replace_first_element(segment, "observations", len(segment.frames))),
    (
        "index is out of range",
        lambda segment: replace(
            segment, state=segment.state | {"slot_frame_indices": segment.state["slot_frame_indices"] - 1}
        ),
    ),
    ("action is out of range", lambda segment: replace_first_element(segment, "actions", 2)),
    ("not finite", lambda segment: replace_first_element(segment, "rewards", np.nan)),
    ("not finite", lambda segment: replace_first_element(segment, "log_probs", -np.inf)),
    (
        "other entries",
        lambda segment: replace(segment, state={"slot_frame_indices": segment.state["slot_frame_indices"]}),
    ),
    ("do not fit the method", lambda segment: replace_first_element(segment, "writes", 2)),
    ("not allowed by its mask", lambda segment: replace(segment, masks=~segment.masks)),
    (
        "does not follow",
        lambda segment: replace_first_element(segment, "next_observations", segment.observations.flat[0]),
    ),
    ("rewards is float64", lambda segment: replace(segment, rewards=segment.rewards.astype(float))),
    (
        "frames is uint8",
        lambda segment: replace(segment, frames=replace(segment.frames, tables=[segment.frames.tables[0][:, 1:]])),
    ),
    ("invalid step is not a whole episode", lambda segment: replace_first_element(segment, "valid", False)),
    ("frozen module", lambda segment: replace(segment, frozen_outputs=[np.full((1, 20), 255, np.uint8)])),
    ("returns is", lambda segment: replace(segment, episodes=segment.episodes[1:])),
]
