"""Recordings, checkpoints by step, exported agents, batched acting and videos."""

import shutil

import av
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from scripted_envs import train_env
from support import SMALL_BATCH, invoke_command, make_small_config, train_serially

from vsmm.agent import load
from vsmm.agent.export import export
from vsmm.analysis.evaluation import evaluate
from vsmm.analysis.recording import record
from vsmm.analysis.replays import replay
from vsmm.common.errors import InputError
from vsmm.common.store.run_dir import RunDir
from vsmm.launch.configure import configure


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    config = make_small_config(
        task={"name": "info_envs:Ladder-v0"},
        agent={"method": "recall", "capacity": 2},
        run={"steps": 8 * SMALL_BATCH, "checkpoint_every": 1500},
    )
    return RunDir(train_serially(tmp_path_factory.mktemp("recording") / "run", config).run_dir)


def test_a_recording_has_a_row_for_each_step_in_episode_order(run, tmp_path):
    flags = "--episodes", 70, "--info", "time", "--info", "odd", "--info", "position", "--info", "name"
    invoke_command("record", run.path, "--out", tmp_path / "steps.npz", *flags)
    arrays = np.load(tmp_path / "steps.npz")
    steps = np.tile(np.arange(4), 70)
    np.testing.assert_equal(arrays["episode_ids"], np.arange(70).repeat(4))
    for name in ("episode_steps", "info.time"):
        np.testing.assert_equal(arrays[name], steps)
    np.testing.assert_equal(arrays["observations"][:, 0], steps)
    np.testing.assert_equal(arrays["next_info.odd"], np.where(steps % 2, np.nan, 3))
    np.testing.assert_equal(arrays["terminated"], steps == 3)
    assert arrays["info.name"][:2].tolist() == ["", "ladder"] and arrays["info.position"].shape == (280, 2)
    assert arrays["slot_steps"][:3].tolist() == [[-1, -1], [0, -1], [0, 1]]
    assert arrays["attention"].shape == (280, 3, 2) and not arrays["attention"][0].any()
    np.testing.assert_allclose(arrays["attention"][1:4, 0].sum(1), 1, rtol=1e-5)
    np.testing.assert_allclose(arrays["values"][:4], [4, 3, 2, 1], atol=0.6)
    assert arrays["features"].shape == (280, 128) and (arrays["rewards"] == 1).all()


class MixedSpacesEnv(gym.Env):
    observation_space = spaces.Dict({"cue": spaces.Discrete(3), "level": spaces.Box(0, 1, (2,))})
    action_space = spaces.Dict({"keys": spaces.MultiDiscrete([2, 3]), "force": spaces.Box(10, 20, (1,))})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(None)[0], {}

    def step(self, action):
        observation = {"cue": self.np_random.integers(3), "level": self.np_random.random(2, np.float32)}
        reward = 0.0 if action is None else float(action["force"][0] + action["keys"][1])
        return observation, reward, bool(self.np_random.random() < 0.3), False, {}


@pytest.mark.parametrize("method", ["recall", "gru"])
def test_a_batch_of_episodes_gets_the_recorded_actions(tmp_path, method):
    run = train_env(tmp_path / "run", MixedSpacesEnv, agent={"method": method}, eval={"every": 0})
    arrays, row_count = record(run.path, episodes=24, greedy=True), 3
    np.testing.assert_allclose(arrays["rewards"], arrays["actions.force"][:, 0] + arrays["actions.keys"][:, 1], 1e-6)
    np.testing.assert_allclose(arrays["action_means"], arrays["actions.force"], 1e-6)
    np.testing.assert_allclose(arrays["action_probabilities"][:, 2:].sum(1), 1, 1e-5)
    returns = np.bincount(arrays["episode_ids"], arrays["rewards"])
    np.testing.assert_allclose(returns, evaluate(run.path, 24, greedy=True)["returns"], 1e-6)

    agent, starts = load(run.path), arrays["episode_steps"] == 0
    first_rows = np.flatnonzero(starts)[[0, 5, 10]]
    for rows in first_rows + np.arange(12)[:, None]:
        observations = {key: arrays[f"observations.{key}"][rows] for key in ("cue", "level")}
        actions = agent.act_batch(observations, starts[rows], arrays["rewards"][rows - 1], greedy=True)
        np.testing.assert_allclose(actions["force"], arrays["actions.force"][rows], 1e-5)
        assert actions["keys"].shape == (row_count, 2)
    with pytest.raises(InputError, match="pass rewards"):
        agent.act_batch(observations, [False] * row_count)
    with pytest.raises(InputError, match=r"Call reset\(\)"):
        agent.act({"cue": 0, "level": np.zeros(2)})


def test_a_recording_beyond_its_limit_is_refused(run, monkeypatch):
    monkeypatch.setattr("vsmm.analysis.recording.MAX_BYTES", 10_000)
    with pytest.raises(InputError, match="Lower --episodes"):
        record(run.path)


def test_kept_checkpoints_are_named_by_step(run):
    assert [evaluate(run.path, 1, checkpoint=step)["step"] for step in (0, "1,536", np.int64(3072))] == [0, 1536, 3072]
    assert load(run.path, checkpoint=1536).act(np.zeros(1)) in (0, 1)
    with pytest.raises(InputError, match=r"no checkpoint of step 1500. The nearest .* \[0, 1536, 3072"):
        load(run.path, checkpoint=1500)
    with pytest.raises(InputError, match="latest, best or a step"):
        load(run.path, checkpoint="last")


def test_an_exported_file_replaces_the_run(run, tmp_path):
    copy, file = shutil.copytree(run.path, tmp_path / "copy"), tmp_path / "agent.safetensors"
    export(copy, file, checkpoint=1536)
    shutil.rmtree(copy)
    np.testing.assert_equal(record(file, episodes=2), record(run.path, episodes=2, checkpoint=1536))
    assert evaluate(file, 2)["step"] == 1536 and load(file).act(np.zeros(1)) in (0, 1)
    sources = {"init_from": str(file)}, {"init_from": str(run.path), "init_checkpoint": 1536}
    configs = [configure({"run": {"steps": 1, "actors": 1} | source, "eval": {"every": 0}}) for source in sources]
    runs = [RunDir(train_serially(tmp_path / str(index), config).run_dir) for index, config in enumerate(configs)]
    np.testing.assert_equal(*(new_run.load_checkpoint().arrays for new_run in runs))
    export(runs[0].path, second_file := tmp_path / "second.safetensors")
    assert str(tmp_path).encode() not in second_file.read_bytes()
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match="is damaged"):
        load(file)


def test_a_video_has_the_rendering_beside_the_slots(run, tmp_path):
    replay(run.path, tmp_path / "episode.mp4")
    with av.open(tmp_path / "episode.mp4") as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert len(frames) == 4 and frames[0].shape[1] > 1200
    np.testing.assert_allclose(frames[2][len(frames[2]) // 2, 250], (255, 0, 0), atol=12)
