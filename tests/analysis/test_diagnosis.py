"""Each finding on a run that is built to have its fault."""

import json
import math

import gymnasium as gym
import pytest
import torch
from support import SMALL_BATCH, invoke_command, make_small_config, run_command, train_serially, write_small_config

from vsmm.agent import Encoder
from vsmm.analysis.diagnosis import diagnose
from vsmm.common.errors import InputError
from vsmm.common.store.run_dir import RunDir
from vsmm.common.store.run_writer import create_run


class GuessEnv(gym.Env):
    """A cue, some blank steps, and a last one on which the action equal to the cue earns `reward`."""

    observation_space, action_space = gym.spaces.Discrete(4), gym.spaces.Discrete(2)

    def __init__(
        self, length=3, reward=1.0, hide_cue=False, random_reward=False, reports_success=True, action_0_reward=0.0
    ):
        self.action_0_reward = action_0_reward  # added at every step
        self.length, self.reward, self.hide_cue, self.random_reward, self.reports_success = (
            length,
            reward,
            hide_cue,
            random_reward,
            reports_success,
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.cue = 0, int(self.np_random.integers(2))
        return 2 if self.hide_cue else self.cue, {}

    def step(self, action):
        self.time += 1
        if self.time != self.length:
            return (
                2 + (self.time == self.length - 1 and not self.hide_cue),
                self.action_0_reward * (action == 0),
                False,
                False,
                {},
            )
        is_right = bool(self.np_random.random() < 0.5 if self.random_reward else action == self.cue) and self.reward > 0
        return (
            2,
            self.reward * is_right + self.action_0_reward * (action == 0),
            True,
            False,
            {"is_success": is_right} if self.reports_success else {},
        )


gym.register("Guess-v0", GuessEnv)


class CollapsedEncoder(Encoder):
    def __init__(self, space, size):
        super().__init__()
        self.embedding = torch.nn.Parameter(torch.ones(size))

    def forward(self, values):
        return self.embedding + 1e-4 * values[:, None]


def train_and_diagnose(path, options=None, batches=16, **sections):
    sections = {
        "agent": {"method": "recall", "capacity": 4},
        "task": {"name": "Guess-v0", "options": options or {}},
    } | sections
    sections["run"] = {"steps": batches * SMALL_BATCH} | sections.get("run", {})
    return diagnose(train_serially(path / "run", make_small_config(**sections)).run_dir)


MEMORYLESS_AGENT = {"method": "memoryless"}
FAULTS = {
    "short": ({"batches": 3}, "too short", "3 updates"),
    "no reward": ({"options": {"reward": 0.0}, "agent": MEMORYLESS_AGENT}, "no reward", "8,192 steps"),
    "sparse reward": ({"options": {"reward": 0.0, "length": 50}, "agent": MEMORYLESS_AGENT}, "too short", "sparse"),
    "non-terminating": ({"options": {"length": -1}, "agent": MEMORYLESS_AGENT}, "no episode ends", "256 steps"),
    "hidden cue": ({"options": {"hide_cue": True}}, "frames alike", "same observation"),
    "collapsed encoder": (
        {"agent": {"method": "recall", "encoder": f"{__name__}:CollapsedEncoder"}},
        "frames alike",
        "4 different",
    ),
    "memoryless": ({"agent": MEMORYLESS_AGENT}, "memory unused", "2 steps before"),
    "frozen": ({"ppo": {"learning_rate": 1e-9}}, "memory unused", "ignores it"),
    "small": ({"options": {"length": 7}, "agent": {"method": "stack", "capacity": 2}}, "beyond capacity", "6 steps"),
    "truncated backpropagation": (
        {
            "options": {"length": 5},
            "agent": {"method": "lstm"},
            "batch": {"steps": 2},
            "ppo": {"learning_rate": 1e-9},
            "batches": 4,
        },
        "beyond capacity",
        "at most 2",
    ),
    "slow": ({"ppo": {"learning_rate": 1e-4}, "batches": 22}, "still improving", "success rate"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_main_finding_names_the_fault(tmp_path, fault):
    settings, name, text = FAULTS[fault]
    main_finding, *_ = train_and_diagnose(tmp_path, **settings)
    assert (main_finding.name, text in main_finding.evidence) == (name, True), main_finding


def test_an_entropy_that_has_collapsed_is_found(tmp_path):
    findings = train_and_diagnose(
        tmp_path, {"action_0_reward": 0.6}, 40, agent=MEMORYLESS_AGENT, ppo={"action_entropy": 0}
    )
    assert "entropy collapsed" in [finding.name for finding in findings]


class ContinuousActionWrapper(gym.ActionWrapper):
    action_space = gym.spaces.Box(-1, 1, (1,))

    def action(self, action):
        return int(action[0] > 0)


def test_a_deviation_that_has_collapsed_is_found(tmp_path):
    task = {"name": "Guess-v0", "wrappers": [f"{__name__}:ContinuousActionWrapper"]}
    run = RunDir(
        train_serially(
            tmp_path / "run", make_small_config(task=task, agent=MEMORYLESS_AGENT, run={"steps": 40 * SMALL_BATCH})
        ).run_dir
    )
    assert "entropy collapsed" not in [finding.name for finding in diagnose(run.path)]
    first, *later = run.read_metrics()
    low_entropy = {"continuous_entropy": first["continuous_entropy"] - math.log(25)}
    run.metrics_file.write_text(
        "".join(f"{json.dumps(line)}\n" for line in [first, *(line | low_entropy for line in later)])
    )
    assert "deviation" in {finding.name: finding.evidence for finding in diagnose(run.path)}["entropy collapsed"]


def test_an_unpredictable_reward_gives_low_explained_variance_and_no_cue_finding(tmp_path):
    findings = train_and_diagnose(tmp_path, {"random_reward": True, "length": 1})
    assert [finding.name for finding in findings] == ["value explains nothing", "stalled"]
    assert "may need no memory" in findings[1].evidence


@pytest.mark.parametrize("options", [{}, {"reports_success": False}, {"reports_success": False, "length": 1}])
def test_a_healthy_run_gets_no_finding(tmp_path, options):
    assert train_and_diagnose(tmp_path, options, 40, agent={"method": "stack", "capacity": 2}) == []


def test_a_return_that_rose_and_then_stalled_or_fell_is_reported(tmp_path):
    options = {"reports_success": False, "random_reward": True, "action_0_reward": 0.5}  # half the reward is luck
    (finding,) = (x for x in train_and_diagnose(tmp_path, options, 40, agent=MEMORYLESS_AGENT) if x.name == "stalled")
    assert "a tenth of its episodes get 2.5" in finding.evidence
    run = RunDir(tmp_path / "run")
    lines = [
        line | {"mean_return": min(index, 20) - 10 * (index > 25)} for index, line in enumerate(run.read_metrics())
    ]
    run.metrics_file.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    assert "levelled off at 10, though it was 20 earlier" in diagnose(run.path)[-1].evidence


def test_a_run_that_has_regressed_is_not_reported_as_solved(copy_of_solved):
    run = RunDir(copy_of_solved)
    last = run.read_metrics()[-1]
    with run.metrics_file.open("a") as file:
        print(json.dumps(last | {"step": last["step"] + 1, "eval_success_rate": {"task": 0.5}}), file=file)
    assert [finding.name for finding in diagnose(run.path)] == ["lost"]


def test_a_run_without_an_update_is_refused(tmp_path):
    with create_run(tmp_path / "run", make_small_config()), pytest.raises(InputError, match="no update"):
        diagnose(tmp_path / "run")


def test_a_run_that_ends_unsolved_prints_the_main_finding(tmp_path, solved):
    config = write_small_config(tmp_path, agent=MEMORYLESS_AGENT, run={"steps": 30 * SMALL_BATCH})
    result = run_command("train", config, "--serial", "--run-dir", tmp_path / "run")
    main_finding = json.loads(invoke_command("diagnose", tmp_path / "run", "--json"))["findings"][0]
    assert (
        main_finding["name"] == "memory unused"
        and f"{main_finding['evidence']} {main_finding['advice']}" in result.stderr
    )
    assert invoke_command("diagnose", solved) == "No finding: the task is solved.\n"
