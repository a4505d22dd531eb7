"""One suite for both count stores, and Redis-specific tests."""

import uuid

import numpy as np
import pytest
from support import find_free_port, run_redis_server

from vsmm.common.errors import InputError
from vsmm.critic_service.counts import BatchMismatchError, MemoryCounts, StoreUnavailableError
from vsmm.critic_service.redis_counts import EXPIRY_SECONDS, RedisCounts, connect


def make_redis_store(url, limit=100, run=None):
    store = RedisCounts(connect(url), run or uuid.uuid4().hex, limit)
    store.restore(0, {}, 0)
    return store


@pytest.fixture(params=["memory", "redis"])
def make_store(request):
    if request.param == "memory":
        return lambda limit=100: MemoryCounts(limit)
    return lambda limit=100: make_redis_store(request.getfixturevalue("redis_url"), limit)


def test_counts_add_up_and_an_unvisited_key_is_only_looked_up(make_store):
    store = make_store()
    assert store.add(1, [b"a", b"\x00\xff"], [3, 1]) == ([3, 1], 4, 2)
    assert store.add(2, [b"\x00\xff", b"a", b"new"], [2, 0, 0]) == ([3, 3, 0], 6, 2)
    assert store.snapshot(2) == ({b"a": 3, b"\x00\xff": 3}, 6)


def test_a_retry_is_idempotent(make_store):
    store = make_store()
    assert store.add(1, [b"a"], [3]) == store.add(1, [b"a"], [3]) == ([3], 3, 1)
    assert store.snapshot(1) == ({b"a": 3}, 3)


def test_an_out_of_order_batch_changes_nothing(make_store):
    store = make_store()
    store.restore(5, {b"a": 2**40}, 2**41)
    for batch in (4, 5, 7):
        with pytest.raises(BatchMismatchError):
            store.add(batch, [b"a"], [1])
    with pytest.raises(BatchMismatchError):
        store.snapshot(4)
    assert store.add(6, [b"a"], [1]) == ([2**40 + 1], 2**41 + 1, 1)


def test_at_the_limit_the_rarest_keys_are_evicted_and_the_total_is_kept(make_store):
    store = make_store(limit=4)
    assert store.add(1, [b"a", b"b", b"c", b"d", b"e"], [9, 3, 2, 1, 1]) == ([9, 3, 2, 1, 1], 16, 2)
    assert store.snapshot(1) == ({b"a": 9, b"b": 3}, 16)


def test_frames_that_never_repeat_stay_within_the_bound_and_both_stores_agree(redis_url):
    stores, rng = (MemoryCounts(50), make_redis_store(redis_url, 50)), np.random.default_rng(0)
    for batch in range(1, 60):
        keys, visits = [b"common", *(rng.bytes(16) for _ in range(20))], [40, *rng.integers(0, 6, 20).tolist()]
        first, second = (store.add(batch, keys, visits) for store in stores)
        assert first == second
        assert first.size <= 50 and first.counts[0] == 40 * batch
    assert stores[0].snapshot(59) == stores[1].snapshot(59)


def test_a_batch_is_one_round_trip(redis_url, monkeypatch):
    store, commands = make_redis_store(redis_url), []
    store.add(1, [b"a"], [1])
    send = store._client.execute_command
    monkeypatch.setattr(
        store._client, "execute_command", lambda *arguments, **k: commands.append(arguments[0]) or send(*arguments, **k)
    )
    assert store.add(2, [b"%d" % key for key in range(20_000)], [1] * 20_000).total == 20_001
    assert commands == ["EVALSHA"]


def test_runs_have_separate_keys_which_expire_and_are_deleted_on_close(redis_url):
    client, first, second = (
        connect(redis_url),
        make_redis_store(redis_url, run="one"),
        make_redis_store(redis_url, run="two"),
    )
    assert (first.add(1, [b"a"], [1]).counts, second.add(1, [b"a"], [5]).counts) == ([1], [5])
    keys = client.keys("vsmm:{one}:*")
    assert len(keys) == 2 and all(0 < client.ttl(key) <= EXPIRY_SECONDS for key in keys)
    first.close()
    assert not client.keys("vsmm:{one}:*")
    assert second.snapshot(1) == ({b"a": 5}, 5)


@pytest.mark.parametrize("evicted_key", ["counts", "state"])
def test_an_evicted_key_is_detected(redis_url, evicted_key):
    client, store = connect(redis_url), make_redis_store(redis_url, run=f"evicted-{evicted_key}")
    store.add(1, [b"a"], [1])
    client.delete(*client.keys(f"vsmm:{{evicted-{evicted_key}}}:*:{evicted_key}"))
    for operation in (lambda: store.add(2, [b"a"], [1]), lambda: store.snapshot(1)):
        with pytest.raises(BatchMismatchError):
            operation()


def test_an_unavailable_redis_and_an_empty_restart_raise_distinct_errors(tmp_path):
    port = find_free_port()
    with run_redis_server(tmp_path, port) as (url, _):
        store = make_redis_store(url)
        store.add(1, [b"a"], [1])
    with pytest.raises(StoreUnavailableError):
        store.add(2, [b"a"], [1])
    with run_redis_server(tmp_path, port), pytest.raises(BatchMismatchError):
        store.add(2, [b"a"], [1])


def test_errors_name_the_cause_and_never_the_password(redis_url):
    port = redis_url.rpartition(":")[2]
    for url, message in (
        (f"redis://:hunter2@127.0.0.1:{port}", "refuses the password"),
        (f"redis://:hunter2@127.0.0.1:{find_free_port()}", "Cannot reach Redis"),
        (f"redis://:hunter2/x@127.0.0.1:{port}", "percent-encoded"),
        (f"hunter2@127.0.0.1:{port}", "must have the form"),
    ):
        with pytest.raises(InputError, match=message) as error:
            connect(url)
        assert "hunter2" not in str(error.value)
