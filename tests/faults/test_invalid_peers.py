"""Peers with the wrong key, protocol or messages, against a running learner and critic."""

import stat
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from faults.cluster import Cluster, make_fault_config
from faults.peers import connect_fake_actor
from support import VSMM, run_command, wait_until
from wire.samples import CORRUPTIONS, collect_segment, frame_message, make_array_message, make_compression_bomb

from vsmm.agent.saved import SavedPolicy
from vsmm.common.errors import InputError
from vsmm.common.wire import codec, sockets
from vsmm.common.wire import messages as m
from vsmm.common.wire.keys import Keys, read_keys, write_keys


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """It has no actors, so only the tests' messages advance the run."""
    directory = tmp_path_factory.mktemp("invalid-peers")
    with Cluster(directory, make_fault_config(directory, sleep=0, run={"patience_seconds": 600})) as cluster:
        cluster.start_learner()
        cluster.start_critic()
        wait_until(lambda: cluster.run.read_summary(), description="the first checkpoint")
        yield cluster


def assert_still_learns(cluster):
    batch_count = len(cluster.run.read_metrics())
    with connect_fake_actor(cluster.get_address("learner"), cluster.keys) as actor:
        request = actor.wait_for_request()
        actor.client.send(actor.make_response(request, collect_segment(request)))
        actor.client.send(m.Disconnect(actor.sender))
        wait_until(lambda: len(cluster.run.read_metrics()) == batch_count + 1)
    assert "Going back" not in cluster.read_log("learner")


def test_keygen_writes_two_private_files_and_never_overwrites(tmp_path):
    assert run_command("keygen", tmp_path / "key").returncode == 0
    assert [stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()] == [0o600, 0o600]
    keys = read_keys(tmp_path / "key", service=True)
    assert keys.service_secret not in (tmp_path / "key.actor").read_text().replace('"', " ").split()
    assert run_command("keygen", tmp_path / "key").returncode == 2
    assert read_keys(tmp_path / "key", service=True) == keys
    for command in ("learner", "critic"):
        result = run_command(command, "--key-file", tmp_path / "key.actor", cwd=tmp_path)
        assert result.returncode == 2 and "is an actor's key" in result.stderr


def test_an_actor_with_mismatched_keys_exits_with_a_suggestion(cluster, tmp_path):
    received_bytes = cluster.scrape_metric("received_bytes_total")
    result = run_command(
        "actor", "--learner", cluster.get_address("learner"), "--key-file", write_keys(tmp_path / "other")
    )
    assert result.returncode == 2 and "same `vsmm keygen`" in result.stderr.splitlines()[-1]
    assert cluster.scrape_metric("received_bytes_total") == received_bytes


def test_the_public_key_authenticates_no_peer_and_the_critic_rejects_the_actor_key(cluster):
    unauthorised_keys = Keys.generate().model_copy(update={"service_public": cluster.keys.service_public})
    for service, keys in (
        ("learner", unauthorised_keys),
        ("critic", unauthorised_keys),
        ("critic", cluster.keys.get_actor_keys()),
    ):
        with (
            connect_fake_actor(cluster.get_address(service), keys, "unauthorised") as peer,
            pytest.raises(InputError, match="accept this"),
        ):
            peer.wait_for(
                object, repeated_message=m.Shutdown(finished=True) if service == "critic" else peer.make_heartbeat()
            )
    assert "Actor unauthorised" not in cluster.read_log("learner")
    assert_still_learns(cluster)


def test_the_actor_key_cannot_impersonate_the_learner(cluster, monkeypatch):
    monkeypatch.setattr(sockets, "KEY_TIMEOUT_SECONDS", 0.5)
    keys = cluster.keys.get_actor_keys()
    forged = keys.model_copy(update={"service_secret": keys.actor_secret})
    with sockets.listen() as listener, closing(sockets.Server(listener, forged, for_actors=True)) as forged_server:
        with (
            connect_fake_actor(sockets.get_socket_address(listener), keys) as actor,
            pytest.raises(InputError, match="No handshake"),
        ):
            actor.wait_for_request()
        assert forged_server.receive(0.1) is None


def test_another_protocol_version_is_refused_with_both_versions_named(cluster):
    local_version, peer_version = codec.PROTOCOL, codec.PROTOCOL + 1
    newer_script = f"import vsmm.common.wire.codec as w, vsmm.cli.main as m; w.PROTOCOL = {peer_version}; m.main()"
    flags = ["--learner", cluster.get_address("learner"), "--key-file", cluster.actor_key_file]
    wait_for_log = cluster.expect_log(f"protocol version {peer_version} and this process version {local_version}")
    cluster.start("newer", sys.executable, "-P", "-c", newer_script, "actor", *flags)
    assert cluster.wait_for_exit("newer") == 2
    assert f"protocol version {local_version} and this process version {peer_version}" in cluster.read_log("newer")
    wait_for_log()


