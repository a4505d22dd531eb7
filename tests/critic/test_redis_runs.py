"""End-to-end runs with their counts in a real Redis."""

import subprocess
from contextlib import closing

import numpy as np
from support import (
    TIMEOUT_SECONDS,
    VSMM,
    make_small_config,
    run_command,
    run_redis_server,
    wait_until,
    write_small_config,
)

from vsmm.common.wire.messages import RestoreRequest, RunAttempt, ScoreRequest, Setup, SnapshotRequest
from vsmm.critic_service.redis_counts import connect
from vsmm.critic_service.service import make_critic
from vsmm.envs.probe import probe_task


def begin_attempt(critic, attempt):
    config = make_small_config(novelty={"source": "exact"})
    setup = Setup(attempt, config.model_dump_json(), probe_task(config).spaces)
    assert critic.answer(RestoreRequest(0, setup, 0, None)).status == "done"


def score_batch(critic, attempt, batch):
    return critic.answer(ScoreRequest(batch, attempt, batch, np.zeros((1, 16), np.uint8), None, np.array([1]))).status


def test_a_run_and_its_copy_are_isolated_and_close_independently(redis_url):
    attempt = RunAttempt("copied", 0)
    with closing(make_critic(redis_url, "cpu")) as original:
        with closing(make_critic(redis_url, "cpu")) as copy:
            begin_attempt(original, attempt)
            begin_attempt(copy, attempt)
            assert [score_batch(critic, attempt, batch) for batch in (1, 2) for critic in (original, copy)] == [
                "done"
            ] * 4
        assert score_batch(original, attempt, 3) == original.answer(SnapshotRequest(0, attempt, 3)).status == "done"
    assert not connect(redis_url).keys("vsmm:{copied}:*")


def test_rollbacks_leave_no_keys_behind(redis_url):
    client = connect(redis_url)
    with closing(make_critic(redis_url, "cpu")) as critic:
        for restart_count in range(6):
            begin_attempt(critic, attempt := RunAttempt("rolled", restart_count))
            assert score_batch(critic, attempt, 1) == "done"
            assert len(client.keys("vsmm:{rolled}:*")) == 2
    assert not client.keys("vsmm:{rolled}:*")


def test_a_redis_without_scripts_is_refused_before_there_is_a_run(tmp_path):
    with run_redis_server(tmp_path, password="hunter2") as (url, _):
        connect(url).execute_command("ACL", "SETUSER", "default", "-@scripting")
        result = run_command("train", write_small_config(tmp_path), "--redis", url, "--run-dir", tmp_path / "run")
    [line] = result.stderr.splitlines()
    assert result.returncode == 2 and "+@scripting" in line and "hunter2" not in line
    assert not (tmp_path / "run").exists()


def test_a_redis_at_maxmemory_ends_the_run(tmp_path):
    with run_redis_server(tmp_path) as (url, _):
        client, config = connect(url), write_small_config(tmp_path, run={"steps": 10**9})
        command = [*VSMM, "train", config, "--redis", url, "--run-dir", tmp_path / "run"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                wait_until(lambda: (tmp_path / "run" / "summary.json").exists())
                client.config_set("maxmemory", 1)
                stderr = process.communicate(timeout=TIMEOUT_SECONDS)[1]
            finally:
                process.kill()
    assert process.returncode == 1 and stderr.count("is at its maxmemory") == 1 and "Traceback" not in stderr


def test_a_redis_that_repeatedly_evicts_the_counts_ends_the_run(tmp_path):
    task, novelty = {"name": "noisy"}, {"source": "exact"}
    config = write_small_config(tmp_path, task=task, novelty=novelty, run={"steps": 10**9, "checkpoint_seconds": 3600})
    with run_redis_server(tmp_path) as (url, _):
        client = connect(url)
        client.config_set("maxmemory-policy", "volatile-lru")
        client.config_set("maxmemory", client.info("memory")["used_memory"] + 100_000)
        result = run_command("train", config, "--redis", url, "--run-dir", tmp_path / "run", "--serial")
        assert client.info("stats")["evicted_keys"] >= 4
    assert result.returncode == 1 and "Raise its maxmemory" in result.stderr.splitlines()[-1]
