"""The reported score is the task's, whatever its wrappers do and whatever state it keeps."""

import json
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from scripted_envs import ConstantRewardEnv, Cue, EpisodePerLife, register_task, train_env
from support import make_small_config, skip_missing_dependency

from vsmm.analysis.evaluation import evaluate
from vsmm.analysis.replays import replay
from vsmm.common.errors import InputError
from vsmm.envs.statefulness import detect_statefulness
from vsmm.envs.stepping.factory import make_pool
from vsmm.envs.tasks import make_env
from vsmm.launch.configure import resolve_config

ENV_INDICES = np.array([0])


class DoubleReward(gym.RewardWrapper):
    defines_task = True

    def reward(self, reward):
        return 2 * reward


@pytest.mark.parametrize(
    ("make_task", "task_wrappers", "task_return", "wrapped_return"),
    [
        (lambda: wrappers.ClipReward(ConstantRewardEnv(), -1, 1), [], 84, 12),
        (ConstantRewardEnv, ["ClipReward(0, 2)"], 84, 24),
        (lambda: wrappers.ClipReward(DoubleReward(ConstantRewardEnv()), -1, 1), [], 168, 12),
        (lambda: wrappers.TimeLimit(wrappers.ClipReward(ConstantRewardEnv(), -1, 1), 5), [], 35, 5),
        (ConstantRewardEnv, ["MaxAndSkipObservation(3)"], 84, None),
        (lambda: EpisodePerLife(ConstantRewardEnv()), [], 84, 70),
    ],
    ids=["entry point", "setting", "defines_task", "time limit", "frame skip", "lives"],
)
def test_the_return_is_measured_below_the_wrappers(tmp_path, make_task, task_wrappers, task_return, wrapped_return):
    run = train_env(tmp_path / "run", make_task, task={"wrappers": task_wrappers})
    assert run.read_summary()["eval_mean_return"] == {"task": task_return}
    for means in (run.read_summary(), run.read_metrics()[-1], evaluate(run.path, episodes=3)):
        assert (means["mean_return"], means.get("mean_wrapped_return")) == (task_return, wrapped_return)
    assert replay(run.path, tmp_path / "episode.html").total_reward == task_return


def test_the_agent_learns_from_the_wrapped_reward(tmp_path):
    run = train_env(tmp_path / "run", lambda: wrappers.TransformReward(Cue(), lambda reward: -reward), 6144)
    assert run.read_summary()["success_rate"] < 0.2


def play_randomly(task, episode_count):
    """Return the scores of `episode_count` unwrapped episodes, and the number of wrapped episodes in them."""
    scores, rng = [], np.random.default_rng(0)
    with closing(make_pool(make_small_config(task=task))) as pool:
        pool.add_envs([0])
        while sum(score.length > 0 for score in scores) < episode_count:
            if episode_scores := pool.step(
                ENV_INDICES, rng.integers(pool.spaces.discrete_action_sizes, size=(1, 1))
            ).episode_scores:
                scores += episode_scores
                pool.reset(ENV_INDICES)
    return [score for score in scores if score.length], len(scores)


@pytest.mark.parametrize("wrapper", ["PositionBonus", "ActionBonus"])
def test_a_minigrid_bonus_is_neither_return_nor_success(wrapper):
    task = {"name": "MiniGrid-LavaGapS5-v0"}
    expected, _ = play_randomly(task, 30)
    scores, _ = play_randomly(task | {"wrappers": [f"minigrid.wrappers:{wrapper}"]}, 30)
    assert [score[:3] for score in scores] == [score[:3] for score in expected]
    assert 0 < sum(score.success for score in scores) < 10 and all(score.wrapped_return > 0 for score in scores)


@pytest.mark.parametrize(
    "task_wrappers",
    [
        ["AtariPreprocessing(terminal_on_life_loss=True)"],
        ["stable_baselines3.common.atari_wrappers:AtariWrapper"],
    ],
    ids=["gymnasium", "stable-baselines3"],
)
def test_an_atari_game_counts_with_all_of_its_lives(task_wrappers):
    try:
        import ale_py  # noqa: F401
    except ImportError:
        skip_missing_dependency("ale-py is not installed")
    task = {"name": "ALE/SpaceInvaders-v5", "options": {"frameskip": 1}, "wrappers": task_wrappers}
    (score,), life_count = play_randomly(task, 1)
    assert life_count > 1 and score.task_return >= 30 and score.task_return % 5 == 0


