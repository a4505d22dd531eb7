"""A policy that has solved its task is never lost."""

import logging

import gymnasium as gym
import pytest
from gymnasium import spaces
from scripted_envs import Cue, train_env

from vsmm.agent import load
from vsmm.agent.export import export
from vsmm.analysis.evaluation import evaluate
from vsmm.common.data.scores import Score
from vsmm.launch import Placement, resume
from vsmm.launch.runs import describe_outcome
from vsmm.learner import evaluator

SERIAL = Placement(serial=True)
SOLVED_STEPS = 8192


class RewardFlipEnv(Cue):
    """Rewards the wrong action once an instance has taken `flip_step` steps."""

    flip_step = SOLVED_STEPS // 32

    def get_reward(self, is_right):
        return float(is_right != (self.total_steps > self.flip_step))


def test_a_policy_that_collapses_before_the_first_evaluation_is_saved_and_reported(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vsmm"), "propagate", True)
    run = train_env(tmp_path / "run", RewardFlipEnv, 3 * SOLVED_STEPS)
    best, last = evaluate(run.path, checkpoint="best"), evaluate(run.path)
    assert best["success_rate"] > 0.9 and "warnings" not in best and best["step"] == run.read_summary()["best_step"]
    assert last["success_rate"] < 0.5 and "much worse than the best" in last["warnings"][0]
    assert "Use --checkpoint best." in describe_outcome(run.read_summary())
    for use_run in (load, lambda run_dir: export(run_dir, tmp_path / "agent.safetensors")):
        caplog.clear()
        use_run(run.path)
        assert "much worse than the best" in caplog.text


def test_the_best_checkpoint_is_kept_when_the_latest_is_corrupt(tmp_path, monkeypatch):
    run = train_env(tmp_path / "run", RewardFlipEnv, SOLVED_STEPS, eval={"every": 10**6, "at_peaks": False})
    best = evaluate(run.path, checkpoint="best")
    max(run.checkpoints.glob("step-*")).write_bytes(b"damaged")
    monkeypatch.setattr(RewardFlipEnv, "step", lambda env, action: (2, 0.0, True, False, {"is_success": False}))
    summary = resume(run.path, SOLVED_STEPS + 1024, SERIAL).summary
    assert summary["success_rate"] == 0 and summary["best_step"] == SOLVED_STEPS
    monkeypatch.undo()
    assert evaluate(run.path, checkpoint="best") == best


class MistakeLimitEnv(gym.Env):
    """Gives reward 1 for repeating the observation, and ends at the 30th mistake."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mistake_count, self.observation = 0, 0
        return 0, {}

    def step(self, action):
        is_right, self.observation = action == self.observation, int(self.np_random.integers(2))
        self.mistake_count += not is_right
        return self.observation, float(is_right), self.mistake_count == 30, False, {}


def test_weights_whose_episodes_outlast_the_evaluation_can_be_the_best(tmp_path, monkeypatch):
    ticks = iter(range(10**9))
    monkeypatch.setattr(evaluator, "get_active_seconds", lambda: next(ticks))  # about one a step
    run = train_env(tmp_path / "run", MistakeLimitEnv, eval={"every": 10**6, "max_seconds": 200})
    assert run.read_summary()["best_step"] == 512 and run.read_summary()["eval_mean_return"]["task"] < 60
    summary = resume(run.path, SOLVED_STEPS, SERIAL).summary
    assert (summary["best_step"], summary["eval_mean_return"]) == (SOLVED_STEPS, {"task": None})


@pytest.mark.parametrize("sign", [1, -1])
def test_an_unfinished_evaluation_is_compared_after_equally_many_steps(sign):
    """With a cost for each step, episodes that have not ended must not win by their short horizon."""
    finished = Score({"mean_return": sign * 3}, partial_returns=[sign * 1, sign * 2, sign * 3])
    unfinished = Score({"mean_return": sign * 8}, {}, [sign * 2**power for power in range(4)], is_complete=False)
    assert (unfinished.ranks_above(finished), finished.ranks_above(unfinished)) == (sign > 0, sign < 0)
