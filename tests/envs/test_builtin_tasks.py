"""The cached tasks against the libraries' own environments, and edge cases of those libraries."""

import os
import subprocess
import sys
from importlib import metadata

import gymnasium as gym
import numpy as np
import pytest
from minigrid.envs.memory import MemoryEnv
from minigrid.wrappers import RGBImgPartialObsWrapper
from support import TIMEOUT_SECONDS, make_small_config, wait_until

from vsmm.common.errors import InputError
from vsmm.envs.adapters import memory_gym_tasks
from vsmm.envs.probe import probe_task
from vsmm.envs.tasks import MORTAR, make_env


def compare_rollouts(env, reference, steps, sample_action, get_pixels=lambda observation: observation):
    """Assert that `env` matches `reference` for equal seeds and actions. Return each episode's final (reward, info)."""
    final_steps = []
    assert env.reset(seed=1)[0].tobytes() == get_pixels(reference.reset(seed=1)[0]).tobytes()
    for _ in range(steps):
        action = sample_action()
        (frame, *outcome, info), (observation, *expected, _) = env.step(action), reference.step(action)
        assert frame.shape == env.observation_space.shape
        assert frame.tobytes() == get_pixels(observation).tobytes()
        assert outcome == expected
        if any(outcome[1:]):
            final_steps.append((outcome[0], info))
            assert env.reset()[0].tobytes() == get_pixels(reference.reset()[0]).tobytes()
    return final_steps


