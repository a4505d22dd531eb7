"""Batched environments."""

import json
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import gymnasium as gym
import numpy as np
import pytest
import torch
from batches import make_learner_and_batch
from support import make_small_config, run_command, skip_missing_dependency, train_serially
from vector_envs import FINAL, MODES, BatchedCue

from vsmm.actor.collector import Collector
from vsmm.analysis.evaluation import evaluate
from vsmm.analysis.interventions import explain
from vsmm.analysis.replays import replay
from vsmm.common.compute.tensors import get_module_arrays
from vsmm.common.data.arrays import serialise_arrays
from vsmm.common.data.segment import merge_segments
from vsmm.common.errors import InputError
from vsmm.common.seeds import convert_to_vector_seed, make_evaluation_seeds, make_training_seeds
from vsmm.common.store.run_dir import RunDir
from vsmm.common.wire.messages import Heartbeat, RolloutRequest, RunAttempt, Sender, Setup
from vsmm.envs.probe import probe_task
from vsmm.envs.stepping.factory import make_pool
from vsmm.launch import Placement, resume, train
from vsmm.launch.configure import resolve_config
from vsmm.launch.study import run_study
from vsmm.learner.dispatcher import Dispatcher

CUE_TASK, ATTEMPT = "vector_envs:BatchedCue-v0", RunAttempt("test", 0)
RECALL = {"method": "recall"}
parametrize_mode = pytest.mark.parametrize("mode", MODES)


def make_cue_task(**options):
    return {"name": CUE_TASK, "options": options}


def collect_greedy_steps(task, policy):
    """Return each environment's valid steps over three segments, with frames as digests, and its episode returns."""
    config = make_small_config(task=task, agent=RECALL, batch={"stagger": False})
    setup, seeds = Setup(ATTEMPT, config.model_dump_json(), policy.spaces), np.arange(5, 9)
    steps_by_env = [[] for _ in seeds]
    with closing(Collector(setup)) as collector:
        collector._task_collectors[0]._ensure_envs(seeds.tolist())
        collector._task_collectors[0]._driver.agent.rng = None
        for _ in range(3):
            request = RolloutRequest(setup, 0, 0, seeds, serialise_arrays(get_module_arrays(policy)))
            policy.get_segment_layout().check(segment := collector.collect(request), len(seeds))
            batch, digests = merge_segments([segment])
            returns, digests = np.zeros(batch.done.T.shape), [*digests, None]
            returns[batch.done.T] = batch.episodes.returns
            for row, time in np.argwhere(batch.valid):
                frames = [digests[indices[row, time]] for indices in (batch.observations, batch.next_observations)]
                columns = batch.first, batch.terminated, batch.truncated, batch.masks, batch.writes
                numbers = [batch.rewards[row, time], returns[time, row], *batch.actions[row, time]]
                steps_by_env[row].append((frames, [column[row, time].tolist() for column in columns], numbers))
    return steps_by_env


@parametrize_mode
def test_a_batched_and_an_unbatched_task_give_the_same_trajectories(mode):
    policy = make_learner_and_batch(make_small_config(task={"name": "Cockpit-v0"}, agent=RECALL))[0].policy
    batched_task = {"name": "Sync-v0", "options": {"task": "Cockpit-v0", "mode": mode}}
    batched, unbatched = (collect_greedy_steps(task, policy) for task in (batched_task, {"name": "Cockpit-v0"}))
    for actual_steps, expected_steps in zip(batched, unbatched, strict=True):
        assert (len(actual_steps) == 48) if mode == "SameStep" else (24 <= len(actual_steps) < 48)
        for actual, expected in zip(actual_steps, expected_steps, strict=False):
            assert actual[:2] == expected[:2] and actual[2] == pytest.approx(expected[2], abs=1e-4)


@pytest.mark.parametrize("method", ["recall", "lstm", "guided", "vsmm-frequency"])
def test_no_value_of_a_reset_step_affects_an_update(method):
    task = {"name": "Sync-v0", "options": {"task": "Clock-v0"}}
    novelty = {"vsmm-frequency": {"warmup_steps": 0}, "lstm": {}}.get(method, {"source": "exact"})
    config, results = make_small_config(task=task, agent={"method": method}, novelty=novelty), []
    for is_corrupted in (False, True):
        ppo, batch, digests = make_learner_and_batch(config)
        is_changed = ~batch.valid & is_corrupted
        batch = replace(
            batch,
            rewards=batch.rewards + np.float32(50) * is_changed,
            log_probs=batch.log_probs - is_changed,
            actions=batch.actions * ~is_changed[..., None],
            writes=batch.writes * ~is_changed,
        )
        ppo.policy.observe(batch)
        scores = None if method == "lstm" else np.linspace(0, 1, len(digests))
        metrics = ppo.update(ppo.compute_pre_update_outputs(batch, digests), scores, 0)
        results.append((metrics, get_module_arrays(ppo.policy)))
    assert batch.visits.sum() == batch.valid.sum() < batch.valid.size
    np.testing.assert_equal(*results)


