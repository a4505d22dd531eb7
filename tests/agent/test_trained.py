"""A trained agent outside vsmm: in a user's loop, and as ONNX."""

import re
import shutil
from importlib.util import find_spec

import gymnasium as gym
import numpy as np
import pytest
from batches import make_learner_and_batch
from support import ROOT, make_edge_case_task, make_small_config, run_command, skip_missing_dependency, train_serially
from xxhash import xxh3_128_digest

from vsmm.agent import load
from vsmm.agent.export import export
from vsmm.analysis.saved import SavedRun
from vsmm.common.compute.tensors import get_module_arrays
from vsmm.common.data.arrays import add_prefix
from vsmm.common.errors import InputError
from vsmm.common.seeds import make_evaluation_seeds
from vsmm.common.store import checkpoints
from vsmm.common.store.run_dir import RunDir
from vsmm.envs.tasks import make_env
from vsmm.launch import Placement, resume
from vsmm.rollout.driver import Observer

PREVIOUS_INPUTS = {"previous_action": True, "previous_reward": True}
COCKPIT, CLOCK = ({"name": name, "options": {"length": 12}} for name in ("Cockpit-v0", "Clock-v0"))
AGENTS = {
    "memoryless": (CLOCK, {"method": "memoryless"}),
    "stack": (CLOCK | {"quantise": True}, {"method": "stack", "capacity": 3}),
    "guided": (COCKPIT, {"capacity": 3, "readers": 2, "clock": 3, "encoder": "pooled"} | PREVIOUS_INPUTS),
    "rarer": ({"name": "distractor"}, {"method": "rarer", "capacity": 2}),
    "recall": (COCKPIT, {"method": "recall", "capacity": 4}),
    "recall with one slot": (CLOCK, {"method": "recall", "capacity": 1}),
    "a user's slot plug-ins": (
        CLOCK,
        {
            "method": "recall",
            "capacity": 3,
            "slot_reader": "slot_plugins:RewardedActionReader",
            "eviction_policy": "slot_plugins:LearnedEviction(noise_scale=0)",
        },
    ),
    "attention": (
        CLOCK,
        {"method": "recall", "capacity": 3, "slot_reader": "attention", "eviction_policy": "least-attended"},
    ),
    "reduced images": ({"name": "heavy_envs:LargeCameras-v0", "max_pixels": 1600}, {"method": "memoryless"}),
    "lstm": (CLOCK, {"method": "lstm"}),
    "gru": (COCKPIT, {"method": "gru"}),
    "transformer": (CLOCK, {"method": "transformer", "options": {"span": 4}}),
    "a user's": (CLOCK, {"method": "user_plugins:Cell"}),
}


@pytest.fixture(scope="module", params=AGENTS)
def run(request, tmp_path_factory):
    """A run with randomised head weights, so that actions depend on all inputs and on the memory."""
    task, agent = AGENTS[request.param]
    config = make_small_config(task=task, agent=agent, batch={"envs": 4}, run={"steps": 256})
    run = RunDir(train_serially(tmp_path_factory.mktemp("run") / "run", config).run_dir)
    arrays, checkpoint = get_module_arrays(make_learner_and_batch(run.read_config())[0].policy), run.load_checkpoint()
    head_arrays = {name: array for name, array in arrays.items() if "heads.layer" in name or "pointer" in name}
    checkpoint.arrays.update(add_prefix("policy", head_arrays))
    checkpoints.save_checkpoint(run.checkpoints, checkpoint)
    return run


def generate_steps(run, count):
    """Yield (observation, reward, first, mask) for each step of `count` episodes; `send` supplies the action."""
    task = run.read_config().task
    env = make_env(task.name, task.options)
    for seed in make_evaluation_seeds(0, count):
        observation, reward, first, done = env.reset(seed=seed)[0], 0.0, True, False
        while not done:
            mask = env.unwrapped.action_masks() if hasattr(env.unwrapped, "action_masks") else None
            observation, reward, *done_flags, _ = env.step((yield observation, reward, first, mask))
            first, done = False, any(done_flags)


def collect_greedy_actions(run, act, count=12):
    steps, actions = generate_steps(run, count), [None]
    while True:
        try:
            actions.append(act(*steps.send(actions[-1])))
        except StopIteration:
            return np.array(
                [np.concatenate(list(a.values()) if isinstance(a, dict) else [a], axis=None) for a in actions[1:]]
            )


def load_act_function(run):
    agent = load(run.path)

    def act(observation, reward, first, mask):
        if first:
            agent.reset()
        return agent.act(observation, reward, greedy=True, mask=mask)

    return act