@pytest.mark.parametrize(("size", "view", "random_length"), [(7, 3, False), (11, 3, True), (9, 7, True), (9, 5, False)])
def test_memory_matches_minigrid_byte_for_byte(size, view, random_length):
    env = make_env("memory", {"size": size, "view": view, "random_length": random_length, "start": "random"})
    reference = RGBImgPartialObsWrapper(MemoryEnv(size, random_length, agent_view_size=view), tile_size=84 // view)
    rng = np.random.default_rng(0)
    final_steps = compare_rollouts(
        env, reference, 1500, lambda: rng.choice([0, 1, 2, 2, 2]), lambda observation: observation["image"]
    )
    assert {info["is_success"] for _, info in final_steps} == {True, False}
    assert all(info["is_success"] == (reward > 0) for reward, info in final_steps)


def test_memory_with_fewer_pixels_does_not_get_the_cached_frames_of_the_usual_size():
    make_env("memory").reset(seed=1)
    env = make_env("memory", {"pixels": 38, "start": "random"})
    reference = RGBImgPartialObsWrapper(MemoryEnv(11, agent_view_size=3), tile_size=12)
    assert (
        compare_rollouts(
            env, reference, 100, lambda: 2 if env.agent_pos[0] < 9 else 0, lambda observation: observation["image"]
        )
        == []
    )


@pytest.mark.parametrize(
    "name", ["MiniGrid-DoorKey-5x5-v0", "MiniGrid-Dynamic-Obstacles-5x5-v0", "MiniGrid-KeyCorridorS3R1-v0"]
)
def test_other_minigrid_ids_are_their_partial_views_byte_for_byte(name):
    dict_env = make_env(name)
    env = gym.wrappers.TransformObservation(
        dict_env, lambda observation: observation["image"], dict_env.observation_space["image"]
    )
    rng = np.random.default_rng(0)
    reference = RGBImgPartialObsWrapper(gym.make(name), tile_size=12)
    assert compare_rollouts(
        env, reference, 800, lambda: rng.integers(env.action_space.n), lambda observation: observation["image"]
    )


def test_a_minigrid_subclass_that_gives_pixels_is_not_wrapped(monkeypatch):
    monkeypatch.setitem(
        gym.registry, "Pixels-v0", gym.envs.registration.EnvSpec("Pixels-v0", lambda: make_env("memory"))
    )
    assert make_env("Pixels-v0").reset(seed=0)[0].shape == (84, 84, 3)


def test_the_cue_is_in_the_first_frame_unless_the_start_is_random():
    def collect_first_frames(start):
        env = make_env("memory", {"start": start})
        return {env.reset(seed=seed)[0].tobytes() for seed in range(60)}

    assert len(collect_first_frames("cue")) == 2  # a key or a ball
    assert collect_first_frames("cue") < collect_first_frames("random")


def test_noise_is_bounded_unbiased_and_never_repeats():
    clean, noisy = make_env("memory"), make_env("noisy")
    frame, frames = clean.reset(seed=0)[0].astype(int), [noisy.reset(seed=0)[0]] + [noisy.step(0)[0] for _ in range(40)]
    difference = (frames[0] - frame)[(frame > 8) & (frame < 247)]
    assert (difference.min(), difference.max()) == (-8, 8)
    assert abs(difference.mean()) < 0.3
    assert len({noisy_frame.tobytes() for noisy_frame in frames}) == len(frames)


@pytest.mark.parametrize(
    "options",
    [
        MORTAR,
        {},
        {"arena_size": 2, "command_count": [1, 2, 4], "explosion_delay": [1, 2, 3], "explosion_duration": [1, 2, 3]}
        | {
            "command_show_duration": [1, 2],
            "command_show_delay": [0, 1],
            "reward_command_failure": -1,
            "reward_episode_success": 2,
        },
        {
            "arena_size": 6,
            "allowed_commands": 9,
            "command_count": [2],
            "visual_feedback": False,
            "explosion_delay": [2],
        },
    ],
)
def test_cached_mortar_matches_memory_gym_byte_for_byte(options):
    env, reference = (
        make_env("MortarMayhem-Grid-v0", options),
        memory_gym_tasks.MemoryGymTask("MortarMayhem-Grid-v0", options),
    )
    rng, outcomes, step = np.random.default_rng(0), [], reference.step

    def record_step(action):
        *result, info = step(action)
        outcomes.extend([info] * result[2])
        return *result, info

    reference.step = record_step
    final_steps = compare_rollouts(env, reference, 4000, lambda: int(rng.choice([0, 0, 0, 1, 2, 3])))
    assert all(info.items() <= outcome.items() for (_, info), outcome in zip(final_steps, outcomes, strict=True))
    assert len({info["completed_share"] for _, info in final_steps}) > 1


@pytest.mark.parametrize(
    "name", ["MortarMayhem-Grid-v0", "MortarMayhem-v0", "MortarMayhemB-Grid-v0", "MortarMayhemB-v0"]
)
def test_a_failed_last_command_is_no_success_whatever_the_rewards(name):
    def collect_outcomes(reward):
        env, outcomes = make_env(name, {"command_count": 1, "reward_command_success": reward, "explosion_delay": 2}), []
        for seed in range(25):
            env.reset(seed=seed)
            while not (step := env.step(env.action_space.sample() * 0))[2]:  # no-op action
                pass
            outcomes.append((step[4]["success"], step[4]["completed_share"], step[1]))
        return outcomes

    rewarded, unrewarded = collect_outcomes(1.0), collect_outcomes(0.0)
    assert set(rewarded) == {(True, 1, 1), (False, 0, 0)}
    assert [outcome[:2] for outcome in unrewarded] == [outcome[:2] for outcome in rewarded]


@pytest.mark.parametrize(
    "name", ["MortarMayhem-Grid-v0", "MortarMayhem-v0", "MortarMayhemB-Grid-v0", "MortarMayhemB-v0"]
)
def test_the_completed_share_is_memory_gyms_score_but_for_a_failed_last_command(name):
    options = {"arena_size": 2, "allowed_commands": 5, "command_count": [2], "explosion_delay": [1]}
    options |= {"explosion_duration": [4], "reward_command_success": 1}
    env, reference, endings = make_env(name, options), gym.make(name, disable_env_checker=True), set()
    env.action_space.seed(0)
    for seed in range(250):
        env.reset(seed=seed)
        reference.reset(seed=seed, options=options)
        done = False
        while not done:
            action = env.action_space.sample()
            info, (_, reward, done, _, expected) = env.step(action)[4], reference.step(action)
        failed_last = expected["success"] and not reward
        assert info["completed_share"] == (0.5 if failed_last else expected["commands_completed"])
        endings.add((expected["reward"], info["completed_share"]))
    assert endings == {(0, 0), (1, 0), (1, 0.5), (2, 1)}  # (1, 0): the agent failed after completing command 1


LOW_HEALTH_OPTIONS = {"agent_health": 1, "initial_spawns": 6, "light_dim_off_duration": 0}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("MysteryPath-v0", {}),
        ("MysteryPath-Grid-v0", {}),
        ("SearingSpotlights-v0", LOW_HEALTH_OPTIONS),
        ("SearingSpotlights-v0", {"agent_health": 1000}),
        ("Endless-MortarMayhem-v0", {"explosion_delay": [2]}),
        ("Endless-MysteryPath-v0", {"stamina_level": 1000}),
        ("Endless-MysteryPath-v0", {"stamina_level": 3}),
        ("Endless-SearingSpotlights-v0", LOW_HEALTH_OPTIONS),
        ("Endless-SearingSpotlights-v0", {"steps_per_coin": 5}),
    ],
)
def test_a_timeout_is_truncated_unless_the_episode_ends_on_that_step_anyway(name, options):
    env, reference = make_env(name, options), gym.make(name, disable_env_checker=True)

    def move_goal_to_agent(game, step):
        """Random actions rarely reach a goal, so after step 5 move it to the agent's position."""
        if step > 5 and name.startswith("MysteryPath"):
            game.end = game.start
        if step > 5 and name == "SearingSpotlights-v0" and options != LOW_HEALTH_OPTIONS:
            game.coins, game.exit.location = [], game.agent.rect.center

    def play_without_a_limit(seed):
        """Return the actions until Memory Gym terminates the episode, or [] if that takes over 150 steps."""
        reference.reset(seed=seed, options=options | {"max_steps": -1})
        reference.action_space.seed(seed)
        actions = []
        while len(actions) < 150:
            actions.append(reference.action_space.sample())
            move_goal_to_agent(reference.unwrapped, len(actions))
            if reference.step(actions[-1])[2]:
                return actions
        return []

    def get_final_flags(seed, actions, limit):
        env.reset(seed=seed, options={"max_steps": limit})
        for count, action in enumerate(actions[:limit], 1):
            move_goal_to_agent(env.unwrapped, count)
            *_, terminated, truncated, info = env.step(action)
        assert ("success" in info) == (not name.startswith("Endless"))
        return terminated, truncated

    episodes = {seed: actions for seed in range(6) if len(actions := play_without_a_limit(seed)) > 1}
    assert episodes
    for seed, actions in episodes.items():
        end = len(actions)
        assert get_final_flags(seed, actions, end) == get_final_flags(seed, actions, end + 1) == (True, False)
        assert {get_final_flags(seed, actions, limit) for limit in range(max(1, end - 8), end)} == {(False, True)}


