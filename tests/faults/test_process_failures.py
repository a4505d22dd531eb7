"""Faults that terminate a process, and the resulting state of the run."""

import errno
import subprocess
import sys

import numpy as np
import psutil
import pytest
from faults.cluster import Cluster, make_fault_config
from faults.peers import connect_fake_actor
from support import VSMM, find_executable, run_command, run_redis_server, skip_missing_dependency, wait_until
from wire.samples import collect_segment

from vsmm.common.data.arrays import select_by_prefix
from vsmm.common.errors import RunError
from vsmm.common.store import checkpoints
from vsmm.common.wire.keys import Keys
from vsmm.common.wire.messages import RolloutRequest
from vsmm.launch.processes import MAX_CRASHES, ChildProcess


def find_children(cluster, role):
    return [child for child in psutil.Process(cluster.processes["train"].pid).children() if role in child.cmdline()]


def test_crashed_local_processes_are_restarted_until_an_actor_crashes_repeatedly(tmp_path):
    with Cluster(tmp_path, make_fault_config(tmp_path, novelty={"source": "autoencoder"})) as cluster:
        cluster.start("train", *VSMM, "train", cluster.config, "--run-dir", cluster.run.path)
        cluster.wait_for_batches(20)
        wait_until(lambda: cluster.run.read_summary()["steps"])
        [actor] = find_children(cluster, "actor")
        for role in ("learner", "critic"):
            wait_for_resume_log = cluster.expect_log("Continuing from step", "train")
            find_children(cluster, role)[0].kill()
            wait_for_resume_log()
            cluster.wait_for_batches()
            assert f"The {role} process {role} has died (Killed). Restarting it." in cluster.read_log("train")
        assert find_children(cluster, "actor") == [actor]
        current_step = cluster.run.read_metrics()[-1]["step"]
        checkpoint = wait_until(lambda: (latest := cluster.run.load_checkpoint()).step >= current_step and latest)
        [update_count] = [
            array for array in select_by_prefix("critic/optimizer", checkpoint.arrays).values() if array.size == 1
        ]
        assert update_count == checkpoint.state["counters"]["batch"], "the autoencoder has learned each batch once"

        wait_for_restart_log = cluster.expect_log("local-0 has died (Killed). Restarting it.", "train")
        actor.kill()
        wait_for_restart_log()
        cluster.wait_for_batches()
        child_processes = psutil.Process(cluster.processes["train"].pid).children()
        (tmp_path / "faults" / "raise").touch()
        assert cluster.wait_for_exit("train") == 1
        before, _, error = cluster.read_log("train").partition("vsmm: The actor process local-0 keeps dying")
        assert "local-0 has died (ZeroDivisionError: the simulator broke). Restarting it." in before
        assert "fault_injection.py" in error and error.endswith("ZeroDivisionError: the simulator broke\n")
        assert not any(process.is_running() for process in child_processes)
        assert cluster.run.load_checkpoint().step == cluster.run.read_metrics()[-1]["step"]


