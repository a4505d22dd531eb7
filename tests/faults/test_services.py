"""One long run in which each process is killed, suspended or slowed down."""

import signal
import time

import numpy as np
import psutil
import pytest
import redis
from faults.cluster import Cluster, make_fault_config
from support import SMALL_BATCH, wait_until

from vsmm.common.store import checkpoints

ROLLBACK = "Going back to the last checkpoint"


@pytest.fixture(scope="module")
def _long_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    with Cluster(directory, make_fault_config(directory)) as cluster:
        cluster.start_actor("a")  # before its learner, and the learner before its critic
        cluster.start_learner()
        cluster.start_redis()
        cluster.start_critic()
        cluster.start_actor("b")
        yield cluster


@pytest.fixture
def cluster(_long_run):
    """One run with Redis and the actors a and b, shared by the tests, which inject faults in sequence."""
    _long_run.wait_for_actors("a", "b")
    return _long_run


def assert_consistent(cluster):
    """Each step is in the metrics once and was counted once, according to the next checkpoint."""
    cluster.wait_for_batches()
    current_step = cluster.run.read_metrics()[-1]["step"]
    checkpoint = wait_until(lambda: (latest := cluster.run.load_checkpoint()).step >= current_step and latest)
    assert checkpoint.arrays["critic/total"] == checkpoint.arrays["critic/counts"].sum() == checkpoint.step
    steps = [line["step"] for line in cluster.run.read_metrics()]
    assert steps == [SMALL_BATCH * (number + 1) for number in range(len(steps))]


def count_segments(cluster, name):
    return sum(actor["segments"] for actor in cluster.read_status()["actors"] if actor["name"] == name)


def wait_for_new_segments(cluster, name):
    before = count_segments(cluster, name)
    wait_until(lambda: count_segments(cluster, name) > before, description=f"segments from {name}")


def test_a_killed_actor_is_logged_and_another_can_join(cluster):
    wait_for_warning = cluster.expect_log("Actor b has been silent")
    cluster.kill("b")
    wait_for_warning()
    cluster.wait_for_batches()
    wait_for_join_log = cluster.expect_log("Actor b has joined")
    cluster.start("b")
    wait_for_join_log()
    wait_for_new_segments(cluster, "b")
    assert_consistent(cluster)


def test_a_suspended_actor_is_logged_and_recovers(cluster):
    wait_for_warning, wait_for_reconnect_log = (
        cluster.expect_log("Actor a has been silent"),
        cluster.expect_log("Actor a is back"),
    )
    cluster.processes["a"].send_signal(signal.SIGSTOP)
    wait_for_warning()
    cluster.wait_for_batches()
    cluster.processes["a"].send_signal(signal.SIGCONT)
    wait_for_reconnect_log()
    assert_consistent(cluster)


def test_the_learner_reports_that_no_actor_is_connected(cluster):
    wait_for_disconnect_log, wait_for_waiting_log = (
        cluster.expect_log("Actor b has left"),
        cluster.expect_log("Waiting for an actor to connect"),
    )
    cluster.kill("a")
    cluster.processes["b"].terminate()
    assert cluster.wait_for_exit("b") == 128 + signal.SIGTERM
    wait_for_disconnect_log()
    wait_for_waiting_log()
    assert cluster.read_status()["waiting_for"] == "an actor to connect"
    cluster.start("a")
    cluster.start("b")
    assert_consistent(cluster)


def test_a_slow_actors_work_is_reassigned(cluster):
    wait_until(lambda: cluster.read_actor_states() == {"a": "working", "b": "working"})
    cluster.wait_for_batches()
    wait_for_warning, dropped_count = (
        cluster.expect_log("Actor b is slow"),
        cluster.scrape_metric("dropped_segments_total"),
    )
    (slow_file := cluster.directory / "faults" / f"slow-{cluster.processes['b'].pid}").touch()
    wait_for_warning()
    wait_for_new_segments(cluster, "a")
    slow_file.unlink()
    wait_until(lambda: cluster.scrape_metric("dropped_segments_total") > dropped_count, description="the late segment")
    assert_consistent(cluster)


