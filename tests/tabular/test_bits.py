import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from gymnasium.wrappers import TransformAction, TransformObservation

from vsmm.common.errors import InputError
from vsmm.tabular.bits import MemoryBits, add_memory_bits
from vsmm.tabular.problems import PROBLEMS


def test_writes_change_one_bit_and_do_not_step_the_environment():
    env = MemoryBits(gym.make("FrozenLake-v1", is_slippery=False, max_episode_steps=2), bits=3)
    assert (env.observation_space, env.action_space) == (Discrete(16 * 8), Discrete(4 + 6))
    env.reset(seed=0)
    right, set_0, clear_0, set_2 = 2, 4, 5, 8
    for action, memory in [(set_2, 0b100), (set_0, 0b101), (set_0, 0b101), (clear_0, 0b100)]:
        assert env.step(action) == (memory, 0, False, False, {"discounted": False})
    observation, _, _, truncated, info = env.step(right)
    assert (divmod(observation, 8), truncated, info["discounted"]) == ((1, 0b100), False, True)
    assert env.reset()[0] == 0


def test_spaces_need_not_start_at_zero():
    env = TransformObservation(gym.make("load-unload-3"), lambda observation: observation + 5, Discrete(3, start=5))
    env = MemoryBits(TransformAction(env, lambda action: action + 1, Discrete(2, start=-1)))
    assert env.reset(seed=0)[0] == 0
    assert [env.step(action)[0] for action in (1, 1, 2, 0)] == [2, 4, 5, 3]


@pytest.mark.parametrize("bits", [0, 1, 3])
@pytest.mark.parametrize("name", PROBLEMS)
def test_the_tables_that_training_uses_behave_like_the_wrapper(name, bits):
    env, tables = MemoryBits(gym.make(name), bits), add_memory_bits(PROBLEMS[name], bits)
    env.reset(seed=0)
    state = None
    for action in np.random.default_rng(0).integers(len(tables.action_names), size=1000):
        if state is None:
            observation, _ = env.reset()
            state = tables.starts[env.unwrapped._state]
            assert observation == tables.observation[state]
        observation, reward, terminated, _, info = env.step(action)
        assert (reward, info["discounted"]) == (tables.reward[state, action], tables.discounted[action])
        assert observation == tables.observation[tables.next_state[state, action]]
        state = None if terminated else tables.next_state[state, action]


@pytest.mark.parametrize(
    ("name", "bits", "cause"), [("CartPole-v1", 1, "Discrete"), ("maze", -1, "between"), ("maze", 64, "between")]
)
def test_unusable_environments_and_sizes_are_rejected(name, bits, cause):
    with pytest.raises(InputError, match=cause):
        MemoryBits(gym.make(name), bits)