def test_a_child_with_infrequent_crashes_is_fatal_only_if_the_run_makes_no_progress(monkeypatch, tmp_path):
    (python := tmp_path / "python").write_text("#!/bin/sh\necho final output\nexit 70\n")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr("vsmm.launch.processes.CRASH_WINDOW_SECONDS", 0)
    child = ChildProcess("actor", "local-0", Keys.generate(), {})
    for step in [1, 2, 3, 4, *[5] * (MAX_CRASHES - 1)]:
        wait_until(child.has_ended)
        child.restart(step)
    wait_until(child.has_ended)
    with pytest.raises(RunError, match=r"keeps dying \(exit status 70\).\nfinal output"):
        child.restart(5)


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(
        [find_executable("mount"), "-t", "tmpfs", "-o", "size=16m", "disk", disk], capture_output=True
    ).returncode:
        skip_missing_dependency("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_stops_the_learner_and_corrupts_no_checkpoint(tmp_path, small_disk):
    with Cluster(tmp_path, make_fault_config(tmp_path), small_disk / "run") as cluster:
        cluster.start_learner("--linger", 3)
        cluster.start_critic()
        cluster.start_actor("a")
        wait_until(lambda: len(list(cluster.run.checkpoints.glob("step-*"))) == checkpoints.KEPT_CHECKPOINT_COUNT)
        with (small_disk / "filler").open("wb", buffering=0) as filler:

            def fill_disk():
                with pytest.raises(OSError) as caught:
                    while True:
                        filler.write(bytes(2**20))
                assert caught.value.errno == errno.ENOSPC

            wait_until(lambda: fill_disk() or cluster.processes["learner"].poll() is not None)
        assert cluster.wait_for_exit("learner") == 1
        assert "No space left on device. The last checkpoint is unharmed" in cluster.read_log("learner")
        steps = [checkpoints.read_checkpoint(path).step for path in cluster.run.checkpoints.iterdir()]
        assert len(steps) == checkpoints.KEPT_CHECKPOINT_COUNT

        (small_disk / "filler").unlink()
        cluster.start_learner("--linger", 3, "--steps", target_step := max(steps) + 5120)
        assert [cluster.wait_for_exit(name) for name in ("learner", "critic", "a")] == [0, 0, 0]
        assert f"Continuing from step {max(steps):,}." in cluster.read_log("learner")
        assert [line["step"] for line in cluster.run.read_metrics()] == list(range(512, target_step + 1, 512))


def test_a_loss_that_is_not_finite_is_neither_published_nor_saved(tmp_path):
    settings = {"run": {"lag": 0, "checkpoint_seconds": 1e-6, "patience_seconds": 600}, "ppo": {"value_weight": 1e39}}
    with Cluster(tmp_path, make_fault_config(tmp_path, **settings)) as cluster:
        cluster.start_learner()
        cluster.start_critic()
        with connect_fake_actor(cluster.get_address("learner"), cluster.keys) as actor:
            request = actor.wait_for_request()
            actor.client.send(actor.make_response(request, collect_segment(request)))
            received_messages, learner = [], cluster.processes["learner"]
            wait_until(lambda: received_messages.append(actor.client.receive(0)) or learner.poll() is not None)
        assert learner.returncode == 1 and not any(isinstance(message, RolloutRequest) for message in received_messages)
        assert "The loss is not finite at step 0" in cluster.read_log("learner")
        checkpoint = cluster.run.load_checkpoint()
        assert checkpoint.step == 0 and all(np.isfinite(array).all() for array in checkpoint.arrays.values())
        assert cluster.run.read_metrics() == [] and cluster.read_status()["state"] == "failed"


def test_an_actor_times_out_on_an_unreachable_learner(tmp_path):
    with Cluster(tmp_path, None) as cluster:
        cluster.start_actor("a", "--give-up", 1)
        assert cluster.wait_for_exit("a") == 1
        assert (
            f"no message from the learner at {cluster.get_address('learner')} within --give-up=1 s"
            in cluster.read_log("a")
        )


def test_an_actor_that_is_busy_when_the_learner_exits_still_receives_the_shutdown(tmp_path):
    config = make_fault_config(tmp_path, agent={"method": "stack"}, novelty={"source": "none"})
    with Cluster(tmp_path, config) as cluster:
        cluster.start_learner("--linger", 2, "--steps", 512)
        with connect_fake_actor(cluster.get_address("learner"), cluster.keys) as fake_actor:
            request = fake_actor.wait_for_request()
            segment, seeds_file = collect_segment(request), (tmp_path / "faults" / "seeds")
            actor = cluster.start_actor("a")
            (tmp_path / "faults" / f"slow-{actor.pid}").touch()
            wait_until(lambda: f" {actor.pid}\n" in seeds_file.read_text())
            fake_actor.client.send(fake_actor.make_response(request, segment))
            assert cluster.wait_for_exit("learner") == 0
        (tmp_path / "faults" / f"slow-{actor.pid}").unlink()
        assert cluster.wait_for_exit("a") == 0


def test_a_critic_with_the_wrong_redis_password_ends_without_showing_it(tmp_path):
    with Cluster(tmp_path, None) as cluster, run_redis_server(tmp_path, password="right") as (url, _):
        flags = ["--listen", cluster.get_address("critic"), "--key-file", cluster.key_file]
        result = run_command("critic", *flags, "--redis", url.replace("right", "sesame"))
    assert result.returncode == 2 and "refuses the password" in result.stderr and "sesame" not in result.stderr
