"""The first-visit bonus, and the advantages of batches without rewards."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from batches import compute_targets, make_learner_and_batch
from support import make_small_config

from vsmm.learner import first_visits
from vsmm.learner.advantage_statistics import AdvantageStatistics
from vsmm.learner.first_visits import FirstVisits, compute_bonus_weight
from vsmm.learner.reward_counter import RewardCounter

RECALL = {"method": "recall"}


def slice_steps(batch, start, end):
    step_arrays = {name: array[:, start:end] for name, array in vars(batch).items() if getattr(array, "ndim", 0) > 1}
    return replace(
        batch,
        **step_arrays,
        starts_episode=batch.first[:, start],
        sequence_numbers=batch.sequence_numbers + (start > 0),
    )


def test_a_step_gets_a_bonus_for_a_frame_that_is_new_in_its_episode_also_across_segments():
    config = make_small_config(task={"name": "distractor", "options": {"length": 9, "kinds": 3}}, agent=RECALL)
    _, batch, digests = make_learner_and_batch(config)
    visits, is_first_visit = FirstVisits(), np.zeros(batch.done.shape)
    for n, t in np.ndindex(is_first_visit.shape):
        episode_start = max([0, *np.flatnonzero(batch.first[n, : t + 1])])
        is_first_visit[n, t] = batch.next_observations[n, t] not in batch.observations[n, episode_start : t + 1]
    for start, end in ((0, 7), (7, 16)):
        segment, novelty = slice_steps(batch, start, end), np.random.default_rng(0).random(len(digests))
        expected = np.zeros(segment.done.shape)
        for n, t in zip(*np.nonzero(is_first_visit[:, start:end] * ~segment.terminated), strict=True):
            frame = segment.next_observations[n, t]
            if (segment.next_observations == frame).any(1).sum() > 1:
                expected[n, t] = -np.log(
                    ((novelty[segment.observations] >= novelty[frame]).sum() + 1) / (expected.size + 1)
                )
        expected = (expected / expected[expected > 0].mean())[~segment.terminated]
        actual = visits.compute_bonuses(segment, digests, novelty)
        assert 0 < (expected > 0).mean() < 1 and not actual[segment.terminated].any()
        np.testing.assert_allclose(actual[~segment.terminated], expected - expected.mean())


def test_there_is_no_bonus_when_every_frame_is_new():
    _, batch, digests = make_learner_and_batch(make_small_config(task={"name": "Clock-v0"}, agent=RECALL))
    assert not FirstVisits().compute_bonuses(batch, digests).any()


class NoisyTvEnv(gym.Env):
    """Action 0 shows noise, and action 1 the next of 40 rooms."""

    observation_space, action_space = gym.spaces.Box(-1, 40, (1,), np.float64), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room = 0
        return np.zeros(1), {}

    def step(self, action):
        self.room = min(40, self.room + action)
        return np.array([self.room if action else -self.np_random.random()], float), 0.0, False, False, {}


gym.register("NoisyTvEnv-v0", NoisyTvEnv)


def test_noise_gets_no_bonus_and_new_rooms_do():
    _, batch, digests = make_learner_and_batch(make_small_config(task={"name": "NoisyTvEnv-v0"}, agent=RECALL))
    bonuses, advances = FirstVisits().compute_bonuses(batch, digests), batch.actions[..., 0] == 1
    assert bonuses[~advances].max() <= 0 < bonuses[advances].mean()


def test_there_is_no_bonus_beyond_the_digest_limit(monkeypatch):
    monkeypatch.setattr(first_visits, "MAX_SEEN_KEYS", 1)
    _, batch, digests = make_learner_and_batch(make_small_config(agent=RECALL))
    assert not FirstVisits().compute_bonuses(batch, digests).any()


def test_the_bonus_decays_with_rewards_and_also_without_any():
    assert (compute_bonus_weight(1, 200, 0), compute_bonus_weight(1, 0, 2_000_000)) == (0.5, 0.25)


@pytest.mark.parametrize(
    ("rewards", "terminated", "count"),
    [([0, 0, 0, 0], [0, 1, 0, 0], 0), ([-0.1, -0.1, 1, -0.1], [0, 0, 1, 0], 1), ([1, 1, 1, 1], [0, 1, 0, 1], 2)],
)
def test_only_informative_rewards_are_counted(rewards, terminated, count):
    (counter := RewardCounter()).add_rewards(np.array(rewards), np.array(terminated, bool))
    assert counter.reward_count == count


def test_noise_is_ignored_before_the_first_reward_and_not_scaled_up_after_it():
    ppo, batch, digests = make_learner_and_batch(make_small_config(agent={"method": "gru"}))
    start = ppo.compute_pre_update_outputs(batch, digests)
    assert not compute_targets(ppo, start).advantages.any()
    ppo.update(start, None, 0)
    assert compute_targets(ppo, start).advantages.any()
    ppo._advantage_statistics = AdvantageStatistics(variance=4)
    assert [ppo._compute_advantage_divisor(np.array([-std, std])) for std in (0.1, 3)] == [2, 3]


@pytest.mark.parametrize(("is_balanced", "expected"), [(True, [0.6 / 0.03, 0.6 / 0.25, 0.6]), (False, [0.6] * 3)])
def test_the_value_loss_is_divided_as_the_advantages_are(is_balanced, expected):
    settings = {"value_weight": 0.6, "balance_value_loss": is_balanced, "steady_advantages": False}
    ppo, _, _ = make_learner_and_batch(make_small_config(agent={"method": "gru"}, ppo=settings))
    ppo.policy.heads.values.statistics[1] = 8
    assert [ppo._compute_value_weight(np.array([-std, std])) for std in (0, 2, 100)] == pytest.approx(expected)


def test_forced_steps_pass_the_advantage_on_and_are_left_out_of_its_statistics():
    task = {"name": "vsmm/Credit-v0", "vector": True, "options": {"difficulty": 4}}
    config = make_small_config(task=task, agent={"method": "gru"}, ppo={"steady_advantages": False, "lambda_cut": 0})
    ppo, batch, digests = make_learner_and_batch(config)
    start = ppo.compute_pre_update_outputs(batch, digests)
    np.testing.assert_equal(start.decisions, batch.valid & (batch.masks.sum(-1) > 1))
    advantages, returns = ppo.compute_advantages(start, batch.rewards)
    rows, times = np.nonzero(start.decisions & (batch.terminated[:, ::-1].cumsum(1)[:, ::-1] > 0))
    for row, time in zip(rows, times, strict=True):  # the only decision of an episode that ends in this batch
        delay = batch.terminated[row, time:].argmax()
        assert returns[row, time] == pytest.approx(0.99**delay * batch.rewards[row, time + delay], abs=1e-5)
    targets = ppo.compute_targets(start, advantages, returns)
    assert len(rows) and targets.advantages[start.decisions].std() == pytest.approx(1, abs=1e-3)
    assert not targets.decision_weights[~start.decisions].any()
    assert targets.decision_weights[batch.valid].mean() == pytest.approx(1)
