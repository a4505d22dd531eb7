import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from vsmm.tabular.bits import add_memory_bits
from vsmm.tabular.exact import compute_expected_visits, optimal_length
from vsmm.tabular.problems import PROBLEMS, load_unload, maze

LEFT, RIGHT = 0, 1


@pytest.mark.parametrize("name", PROBLEMS)
def test_each_problem_is_a_valid_registered_environment(name):
    check_env(gym.make(f"vsmm.tabular:{name}").unwrapped, skip_render_check=True)


@pytest.mark.parametrize(
    ("name", "actions", "reward"),
    [
        ("load-unload-3", [RIGHT] * 2 + [LEFT] * 2, 1),
        (
            "load-unload",
            [RIGHT] * 3 + [LEFT] * 4 + [RIGHT] * 5 + [LEFT] * 4,
            1,
        ),  # returning unloaded does not terminate
        ("two-loads", [RIGHT] * 4 + [LEFT] * 4, 1),
        ("two-loads", [RIGHT] * 5 + [LEFT] * 5, -1),
        ("baird-moore", [1, 1, 0, 1, 1, 1], 1),
    ],
)
def test_only_the_last_action_is_rewarded_and_ends_the_trial(name, actions, reward):
    env = gym.make(name)
    env.reset(seed=0)
    steps = [env.step(action) for action in actions]
    assert [step[1:3] for step in steps] == [(0, False)] * (len(actions) - 1) + [(reward, True)]
    assert steps[-1][4]["is_success"] == (reward > 0)


def test_the_maze_has_eleven_cells_six_wall_patterns_and_ten_starts():
    problem = PROBLEMS["maze"]
    assert (len(problem.observation), len(problem.observation_names), len(problem.starts)) == (11, 6, 10)


@pytest.mark.parametrize(
    ("name", "bits", "length"),
    [("load-unload", 1, 9), ("load-unload", 0, None), ("load-unload-3", 2, 5), ("two-loads", 1, 9), ("maze", 0, None)],
)
def test_optimal_lengths(name, bits, length):
    assert optimal_length(add_memory_bits(PROBLEMS[name], bits)) == length


def compute_trial_length(problem, policy, state):
    for step in range(1, len(problem.observation) + 1):
        action = policy[problem.observation[state]]
        if reward := problem.reward[state, action]:
            return step if reward > 0 else np.inf
        state = problem.next_state[state, action]
    return np.inf


@pytest.mark.parametrize("base_problem", [load_unload("U..L"), maze(["..G.."])])
def test_the_search_agrees_with_exhaustive_enumeration(base_problem):
    problem = add_memory_bits(base_problem, 1)
    policies = itertools.product(range(len(problem.action_names)), repeat=len(problem.observation_names))
    totals = (sum(compute_trial_length(problem, policy, start) for start in problem.starts) for policy in policies)
    assert optimal_length(problem) == min(totals) / len(problem.starts)


def test_without_a_bit_even_a_stochastic_policy_is_far_from_nine_steps():
    problem, probabilities = PROBLEMS["load-unload"], np.linspace(0, 1, 11)
    lengths = [
        compute_expected_visits(problem, np.column_stack([left, np.subtract(1, left)]), limit=36).sum()
        for left in itertools.product(probabilities, repeat=3)
    ]
    assert min(lengths) > 25


def test_expected_visits_of_a_random_walk():
    """Crossing n = 4 cells from a reflecting boundary takes n² steps on average, once each way."""
    policy = np.array([[0, 1], [0.5, 0.5], [1, 0]])
    assert compute_expected_visits(PROBLEMS["load-unload"], policy, limit=1000).sum() == pytest.approx(32)
