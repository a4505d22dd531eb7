"""Seeded property tests: for any bytes, the decoder returns a valid message or raises InvalidMessageError."""

import os
import tracemalloc
from dataclasses import fields, is_dataclass

import msgpack
import numpy as np
import pytest
from support import make_frames, make_small_config
from wire.samples import CORRUPTIONS, collect_segment, frame_message, make_array_message, make_compression_bomb

from vsmm.agent.policy import Policy
from vsmm.common.data.frames import Frames
from vsmm.common.data.segment import merge_segments
from vsmm.common.wire import codec
from vsmm.common.wire import messages as m
from vsmm.common.wire.shared_memory import SharedMemory
from vsmm.envs.probe import probe_task

ENV_COUNT, MAX_BYTES = 4, 2**20
EDGE_CASE_VALUES = [None, True, -1, 2**63, 1.5, float("nan"), "", "a\nb", "x" * 30_000, b"x", [], [[0]], {}, {"id": 1}]


@pytest.fixture(scope="module")
def config():
    return make_small_config()


@pytest.fixture(scope="module")
def layout(config):
    return Policy(config, probe_task(config).spaces).get_segment_layout()


@pytest.fixture(scope="module")
def samples(config):
    attempt, sender, numbers = m.RunAttempt("run", 2), m.Sender("id", "host:1", 5), np.arange(ENV_COUNT)
    setup = m.Setup(attempt, config.model_dump_json(), probe_task(config).spaces)
    request = m.RolloutRequest(setup, 1, 0, numbers, None)
    messages = [
        m.Heartbeat(sender, False, attempt, 1, 2),
        m.RolloutResponse(sender, attempt, 1, 0, collect_segment(request)),
        m.Failure(sender, "β is wrong"),
        m.Disconnect(sender),
        request,
        m.Wait(""),
        m.Shutdown(True),
        m.RestoreRequest(0, setup, 3, np.zeros(2000, np.uint8)),
        m.ScoreRequest(1, attempt, 4, np.ones((ENV_COUNT, 16), np.uint8), None, numbers),
        m.SnapshotRequest(2, attempt, 4),
        m.CriticResponse(1, "done", payload=numbers / 3, metrics={"distinct_hashes": 4.0}),
        m.Rejection("no"),
    ]
    return {type(message).__name__: message for message in messages}


def encode(message):
    return b"".join(codec.encode(message))


def decode(data, *limit):
    return codec.decode([data], *limit)


def is_equal(a, b):
    if type(a) is not type(b):
        return False
    if is_dataclass(a):
        return all(is_equal(getattr(a, field.name), getattr(b, field.name)) for field in fields(a))
    if isinstance(a, list | dict):
        pairs = (
            zip(a.items(), b.items(), strict=False)
            if isinstance(a, dict)
            else zip(enumerate(a), enumerate(b), strict=False)
        )
        return len(a) == len(b) and all(k == other and is_equal(x, y) for (k, x), (other, y) in pairs)
    if isinstance(a, np.ndarray):
        return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    return repr(a) == repr(b)


def is_rejected(data, layout):
    """Return whether `data` is rejected. Assert that an accepted message round-trips and its segment is usable."""
    try:
        message = decode(data, MAX_BYTES)
    except codec.InvalidMessageError as error:
        assert len(str(error)) < 1000
        return True
    assert is_equal(decode(encode(message)), message)
    if isinstance(message, m.RolloutResponse):
        try:
            layout.check(message.segment, ENV_COUNT)
        except ValueError:
            return True
        batch, digests = merge_segments([message.segment])
        assert batch.visits.shape == (len(digests),) and np.isfinite(batch.rewards).all()
    return False


def test_every_message_type_round_trips(samples):
    assert samples.keys() == codec.MESSAGE_TYPES.keys()
    for message in samples.values():
        assert is_equal(decode(encode(message)), message)


@pytest.mark.parametrize("seed", range(3))
def test_any_array_round_trips(seed):
    rng = np.random.default_rng(seed)
    for _ in range(200):
        shape = rng.integers(0, 20, rng.integers(1, 5))
        array = rng.integers(0, rng.choice([1, 2, 256]), shape).astype(rng.choice(sorted(codec.DTYPES)))
        message = m.CriticResponse(0, "done", payload=array.T if rng.random() < 0.5 else array[::2])
        assert is_equal(decode(encode(message)), message)


@pytest.mark.parametrize("seed", range(3))
def test_a_truncated_or_extended_message_is_rejected(samples, seed):
    rng = np.random.default_rng(seed)
    for data in map(encode, samples.values()):
        for corrupted in [data + rng.bytes(3), *(data[:end] for end in rng.integers(0, len(data), 50))]:
            with pytest.raises(codec.InvalidMessageError):
                decode(corrupted)


