"""Message encoding: a fixed prefix, a msgpack header, and then the arrays, compressed with zstd.

    "vsmm" | protocol version (2 bytes) | header length (4 bytes) | header | arrays

Every size is checked before anything is allocated or decompressed. A large message is sent in parts, which ZeroMQ
encrypts one at a time and the decoder frees one at a time, so that neither end holds it twice.
"""

import math
import struct
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache
from types import GenericAlias
from typing import Any, get_args

import msgpack
import numpy as np
import zstandard
from pydantic import ConfigDict, TypeAdapter, ValidationError

from .messages import Message
from .shared_memory import SharedMemory

PROTOCOL = 3
PREFIX = struct.Struct("!4sHI")
MAGIC = b"vsmm"
MAX_HEADER_BYTES = 2**18
MAX_MESSAGE_BYTES = 5 * 2**30  # the learner's limit for actors is lower: the maximum size of one batch
DTYPES = frozenset(np.dtype(name).str for name in ("bool", "uint8", "int32", "int64", "float32", "float64"))
MESSAGE_TYPES: dict[str, type] = {message_type.__name__: message_type for message_type in get_args(Message)}
ARRAY, SHARED_ARRAY = 1, 2
MIN_SHARED_BYTES = 2**16
PART_BYTES = 2**25  # from this size on, glibc returns freed memory to the OS immediately
MIN_COMPRESSED_BYTES, SAMPLE_BYTES = 1024, 2**16


class InvalidMessageError(Exception):
    """A message that is malformed, too large or inconsistent."""


class ProtocolMismatchError(InvalidMessageError):
    def __init__(self, peer_version: int) -> None:
        super().__init__(
            f"the peer uses protocol version {peer_version} and this process version {PROTOCOL}. "
            "Install the same release of vsmm on both"
        )


