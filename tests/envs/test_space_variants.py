"""One small task with varied spaces. No variant may need many more steps than the plain one."""

import re
import subprocess
import sys
import threading
from importlib.util import find_spec

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from support import (
    SMALL_BATCH,
    TIMEOUT_SECONDS,
    make_small_config,
    run_command,
    skip_missing_dependency,
    train_serially,
)

from vsmm.analysis.episode import record_episode
from vsmm.analysis.evaluation import evaluate
from vsmm.analysis.interventions import Explainer, explain
from vsmm.analysis.replays import replay
from vsmm.analysis.saved import SavedRun
from vsmm.analysis.watch.memory_summary import summarise_memory
from vsmm.common.config.methods import METHODS
from vsmm.common.errors import InputError
from vsmm.common.plugins import LOCAL_DEFINITIONS
from vsmm.common.store.run_dir import RunDir
from vsmm.envs.probe import probe_task
from vsmm.launch import Placement, resume, train


def draw_cue_image(frame_id, side, background, foreground, dtype):
    image = np.full((side, side), background, dtype)
    if frame_id:
        image[[np.s_[:, : side // 2], np.s_[:, side // 2 :], np.s_[side // 3 : side // 2]][frame_id - 1]] = foreground
    return image


def make_image_form(side, background, foreground, dtype, high):
    return spaces.Box(0, high, (side, side), dtype), lambda frame_id, rng: draw_cue_image(
        frame_id, side, background, foreground, dtype
    )


def draw_table(frame_id, rng):
    values = draw_cue_image(frame_id, 12, 0, 0.01, np.float32)
    values[0, 0] = 1e6
    return values


FORMS = {
    "plain": make_image_form(12, 0, 255, np.uint8, 255),
    "small codes": make_image_form(12, 0, 1, np.uint8, 255),
    "depths": make_image_form(12, 1000, 900, np.uint16, 65535),
    "large depths": make_image_form(40, 1000, 900, np.uint16, 65535),
    "a table with one large entry": (spaces.Box(0, 1e6, (12, 12), np.float32), draw_table),
    "discrete": (spaces.Discrete(4, start=7), lambda frame_id, rng: frame_id + 7),
    "far from zero": (spaces.Box(-np.inf, np.inf, (4,), np.float64), lambda frame_id, rng: 1e9 + np.eye(4)[frame_id]),
    "noisy": (
        spaces.Box(-np.inf, np.inf, (4,), np.float64),
        lambda frame_id, rng: np.eye(4)[frame_id] + rng.normal(0, 0.02, 4),
    ),
    "with an image": (
        spaces.Dict(camera=spaces.Box(0, 255, (12, 12), np.uint8), cue=spaces.MultiBinary(4)),
        lambda frame_id, rng: {
            "camera": draw_cue_image(3, 12, 0, 255, np.uint8),
            "cue": np.eye(4, dtype=np.int8)[frame_id],
        },
    ),
    "text": (
        spaces.Text(30, charset="abcdefghijklmnopqrstuvwxyz "),
        lambda frame_id, rng: ["wait", "go to the red ball", "go to the red box", "now"][frame_id],
    ),
}


class Cue(gym.Env):
    """Shows a blank, a cue, two blanks and a prompt, at which the action must equal the cue."""

    def __init__(self, form="plain", reward=1.0, actions="discrete"):
        (self.observation_space, self._draw), self._reward, self._actions = FORMS[form], reward, actions
        action_spaces = {"box": spaces.Box(10, 14, (1,)), "binary": spaces.MultiBinary(2), "masked": spaces.Discrete(3)}
        self.action_space = action_spaces.get(actions, spaces.Discrete(2))

    def _observe(self):
        info = {"action_mask": np.array([1, 1, 0], np.int8)} if self._actions == "masked" else {}
        return self._draw([0, 1 + self.cue, 0, 0, 3, 0][self.time], self.np_random), info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.cue = 0, int(self.np_random.integers(2))
        return self._observe()

    def step(self, action):
        assert self.action_space.contains(action) and not (self._actions == "masked" and action == 2)
        terminated, self.time = self.time == 4, self.time + 1
        is_success = terminated and self.cue == (action[0] > 12 if self._actions == "box" else np.ravel(action)[0])
        observation, info = self._observe()
        return (
            observation,
            self._reward * is_success,
            terminated,
            False,
            info | ({"is_success": is_success} if terminated else {}),
        )


gym.register("Cue-v0", Cue)


def make_cue_config(agent=None, steps=150_000, **options):
    return make_small_config(
        task={"name": "Cue-v0", "options": options}, agent=agent or {}, run={"stop_at": 0.95, "steps": steps}
    )


@pytest.fixture(scope="module")
def plain_steps(tmp_path_factory):
    return train_serially(tmp_path_factory.mktemp("plain") / "run", make_cue_config()).summary["solved_at_step"]


@pytest.mark.parametrize(
    "options",
    [*({"form": form} for form in FORMS if form != "plain"), {"actions": "binary"}, {"actions": "masked"}],
    ids=str,
)
def test_each_form_is_learned_within_twice_the_plain_forms_steps_and_can_be_inspected(tmp_path, plain_steps, options):
    run = train_serially(tmp_path / "run", make_cue_config(steps=2 * plain_steps, **options))
    assert run.summary["solved_at_step"]
    is_noisy = options.get("form") == "noisy"
    assert RunDir(run.run_dir).read_config().novelty.source == ("autoencoder" if is_noisy else "exact")
    episode = replay(run.run_dir, tmp_path / "episode.gif", greedy=True)
    assert episode.steps[-1].slots == [1], "the slot must store the cue, not the first frame"
    assert len({episode.frames[step.frame].tobytes() for step in episode.steps}) == (5 if is_noisy else 3)
    assert (
        len({frame["image"] for frame in summarise_memory(Explainer(SavedRun(run.run_dir), 20))["frames"]["last"]}) >= 2
    )
    assert explain(run.run_dir, 50, greedy=True)["success_rate_without_memory"] < 0.75


@pytest.mark.parametrize("reward", [1024, 1 / 1024])
def test_the_scale_of_rewards_changes_nothing(tmp_path, plain_steps, reward):
    assert train_serially(tmp_path / "run", make_cue_config(reward=reward)).summary["solved_at_step"] == plain_steps


def test_a_continuous_action_is_learned(tmp_path):
    run = train_serially(tmp_path / "run", make_cue_config({"method": "gru"}, form="discrete", actions="box"))
    assert run.summary["solved_at_step"] and evaluate(run.run_dir, greedy=True)["success_rate"] == 1


@pytest.mark.parametrize("method", METHODS)
def test_every_method_supports_every_type_of_observation_and_action(tmp_path, method):
    """The environment itself asserts that each action lies in its space and is not masked."""
    config = make_small_config(
        task={"name": "Cockpit-v0"}, agent={"method": method}, batch={"envs": 4}, run={"steps": 256}
    )
    run = train_serially(tmp_path / "run", config).run_dir
    assert resume(run, 384, Placement(serial=True)).summary["mean_length"] > 1
    assert record_episode(SavedRun(run)).frames[0].shape == (384, 384, 3)


def test_every_space_type_is_sent_between_processes_unchanged(tmp_path):
    config = make_small_config(
        task={"name": "Cockpit-v0"}, agent={"method": "vsmm-frequency"}, run={"steps": 2 * SMALL_BATCH, "actors": 2}
    )
    runs = train(config, tmp_path / "processes"), train_serially(tmp_path / "serial", config)
    np.testing.assert_equal(*(RunDir(run.run_dir).load_checkpoint().arrays for run in runs))


def test_a_babyai_mission_reaches_the_agent():
    image, mission, direction = probe_task(make_small_config(task={"name": "BabyAI-GoToLocal-v0"})).spaces.components
    assert (image.shape, mission.leaves[0].path, direction.codes) == ((84, 84, 3), ("mission",), (4,))


def test_every_popgym_family_trains(tmp_path):
    if not find_spec("popgym"):
        skip_missing_dependency("popgym is not installed")
    import popgym  # noqa: F401

    names = [name for name in gym.registry if name.startswith("popgym-") and name.endswith("Hard-v0")]
    assert len(names) >= 14
    for name in names:
        config = make_small_config(
            task={"name": name}, agent={"method": "gru"}, batch={"envs": 1, "steps": 8}, run={"steps": 16}
        )
        assert train_serially(tmp_path / name, config).summary["finished"]


NOTEBOOK = """
import gymnasium as gym
from vsmm.agent import EvictionPolicy
from vsmm.agent.memories.gru import Gru
from vsmm.analysis.evaluation import evaluate
from vsmm.launch import train

class Mine(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None): return 0, {}
    def step(self, action): return 0, REWARD, True, False, {}

class MyMemory(Gru):
    pass

class MyEviction(EvictionPolicy):
    def forward(self, slots, context): return slots.episode_steps

REWARD, settings = 7.0, {"run": {"steps": 1}, "eval": {"every": 0}}
gym.register("Mine-v0", Mine)
by_id, own_memory = {"task": {"name": "Mine-v0"}}, {"agent": {"method": "__main__:MyMemory"}}
for name, more, env in (("id", by_id, None), ("made", own_memory, lambda: Mine())):
    print(train(settings | more, name, env=env).summary["mean_return"], evaluate(name, 1)["mean_return"])
gym.register("Short-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=7)
own_eviction = {"agent": {"capacity": 2, "eviction_policy": "__main__:MyEviction()"}}
print(train(settings | own_eviction | {"task": {"name": "Short-v0"}}, "stock").summary["mean_return"])
"""


def test_what_a_notebook_defines_trains_through_processes(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", NOTEBOOK], cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert result.stdout.split() == ["7.0"] * 5, result.stderr
    assert re.search(
        "given as a Python function.*env=make", run_command("resume", tmp_path / "made", "--steps", 5000).stderr
    )


def test_an_env_factory_is_required_to_resume_and_is_not_sent_to_other_machines(tmp_path):
    config, lock = make_cue_config(steps=1, form="discrete"), threading.Lock()
    run = train(config, tmp_path / "run", Placement(serial=True), env=Cue).run_dir
    del LOCAL_DEFINITIONS[RunDir(run).read_config().task.name]
    with pytest.raises(InputError, match="Give it again"):
        evaluate(run)
    assert resume(run, 1024, Placement(serial=True), env=Cue).summary["steps"] == 1024
    for placement, env, message in (
        (Placement(ray="auto"), Cue, "Other machines cannot create"),
        (None, Cue(), "must be a function"),
        (None, lambda form: lock and Cue(form), "serial=True"),
    ):
        with pytest.raises(InputError, match=message):
            train(config, tmp_path / "other", placement, env=env)
    assert not (tmp_path / "other").exists()
