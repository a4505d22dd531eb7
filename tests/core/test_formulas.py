"""Optimised functions compared with direct implementations of the formulas."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from vsmm.agent.encoders.moments import Moments
from vsmm.agent.memories.intrinsic_reward import FrequencyRewardMemory, ReconstructionRewardMemory, RewardNormaliser
from vsmm.agent.memories.learned_write import is_rarer
from vsmm.agent.memories.queue import QueueMemory
from vsmm.agent.values import ValueScale
from vsmm.common.compute.optimizer import Adam
from vsmm.common.data.frames import EMPTY, FrameTable, look_up
from vsmm.common.seeds import make_evaluation_seeds, make_training_seeds
from vsmm.learner import objectives
from vsmm.learner.step_scale import StepScale

parametrize_rng = pytest.mark.parametrize("rng", [np.random.default_rng(seed) for seed in range(8)])


@parametrize_rng
def test_advantages_are_discounted_sums_of_td_errors(rng):
    envs, steps, (gamma, lam) = 3, int(rng.integers(1, 12)), rng.random(2)
    rewards, values, next_values = rng.normal(size=(3, envs, steps))
    terminated, truncated = rng.random((2, envs, steps)) < 0.2
    expected = np.zeros((envs, steps))
    for n, t in np.ndindex(envs, steps):
        for k in range(t, steps):
            delta = rewards[n, k] + (0 if terminated[n, k] else gamma * next_values[n, k]) - values[n, k]
            expected[n, t] += (gamma * lam) ** (k - t) * delta
            if terminated[n, k] or truncated[n, k]:
                break
    actual = objectives.compute_advantages(rewards, values, next_values, terminated, truncated, gamma, lam)
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@parametrize_rng
def test_decoupled_loss_clips_against_the_pre_update_policy_and_weights_by_the_actor(rng):
    current_probs, pre_update_probs, actor_probs = rng.uniform(0.05, 1, (3, 50))
    advantages, clip = rng.normal(size=50), 0.2
    terms = [
        min(s / b, 2) * min(p / s * a, min(max(p / s, 1 - clip), 1 + clip) * a)
        for p, s, b, a in zip(current_probs, pre_update_probs, actor_probs, advantages, strict=True)
    ]
    weighted = advantages * objectives.compute_lag_weights(np.log(pre_update_probs), np.log(actor_probs))
    actual = objectives.compute_clipped_losses(
        torch.tensor(current_probs / pre_update_probs), torch.tensor(weighted), clip
    )
    assert actual.numpy() == pytest.approx(-np.array(terms))


@parametrize_rng
@pytest.mark.parametrize("capacity", [1, 2, 4])
def test_push_is_a_bounded_list_with_the_newest_first(rng, capacity):
    slots = QueueMemory(4, 4, False, capacity, 0, 0)
    state, queues = slots.create_initial_state(5), [[] for _ in range(5)]
    for _ in range(12):
        frames, writes = rng.integers(9, size=5), rng.random(5) < 0.5
        state = slots.write(torch.tensor(frames), torch.tensor(writes), state)
        queues = [[f, *queue][:capacity] if c else queue for queue, f, c in zip(queues, frames, writes, strict=True)]
        assert state["slot_frame_indices"].tolist() == [queue + [EMPTY] * (capacity - len(queue)) for queue in queues]


def test_hint_compares_the_frame_with_the_oldest_slot():
    novelty = np.array([0.0, 0.5, 0.9])
    cases = [(0, [2, EMPTY], True), (1, [2, 0], True), (1, [0, 2], False), (1, [0, 1], False), (2, [0, 1], True)]
    frames, memories, expected = map(np.array, zip(*cases, strict=True))
    assert is_rarer(novelty, frames, memories).tolist() == expected.tolist()


def test_memory_scores_match_known_values():
    memories = np.array([[0, 1], [1, EMPTY], [EMPTY, EMPTY]])
    # Frequencies 0.75 and 0.25: (0.25 + 0.75) − 2, then 0.75 − 2, then −2.
    assert FrequencyRewardMemory.compute_scores(look_up(np.array([0.25, 0.75]), memories, 0)).tolist() == [
        -1,
        -1.25,
        -2,
    ]
    # Errors 0.5 and 0.25: (0.5 + 0.25) / 2, then 0.25 / 2, then 0.
    assert ReconstructionRewardMemory.compute_scores(look_up(np.array([0.5, 0.25]), memories, 0)).tolist() == [
        0.375,
        0.125,
        0,
    ]


def test_normaliser_matches_known_values():
    normaliser = RewardNormaliser()
    bonuses = normaliser.compute_bonuses(np.array([[0.0, 1.0], [4.0, 2.0]]), decay=0.5)
    # Step 1, R = (0, 4): μ = 0/2 + 2/2 = 1 and σ² = 1/2 + (1 + 9)/2/2 = 3. (0 − 1)/√3 and (4 − 1)/√3 are clipped.
    # Step 2, R = (1, 2): μ = 1/2 + 1.5/2 = 1.25 and σ² = 3/2 + (0.0625 + 0.5625)/2/2 = 1.65625.
    np.testing.assert_allclose(bonuses, [[0, 0], [1, 0.75 / math.sqrt(1.65625)]])
    assert (normaliser.mean, normaliser.variance) == (1.25, 1.65625)


def test_equal_scores_give_no_bonus_once_the_deviation_is_zero():
    bonuses = RewardNormaliser().compute_bonuses(np.full((3, 3000), 0.1), decay=0.5)
    assert np.isfinite(bonuses).all()
    assert bonuses[:, -1].max() < 1e-6


def test_a_persistent_difference_between_environments_keeps_its_bonus():
    scores = np.repeat([[0.0], [1.0]], 2000, axis=1)
    assert RewardNormaliser().compute_bonuses(scores, decay=0.9)[:, -1] == pytest.approx([0, 1])


def observe_returns(step_scale, returns, batch_count):
    for _ in range(batch_count):
        step_scale.observe_returns(np.resize(np.array(returns, float), 100 if returns else 0))
    return step_scale.get_value(min_value=0.05)


@pytest.mark.parametrize("unit", [1e-4, 1, 1e4])
def test_the_step_scale_falls_as_the_mean_return_nears_the_best_and_rises_slowly(unit):
    step_scale = StepScale()
    assert [observe_returns(step_scale, returns, 20) for returns in ([], [0], [0, unit])] == [1, 1, 1]
    assert observe_returns(step_scale, [unit] * 9 + [0], 20) == pytest.approx(0.4)
    assert observe_returns(step_scale, [unit], 20) == 0.05
    assert observe_returns(step_scale, [0], 5) == pytest.approx(0.1)
    assert observe_returns(step_scale, [0], 50) == 1


@pytest.mark.parametrize("stages", [[[-200]], [[-5000], [-100, -50]], [[-0.92, -0.85]], [[0] * 99 + [1]]])
def test_an_unsolved_task_keeps_the_full_step_size(stages):
    step_scale = StepScale()
    assert [observe_returns(step_scale, returns, 50) for returns in stages] == [1] * len(stages)


@pytest.mark.parametrize(
    ("step_reward", "termination_counts", "expected"),
    [
        (1, [90, 10], 1),
        (1, [90, 2], 0.2),
        (1, [90, 0], 0.01),
        (1, [2], 1),
        (1, [0], 1),
        (0, [90, 0], 1),
        (-1, [90, 0], 1),
    ],
)
def test_the_step_scale_falls_with_the_terminations_only_if_survival_is_paid(step_reward, termination_counts, expected):
    step_scale = StepScale()
    for count in np.repeat(termination_counts, 50):
        step_scale.observe_rewards(np.full(2048, step_reward, float), np.arange(2048) < count)
    assert step_scale.get_value(min_value=0.01) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("full_step_kl", "max_kl", "expected"), [(3, 0.1, 0.1), (0.02, 0.1, 1), (0, 0.1, 1), (3, 0, 1)]
)
def test_the_step_scale_steers_the_kl_divergence_down_to_its_target(full_step_kl, max_kl, expected):
    step_scale = StepScale()
    for _ in range(50):
        step_scale.observe_kl(full_step_kl * step_scale.get_value(min_value=1) ** 2, max_kl)
    assert step_scale.get_value(min_value=1) == pytest.approx(expected)


def test_reward_noise_is_high_only_at_uncorrelated_rewards_of_full_size():
    rng, times = np.random.default_rng(0), np.arange(2048.0).reshape(64, 32)
    assert objectives.compute_reward_noise(rng.choice([-3.0, 3.0], (64, 32)), 3).mean() == pytest.approx(1, abs=0.05)
    velocities = np.convolve(rng.normal(size=2050), np.ones(3), "valid").reshape(64, 32)  # with a mean of 0
    for rewards in (0 * times, 1 + 0 * times, 1 + np.sin(times / 20), times[:, :1], velocities):
        assert objectives.compute_reward_noise(rewards, 1).max() < 0.01
    is_goal = times % 32 == 9
    noise = objectives.compute_reward_noise(np.where(is_goal, 1, -0.01), 1)
    assert noise[~is_goal].max() <= 0.01 and noise[is_goal].min() > 0.9


@pytest.mark.parametrize(("reward_count", "expected"), [(0, 1), (10, 1), (20, 0.5), (30, 0), (100, 0)])
def test_sparsity_follows_the_share_of_steps_with_a_reward_and_ignores_a_small_step_cost(reward_count, expected):
    rewards = np.where(np.arange(100) < reward_count, -500, -5)
    assert objectives.compute_sparsity(rewards, reward_size=500) == pytest.approx(expected)


@parametrize_rng
def test_running_moments_are_those_of_all_that_was_observed(rng):
    moments, batches = (
        Moments(3, resolution=2**-52),
        [rng.normal([1e9, 0, 5], [1, 1e-6, 0], (size, 3)) for size in (1, 40, 7)],
    )
    for batch in batches:
        moments.observe(torch.from_numpy(batch))
    all_values = np.concatenate(batches)
    z = (all_values - all_values.mean(0))[:, :2] / all_values.std(0)[:2]
    actual = moments(torch.from_numpy(all_values)).numpy()
    np.testing.assert_allclose(actual, np.pad(np.sign(z) * np.log1p(np.abs(z)), [(0, 0), (0, 1)]), atol=1e-4)


@parametrize_rng
def test_updating_the_return_moments_preserves_denormalised_values(rng):
    scale, layer, features = ValueScale(), nn.Linear(4, 1), torch.randn(9, 4)
    scale.observe(np.array([0, 3.0]), np.zeros(2, bool), True, layer.weight[0], layer.bias[0])
    before, returns = scale.denormalise(layer(features)).detach(), rng.normal(50, 20, 1000)
    for _ in range(200):
        scale.update_moments(returns, layer.weight[0], layer.bias[0])
    torch.testing.assert_close(scale.denormalise(layer(features)), before, atol=1e-3, rtol=1e-3)
    assert scale.statistics.tolist() == pytest.approx([returns.mean(), returns.std(), 3], rel=0.01)


def test_adam_matches_torch_with_gradient_clipping():
    torch.manual_seed(0)
    model, reference_model, inputs = nn.Linear(4, 3), nn.Linear(4, 3), torch.randn(6, 5, 4)
    reference_model.load_state_dict(model.state_dict())
    optimizer, reference_optimizer = (
        Adam(model, 0.01, max_gradient_norm=0.5),
        torch.optim.Adam(reference_model.parameters(), 0.01, eps=1e-5),
    )
    for scale, rows in zip([1, 0.01] * 3, inputs, strict=True):
        optimizer.step(scale * model(rows).square().sum())
        reference_optimizer.zero_grad()
        (scale * reference_model(rows).square().sum()).backward()
        nn.utils.clip_grad_norm_(reference_model.parameters(), 0.5)
        reference_optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference_model.state_dict())


def test_frame_table_copies_indexes_and_discards_frames():
    table, buffer = FrameTable(), np.zeros((2, 2, 1), np.uint8)
    indices = []
    for value in (5, 6, 5, 7):
        buffer[:] = value
        indices.append(table.add([buffer]))
    assert indices == [0, 1, 0, 2]
    retained_indices = np.array([2, EMPTY, 0], np.int32)
    table.retain(retained_indices)
    assert retained_indices.tolist() == [1, EMPTY, 0]
    assert [table[index][0][0, 0, 0] for index in range(len(table))] == [5, 7]
    assert table.add([buffer]) == 1


def test_training_and_evaluation_never_share_a_seed():
    training = [
        seed
        for attempt in (0, 1, 2047)
        for first in (0, 2**20 - 99)
        for seed in make_training_seeds(3, attempt, first, 99)
    ]
    assert len(set(training)) == len(training)
    assert max(training) < 2**31 <= min(make_evaluation_seeds(3, 99)) <= max(make_evaluation_seeds(3, 99)) < 2**32
    assert not set(training) & set(make_training_seeds(4, 0, 0, 99))
