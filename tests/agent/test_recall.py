"""Training and inspection of `recall`. tests/core/test_learner.py compares its loss with a step-by-step reference."""

import json

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from support import SMALL_BATCH, invoke_command, make_small_config, train_serially

from vsmm.agent.encoders.pictures import PaletteEncoder
from vsmm.agent.surprisal import compute_novelty_surprisal
from vsmm.analysis.episode import record_episode
from vsmm.analysis.evaluation import evaluate
from vsmm.analysis.replays import replay
from vsmm.analysis.saved import SavedRun
from vsmm.common.errors import InputError
from vsmm.common.store.run_dir import RunDir
from vsmm.envs.builtin.distractor import CUES, draw_frame
from vsmm.envs.tasks import TASKS, make_env
from vsmm.launch.configure import configure, resolve_config

RECALL = {"method": "recall"}


def test_surprisal_matches_known_values():
    actual = compute_novelty_surprisal(np.array([0.1, 0.9, 0.5, 0.9]), visits=np.array([90, 2, 6, 1]))
    np.testing.assert_allclose(actual, -np.log(np.array([100, 4, 10, 4]) / 100))


def test_recall_config_is_the_same_on_every_task_unless_images_rarely_repeat():
    configs = {
        name: configure({"task": {"name": name}, "agent": RECALL})
        for name in [*TASKS, "MortarMayhem-Grid-v0", "CartPole-v1"]
    }
    assert {name for name, config in configs.items() if config.slots == 32} == {"noisy", "clutter"}
    assert (
        len(
            {
                config.apply_overrides({"agent": {"capacity": 1}}).model_dump_json(exclude={"task", "eval"})
                for config in configs.values()
            }
        )
        == 1
    )
    assert configure({"task": {"name": "noisy"}, "agent": RECALL | {"capacity": 128}}).slots == 128
    with pytest.raises(InputError, match=r"agent\.readers does not apply"):
        resolve_config(configure({"agent": RECALL | {"readers": 2}}))


def test_recall_state_does_not_grow_with_the_episode_and_few_ages_are_reported(tmp_path):
    task = {"name": "distractor", "options": {"length": 300}}
    config = make_small_config(task=task, agent=RECALL, batch={"envs": 1, "steps": 128}, run={"steps": 1024})
    run = train_serially(tmp_path / "run", config).run_dir
    assert list(RunDir(run).read_metrics()[-1]["slot_age"]) == ["0", "1", "2", "4", "8", "16", "32", "64", "127"]
    last_step = record_episode(SavedRun(run)).steps[-1]
    assert (
        len(set(last_step.slots)) == 128
        and last_step.slots[:3] == [300, 299, 298]
        and set(range(301 - 63, 301)) < set(last_step.slots)
        and last_step.dropped < 301 - 63
    )


@pytest.fixture(scope="module")
def solved_run(tmp_path_factory):
    """A solved run with 4 slots, on a task whose cue is followed by 8 steps of corridor and rarer distractors."""
    task = {"name": "distractor", "options": {"length": 8, "rate": 0.25, "kinds": 8}}
    config = make_small_config(
        task=task, agent=RECALL | {"capacity": 4}, run={"stop_at": 0.99, "steps": 600 * SMALL_BATCH}
    )
    return train_serially(tmp_path_factory.mktemp("recall") / "run", config).run_dir


def test_recall_learns_to_retain_and_read_the_cue_and_the_replay_shows_it(solved_run, tmp_path):
    assert evaluate(solved_run)["success_rate"] > 0.95
    episode = replay(solved_run, tmp_path / "episode.gif", greedy=True)
    assert dict(episode.steps[-1].reads)[0] > 0.5
    assert [step.dropped is None for step in episode.steps] == [True] * 4 + [False] * 6
    for step, next_step in zip(episode.steps[4:], episode.steps[5:], strict=False):
        assert set(step.slots) - set(next_step.slots) == {step.dropped}
    assert any((episode.frames[0] == draw_frame(cue)).all() for cue in CUES)


def test_explain_finds_the_cue_among_distractors(solved_run):
    result = json.loads(invoke_command("explain", solved_run, "--json"))
    frames = result["frames"]
    assert result["causal_steps"].count([0]) >= 90 and frames["steps"][0] == {
        "step": 0,
        "share": pytest.approx(1, abs=0.05),
    }
    assert frames["emptied"]["success_rate"] < 0.65 and frames["others_emptied"]["success_rate"] > 0.85
    assert frames["swapped"]["flip_interval"][0] > 0.5
    assert "causal steps, from 1: 1 (" in invoke_command("explain", solved_run, "--episodes", 20)


def test_clutter_shows_each_cue_once_and_rewards_recalling_both():
    env, answers = make_env("clutter"), set()
    for seed in range(30):
        frames = np.stack([env.reset(seed=seed)[0], *(env.step(0)[0] for _ in range(16))])
        red, green, yellow, magenta = (
            int((frames == colour).all(-1).sum()) for colour in ((255, 0, 0), (0, 255, 0), (255, 255, 0), (255, 0, 255))
        )
        assert sorted((red, green)) == sorted((yellow, magenta)) == [0, 9] and (frames[-1, 0] == 255).all()
        answers.add(answer := bool(green) + 2 * bool(magenta))
        assert env.step(answer)[1:3] == (1.0, True)
    assert answers == {0, 1, 2, 3}


def test_frames_that_the_critic_did_not_score_have_no_surprisal_and_change_no_others():
    novelty, visits = np.array([0.9, np.nan, 0.1, np.nan]), np.array([1, 50, 7, 3])
    actual = compute_novelty_surprisal(novelty, visits)
    assert (
        np.isnan(actual[1::2]).all()
        and actual[::2].tolist() == compute_novelty_surprisal(novelty[::2], visits[::2]).tolist()
    )


def test_the_palette_detects_a_small_patch_regardless_of_position_and_background():
    encoder, images = (
        PaletteEncoder(Box(0, 255, (36, 36, 3), np.uint8), 8),
        torch.zeros(3, 36, 36, 3, dtype=torch.uint8),
    )
    images[0, :2, :2, 0] = images[1, 20:22, 7:9, 0] = 255
    images[1:, :12, 12:, 2] = 200
    assert encoder.count_colours(images)[:, 3].tolist() == [5, 5, 0]  # pure red
