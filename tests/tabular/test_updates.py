"""The two algorithms' updates, against calculations that share no code with them."""

import itertools

import numpy as np
import pytest

from vsmm.tabular import sarsa, vaps
from vsmm.tabular.bits import add_memory_bits
from vsmm.tabular.boltzmann import compute_probabilities, compute_temperatures, make_action_sampler
from vsmm.tabular.problems import load_unload
from vsmm.tabular.settings import Parameters
from vsmm.tabular.trial import Trial

LEFT, RIGHT, SET, CLEAR = range(4)
TEMPERATURE, DISCOUNT = 0.7, 0.8


def make_parameters(runs, step_size=1.0, discount=DISCOUNT, trace_decay=1.0, replacing=0.0, beta=1.0):
    values = (step_size, TEMPERATURE, discount, trace_decay, replacing, beta)
    return Parameters(*(np.full(runs, value) for value in values))


def compute_expected_error(problem, q, beta, limit):
    """E Σ_t [(1 − β) e_SARSA + β e_policy], by recursion over every trial."""
    policy = np.exp(q / TEMPERATURE) / np.exp(q / TEMPERATURE).sum(axis=1, keepdims=True)

    def compute_error_from(state, steps, moves):
        total, observation = 0.0, problem.observation[state]
        for action, probability in enumerate(policy[observation]):
            next_state, reward, is_move = problem.next_state[state, action], problem.reward[state, action], action < SET
            if reward == 0 and steps + 1 == limit:
                reward = -1.0
            delta, future_error = reward - q[observation, action], 0.0
            if reward == 0:
                next_observation = problem.observation[next_state]
                delta += (DISCOUNT if is_move else 1) * policy[next_observation] @ q[next_observation]
                future_error = compute_error_from(next_state, steps + 1, moves + is_move)
            total += probability * ((1 - beta) * delta**2 / 2 - beta * DISCOUNT**moves * reward + future_error)
        return total

    return compute_error_from(problem.starts[0], 0, 0)


def compute_expected_update(problem, q, beta, limit, sample_count):
    """Execute one run per sequence of `sample_count` actions, and weight its update by its probability."""
    action_sequences = np.array(list(itertools.product(range(4), repeat=sample_count)))
    runs, action_iterator, probability = len(action_sequences), iter(action_sequences.T), np.ones(len(action_sequences))

    def select_action(values):
        action = next(action_iterator)
        probability[:] *= compute_probabilities(values, TEMPERATURE)[np.arange(runs), action]
        return action

    tables = np.tile(q, (runs, 1, 1))
    vaps.learn(
        tables, Trial(problem, np.full(runs, problem.starts[0]), limit), select_action, make_parameters(runs, beta=beta)
    )
    assert probability.sum() == pytest.approx(1)
    return np.tensordot(probability, tables - q, axes=1)


@pytest.mark.parametrize(
    ("road", "beta", "limit", "sample_count"),
    [("U.L", 1.0, 5, 5), ("ULW", 1.0, 5, 5), ("UL", 0.0, 3, 6), ("UL", 0.4, 4, 8)],
)
def test_the_mean_vaps_update_is_the_exact_gradient(road, beta, limit, sample_count):
    """With β = 1 the error is minus the expected return."""
    problem = add_memory_bits(load_unload(road), 1)
    q = np.random.default_rng(0).normal(size=(len(problem.observation_names), 4))
    gradient = np.zeros_like(q)
    for entry in np.ndindex(q.shape):
        perturbation = np.zeros_like(q)
        perturbation[entry] = 1e-5
        above, below = (compute_expected_error(problem, q + sign * perturbation, beta, limit) for sign in (1, -1))
        gradient[entry] = (above - below) / 2e-5
    assert np.abs(gradient).max() > 1e-3
    np.testing.assert_allclose(compute_expected_update(problem, q, beta, limit, sample_count), -gradient, atol=1e-8)


def play_sarsa(q, action_sequences, limit=10, **settings):
    """Runs on the road U L. Observations: 0 is U, 1 is U with the bit set, 2 is L, 3 is L with the bit set."""
    problem = add_memory_bits(load_unload("UL"), 1)
    action_iterator = itertools.chain(np.array(action_sequences).T, itertools.repeat(np.zeros(len(q), dtype=int)))
    trial = Trial(problem, np.zeros(len(q), dtype=int), limit)
    sarsa.learn(q, trial, lambda _: next(action_iterator), make_parameters(len(q), step_size=0.5, **settings))


def test_sarsa_matches_a_worked_example():
    q = np.zeros((1, 4, 4))
    entries = (0, [0, 2, 3], [RIGHT, SET, LEFT])
    q[entries] = 0.2, 0.5, 0.6
    play_sarsa(q, [[RIGHT, SET, LEFT]], trace_decay=0.5)
    # α = 0.5, γ = 0.8, λ = 0.5
    # right: δ = 0.8 · 0.5 − 0.2 = 0.2   traces 1, 0, 0       Q = 0.3,  0.5,  0.6
    # set:   δ = 0.6 − 0.5 = 0.1         traces 0.4, 1, 0     Q = 0.32, 0.55, 0.6   (no γ in δ or the next decay)
    # left:  δ = 1 − 0.6 = 0.4           traces 0.2, 0.5, 1   Q = 0.36, 0.65, 0.8
    np.testing.assert_allclose(q[entries], [0.36, 0.65, 0.8])
    assert np.count_nonzero(q) == 3


@pytest.mark.parametrize(("replacing", "expected"), [(0.0, -1.5), (1.0, -0.5)])
def test_sarsa_traces_accumulate_or_are_replaced(replacing, expected):
    q = np.zeros((1, 4, 4))
    play_sarsa(q, [[CLEAR] * 3], limit=3, replacing=replacing)  # only the timeout has an error: −1
    assert q[0, 0, CLEAR] == expected


def test_sarsa_does_not_update_a_finished_run_while_another_continues():
    batched_q = np.random.default_rng(0).normal(size=(2, 4, 4))
    single_q = batched_q[:1].copy()
    play_sarsa(batched_q, [[RIGHT, LEFT, RIGHT, LEFT], [SET, RIGHT, SET, LEFT]])
    play_sarsa(single_q, [[RIGHT, LEFT]])
    np.testing.assert_array_equal(batched_q[:1], single_q)


def test_actions_are_sampled_with_boltzmann_probabilities():
    values, runs = np.array([0.0, 0.5, 1.0]), 40_000
    actions = make_action_sampler(np.full(runs, 0.5), np.random.default_rng(0))(np.tile(values, (runs, 1)))
    np.testing.assert_allclose(np.bincount(actions) / runs, np.exp(2 * values) / np.exp(2 * values).sum(), atol=0.01)


def test_the_temperature_decays_by_a_constant_factor():
    np.testing.assert_allclose(compute_temperatures(np.array([1.0]), np.array([0.125]), 4)[:, 0], [1, 0.5, 0.25, 0.125])