def test_act_gives_the_actions_of_a_greedy_evaluation(run, monkeypatch):
    episode_actions = [[] for _ in range(12)]

    class ActionRecorder(Observer):
        def on_decision(self, driver, decision):
            for episode, action in zip(
                driver.episode_ids[decision.env_indices], driver.pool._action_converter(decision.actions), strict=True
            ):
                episode_actions[episode].append(action)

    SavedRun(run.path).play(12, greedy=True, observer=ActionRecorder())
    evaluation_actions = iter(action for actions in episode_actions for action in actions)
    monkeypatch.setattr("vsmm.agent.agent.MAX_SPARE_FRAMES", 3)
    expected, actual = (
        collect_greedy_actions(run, lambda *_: next(evaluation_actions)),
        collect_greedy_actions(run, load_act_function(run)),
    )
    assert len(np.unique(expected, axis=0)) > 1
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_the_exported_graph_acts_as_the_agent_over_whole_episodes(run, tmp_path):
    if not (find_spec("onnxruntime") and find_spec("onnxscript")):
        skip_missing_dependency("onnxruntime or onnxscript is not installed")
    import onnxruntime

    inputs = {name: example.numpy() for name, example in export(run.path, tmp_path / "agent.onnx").items()}
    session = onnxruntime.InferenceSession(tmp_path / "agent.onnx")
    assert [node.name for node in session.get_inputs()] == list(inputs)

    def flatten_inputs(name, value):
        if isinstance(value, str):
            value = np.frombuffer(value.encode().ljust(len(inputs[name]), b"\0"), np.uint8)
        if not isinstance(value, dict | tuple):
            return {name: np.asarray(value, inputs[name].dtype)}
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {
            key: leaf
            for child_key, child in items
            for key, leaf in flatten_inputs(f"{name}.{child_key}", child).items()
        }

    def act(observation, reward, first, mask):
        inputs.update(
            flatten_inputs("observation", observation), first=np.array(first), reward=np.array(reward, np.float32)
        )
        inputs.update({} if mask is None else {"mask": np.concatenate(mask)})
        if "key" in inputs:
            inputs["key"] = np.frombuffer(xxh3_128_digest(observation.tobytes()), "<i8")[:1].reshape(())
        outputs = dict(zip([node.name for node in session.get_outputs()], session.run(None, inputs), strict=True))
        inputs.update({"state." + name[5:]: value for name, value in outputs.items() if name.startswith("next.")})
        action = {name[7:]: value for name, value in outputs.items() if name.startswith("action")}
        return action.get("", action)

    np.testing.assert_allclose(
        collect_greedy_actions(run, act), collect_greedy_actions(run, load_act_function(run)), atol=1e-3
    )


def test_a_loaded_agent_samples_by_its_seed_applies_a_mask_and_rejects_invalid_input(tmp_path):
    run = train_serially(
        tmp_path / "run", make_small_config(task=make_edge_case_task("Lamp"), run={"steps": 1})
    ).run_dir
    frame = np.zeros((6, 6), np.uint8)

    def sample_actions(agent, **options):
        return [agent.act(frame, **options) for _ in range(40)]

    assert sample_actions(load(run, seed=1)) == sample_actions(load(run, seed=1)) != sample_actions(load(run, seed=2))
    assert set(sample_actions(load(run), mask=[False, True])) == {1}
    for arguments, message in (
        ((frame[1:],), r"shape \(5, 6\)"),
        ((frame, np.nan), "finite"),
        ((frame, 0, True, [1]), "2 entries"),
    ):
        with pytest.raises(InputError, match=message):
            load(run).act(*arguments)


def test_the_command_exports_a_run_of_format_1(tmp_path):
    if not find_spec("onnxscript"):
        skip_missing_dependency("onnxscript is not installed")
    assert (
        "End the name" in run_command("export", ROOT / "tests/formats/1/guided", "--out", tmp_path / "agent.pt").stderr
    )
    result = run_command("export", ROOT / "tests/formats/1/guided", "--out", tmp_path / "agent.onnx")
    assert (result.stderr, result.stdout.split()[4:6]) == ("", ["observation", "uint8[36,"])
    assert [path.name for path in tmp_path.iterdir()] == ["agent.onnx"]


def test_a_users_task_of_format_1_evaluates_as_before_and_is_loaded_once_resume_has_seen_its_spaces(
    tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(ROOT / "examples")
    run = shutil.copytree(ROOT / "tests/formats/1/shell_game", tmp_path / "run")
    with pytest.raises(InputError, match="vsmm resume"):
        load(run)
    steps = RunDir(run).read_summary()["steps"]
    assert resume(run, placement=Placement(serial=True)).summary["steps"] == steps
    agent, env = load(run), gym.make("ShellGame-v0")
    for seed in range(10):
        agent.reset()
        observation, done = env.reset(seed=seed)[0], False
        while not done:
            observation, reward, done, _, _ = env.step(agent.act(observation, greedy=True))
        assert reward == 1


def test_the_documented_programs_run(tmp_path, monkeypatch):
    if not (find_spec("onnxruntime") and find_spec("onnxscript")):
        skip_missing_dependency("onnxruntime or onnxscript is not installed")
    monkeypatch.chdir(tmp_path)
    export(
        train_serially("runs/first", make_small_config(task={"name": "memory"}, run={"steps": 1})).run_dir, "agent.onnx"
    )
    namespace = {}
    for program in re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/using.md").read_text()):
        exec(program, namespace)
        assert namespace.pop("over")