class MaskAlternateFrames(gym.ObservationWrapper):
    def observation(self, observation):
        return observation | {"image": observation["image"] * (self.unwrapped.step_count % 2)}


def test_minigrid_pixels_show_the_view_that_a_wrapper_returns(monkeypatch):
    monkeypatch.setattr(wrappers, "MaskAlternateFrames", MaskAlternateFrames, raising=False)
    env = make_env("MiniGrid-Empty-6x6-v0", {}, ["MaskAlternateFrames"])
    env.reset(seed=0)
    frames = [(env.step(action)[0]["image"], env.unwrapped.get_pov_render(12)) for action in (1, 2, 0, 2, 1, 1)]
    assert all(np.array_equal(actual, unmasked) for actual, unmasked in frames[::2])
    assert (
        len({actual.tobytes() for actual, _ in frames[1::2]})
        == 1
        < len({unmasked.tobytes() for _, unmasked in frames[1::2]})
    )


class SequentialLevelsEnv(gym.Env):
    """Cycles through 16 levels, ignoring the seed. The first 4 succeed and the others fail, regardless of actions."""

    observation_space, action_space = spaces.Discrete(16), spaces.Discrete(2)

    def __init__(self, shows_level=True):
        self.level, self.shows_level = -1, shows_level

    def reset(self, *, seed=None, options=None):
        self.level = (self.level + 1) % 16
        return self.level * self.shows_level, {}

    def step(self, action):
        return 0, float(self.level < 4), True, False, {"is_success": self.level < 4}


@pytest.mark.parametrize("shows_level", [True, False])
def test_levels_in_order_are_all_played(tmp_path, shows_level):
    run = train_env(tmp_path / "run", lambda: SequentialLevelsEnv(shows_level), 2048, batch={"steps": 4})
    assert run.read_config().task.stateful and run.read_summary()["eval_success_rate"] == {"task": 0.25}
    assert all(0.1 < line["success_rate"] < 0.4 for line in run.read_metrics())
    result = evaluate(run.path, episodes=160)
    assert result["success_rate"] == 0.25 and "keeps state between episodes" in result["warnings"][0]


class Unseeded(Cue):
    def reset(self, *, seed=None, options=None):
        return super().reset()


@pytest.mark.parametrize("make_task", [Cue, Unseeded, ConstantRewardEnv, lambda: EpisodePerLife(ConstantRewardEnv())])
def test_a_task_without_an_order_of_episodes_is_not_stateful(make_task):
    assert not detect_statefulness(make_small_config(task=register_task(make_task)))


class NonstationaryEnv(Cue):
    """Episodes succeed during an instance's first 100 steps, and fail afterwards."""

    def step(self, action):
        return super().step(self.cue if self.total_steps < 100 else -1)


def test_an_evaluation_far_from_training_is_labelled(tmp_path):
    run = train_env(tmp_path / "run", NonstationaryEnv, 4608)
    assert (run.read_summary()["success_rate"], run.read_summary()["eval_success_rate"]) == (0, {"task": 1})
    for warnings in (run.read_summary()["warnings"], evaluate(run.path, episodes=32)["warnings"]):
        assert "new instances" in warnings[-1] and "far from training's (success 0%)" in warnings[-1]


def test_a_wrapper_with_unsaved_statistics_is_rejected():
    task = register_task(lambda: wrappers.ClipReward(wrappers.NormalizeObservation(ConstantRewardEnv()), 0, 1))
    with pytest.raises(InputError, match=r"NormalizeObservation.*standardises observations itself"):
        resolve_config(make_small_config(task=task))


def test_instances_of_record_video_write_to_separate_directories(tmp_path):
    class TextRecorder(wrappers.RecordVideo):
        """Writes where RecordVideo does, without moviepy."""

        def __init__(self, env):
            gym.Wrapper.__init__(self, env)
            gym.utils.RecordConstructorArgs.__init__(self)
            self.video_folder, self.recorded_frames = str(tmp_path), []

        def reset(self, *, seed=None, options=None):
            Path(self.video_folder, "episode-0.json").write_text(json.dumps(seed))
            return self.env.reset(seed=seed)

        def close(self):
            self.env.close()

    config = make_small_config(task=register_task(lambda: TextRecorder(Cue())))
    for _ in range(2):
        with closing(make_pool(config)) as pool:
            pool.add_envs([1, 2])
    assert sorted(json.loads(file.read_text()) for file in tmp_path.rglob("*.json")) == [1, 1, 2, 2]