@pytest.mark.parametrize("seed", range(3))
def test_corrupted_bytes_raise_only_validation_errors(samples, layout, seed):
    rng, rejections = np.random.default_rng(seed), []
    for data in map(encode, samples.values()):
        for _ in range(len(data) // 4 + 100):
            corrupted = np.frombuffer(data, np.uint8).copy()
            indices = rng.integers(0, len(data), rng.integers(1, 4))
            corrupted[indices] = rng.integers(0, 256, len(indices))
            rejections.append(is_rejected(corrupted.tobytes(), layout))
    assert 0.5 < np.mean(rejections) < 1


def replace_random_value(node, rng):
    """Return a copy of `node`, a header or an array descriptor in it, with one random value replaced."""
    if isinstance(node, msgpack.ExtType) and rng.random() < 0.9:
        return msgpack.ExtType(node.code, msgpack.packb(replace_random_value(msgpack.unpackb(node.data), rng)))
    if type(node) in (list, dict) and node and rng.random() < 0.9:
        key = list(node if isinstance(node, dict) else range(len(node)))[rng.integers(len(node))]
        node = node.copy()
        node[key] = replace_random_value(node[key], rng)
        return node
    return EDGE_CASE_VALUES[rng.integers(len(EDGE_CASE_VALUES))]


@pytest.mark.parametrize("seed", range(3))
def test_edge_case_header_values_raise_only_validation_errors(samples, layout, seed):
    rng, rejections = np.random.default_rng(seed), []
    for data in map(encode, samples.values()):
        end = codec.PREFIX.size + codec.PREFIX.unpack_from(data)[2]
        header = msgpack.unpackb(data[codec.PREFIX.size : end])
        for _ in range(end + 100):
            corrupted = frame_message(replace_random_value(header, rng), data[end:])
            rejections.append(is_rejected(corrupted, layout))
    assert 0.5 < np.mean(rejections) < 1


def test_sizes_are_checked_before_anything_is_allocated():
    zeros = make_compression_bomb(2**28)
    invalid_messages = [
        make_array_message("|u1", [2**28], zeros, compressed=True),
        make_array_message("|u1", [100], zeros, compressed=True),
        make_array_message("<f8", [2**40, 2**40], b""),
        make_array_message("|u1", b"\xff" * 200_000, b""),
        make_array_message("|O", [1], bytes(8)),
        frame_message(["Wait", {"reason": "x" * codec.MAX_HEADER_BYTES}]),
        codec.PREFIX.pack(codec.MAGIC, codec.PROTOCOL, 5) + b"\xdd\xff\xff\xff\xff",  # a list of 2³² − 1
    ]
    assert decode(make_array_message("|u1", [1], b"x")).payload.tobytes() == b"x"
    tracemalloc.start()
    try:
        for data in invalid_messages:
            with pytest.raises(codec.InvalidMessageError):
                decode(data, MAX_BYTES)
        assert tracemalloc.get_traced_memory()[1] < MAX_BYTES
    finally:
        tracemalloc.stop()


def test_the_limit_is_on_all_arrays_together(samples, layout):
    response = samples["RolloutResponse"]
    data, size = encode(response), response.segment.frames.tables[0].nbytes
    assert is_equal(decode(data, layout.get_max_bytes(ENV_COUNT)), response)
    with pytest.raises(codec.InvalidMessageError, match=f"limit of {size:,}"):
        decode(data, size)


@pytest.mark.parametrize(("reason", "corrupt_segment"), CORRUPTIONS)
def test_an_inconsistent_segment_is_rejected_with_its_reason(samples, layout, reason, corrupt_segment):
    segment = samples["RolloutResponse"].segment
    layout.check(segment, ENV_COUNT)
    with pytest.raises(ValueError, match=reason):
        layout.check(corrupt_segment(segment), ENV_COUNT)


def test_huge_rewards_and_excess_frames_are_rejected(samples, layout):
    segment = samples["RolloutResponse"].segment
    for reason, name, value in (
        ("too large", "rewards", np.full_like(segment.rewards, 3e38)),
        ("more frames", "frames", Frames(segment.frames.tables, segment.frames.rows[[0] * 5000])),
    ):
        with pytest.raises(ValueError, match=reason):
            layout.check(type(segment)(**vars(segment) | {name: value}), ENV_COUNT)


@pytest.mark.parametrize("levels", [2, 256], ids=["compressed", "raw"])
def test_a_large_message_is_encoded_in_parts_that_share_its_memory(monkeypatch, levels):
    monkeypatch.setattr(codec, "PART_BYTES", 1000)
    frames = np.random.default_rng(0).integers(levels, size=(7, 33, 41, 3), dtype=np.uint8)
    message = m.ScoreRequest(
        1, m.RunAttempt("run", 0), 1, np.ones((7, 16), np.uint8), make_frames(frames), np.arange(7)
    )
    parts = codec.encode(message)
    assert len(parts) > 4 and max(map(len, parts)) == 1000
    assert any(np.shares_memory(np.frombuffer(part, np.uint8), frames) for part in parts) == (levels == 256)
    with pytest.raises(codec.InvalidMessageError):
        codec.decode(parts[:-1])
    assert (
        is_equal(decoded := codec.decode(parts), message) and decoded.frames.tables[0].flags.writeable and parts == []
    )


def test_a_large_array_passes_through_shared_memory_that_the_receiver_knows():
    memory, payload = SharedMemory.create(), np.random.default_rng(0).random((3, 10_000))
    (data,) = codec.encode(m.CriticResponse(0, "done", payload=payload), memory)
    assert len(data) < 200
    np.testing.assert_equal(codec.decode([data], shared_memories=[memory]).payload, payload)
    with pytest.raises(codec.InvalidMessageError, match="limit"):
        codec.decode([data], 1000, [memory])
    os.ftruncate(memory.fd, 1000)
    for memories in ([], [memory._replace(name="another")], [memory]):
        with pytest.raises(codec.InvalidMessageError, match="malformed"):
            codec.decode([data], shared_memories=memories)
    os.close(memory.fd)
    parts = codec.encode(m.CriticResponse(0, "done", payload=payload), memory._replace(fd=-1))
    np.testing.assert_equal(codec.decode(parts).payload, payload)
