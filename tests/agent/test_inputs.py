"""An observation yields the same network input in training, evaluation, a loaded agent and ONNX."""

from collections import OrderedDict
from importlib.util import find_spec

import gymnasium as gym
import numpy as np
import pytest
import torch
from batches import make_learner_and_batch
from gymnasium import spaces
from scripted_envs import register_task, train_env
from support import make_small_config, skip_missing_dependency

from vsmm.agent import load
from vsmm.agent.export import export
from vsmm.analysis.evaluation import evaluate
from vsmm.common.data.gym_spaces import describe_spaces, make_observation_space
from vsmm.common.errors import InputError
from vsmm.launch import Placement, resume
from vsmm.launch.configure import resolve_config

BINARY_SPACE = spaces.Discrete(2)


class Scales(gym.Env):
    """The correct action is the index of the larger value. `offset` is constant per instance and irrelevant."""

    action_space = BINARY_SPACE

    def __init__(self, offset=0.1, keys=("left", "right", "offset")):
        self.offset = offset
        self.observation_space = spaces.Dict(OrderedDict((key, spaces.Box(-9, 9, (), np.float64)) for key in keys))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.heavier_side = int(self.np_random.integers(2))
        left, right = self.np_random.uniform(0, 0.3, 2) + np.eye(2)[self.heavier_side]
        self.observation = {"left": left, "right": right, "offset": np.float64(self.offset)}
        return self.observation, {}

    def step(self, action):
        is_correct = bool(action == self.heavier_side)
        return self.observation, float(is_correct), True, False, {"is_success": is_correct}


@pytest.fixture(scope="module")
def scales_run(tmp_path_factory):
    run = train_env(tmp_path_factory.mktemp("scales") / "run", Scales, 4096)
    assert evaluate(run.path, episodes=100, greedy=True)["success_rate"] == 1
    return run


@pytest.mark.parametrize("options", [{"offset": 0.1001}, {"offset": -7}, {"keys": ["offset", "right", "left"]}])
def test_an_evaluation_ignores_a_constant_entry_and_the_order_of_keys(scales_run, options):
    assert evaluate(scales_run.path, episodes=100, options=options) == evaluate(scales_run.path, episodes=100)


def test_a_resumed_run_ignores_the_order_of_keys(tmp_path):
    keys = ["left", "right", "offset"]
    run = train_env(tmp_path / "run", lambda: Scales(keys=keys), 4096)
    keys.reverse()
    resume(run.path, 4608, Placement(serial=True))
    assert run.read_metrics()[-1]["success_rate"] >= run.read_metrics()[-2]["success_rate"] - 0.1 > 0.7


def test_a_loaded_or_exported_agent_ignores_a_constant_entry(scales_run, tmp_path):
    if not (find_spec("onnxruntime") and find_spec("onnxscript")):
        skip_missing_dependency("onnxruntime or onnxscript is not installed")
    import onnxruntime

    inputs = {name: example.numpy() for name, example in export(scales_run.path, tmp_path / "agent.onnx").items()}
    session, agent, env = onnxruntime.InferenceSession(tmp_path / "agent.onnx"), load(scales_run.path), Scales(3.0)
    for seed in range(20):
        observation = env.reset(seed=seed)[0]
        agent.reset()
        rounded = {key: np.float32(value) for key, value in observation.items()}
        inputs |= {f"observation.{key}": np.array(value) for key, value in observation.items()}
        exported_action = session.run(["action"], inputs | {"first": np.array(True)})[0]
        assert agent.act(rounded, greedy=True) == exported_action == env.heavier_side


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.int32])
def test_a_users_encoder_gets_the_bounds_of_an_integer_box(dtype):
    space = spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, (2,), dtype)
    rebuilt = make_observation_space(describe_spaces(space, BINARY_SPACE))
    assert (rebuilt.dtype, rebuilt.low.tolist(), rebuilt.high.tolist()) == (dtype, [*space.low], [*space.high])


def make_sampling_env(space):
    class Sampling(gym.Env):
        observation_space, action_space = space, BINARY_SPACE

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return self.np_random.uniform(0, 255, space.shape).astype(space.dtype), {}

        def step(self, action):
            return self.reset()[0], float(action), self.np_random.random() < 0.2, False, {}

    return Sampling


@pytest.mark.parametrize("shape", [(20, 10, 10), (10, 10, 20), (12, 32, 32), (64, 48, 12), (9, 48, 64)])
def test_the_channels_of_an_image_are_detected(shape):
    (component,) = describe_spaces(spaces.Box(0, 255, shape, np.uint8), BINARY_SPACE).components
    assert component.shape[2] == (20 if 20 in shape else min(shape))


def test_an_image_with_ambiguous_channels_needs_the_setting():
    task = register_task(make_sampling_env(spaces.Box(0, 255, (12, 10, 14), np.uint8)))
    with pytest.raises(InputError, match=r"task\.channels"):
        resolve_config(make_small_config(task=task))
    assert resolve_config(make_small_config(task=task | {"channels": "first"})).task.channels == "first"


def test_a_long_vector_stays_float32_and_the_learner_agrees_with_the_actor():
    task = register_task(make_sampling_env(spaces.Box(0, 255, (20_000,))))
    ppo, batch, digests = make_learner_and_batch(
        make_small_config(task=task, batch={"envs": 2}, run={"precision": "float32"})
    )
    assert batch.frames.tables[0].dtype == np.float32
    torch.testing.assert_close(
        ppo.compute_pre_update_outputs(batch, digests).log_probs, batch.log_probs, atol=1e-4, rtol=0
    )
