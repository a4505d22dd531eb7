"""Request assignment, without sockets or a real clock. Strings replace segments, which are opaque to the dispatcher."""

import numpy as np
import pytest

from vsmm.common.wire.messages import Heartbeat, RunAttempt, Sender
from vsmm.launch.configure import configure
from vsmm.learner import dispatcher as module
from vsmm.learner.dispatcher import Dispatcher

ATTEMPT, TIMEOUT_SECONDS = RunAttempt("run", 0), 5
CONFIG = configure({"batch": {"segments": 4, "envs": 2}, "run": {"patience_seconds": TIMEOUT_SECONDS}})


class DispatcherHarness:
    """A dispatcher, a simulated clock, and the pending requests by actor name."""

    def __init__(self, names, local_actors=0):
        self.dispatcher, self.now, self.pending_requests = Dispatcher(CONFIG, ATTEMPT, local_actors), 0.0, {}
        for name in names:
            self.send_heartbeat(name)

    def send_heartbeat(self, name, busy=False, attempt=None, request_number=0, version=0):
        return self.dispatcher.record_heartbeat(
            Heartbeat(Sender(name, name, 0), busy, attempt, request_number, version), self.now
        )

    def create_requests(self):
        new_requests = {
            peer.sender.name: pending_request for peer, pending_request in self.dispatcher.create_requests(self.now)
        }
        self.pending_requests |= new_requests
        return {name: pending_request.shard.segments for name, pending_request in new_requests.items()}

    def open_batch(self, version=0):
        self.dispatcher.open_batch(version)
        return self.create_requests()

    def deliver(self, *names):
        for name in names:
            peer = self.dispatcher.record_contact(Sender(name, name, 0), self.now)
            self.dispatcher.record_response(peer, self.pending_requests.pop(name), name, self.now)
        return self.dispatcher.collect_segments()

    def warm_up(self):
        for version in range(2):
            self.open_batch(version)
            self.now += 0.1
            assert self.deliver(*self.pending_requests)


@pytest.mark.parametrize(
    ("names", "shard_sizes"), [("a", [8]), ("ba", [4, 4]), ("cab", [3, 3, 2]), ("edcba", [2, 2, 2, 1, 1])]
)
def test_a_batch_has_the_same_size_and_order_regardless_of_arrival_order(names, shard_sizes):
    harness = DispatcherHarness(names)
    harness.open_batch()
    assert {name: pending_request.shard.envs for name, pending_request in harness.pending_requests.items()} == dict(
        zip("abcde", shard_sizes, strict=False)
    )
    assert harness.deliver(*reversed(harness.pending_requests)) == list("abcde"[: len(shard_sizes)])
    assert harness.create_requests() == {}, "no request without an open batch"


def test_a_surplus_actor_is_idle_and_its_reason_names_the_setting():
    harness = DispatcherHarness("abcdefghi")
    harness.open_batch()
    *working, spare = harness.dispatcher.list_actor_statuses(harness.now)
    assert {actor["state"] for actor in working} == {"working"}
    assert spare["state"] == "idle" and "batch.segments = 5" in spare["reason"]


def test_the_first_batch_waits_for_all_local_actors_until_a_timeout():
    harness = DispatcherHarness("a", local_actors=2)
    assert harness.open_batch() == {}
    harness.send_heartbeat("b")
    assert harness.create_requests() == {"a": 2, "b": 2}

    harness = DispatcherHarness("a", local_actors=2)
    harness.open_batch()
    harness.now = module.AWAIT_SECONDS
    harness.send_heartbeat("a")
    assert harness.create_requests() == {"a": 4}


def test_an_unresponsive_actors_shard_is_reassigned_and_counted_once(caplog):
    harness = DispatcherHarness("ab")
    harness.open_batch()
    harness.now = TIMEOUT_SECONDS - 1
    harness.deliver("a")
    assert harness.create_requests() == {}
    harness.now = TIMEOUT_SECONDS + 1
    assert harness.create_requests() == {"a": 2}
    assert [record.levelname for record in caplog.records if "b has been silent" in record.message] == ["WARNING"]
    assert harness.deliver("a") == ["a", "a"]
    harness.dispatcher.open_batch(1)
    assert harness.deliver("b") is None
    assert harness.dispatcher.dropped_segment_count == 2


