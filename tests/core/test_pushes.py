"""Push decisions and hints other than per-frame novelty: the surprise source and the fixed rule."""

from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
import torch
from batches import compute_slot_history, decode_episode_and_step, get_images, make_learner_and_batch
from support import make_small_config, train_serially

from vsmm.agent.core import Novelty
from vsmm.agent.memories import learned_write, rarer
from vsmm.agent.memories.queue import count_steps_since_push
from vsmm.analysis.episode import record_episode
from vsmm.analysis.saved import SavedRun
from vsmm.common.errors import InputError
from vsmm.critic_service.sources import make_source
from vsmm.envs.builtin.distractor import draw_frame
from vsmm.learner.transitions import Transitions


class Signs(gym.Env):
    """Shows two of six signs, each for three steps and then a blank. The same sign may come twice."""

    observation_space, action_space = gym.spaces.Box(0, 255, (36, 36, 3), np.uint8), gym.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.remaining_frames = [
            frame_id for sign in self.np_random.integers(1, 7, 2) for frame_id in (sign, sign, sign, 0)
        ]
        return draw_frame(self.remaining_frames.pop(0)), {}

    def step(self, action):
        terminated = not self.remaining_frames
        return draw_frame(0 if terminated else self.remaining_frames.pop(0)), 0.0, terminated, False, {}


gym.register("Signs-v0", Signs)


def test_surprise_is_one_minus_the_frames_frequency_given_its_context():
    config = make_small_config(task={"options": {"length": 5, "rate": 0.5, "kinds": 2}}, novelty={"source": "surprise"})
    source, counts = make_source(config, spaces=None), Counter()
    source.restore(0, None)
    for batch_number in (1, 2):
        _, batch, digests = make_learner_and_batch(config, seed=batch_number)
        keys = {}
        for n, t in np.ndindex(batch.done.shape):
            episode_starts = [s for s in range(t + 1) if (batch.done[n, s - 1] if s else batch.starts_episode[n])]
            if episode_starts or t >= 2:
                context_steps = range(max([t - 2, *episode_starts]), t)
                context = (
                    *(digests[batch.observations[n, s]] for s in context_steps),
                    *batch.actions[n, context_steps[-1:], 0],
                )
                keys[n, t] = ("context", context), ("outcome", context, digests[batch.observations[n, t]])
                counts.update(keys[n, t])
        expected = np.full(batch.done.shape, np.nan)
        for step, (context, outcome) in keys.items():
            expected[step] = 1 - counts[outcome] / counts[context]

        transitions = Transitions(batch, digests, 1)
        novelty, _ = source.score(batch_number, transitions.keys, None, transitions.visits)
        np.testing.assert_allclose(transitions.compute_surprise(novelty), expected, atol=1e-9)
        assert np.isnan(expected).any() and np.nanstd(expected) > 0.1


def test_with_surprise_a_sign_shown_for_three_steps_is_kept_once(tmp_path):
    config = make_small_config(
        task={"name": "Signs-v0"},
        agent={"capacity": 2, "readers": 2, "clock": 4},
        novelty={"source": "surprise", "hint_weight": 5},
        ppo={"min_pace": 1, "epochs": 4},
        run={"steps": 12_000},
    )
    run = SavedRun(train_serially(tmp_path / "run", config).run_dir)
    episodes = [record_episode(run, seed, greedy=True) for seed in range(20)]
    assert {tuple(t for t, step in enumerate(episode.steps) if step.pushed) for episode in episodes} == {(0, 4)}
    assert any(episode.steps[0].frame == episode.steps[4].frame for episode in episodes), "also the same sign twice"


def test_surprise_needs_segments_long_enough_for_a_context():
    with pytest.raises(InputError, match=r"batch\.steps must be 3"):
        make_small_config(novelty={"source": "surprise"}, batch={"steps": 2})


def test_a_step_without_a_hint_gets_no_gradient():
    logits = torch.zeros(3, requires_grad=True)
    learned_write.compute_hint_loss(logits, torch.tensor([1, 0, np.nan])).backward()
    assert logits.grad.tolist() == pytest.approx([-1 / 6, 1 / 6, 0])


def test_the_clock_counts_from_the_last_push_or_the_start_also_across_segments():
    ppo, batch, _ = make_learner_and_batch(make_small_config(task={"name": "Clock-v0", "options": {"length": 40}}))
    first_slot = compute_slot_history(batch)[..., 0]
    times, push_times = (
        decode_episode_and_step(get_images(batch)[index])[1] for index in (batch.observations, first_slot)
    )
    assert batch.state["ages"].max() > 2
    assert (
        count_steps_since_push(ppo.policy.get_step_history(batch))
        == np.where(first_slot < 0, times, times - push_times)
    ).all()


def test_the_rule_stores_the_most_visited_frames_and_treats_others_as_new(monkeypatch):
    monkeypatch.setattr(rarer, "NOVELTY_TABLE_SIZE", 3)
    rule = rarer.RarerFrameMemory(4, hidden=4, products=False, capacity=1, readers=0, clock=0)
    digests = [bytes([number] * 16) for number in (200, 7, 90, 255, 1)]
    keys = torch.from_numpy(rarer.convert_digests_to_keys(digests))
    rule.compute_auxiliary_targets(
        None, Novelty(np.array([0.1, 0.2, 0.3, 0.4]), digests[:4], visits=np.array([5, 1, 9, 2])), 0
    )
    assert rule.look_up_novelty(keys).tolist() == [0.1, np.inf, 0.3, 0.4, np.inf]
    rule.compute_auxiliary_targets(None, Novelty(np.array([0.5]), digests[4:], visits=np.array([1])), 0)
    assert rule.look_up_novelty(keys).tolist() == [np.inf] * 4 + [0.5]


def test_a_saved_rule_pushes_only_rarer_frames_and_so_loses_the_cue_to_distractors(tmp_path):
    task = {"options": {"length": 6, "rate": 0.25, "kinds": 4}}
    config = make_small_config(task=task, agent={"method": "rarer"}, run={"steps": 2048})
    run, lost_cue_count = SavedRun(train_serially(tmp_path / "run", config).run_dir), 0
    for seed in range(10):
        episode = record_episode(run, seed)
        frame_ids = [
            next(n for n in range(8) if (draw_frame(n) == episode.frames[s.frame]).all()) for s in episode.steps
        ]
        first_distractor = [t for t, frame_id in enumerate(frame_ids) if frame_id >= 4][:1]
        assert [t for t, step in enumerate(episode.steps) if step.pushed][:2] == [0, *first_distractor]
        assert not any(
            step.pushed for step, frame_id in zip(episode.steps, frame_ids, strict=True) if frame_id in (2, 3)
        )
        lost_cue_count += len(first_distractor)
    assert lost_cue_count