@pytest.mark.parametrize(("service", "counter"), [("learner", ""), ("critic", "critic_")])
def test_malformed_messages_are_refused_and_counted(cluster, service, counter):
    messages = [
        ("not a vsmm message", b""),
        ("bytes left over", *codec.encode(m.Wait("")), b"b"),
        ("malformed", frame_message(["UnknownMessage", {}])),
        ("sender.name", *codec.encode(m.Disconnect(m.Sender("id", "two\nlines", 0)))),
        ("more than the limit", make_array_message("|u1", [2**33], make_compression_bomb(2**20), compressed=True)),
        ("do not fit its shape", make_array_message("|u1", [8], make_compression_bomb(), compressed=True)),
        ("takes no Wait", *codec.encode(m.Wait(""))),
    ]
    rejected_count = cluster.scrape_metric(f"{counter}refused_messages_total", service)
    with connect_fake_actor(cluster.get_address(service), cluster.keys, service=service == "critic") as peer:
        for reason, *parts in messages:
            peer.send_bytes(*parts)
            assert reason in peer.wait_for(m.Rejection).reason
    assert cluster.scrape_metric(f"{counter}refused_messages_total", service) == rejected_count + len(messages)
    assert_still_learns(cluster)


def test_an_oversized_message_is_refused_and_a_huge_one_is_not_even_read(cluster):
    batch = cluster.run.read_config().batch
    limit = (
        SavedPolicy(cluster.run.path).policy.get_segment_layout().get_max_bytes(batch.segments * batch.envs)
        + codec.MAX_HEADER_BYTES
    )
    with connect_fake_actor(cluster.get_address("learner"), cluster.keys) as peer:
        peer.send_bytes(make_array_message("|u1", [limit], bytes(limit)))
        assert "past the limit" in peer.wait_for(m.Rejection).reason
        received_bytes = cluster.scrape_metric("received_bytes_total")
        peer.send_bytes(bytes(2 * limit + 1))
        wait_until(lambda: peer.client.receive(0) or peer.client.connections == 2, description="a new connection")
        assert cluster.scrape_metric("received_bytes_total") == received_bytes
    assert_still_learns(cluster)


def test_inconsistent_segments_are_refused_and_stale_ones_dropped(cluster):
    batch_count, rejected_count = len(cluster.run.read_metrics()), cluster.scrape_metric("refused_messages_total")
    dropped_count = cluster.scrape_metric("dropped_segments_total")
    with connect_fake_actor(cluster.get_address("learner"), cluster.keys) as actor:
        for reason, corrupt in CORRUPTIONS:
            request = actor.wait_for_request()
            actor.client.send(actor.make_response(request, corrupt(segment := collect_segment(request))))
            assert reason in actor.wait_for(m.Rejection).reason
        valid_response = actor.make_response(actor.wait_for_request(), segment)
        for stale in (
            {"version": valid_response.version + 1},
            {"request_number": 0},
            {"attempt": replace(valid_response.attempt, restart_count=9)},
        ):
            actor.send_bytes(*codec.encode(replace(valid_response, **stale)))
        wait_until(lambda: cluster.scrape_metric("dropped_segments_total") == dropped_count + 3 * 2)
        actor.client.send(m.Disconnect(actor.sender))
    assert cluster.scrape_metric("refused_messages_total") == rejected_count + len(CORRUPTIONS)
    assert len(cluster.run.read_metrics()) == batch_count
    assert_still_learns(cluster)


def test_the_critic_counts_no_batch_twice_and_rejects_inconsistent_ones(cluster):
    assert_still_learns(cluster)
    batch = len(cluster.run.read_metrics())
    with connect_fake_actor(cluster.get_address("learner"), cluster.keys) as actor:
        setup = actor.wait_for_request().setup
        actor.client.send(m.Disconnect(actor.sender))
    score = m.ScoreRequest(0, setup.attempt, batch, np.zeros((1, 16), np.uint8), None, np.array([7]))
    with connect_fake_actor(cluster.get_address("critic"), cluster.keys, service=True) as learner:

        def send_request(request, response_type=m.CriticResponse):
            learner.send_bytes(*codec.encode(request))
            return learner.wait_for(response_type)

        state = send_request(m.SnapshotRequest(0, setup.attempt, batch)).payload.tobytes()
        assert send_request(score).status == "done"
        assert send_request(replace(score, batch=batch + 2)).status == "out of step"
        assert "do not fit" in send_request(replace(score, batch=batch + 1, visits=np.array([-1])), m.Rejection).reason
        assert "no state" in send_request(m.RestoreRequest(0, setup, batch, None), m.Rejection).reason
        assert (
            "cannot be used"
            in send_request(m.RestoreRequest(0, setup, batch, np.zeros(9, np.uint8)), m.Rejection).reason
        )
        assert send_request(m.SnapshotRequest(0, setup.attempt, batch)).payload.tobytes() == state
    assert_still_learns(cluster)


def test_a_second_learner_does_not_modify_the_run(cluster):
    flags = ["--listen", "tcp://127.0.0.1:0", "--key-file", cluster.key_file, "--run-dir", cluster.run.path]
    critic = ["--critic", cluster.get_address("critic")]
    for extra, cause in (([], "needs a critic"), (critic, "Another process"), ([*critic, "--seed", 5], "another run")):
        cluster.start("second", *VSMM, "learner", cluster.config, *flags, *extra)
        assert cluster.wait_for_exit("second") == 2
        assert cause in cluster.read_log("second").splitlines()[-1]
    assert_still_learns(cluster)
