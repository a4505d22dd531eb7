"""Visit counts in Redis: one atomic, idempotent round trip per batch.

A critic has two hashes, whose keys include a random critic ID, since a copied run keeps its run ID.
`vsmm:{RUN}:CRITIC:counts` maps a frame's hash to its visits. `vsmm:{RUN}:CRITIC:state` holds the batch number, the
total, the table's size, the last response, and a token regenerated at each restore. Both expire a week after their last
use, and the critic deletes them on exit: the checkpoint has a copy.
"""

import uuid
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

import msgpack
import redis

from ..common.errors import InputError
from .counts import BatchMismatchError, CountResult, StoreUnavailableError
from .redis_errors import translate_redis_errors
from .redis_url import describe_server, make_client

EXPIRY_SECONDS = 7 * 24 * 3600
MAX_DATA_LOSSES = 4  # since the last checkpoint, at which the run fails instead of rolling back again
DATA_LOSS_SUGGESTION = (
    "Raise its maxmemory if it evicts keys, stop any other client that deletes them, or leave out --redis."
)

# KEYS: counts, state. ARGV: token, batch, limit, expiry, then a key and its visits for each key.
ADD_SCRIPT = """
local token, batch, total, size, last = unpack(redis.call('HMGET', KEYS[2], 'token', 'batch', 'total', 'size', 'last'))
if token ~= ARGV[1] or tonumber(size) ~= redis.call('HLEN', KEYS[1]) then return false end
if batch == ARGV[2] and last then return last end
if batch + 1 ~= tonumber(ARGV[2]) then return false end

local counts = {}
total = tonumber(total)
for i = 5, #ARGV, 2 do
    if ARGV[i + 1] == '0' then
        counts[#counts + 1] = tonumber(redis.call('HGET', KEYS[1], ARGV[i])) or 0
    else
        counts[#counts + 1] = redis.call('HINCRBY', KEYS[1], ARGV[i], ARGV[i + 1])
    end
    total = total + ARGV[i + 1]
end

size = redis.call('HLEN', KEYS[1])
local limit, threshold = tonumber(ARGV[3]), 1
if size > limit then
    local entries = redis.call('HGETALL', KEYS[1])
    while 2 * size > limit do
        for i = 1, #entries, 2 do
            if tonumber(entries[i + 1]) <= threshold then size = size - redis.call('HDEL', KEYS[1], entries[i]) end
        end
        threshold = 2 * threshold
    end
end

last = cmsgpack.pack({counts, total, size})
redis.call('HSET', KEYS[2], 'batch', ARGV[2], 'total', string.format('%d', total), 'size', size, 'last', last)
redis.call('EXPIRE', KEYS[1], ARGV[4])
redis.call('EXPIRE', KEYS[2], ARGV[4])
return last
"""


def connect(url: str, check: bool = True) -> redis.Redis:
    """Probe every command that a run needs. If `check` is False, an unavailable server is not an error."""
    client = make_client(url)
    try:
        with translate_redis_errors(client):
            client.exists("vsmm:{trial}")  # so that an unavailable server costs only one timeout
        with closing(RedisCounts(client, "trial", limit=1)) as probe_store:
            probe_store.restore(0, {b"a": 1}, 1)
            probe_store.add(1, [b"a", b"b"], [0, 1])
            probe_store.snapshot(1)
    except BatchMismatchError:
        raise InputError(
            f"Redis at {describe_server(client)} loses keys as soon as they are written. {DATA_LOSS_SUGGESTION}"
        ) from None
    except StoreUnavailableError as error:
        if check:
            raise InputError(f"{error}. Check the URL and that Redis is ready, or leave out --redis.") from None
    return client


class RedisCounts:
    def __init__(self, client: redis.Redis, run_id: str, limit: int) -> None:
        self._client, self._limit = client, limit
        prefix = f"vsmm:{{{run_id}}}:{uuid.uuid4().hex}"
        self._keys = self._counts_key, self._state_key = f"{prefix}:counts", f"{prefix}:state"
        self._token, self._checkpoint_batch = b"", 0
        self._lost_tokens: set[bytes] = set()  # tokens of this checkpoint's restores whose data Redis lost
        self._add_script = client.register_script(ADD_SCRIPT)

    def restore(self, batch: int, counts: dict[bytes, int], total: int) -> None:
        if batch != self._checkpoint_batch:
            self._lost_tokens.clear()
        self._token, self._checkpoint_batch = uuid.uuid4().bytes, batch
        with translate_redis_errors(self._client), self._client.pipeline(transaction=True) as pipeline:
            pipeline.delete(*self._keys)
            if counts:
                pipeline.hset(self._counts_key, mapping=counts)  # pyright: ignore[reportArgumentType]
            pipeline.hset(
                self._state_key, mapping={"token": self._token, "batch": batch, "total": total, "size": len(counts)}
            )
            for key in self._keys:
                pipeline.expire(key, EXPIRY_SECONDS)
            pipeline.execute()

    def add(self, batch: int, keys: Sequence[bytes], visits: Sequence[int]) -> CountResult:
        pairs = [item for pair in zip(keys, visits, strict=True) for item in pair]
        with translate_redis_errors(self._client):
            response: Any = self._add_script(self._keys, [self._token, batch, self._limit, EXPIRY_SECONDS, *pairs])
        if not response:
            raise self._record_data_loss(batch - 1)
        return CountResult(*msgpack.unpackb(response))

    def snapshot(self, batch: int) -> tuple[dict[bytes, int], int]:
        with translate_redis_errors(self._client), self._client.pipeline(transaction=True) as pipeline:
            pipeline.hgetall(self._counts_key)
            pipeline.hmget(self._state_key, ["token", "batch", "total", "size"])
            counts, (token, stored_batch, total, size) = pipeline.execute()
        if token != self._token or int(stored_batch) != batch or int(size) != len(counts):
            raise self._record_data_loss(batch)
        return {key: int(count) for key, count in counts.items()}, int(total)

    def _record_data_loss(self, batch: int) -> Exception:
        self._lost_tokens.add(self._token)
        if len(self._lost_tokens) < MAX_DATA_LOSSES:
            return BatchMismatchError(f"Redis does not hold the counts of batch {batch}")
        self._lost_tokens.clear()  # the critic may outlive the learner, which may reconnect after Redis is fixed
        return InputError(
            f"Redis at {describe_server(self._client)} has lost the counts {MAX_DATA_LOSSES} times since the "
            f"checkpoint. {DATA_LOSS_SUGGESTION}"
        )

    def close(self) -> None:
        with suppress(StoreUnavailableError, InputError), translate_redis_errors(self._client):  # they expire anyway
            self._client.delete(*self._keys)