@parametrize_mode
def test_a_function_s_batch_is_solved_counted_explained_and_resumed(tmp_path, mode):
    envs = []

    def make_env(env_count, lengths):
        envs.append(BatchedCue(env_count, mode, lengths))
        return envs[-1]

    settings = {"task": {"options": {"lengths": [3]}}, "run": {"stop_at": 0.95, "steps": 60_000}}
    batch, placement = {"batch": {"segments": 2, "steps": 16}}, Placement(serial=True)
    result = train(settings | batch, tmp_path / "run", placement, vector_env=make_env)
    summary, run = result.summary, RunDir(result.run_dir)
    assert summary["solved_at_step"] and summary["mean_length"] == 3 and 0.9 < summary["mean_return"] <= 1
    assert 0 <= summary["steps"] - 3 * summary["episodes"] <= 2 * 32
    assert run.read_metrics()[0]["step"] == (384 if mode == "NextStep" else 512)
    assert {line["distinct_frames"] for line in run.read_metrics()} == {FINAL}
    assert evaluate(run.path, 50, vector_env=make_env)["success_rate"] > 0.9
    assert explain(run.path, 100, vector_env=make_env)["success_rate_without_memory"] < 0.7
    assert len(replay(run.path, tmp_path / "episode.html", vector_env=make_env).steps) == 3
    assert resume(run.path, summary["steps"] + 1, placement, vector_env=make_env).summary["steps"] > summary["steps"]


@parametrize_mode
def test_an_evaluation_does_not_favour_short_episodes(tmp_path, mode):
    config = make_small_config(task=make_cue_task(mode=mode, lengths=[1, 41], step_reward=1.0), run={"steps": 1})
    result = evaluate(run := train_serially(tmp_path / "run", config).run_dir, 401)
    assert result["episodes"] == 401 and 18 < result["mean_length"] < 24
    assert result["mean_return"] == pytest.approx(result["mean_length"] - 1 + result["success_rate"])
    assert evaluate(run, 401) == result != evaluate(run, 401, seed=1)


def play_first_episodes(task, step_count, max_length=None):
    with closing(make_pool(make_small_config(task=task), max_length=max_length)) as pool:
        pool.add_envs([0, 1, 2])
        return [pool.step(np.arange(3), np.zeros((3, 1))) for _ in range(step_count)][-1]


def test_the_score_is_measured_below_vector_wrappers():
    task = make_cue_task(lengths=[4], step_reward=7.0) | {"wrappers": ["ClipReward(0, 1)"]}
    for score in play_first_episodes(task, 4).episode_scores:
        assert (score.task_return, score.wrapped_return, score.length) == (21 + score.success, 3 + score.success, 4)


def test_max_length_truncates_a_row():
    result = play_first_episodes(make_cue_task(lengths=[9]), 3, max_length=3)
    assert result.truncated.all() and [score.length for score in result.episode_scores] == [3] * 3


class ForeignArray:
    """Has the protocols of a JAX array."""

    def __init__(self, values):
        self._values, self.shape = np.array(values), np.shape(values)

    asarray = classmethod(lambda cls, values: cls(values))

    def __array_namespace__(self):
        return ForeignArray

    def __array__(self, dtype=None, copy=None):
        return self._values


@pytest.mark.parametrize("convert", [torch.tensor, ForeignArray])
def test_other_array_types_give_the_same_run_and_get_actions_of_their_type(tmp_path, convert):
    config, placement = make_small_config(run={"steps": 1000}, task={"name": "none"}), Placement(serial=True)
    expected, actual = (
        RunDir(train(config, tmp_path / name, placement, vector_env=partial(BatchedCue, convert=function)).run_dir)
        for name, function in (("numpy", np.asarray), ("other", convert))
    )
    np.testing.assert_equal(actual.load_checkpoint().arrays, expected.load_checkpoint().arrays)


def make_mislabelled_env(num_envs):
    env = BatchedCue(num_envs, "SameStep", lengths=[1])
    env.metadata = {"autoreset_mode": "NextStep"}
    return env


