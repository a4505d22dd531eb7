"""End-to-end runs: multi-process where the processes are under test, and otherwise serial."""

import json
import subprocess
from importlib import metadata

import numpy as np
import pytest
from support import (
    SMALL_BATCH,
    TIMEOUT_SECONDS,
    VSMM,
    invoke_command,
    make_small_config,
    train_serially,
    write_small_config,
)

from vsmm.analysis.evaluation import evaluate
from vsmm.common.config.methods import METHODS
from vsmm.common.data.arrays import select_by_prefix
from vsmm.common.store.run_dir import RunDir
from vsmm.critic_service.redis_counts import connect
from vsmm.launch import Placement, train


def load_arrays(run_dir):
    return RunDir(run_dir).load_checkpoint().arrays


def test_two_concurrent_multi_process_runs_learn_and_are_bitwise_reproducible(tmp_path, redis_url):
    """One counts in Redis and one in memory, and a third has no processes at all."""
    config = write_small_config(tmp_path, run={"actors": 2, "stop_at": 0.95, "steps": 100_000, "patience_seconds": 60})
    commands = [[*VSMM, "train", config], [*VSMM, "train", config, "--redis", redis_url]]
    processes = [subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) for command in commands]
    outputs = [process.communicate(timeout=TIMEOUT_SECONDS)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    first, second = (tmp_path / output.split("The run is in ")[1].strip() for output in outputs)
    assert first != second

    serial = train_serially(tmp_path / "serial", first / "config.toml")
    for run in (first, second):
        np.testing.assert_equal(load_arrays(run), load_arrays(serial.run_dir))
    assert not connect(redis_url).keys(f"*{json.loads((second / 'run.json').read_text())['id']}*")
    assert not any(b"p%40ss" in file.read_bytes() for file in second.rglob("*") if file.is_file())

    summary, lines = RunDir(first).read_summary(), RunDir(first).read_metrics()
    assert summary["solved_at_step"] == summary["steps"] == lines[-1]["step"]
    assert summary["success_rate"] >= 0.95 and summary["steps_per_second"] > summary["steps"] / summary["seconds"]
    assert [line["step"] for line in lines] == [SMALL_BATCH * (n + 1) for n in range(len(lines))]
    assert summary["versions"]["torch"] == metadata.version("torch") and summary["versions"]["processor"].strip()
    assert [line["policy_lag"] for line in lines] == [0] + [1] * (len(lines) - 1)
    assert select_by_prefix("critic", load_arrays(first))["total"] == summary["steps"]

    result = json.loads(invoke_command("eval", first, "--json", "--episodes", 200, "--option", "length=5"))
    assert (result["episodes"], result["mean_length"]) == (200, 7)
    assert result["success_rate"] > 0.8 and result["slot_age"]["0"] > 5


def test_lag_0_with_the_autoencoder_is_reproducible_across_processes_and_depends_on_the_seed(tmp_path):
    config = make_small_config(run={"steps": 2048, "lag": 0}, novelty={"source": "autoencoder"})
    run = train(config, tmp_path / "processes").run_dir
    np.testing.assert_equal(load_arrays(run), load_arrays(train_serially(tmp_path / "same", config).run_dir))
    other = train_serially(tmp_path / "other", config.apply_overrides({"run": {"seed": 1}})).run_dir
    assert not np.array_equal(
        load_arrays(run)["policy/heads.layer.weight"], load_arrays(other)["policy/heads.layer.weight"]
    )
    assert {line["policy_lag"] for line in RunDir(run).read_metrics()} == {0}


@pytest.mark.parametrize("method", [name for name in METHODS if name != "memoryless"])
def test_each_method_with_a_memory_learns_a_task_that_needs_one(tmp_path, method):
    agent = {"method": method, "capacity": 3 if method == "stack" else 1}
    novelty = {"warmup_steps": 1000} if "novelty.warmup_steps" in METHODS[method].settings else {}
    config = make_small_config(agent=agent, run={"stop_at": 0.95, "steps": 150_000}, novelty=novelty)
    assert train_serially(tmp_path / "run", config).summary["solved_at_step"]
    assert evaluate(tmp_path / "run")["success_rate"] > 0.9


def test_a_run_that_stops_at_its_rate_saves_the_weights_that_reached_it(tmp_path):
    stopped = train_serially(tmp_path / "stopped", make_small_config(run={"stop_at": 0.9}))
    # Under lag 1, the last batch was collected with the weights from two updates before the end.
    earlier = train_serially(
        tmp_path / "earlier", make_small_config(run={"steps": stopped.summary["steps"] - 2 * SMALL_BATCH})
    )
    np.testing.assert_equal(
        select_by_prefix("policy", load_arrays(stopped.run_dir)),
        select_by_prefix("policy", load_arrays(earlier.run_dir)),
    )


def test_memoryless_stays_at_chance(tmp_path):
    train_serially(tmp_path / "run", make_small_config(agent={"method": "memoryless"}, run={"steps": 20_000}))
    result = evaluate(tmp_path / "run", episodes=2000)
    assert 0.45 < result["success_rate"] < 0.55
    assert result["pushes_per_episode"] is None


def test_the_reward_overrides_the_hint_when_distractors_are_rarer_than_the_cue(tmp_path):
    config = {"task": {"name": "distractor"}, "run": {"stop_at": 0.99, "steps": 600_000, "actors": 1}}
    assert train(config, tmp_path / "run", Placement(serial=True)).summary["solved_at_step"]
    assert evaluate(tmp_path / "run", episodes=1000)["success_rate"] > 0.95


def test_evaluation_is_seeded_plays_every_episode_and_does_not_modify_the_run(tmp_path):
    run = train_serially(
        tmp_path / "run", make_small_config(task={"name": "memory", "options": {"size": 7}}, run={"steps": 512})
    ).run_dir
    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    result = evaluate(run, episodes=100)
    assert result == evaluate(run, episodes=100) != evaluate(run, episodes=100, seed=1)
    assert (
        evaluate(run, episodes=5, greedy=True)["pushes_per_episode"] != evaluate(run, episodes=5)["pushes_per_episode"]
    )
    # The training batch is too short to finish any long episode; evaluation waits for them.
    assert result["mean_length"] > 50
    assert before == {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}


@pytest.mark.parametrize("source", ["exact", "phash"])
def test_frames_that_never_repeat_leave_every_table_bounded(tmp_path, source, monkeypatch):
    from vsmm.actor.collector import Collector
    from vsmm.critic_service import frequency

    monkeypatch.setattr(frequency, "MAX_CACHED_HASHES", 100)
    tables, hashes, collect, score = [], [], Collector.collect, frequency.FrequencySource.score
    monkeypatch.setattr(
        Collector,
        "collect",
        lambda self, *a: (collect(self, *a), tables.append(len(self._task_collectors[0]._driver.table)))[0],
    )
    monkeypatch.setattr(
        frequency.FrequencySource, "score", lambda self, *a: (score(self, *a), hashes.append(len(self._hashes)))[0]
    )
    batch = {"segments": 1, "envs": 4, "steps": 16}
    config = make_small_config(
        task={"name": "noisy"}, batch=batch, run={"steps": 1280}, novelty={"source": source, "max_counts": 100}
    )
    lines = RunDir(train_serially(tmp_path / "run", config).run_dir).read_metrics()
    assert min(line["distinct_frames"] for line in lines) >= 64
    assert max(line["distinct_hashes"] for line in lines) <= 100
    assert max(tables) < 90 and max(hashes) < 200