def encode(message: Message, shared_memory: SharedMemory | None = None) -> list[bytes | memoryview]:
    """The message's parts, which may share the memory of its arrays. Large arrays go to `shared_memory` instead."""
    blobs: list[Any] = []
    shared_offset = 0
    compressor = zstandard.ZstdCompressor(level=-1)

    def pack_value(value: Any) -> Any:
        nonlocal shared_offset
        if is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in fields(value)}
        raw = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        if shared_memory and len(raw) >= MIN_SHARED_BYTES:
            with suppress(OSError):  # such as a limit on file sizes; the socket then carries the array
                shared_memory.write(raw, shared_offset)
                description = [value.dtype.str, value.shape, shared_memory.name, shared_offset]
                shared_offset += len(raw)
                return msgpack.ExtType(SHARED_ARRAY, msgpack.packb(description))
        # Weights and sensor noise do not compress, and compressing a whole array is slow, so test a sample first.
        sample = raw[len(raw) // 2 :][:SAMPLE_BYTES]
        compressed = len(raw) >= MIN_COMPRESSED_BYTES and len(compressor.compress(sample)) < 0.8 * len(sample)
        blobs.append(compressor.compress(raw) if compressed else raw)
        return msgpack.ExtType(ARRAY, msgpack.packb([value.dtype.str, value.shape, compressed, len(blobs[-1])]))

    header: Any = msgpack.packb([type(message).__name__, message], default=pack_value)
    prefixed_header = PREFIX.pack(MAGIC, PROTOCOL, len(header)) + header
    if sum(map(len, blobs)) < PART_BYTES:
        return [b"".join([prefixed_header, *blobs])]
    return [
        prefixed_header,
        *(
            memoryview(blob)[offset : offset + PART_BYTES]
            for blob in blobs
            for offset in range(0, len(blob), PART_BYTES)
        ),
    ]


def decode(parts: list[Any], limit: int = MAX_MESSAGE_BYTES, shared_memories: Sequence[SharedMemory] = ()) -> Message:
    """`limit` bounds the bytes of the arrays, both as sent and decompressed. Empties `parts`."""
    data, size = memoryview(parts[0]), sum(map(len, parts))
    if len(data) < PREFIX.size or data[: len(MAGIC)] != MAGIC:
        raise InvalidMessageError("it is not a vsmm message")
    _, protocol, header_bytes = PREFIX.unpack_from(data)
    if protocol != PROTOCOL:
        raise ProtocolMismatchError(protocol)
    if header_bytes > MAX_HEADER_BYTES or size > limit + MAX_HEADER_BYTES:
        raise InvalidMessageError(
            f"its {size:,} bytes are past the limit of {limit:,}, or {MAX_HEADER_BYTES:,} of header"
        )
    body = data[PREFIX.size :]
    array_reader = _ArrayReader(deque([body[header_bytes:], *map(memoryview, parts[1:])]), limit, shared_memories)
    parts.clear()
    try:
        type_name, content = msgpack.unpackb(body[:header_bytes], ext_hook=array_reader.read)
        message = _get_type_adapter(type_name).validate_python([content])[0]
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        raise InvalidMessageError(
            f"{'.'.join(map(str, first_error['loc'][1:]))[:100]!r}: {first_error['msg']}"
        ) from None
    except (
        ValueError,
        TypeError,
        KeyError,
        OverflowError,
        OSError,
        msgpack.UnpackException,
        zstandard.ZstdError,
    ) as error:
        raise InvalidMessageError(f"it is malformed: {error!r:.200}") from None
    if array_reader.unread_bytes:
        raise InvalidMessageError("it has bytes left over")
    return message


@cache
def _get_type_adapter(type_name: str) -> TypeAdapter:
    # pydantic takes a configuration for a list of dataclasses, but not for a bare one.
    list_type: Any = GenericAlias(list, MESSAGE_TYPES[type_name])
    return TypeAdapter(list_type, config=ConfigDict(arbitrary_types_allowed=True, extra="forbid"))


class _ArrayReader:
    def __init__(self, parts: deque[memoryview], limit: int, shared_memories: Sequence[SharedMemory]) -> None:
        self._shared_memories = {memory.name: memory for memory in shared_memories}
        self._parts, self._limit, self._remaining_budget = parts, limit, limit
        self.unread_bytes = sum(map(len, parts))
        self._decompressor = zstandard.ZstdDecompressor()

    def read(self, code: int, description: bytes) -> np.ndarray:
        """The last two entries of `description` are the arguments of `_read_blob`, or a shared memory and an offset."""
        dtype, shape, *location = msgpack.unpackb(description, max_array_len=8)
        has_shape = type(shape) is list and all(type(n) is int and n >= 0 for n in (*shape, *location[1:]))
        if code not in (ARRAY, SHARED_ARRAY) or len(location) != 2 or dtype not in DTYPES or not has_shape:
            raise InvalidMessageError("an array has an invalid dtype or shape")
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self._remaining_budget -= size
        if self._remaining_budget < 0:
            raise InvalidMessageError(f"its arrays would take more than the limit of {self._limit:,} bytes")
        data = (
            self._read_blob(size, *location)
            if code == ARRAY
            else self._shared_memories[location[0]].read(size, location[1])
        )
        array = data.view(dtype).reshape(shape)
        return array.view(np.uint8) != 0 if array.dtype == bool else array

    def _read_blob(self, size: int, compressed: bool, length: int) -> np.ndarray:
        if length > self.unread_bytes:
            raise InvalidMessageError("an array's bytes do not fit its shape")
        blob = self._read_bytes(length)
        # zstd allocates what the blob's own header declares, so that must be the size that was just checked.
        if (zstandard.frame_content_size(blob.data) if compressed else length) != size:
            raise InvalidMessageError("an array's bytes do not fit its shape")
        return self._decompress_blob(blob, size) if compressed else blob

    def _read_bytes(self, length: int) -> np.ndarray:
        buffer, copied_bytes = np.empty(length, np.uint8), 0
        while copied_bytes < length:
            part = self._parts.popleft()
            count = min(len(part), length - copied_bytes)
            buffer.data[copied_bytes : copied_bytes + count] = part[:count]
            copied_bytes += count
            if count < len(part):
                self._parts.appendleft(part[count:])
        self.unread_bytes -= length
        return buffer

    def _decompress_blob(self, blob: np.ndarray, size: int) -> np.ndarray:
        """Decompress into a new array, since an array backed by `bytes` would be read-only."""
        array = np.empty(size, np.uint8)
        if self._decompressor.stream_reader(blob.data).readinto(array.data) != size:
            raise InvalidMessageError("an array's bytes do not fit its shape")
        return array