gym.register("Mislabelled-v0", vector_entry_point=make_mislabelled_env)
gym.register("FixedSize-v0", vector_entry_point=lambda num_envs: BatchedCue(3))


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"batch": {"stagger": True}}, "batch.stagger advances"),
        ({"batch": {"steps": 1}}, "batch.steps must be 2"),
        ({"task": {"name": CUE_TASK, "stateful": True}}, "task.stateful advances"),
        ({"task": {"name": CUE_TASK, "vector": False}}, "only a vector entry point"),
        ({"task": {"name": CUE_TASK, "wrappers": ["TimeLimit(5)"]}}, "wrapper of a VectorEnv"),
        ({"task": {"name": "CartPole-v1", "vector": True, "wrappers": ["NormalizeObservation"]}}, "keeps statistics"),
        ({"task": {"name": "memory", "vector": True}}, "no vector entry point"),
        ({"task": make_cue_task(mode="Disabled")}, "autoreset_mode"),
        ({"task": make_cue_task(mode="")}, "autoreset_mode"),
        ({"task": make_cue_task(num_envs=4)}, "batch.envs"),
        ({"task": make_cue_task(step_reward=1e30)}, "A reward must be"),
        ({"task": {"name": "Mislabelled-v0"}}, "Correct its metadata"),
        ({"task": {"name": "FixedSize-v0"}}, "asked for 1 environments, and created 3"),
    ],
)
def test_what_a_batch_cannot_support_is_refused_by_name(sections, message):
    with pytest.raises(InputError, match=message):
        resolve_config(make_small_config(**{"task": {"name": CUE_TASK}} | sections))


def test_an_actor_gets_new_seeds_when_the_size_of_its_batch_changes():
    dispatcher, requested_seeds = Dispatcher(make_small_config(task={"name": CUE_TASK}), ATTEMPT), []
    for names in ("a", "ab", "ab"):
        for name in names:
            dispatcher.record_heartbeat(Heartbeat(Sender(name, name, 0), False, None, 0, 0), now=0)
        dispatcher.open_batch(0)
        for peer, request in dispatcher.create_requests(now=0):
            requested_seeds += [dispatcher.get_seeds(peer, request).tolist()] * (peer.sender.name == "a")
            dispatcher.record_response(peer, request, None, now=0)
    first, second, third = requested_seeds
    assert (len(first), len(second)) == (32, 16) and second == third and not set(first) & set(second)


def test_a_study_runs_gymnasium_s_batched_cartpole(tmp_path):
    (study := tmp_path / "study.toml").write_text(
        'seeds = 1\n[base]\ntask = {name = "CartPole-v1", vector = true}\nrun.steps = 8000\neval.every = 0'
    )
    assert run_study(study, tmp_path / "out") == 0 == run_study(study, tmp_path / "out")
    (result,) = (json.loads(file.read_text()) for file in tmp_path.glob("out/results/*.json"))
    assert result["summary"]["mean_return"] == result["summary"]["mean_length"] > 8


@pytest.fixture
def envpool():
    if not find_spec("envpool"):
        skip_missing_dependency("envpool is not installed")


def test_envpool_trains_from_the_command_line_and_is_seeded_for_each_evaluation(tmp_path, envpool):
    flags = "--task", "envpool:CartPole-v1", "--option", "max_episode_steps=200", "--actors", 2, "--steps", 4000
    flags += (
        "--set",
        "eval.episodes=8",
        "--set",
        "ppo.learning_rate=1e-9",
    )  # a trained policy can reach the time limit with every seed
    result = run_command("train", *flags, "--method", "gru", "--run-dir", tmp_path / "run")
    assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
    first, second, other = (evaluate(tmp_path / "run", 100, seed, greedy=True) for seed in (0, 0, 1))
    assert first == second != other and first["mean_return"] == first["mean_length"] <= 200


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("CartPole-v9", {}, "CartPole-v1"), ("Pong-v5", {"episodic_life": True}, "episodic_life")],
)
def test_an_envpool_task_that_cannot_be_used_is_named(envpool, name, options, message):
    with pytest.raises(InputError, match=message):
        probe_task(make_small_config(task={"name": f"envpool:{name}", "options": options}))


def test_evaluation_seeds_of_a_batch_differ_from_training_s():
    for seed in range(20):
        training_seeds, evaluation_seeds = make_training_seeds(seed, 0, 0, 64), make_evaluation_seeds(seed, 300)
        assert not set(map(convert_to_vector_seed, training_seeds)) & set(map(convert_to_vector_seed, evaluation_seeds))


def test_ale_s_batched_emulator_reports_unclipped_rewards():
    if not find_spec("ale_py"):
        skip_missing_dependency("ale-py is not installed")
    with closing(make_pool(make_small_config(task={"name": "ALE/SpaceInvaders-v5", "vector": True}))) as pool:
        pool.add_envs(make_evaluation_seeds(0, 1))
        assert max(pool.step(np.arange(1), np.ones((1, 1))).rewards[0] for _ in range(200)) >= 5