@pytest.mark.parametrize(("local_actors", "seconds"), [(0, 1), (2, TIMEOUT_SECONDS + 1)])
def test_a_slow_actor_is_retried_after_a_backoff(local_actors, seconds):
    harness = DispatcherHarness("ab", local_actors)
    harness.warm_up()
    harness.open_batch(2)
    harness.now += 0.1
    harness.deliver("a")
    for fraction, expected_requests in ((0.25, {}), (0.75, {"a": 2})):
        harness.now += fraction * seconds
        harness.send_heartbeat("a")
        harness.send_heartbeat("b", busy=True)
        assert harness.create_requests() == expected_requests
    assert harness.deliver("a", "b") == ["a", "a"]
    assert harness.open_batch(3) == {"a": 4}
    harness.now += module.BACKOFF_SECONDS
    harness.deliver("a")
    harness.send_heartbeat("b")
    assert harness.open_batch(4) == {"a": 2, "b": 2}


def test_a_single_actor_is_never_marked_slow():
    harness = DispatcherHarness("a")
    harness.warm_up()
    harness.open_batch(2)
    harness.now += 1000
    harness.send_heartbeat("a", busy=True)
    assert harness.create_requests() == {} and harness.dispatcher.describe_wait() == "segments from a"
    assert harness.deliver("a") == ["a"]


def test_a_heartbeat_racing_a_request_is_ignored_but_a_lost_request_or_response_is_retried():
    harness = DispatcherHarness("a")
    harness.open_batch()
    harness.send_heartbeat("a")
    assert harness.create_requests() == {}
    harness.now = TIMEOUT_SECONDS + 1
    assert harness.send_heartbeat("a").version is None, "the weights must be sent again"
    assert harness.create_requests() == {"a": 4}
    assert (
        harness.send_heartbeat("a", attempt=ATTEMPT, request_number=harness.pending_requests["a"].number).version == 0
    )
    assert harness.create_requests() == {"a": 4}


def test_a_new_attempt_invalidates_previous_requests_and_weights():
    harness = DispatcherHarness("a")
    harness.open_batch()
    old_request, harness.dispatcher = (
        harness.pending_requests["a"],
        harness.dispatcher.start_attempt(RunAttempt("run", 1)),
    )
    peer = harness.send_heartbeat("a", attempt=ATTEMPT, request_number=old_request.number, version=0)
    harness.open_batch()
    assert harness.pending_requests["a"].number == old_request.number
    assert peer.version is None and harness.dispatcher.find_pending_request(peer, ATTEMPT, old_request.number) is None


def test_the_actor_count_is_limited_and_lost_actors_expire():
    harness = DispatcherHarness(map(str, range(module.MAX_ACTORS)))
    with pytest.raises(ValueError, match="at most"):
        harness.send_heartbeat("another")
    harness.now = TIMEOUT_SECONDS + module.EXPIRY_SECONDS + 1
    harness.create_requests()
    assert harness.dispatcher.peers == {} and harness.dispatcher.describe_wait() == "an actor to connect"


@pytest.mark.parametrize("seed", range(5))
def test_under_random_actor_churn_batches_are_complete_and_seeds_are_unique(seed):
    rng, harness = np.random.default_rng(seed), DispatcherHarness("")
    alive, owners, batch_count, restart_count = [], {}, 0, 0
    harness.open_batch()
    for tick in range(2000):
        harness.now += rng.exponential(0.3)
        if rng.random() < 0.03 or not alive:
            alive.append(f"actor-{tick}")
        if rng.random() < 0.005 * len(alive):
            harness.pending_requests.pop(alive.pop(rng.integers(len(alive))), None)
        if rng.random() < 0.003:
            restart_count += 1
            harness.dispatcher, harness.pending_requests = (
                harness.dispatcher.start_attempt(RunAttempt("run", restart_count)),
                {},
            )
            harness.dispatcher.open_batch(batch_count)
        for name in alive:
            peer = harness.send_heartbeat(name, busy=name in harness.pending_requests)
            for env_seed in peer.seeds:
                assert owners.setdefault(env_seed, (name, restart_count)) == (name, restart_count)
            if name in harness.pending_requests and rng.random() < 0.4:
                pending_request = harness.pending_requests.pop(name)
                harness.dispatcher.record_response(
                    peer, pending_request, [pending_request.version] * pending_request.shard.envs, harness.now
                )
        if batch := harness.dispatcher.collect_segments():
            assert [version for shard in batch for version in shard] == [batch_count] * 8
            harness.dispatcher.open_batch(batch_count := batch_count + 1)
        harness.create_requests()
    assert batch_count > 100


def test_a_restarted_actor_has_one_status_but_two_live_ones_of_one_name_have_two():
    dispatcher = Dispatcher(CONFIG, ATTEMPT)
    for now, (actor_id, expected_count) in enumerate([("old", 1), ("new", 1), ("new", 1), ("old", 2)]):
        dispatcher.record_contact(Sender(actor_id, "actor-0", 0), now)
        assert len(dispatcher.list_actor_statuses(now)) == expected_count