def test_memory_gym_keeps_its_options_over_resets():
    env = make_env("MortarMayhem-v0", {"command_count": [2]})
    env.reset(seed=0)
    env.reset()
    assert env.unwrapped.num_commands == 2


@pytest.mark.parametrize("name", memory_gym_tasks.IDS)
def test_each_memory_gym_id_is_unaffected_by_another_instance_on_the_same_display(name):
    def collect_frames(with_other_instance):
        tested_env, other_env, frames = make_env(name), make_env(name), []
        tested_env.action_space.seed(0)
        tested_env.reset(seed=0)
        other_env.reset(seed=1)
        for _ in range(12):
            if with_other_instance and any(other_env.step(other_env.action_space.sample())[2:4]):
                other_env.reset()
                other_env.close()
            observation, _, terminated, truncated, _ = tested_env.step(tested_env.action_space.sample())
            frames.append(
                (observation["visual_observation"] if isinstance(observation, dict) else observation).tobytes()
            )
            if terminated or truncated:
                tested_env.reset()
        return frames

    assert collect_frames(with_other_instance=True) == collect_frames(with_other_instance=False)
    spaces = probe_task(make_small_config(task={"name": name})).spaces
    assert [component.shape for component in spaces.components] == [
        (84, 84, 3),
        *[(20 * 9,)] * name.startswith("MortarMayhemB"),
    ]
    assert spaces.discrete_action_sizes in ((4,), (3, 3))


def test_a_process_with_memory_gym_prints_nothing_and_exits_on_sigterm(tmp_path):
    code = "import time; from vsmm.envs.tasks import make_env; make_env('mortar'); open('up', 'w'); time.sleep(100)"
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SDL", "PYGAME"))}
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        wait_until((tmp_path / "up").exists)
        process.terminate()
        assert process.communicate(timeout=TIMEOUT_SECONDS)[0] == b""
    assert process.returncode == -15


def test_missing_memory_gym_gives_the_command(monkeypatch):
    def raise_not_found(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", raise_not_found)
    with pytest.raises(InputError, match=r"-m pip install --no-deps memory-gym==1\.0\.2"):
        make_env("MysteryPath-v0")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mortar", {"comand_count": [2]}, "Did you mean 'command_count'"),
        ("mortar", {"arena_size": 9}, "refuses the options"),
        ("SearingSpotlights-v0", {"use_exit": False}, "refuses the options"),
        ("mortar", {"explosion_delay": 0}, "1 or more"),
        ("mortar", {"reward_command_success": "1/3"}, "takes values such as"),
        ("MiniGrid-MemoryS11-v0", {"view": 3}, "refuses the options"),
        ("MiniGrid-MemoryS12-v0", {}, "Did you mean 'MiniGrid-MemoryS1"),
        ("mortr", {}, "Did you mean 'mortar'"),
        ("no_such_module:Env-v0", {}, "Cannot import 'no_such_module'"),
        ("my_env.py:Env-v0", {}, "not a module's name"),
    ],
)
def test_an_invalid_task_or_option_is_reported(name, options, message):
    with pytest.raises(InputError, match=message):
        make_env(name, options)
