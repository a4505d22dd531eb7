"""What `step` takes and returns: containers of actions, masks, rewards and termination flags."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from scripted_envs import ConstantRewardEnv, Cue, register_task, train_env
from support import make_small_config

from vsmm.agent import load
from vsmm.common.data.gym_spaces import describe_spaces
from vsmm.common.data.masks import MaskConverter
from vsmm.common.errors import InputError
from vsmm.envs.stepping.factory import make_pool
from vsmm.launch.configure import resolve_config

ENV_INDICES = np.array([0])
TERNARY_SPACE = spaces.Discrete(3)


def make_action_checking_env(action_space, mask=None, is_allowed=lambda action: True):
    class ActionCheckingEnv(ConstantRewardEnv):
        def step(self, action):
            assert action_space.contains(action) and is_allowed(action), action
            return super().step(0)

    ActionCheckingEnv.action_space = action_space
    if mask is not None:
        ActionCheckingEnv.action_masks = lambda self: mask
    return ActionCheckingEnv


@pytest.mark.parametrize(
    "action_space",
    [
        spaces.Dict({0: TERNARY_SPACE, 1: spaces.Box(-1, 1, (2,))}),
        spaces.Tuple([spaces.Dict({0: TERNARY_SPACE}), spaces.Tuple([TERNARY_SPACE])]),
    ],
    ids=str,
)
def test_actions_come_in_the_containers_of_their_space(tmp_path, action_space):
    run = train_env(tmp_path / "run", make_action_checking_env(action_space))
    action = load(run.path).act(np.zeros(1, np.float32))
    assert action_space.contains(action) and type(action) is type(action_space.sample())


def test_a_mask_by_name_is_applied(tmp_path):
    action_space = spaces.Dict({"turn": TERNARY_SPACE, "fire": TERNARY_SPACE, "speed": spaces.Box(0, 1)})
    mask = {"turn": [0, 0, 1], "fire": np.array([True, True, False])}
    make_env = make_action_checking_env(action_space, mask, lambda action: action["turn"] == 2 and action["fire"] < 2)
    assert train_env(tmp_path / "run", make_env).read_summary()["eval_mean_length"] == {"task": 12}


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([[0, 0, 1], [1, 1, 0]], "ambiguous.*by name"),
        ([0, 0, 1, 1, 1, 0], "ambiguous.*by name"),
        ({"trun": [0, 0, 1]}, r"keys \['trun'\]"),
        ({"turn": [0, 1]}, "for 'turn' must have 3 entries"),
    ],
)
def test_a_mask_that_does_not_match_a_dict_is_rejected(mask, message):
    converter = MaskConverter(
        describe_spaces(TERNARY_SPACE, spaces.Dict({"turn": TERNARY_SPACE, "fire": TERNARY_SPACE}))
    )
    with pytest.raises(InputError, match=message):
        converter.convert(mask)


class MaskInObservation(gym.Env):
    observation_space, action_space = spaces.Dict(action_mask=spaces.MultiBinary(3)), TERNARY_SPACE

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.allowed_action = self.np_random.integers(3)
        return {"action_mask": np.eye(3, dtype=np.int8)[self.allowed_action]}, {}

    def step(self, action):
        assert action == self.allowed_action
        return self.reset()[0], 0.0, self.np_random.random() < 0.3, False, {}


def test_a_mask_in_the_observation_is_applied_in_training_and_by_a_loaded_agent(tmp_path):
    agent = load(train_env(tmp_path / "run", MaskInObservation).path)
    assert [agent.act({"action_mask": mask}, 0) for mask in np.eye(3, dtype=np.int8)] == [0, 1, 2]


def test_act_requires_the_reward_and_the_mask_that_training_had(tmp_path):
    agent, frame = (
        load(train_env(tmp_path / "run", make_action_checking_env(TERNARY_SPACE, [1, 0, 1])).path),
        np.zeros(1, np.float32),
    )
    agent.act(frame, mask=[1, 0, 1])
    with pytest.raises(InputError, match="trained to see its last reward"):
        agent.act(frame, mask=[1, 0, 1])
    with pytest.raises(InputError, match="trained with action masks"):
        agent.act(frame, 0.0)
    assert {agent.act(frame, 0.0, mask=None) for _ in range(50)} == {0, 1, 2}
    agent.reset()
    with pytest.warns(UserWarning, match="trained with action masks"):
        agent.act(frame)


@pytest.mark.parametrize(
    ("action_space", "message"),
    [
        (spaces.Box(-np.inf, np.inf, (2,)), "no finite bounds"),
        (spaces.Dict(force=spaces.Box(0, np.finfo(np.float32).max)), "'force' has no finite bounds"),
        (spaces.Discrete(10**6), "MultiDiscrete"),
    ],
)
def test_actions_that_cannot_be_learned_are_rejected(action_space, message):
    with pytest.raises(InputError, match=message):
        resolve_config(make_small_config(task=register_task(make_action_checking_env(action_space))))


def test_clip_action_keeps_the_bounds_of_its_environment():
    task = register_task(make_action_checking_env(spaces.Box(20, 50)), wrappers=["ClipAction"])
    with closing(make_pool(resolve_config(make_small_config(task=task)))) as pool:
        pool.add_envs([0])
        assert (pool.spaces.action[0].low, pool.spaces.action[0].high) == ((20,), (50,))


def test_a_discrete_space_of_1000_actions_is_learned(tmp_path):
    class Wide(Cue):
        action_space = spaces.Discrete(1000)

        def step(self, action):
            return super().step(action % 2)

    assert train_env(tmp_path / "run", Wide, 12_288).read_summary()["success_rate"] > 0.8


def test_a_reward_may_be_a_number_or_an_array_of_one(tmp_path):
    class Mixed(ConstantRewardEnv):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, [2, np.array([2.0]), np.float32(2), [[2.0]]][np.random.randint(4)], *rest

    assert train_env(tmp_path / "run", Mixed).read_summary()["mean_return"] == 24


class BothFlags(ConstantRewardEnv):
    def step(self, action):
        observation, reward, terminated, _, info = super().step(action)
        return observation, reward, terminated, terminated, info


@pytest.mark.parametrize(
    ("make_env", "is_truncated"),
    [
        (BothFlags, True),
        (lambda: wrappers.TimeLimit(BothFlags(), 12), True),
        (lambda: wrappers.TimeLimit(ConstantRewardEnv(), 12), False),
    ],
)
def test_both_flags_are_a_truncation_unless_the_task_itself_terminates(make_env, is_truncated):
    with closing(make_pool(make_small_config(task=register_task(make_env)))) as pool:
        pool.add_envs([0])
        step_result = [pool.step(ENV_INDICES, np.zeros((1, 1))) for _ in range(12)][-1]
        assert (step_result.truncated[0], step_result.terminated[0]) == (is_truncated, not is_truncated)
        assert (step_result.observations[0] >= 0) == is_truncated


def test_an_evaluation_that_truncates_episodes_resets_no_instance_early(tmp_path):
    run = train_env(tmp_path / "run", lambda: Cue(length=5), eval={"every": 10**6, "max_length": 3, "episodes": 80})
    assert run.read_summary()["eval_mean_length"] == {"task": 3}
