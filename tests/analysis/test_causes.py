"""The causal analysis, on tasks whose cues are known."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy.stats import norm
from support import SMALL_BATCH, make_small_config, train_serially

from vsmm.analysis.causes import traces as traces_module
from vsmm.analysis.causes.decisions import DirectDecisions, ReplayedDecisions, compute_effects
from vsmm.analysis.causes.traces import TraceRecorder
from vsmm.analysis.interventions import explain
from vsmm.analysis.recording import record
from vsmm.analysis.saved import SavedRun
from vsmm.common.data.frames import EMPTY

RETENTION = {"name": "vsmm/Retention-v0", "vector": True, "options": {"difficulty": 2}}


class NoisyTarget(gym.Env):
    """Step 2 of 6 shows a target. Each later step pays for a continuous action near it. No observation repeats."""

    observation_space, action_space = gym.spaces.Box(-2, 2, (2,), np.float64), gym.spaces.Box(-3, 3, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.target = 0, self.np_random.choice([-1, 1])
        return self.observe(), {}

    def observe(self):
        return np.array([self.target * (self.time == 2), self.time / 5]) + 0.05 * self.np_random.normal(size=2)

    def step(self, action):
        reward, self.time = -abs(action[0] / 2 - self.target) * (self.time > 2), self.time + 1
        return self.observe(), reward, self.time == 6, False, {}


class RepeatFirst(gym.Env):
    """Each of 6 steps pays for the action that the first observation shows."""

    observation_space, action_space = gym.spaces.Discrete(4), gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.cue = 0, int(self.np_random.integers(3))
        return self.cue, {}

    def step(self, action):
        self.time += 1
        return 3, float(action == self.cue), self.time == 6, False, {}


gym.register("NoisyTarget-v0", NoisyTarget)
gym.register("RepeatFirst-v0", RepeatFirst)


def train_run(directory, task, agent, batches, **run):
    batch = {"segments": 1, "envs": 32, "stagger": False}
    config = make_small_config(task=task, agent=agent, batch=batch, run={"steps": batches * SMALL_BATCH} | run)
    return train_serially(directory / "run", config).run_dir


@pytest.mark.parametrize("method", ["recall", "gru"])
def test_the_cue_of_a_solved_scorecard_task_is_found_at_its_random_step(tmp_path, method):
    run = train_run(tmp_path, RETENTION, {"method": method}, 200, stop_at=0.95)
    result, recording = explain(run, 64), record(run, tmp_path / "steps.npz", 64)
    is_shown = recording["observations"].any(1)
    cue_steps = [int(is_shown[recording["episode_ids"] == episode].argmax()) for episode in range(64)]
    assert len(set(cue_steps)) == 8
    assert np.mean([steps[:1] == [cue] for steps, cue in zip(result["causal_steps"], cue_steps, strict=True)]) >= 0.9
    assert 3 <= result["causes"]["reach"]["median"] <= 7 and result["success_rate_without_memory"] < 0.5
    frames = result["frames"]
    assert frames["swapped"]["flip_rate"] > 0.8 and frames["others_emptied"]["flip_rate"] < 0.1
    assert frames["emptied"]["success_rate"] < 0.6


@pytest.mark.parametrize("method", ["recall", "lstm", "transformer", "stack", "memoryless"])
def test_no_cause_is_claimed_for_an_untrained_agent(tmp_path, method):
    result = explain(train_run(tmp_path, RETENTION, {"method": method}, 1), 32)
    assert result["causal_steps"] == [[]] * 32 and result["frames"] is None and result["causes"]["reach"] is None


def test_a_cue_is_found_with_dense_rewards_continuous_actions_and_frames_that_never_repeat(tmp_path):
    agent = {"method": "user_plugins:Cell", "previous_action": False, "previous_reward": False}
    result = explain(train_run(tmp_path, {"name": "NoisyTarget-v0"}, agent | {"observation_deltas": False}, 30), 40)
    assert np.mean([steps[:1] == [2] for steps in result["causal_steps"]]) >= 0.9
    assert result["frames"]["swapped"]["return_interval"][1] < result["intact"]["return_interval"][0]


def test_a_cue_that_only_the_agents_actions_carry_is_found(tmp_path):
    agent = {"method": "stack", "capacity": 1, "previous_action": True}
    result = explain(train_run(tmp_path, {"name": "RepeatFirst-v0"}, agent, 25), 40)
    assert np.mean([steps == [0] for steps in result["causal_steps"]]) >= 0.9
    assert any(decision["through_actions"] for decision in result["key_decisions"])


def trace_episodes(run_dir, count):
    """With random head weights, so that actions depend on the memory."""
    run = SavedRun(run_dir)
    torch.nn.init.normal_(run.policy.heads.layer.weight, std=0.02, generator=torch.Generator().manual_seed(0))
    run.play(count, observer=(recorder := TraceRecorder(run.policy, count)))
    return recorder.get_traces()


@pytest.mark.parametrize("method", ["recall", "guided", "gru", "lstm", "transformer", "user_plugins:Cell"])
def test_a_counterfactual_state_equals_that_of_an_agent_that_lived_it(tmp_path, method, monkeypatch):
    monkeypatch.setattr("vsmm.agent.counterfactuals.REPLAY_CHUNK_STEPS", 2)
    traces = trace_episodes(train_run(tmp_path, {"name": "NoisyTarget-v0"}, {"method": method}, 1), 2)
    direct = DirectDecisions(traces, np.array([0, 3, 5, 11]))
    for decisions in (direct, ReplayedDecisions(traces, direct.rows, direct.outputs, acts_again=True)):
        assert decisions.run_trials([decisions.make_trial(index, {}) for index in range(4)])[0].max() < 1e-4
    if not traces.policy.core.is_recurrent:
        return
    # Episode 0's last decision, after episode 1's past, and after no past.
    trials = [
        direct.make_trial(2, {row: row + 6 for row in range(5)}),
        direct.make_trial(2, dict.fromkeys(range(5), EMPTY)),
    ]
    (_, states), *_ = direct.iterate_states(trials)
    (_, expected_states), *_ = direct.iterate_states([direct.make_trial(3, {}), direct.make_trial(0, {})])
    for name in states.keys() - {"previous", "episode_step"}:
        if "past" not in name:  # a transformer's unfilled entries are arbitrary
            torch.testing.assert_close(states[name], expected_states[name], atol=1e-5, rtol=0)
    assert direct.run_trials(trials)[0].min() > 1e-3


def test_the_effect_on_a_continuous_action_is_the_total_variation_distance(tmp_path):
    heads = SavedRun(train_run(tmp_path, {"name": "NoisyTarget-v0"}, {"method": "memoryless"}, 1)).policy.heads
    means = torch.tensor([[0.1, 0], [0.5, 0]])
    expected = 2 * norm.cdf(0.2 / heads.log_deviations.exp().item()) - 1
    assert compute_effects(heads, means, means[[1, 1]], np.zeros((2, 0), bool)) == pytest.approx([expected, 0])


def test_episodes_beyond_the_memory_limit_are_played_but_not_analysed(tmp_path, monkeypatch):
    monkeypatch.setattr(traces_module, "MAX_TRACE_BYTES", 80 * 36 * 36 * 3)
    result = explain(train_run(tmp_path, {"name": "clutter"}, {"method": "stack", "capacity": 1}, 1), 16)
    assert result["causal_steps"] == [[]] * 4 + [None] * 12
    assert result["intact"]["episodes"] == 16 and result["repeated_share"] == 1