def test_a_stalled_learner_leaves_actors_idle_and_reports_none_as_unresponsive(cluster):
    actors = [psutil.Process(cluster.processes[name].pid) for name in "ab"]
    warning_count = cluster.read_log("learner").count("has been silent")
    wait_for_waiting_log = cluster.expect_log("Waiting for the learner", "a")
    cluster.processes["learner"].send_signal(signal.SIGSTOP)
    wait_for_waiting_log()
    before = [(actor.memory_info().rss, sum(actor.cpu_times()[:2])) for actor in actors]
    time.sleep(3)
    after = [(actor.memory_info().rss, sum(actor.cpu_times()[:2])) for actor in actors]
    cluster.processes["learner"].send_signal(signal.SIGCONT)
    assert (np.subtract(after, before) < [2**20, 0.3]).all(), "an actor without a request must not collect"
    assert_consistent(cluster)
    assert cluster.read_log("learner").count("has been silent") == warning_count
    assert max(line["policy_lag"] for line in cluster.run.read_metrics()) == 1


def test_a_learner_killed_while_it_writes_a_checkpoint_continues_from_the_one_before(cluster):
    learner, directory = psutil.Process(cluster.processes["learner"].pid), cluster.run.checkpoints
    actors, deadline = [cluster.processes[name] for name in "ab"], time.monotonic() + 90
    while True:
        assert time.monotonic() < deadline
        time.sleep(0.0002)
        if any(directory.glob(".*.partial")):
            learner.suspend()
            wait_until(lambda: learner.status() == psutil.STATUS_STOPPED)
            if partial := list(directory.glob(".*.partial")):
                break
            learner.resume()
    cluster.kill("learner")
    saved_step = checkpoints.load_latest_checkpoint(directory).step
    assert saved_step < cluster.run.read_metrics()[-1]["step"]

    wait_for_resume_log = cluster.expect_log(f"Continuing from step {saved_step:,}.")
    cluster.start("learner")
    wait_for_resume_log()
    assert_consistent(cluster)
    assert not partial[0].exists()
    assert [actor.poll() for actor in actors] == [None, None]


def test_a_killed_critic_rolls_the_run_back_to_its_checkpoint(cluster):
    wait_for_rollback_log = cluster.expect_log(f"{ROLLBACK}: the critic has been restarted")
    cluster.kill("critic")
    wait_until(lambda: "the critic at" in (cluster.read_status()["waiting_for"] or ""))
    cluster.start("critic")
    wait_for_rollback_log()
    assert_consistent(cluster)


def test_a_suspended_critic_only_delays_the_run(cluster):
    rollback_count = cluster.read_log("learner").count(ROLLBACK)
    cluster.processes["critic"].send_signal(signal.SIGSTOP)
    wait_until(lambda: cluster.scrape_metric("critic_wait_seconds") > 1)
    cluster.processes["critic"].send_signal(signal.SIGCONT)
    assert_consistent(cluster)
    assert cluster.read_log("learner").count(ROLLBACK) == rollback_count


def test_a_critic_exits_on_sigterm_while_its_learner_is_training(cluster):
    cluster.processes["critic"].terminate()
    assert cluster.wait_for_exit("critic") == 128 + signal.SIGTERM
    cluster.start("critic")
    assert_consistent(cluster)


def test_a_redis_that_restarts_empty_or_stale_is_restored(cluster):
    client = redis.Redis(port=cluster.ports["redis"])
    for restarts_stale in (False, True):
        if restarts_stale:
            client.save()
            cluster.wait_for_batches()
        wait_for_rollback_log = cluster.expect_log(f"{ROLLBACK}: Redis does not hold the counts")
        cluster.kill("redis")
        wait_until(lambda: "Redis" in (cluster.read_status()["waiting_for"] or ""))
        cluster.start_redis()
        wait_for_rollback_log()
        assert_consistent(cluster)


def test_a_redis_flushed_during_the_run_is_restored(cluster):
    wait_for_rollback_log = cluster.expect_log(f"{ROLLBACK}: Redis does not hold the counts")
    redis.Redis(port=cluster.ports["redis"]).flushall()
    wait_for_rollback_log()
    assert_consistent(cluster)


def test_after_all_faults_no_seed_was_used_twice_and_the_task_was_learned(cluster):
    seeds = [line.split()[0] for line in (cluster.directory / "faults" / "seeds").read_text().splitlines()]
    assert len(set(seeds)) == len(seeds) >= 32
    wait_until(lambda: cluster.read_status()["latest"].get("success_rate", 0) > 0.9)
