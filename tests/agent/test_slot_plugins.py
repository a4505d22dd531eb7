"""Eviction policies, slot readers and auxiliary losses: the built-in ones and a user's."""

import inspect
import re
import sys
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import torch
from batches import make_learner_and_batch
from scripted_envs import ConstantRewardEnv, register_task
from slot_plugins import EveryFieldLoss, LearnedEviction, RewardedActionReader
from support import ROOT, SMALL_BATCH, make_small_config, run_command, train_serially
from torch import nn

from vsmm.agent import AuxiliaryLoss, EvictionPolicy, ReaderOutput, SlotReader, check_plugin
from vsmm.agent.losses.registry import LOSSES
from vsmm.agent.policy import Policy
from vsmm.agent.slots.registry import EVICTION_POLICIES, READERS
from vsmm.analysis.evaluation import evaluate
from vsmm.analysis.interventions import explain
from vsmm.analysis.replays import replay
from vsmm.common.config.methods import METHODS
from vsmm.common.config.parsing import parse_assignments
from vsmm.common.errors import InputError
from vsmm.common.store.run_dir import RunDir
from vsmm.envs.probe import probe_task
from vsmm.launch import Placement, resume
from vsmm.launch.configure import configure, resolve_config
from vsmm.rollout.driver import Driver

CLOCK = {"name": "Clock-v0", "options": {"length": 14}}


def configure_recall(task=CLOCK, ppo=None, novelty=None, **agent):
    agent = {"method": "recall", "capacity": 4, "encoder": "plain"} | agent
    return make_small_config(task=task, agent=agent, batch={"envs": 4}, ppo=ppo or {}, novelty=novelty or {})


@pytest.mark.parametrize(
    "plugin_type",
    [
        *READERS.values(),
        *EVICTION_POLICIES.values(),
        *LOSSES.values(),
        LearnedEviction,
        RewardedActionReader,
        EveryFieldLoss,
    ],
)
def test_correct_plugins_pass_the_check(plugin_type):
    assert check_plugin(plugin_type) is None


@pytest.mark.parametrize(
    "agent",
    [
        *({"eviction_policy": name} for name in EVICTION_POLICIES),
        {"slot_reader": "attention(head_count=2)", "eviction_policy": "slot_plugins:LearnedEviction(0.5)"},
        {"slot_reader": "slot_plugins:RewardedActionReader"},
    ],
    ids=str,
)
def test_the_learner_replays_what_the_actor_read_and_evicted(agent):
    ppo, batch, digests = make_learner_and_batch(configure_recall(**agent))
    ppo.policy.get_segment_layout().check(batch, 8)
    pre_update = ppo.compute_pre_update_outputs(batch, digests)
    np.testing.assert_allclose(pre_update.log_probs, batch.log_probs, atol=1e-4)
    assert np.isfinite(ppo.update(pre_update, -batch.visits.astype(float), 0)["retention_loss"])


def get_final_slot_steps(eviction_policy, env_count=1, prepare_policy=lambda policy: None):
    """For each environment, the episode steps of the frames in its 4 slots after 11 steps."""
    config = configure_recall(register_task(ConstantRewardEnv), eviction_policy=eviction_policy)
    prepare_policy(policy := Policy(config, probe_task(config).spaces))
    with closing(Driver(policy, config, np.random.default_rng(0))) as driver:
        driver.add_envs(range(env_count), "The task")
        for _ in range(11):
            driver.step(np.arange(env_count))
        return np.sort(11 - driver.agent.get_slot_ages(np.arange(env_count)), axis=1).astype(int)


def test_fifo_keeps_the_newest_frames():
    assert get_final_slot_steps("fifo").tolist() == [[7, 8, 9, 10]]


@pytest.mark.parametrize(
    ("eviction_policy", "probabilities"),
    [("reservoir", [4 / 11] * 11), ("random", [0.8**7] * 4 + [0.8 ** (11 - step) for step in range(4, 11)])],
)
def test_random_policies_keep_each_frame_with_the_right_probability(eviction_policy, probabilities):
    counts = Counter(get_final_slot_steps(eviction_policy, 1000).ravel().tolist())
    assert [counts[step] / 1000 for step in range(11)] == pytest.approx(probabilities, abs=0.05)


def test_least_attended_keeps_what_is_read():
    """The first frames get all attention until there are others."""
    assert get_final_slot_steps("least-attended").tolist() == [[0, 1, 9, 10]]


def test_least_novel_keeps_the_highest_predictions():
    def predict_novelty_of_steps_3_and_6(policy):
        policy.core._predict_novelty = lambda slots: torch.isin(slots.episode_steps, torch.tensor([3, 6])).float()

    assert get_final_slot_steps("least-novel", 1, predict_novelty_of_steps_3_and_6).tolist() == [[3, 6, 9, 10]]


def list_prior_options():
    core_options = {"duplicate_sharpness": 50.0, "token_inputs": True, "rarity_weight": 0.05}
    parameters = [*inspect.signature(READERS["recall"]).parameters.values()][4:]  # after the sizes
    parameters += [*inspect.signature(EVICTION_POLICIES["recall"]).parameters.values()][1:]
    return core_options | {parameter.name: parameter.default for parameter in parameters}


def compute_fingerprint(task, **options):
    ppo, batch, digests = make_learner_and_batch(configure_recall(task, options=options))
    metrics = ppo.update(ppo.compute_pre_update_outputs(batch, digests), -batch.visits.astype(float), 0)
    return batch.writes.tolist(), metrics["retention_loss"], metrics["policy_loss"]


def test_every_prior_has_an_option_that_takes_effect_and_a_line_in_the_docs():
    tasks = {"distractor": {"name": "distractor"}, "cockpit": {"name": "Cockpit-v0", "options": {"length": 40}}}
    defaults = {key: compute_fingerprint(task) for key, task in tasks.items()}
    page = (ROOT / "docs/methods.md").read_text()
    assert {key: compute_fingerprint(task, similarity=0.3) for key, task in tasks.items()} == defaults
    for name, default in list_prior_options().items():
        # `distractor` has no continuous action, and its untrained novelty predictions change no eviction.
        key = "cockpit" if name in ("continuous_gain", "keep_rare") else "distractor"
        value = [] if isinstance(default, tuple) else type(default)(0)
        assert f"`{name}`" in page and compute_fingerprint(tasks[key], **{name: value}) != defaults[key], name


def test_recall_learns_without_a_novelty_source(tmp_path):
    config = make_small_config(
        agent={"method": "recall", "capacity": 2}, novelty={"source": "none"}, run={"stop_at": 0.95}
    )
    run = RunDir(train_serially(tmp_path / "run", config.apply_overrides({"run": {"steps": 40_000}})).run_dir)
    assert (
        run.read_summary()["solved_at_step"]
        and "RecallEviction" in run.read_metrics()[0]["part_metrics"]
        and "rarity_loss" not in run.read_metrics()[0]
    )


@pytest.mark.parametrize("method", METHODS)
def test_an_auxiliary_loss_gets_the_steps_of_every_method(method):
    ppo_settings = {"auxiliary_losses": {"slot_plugins:EveryFieldLoss": 0.5, "separation": 0}, "minibatches": 1}
    ppo, batch, digests = make_learner_and_batch(
        make_small_config(task=CLOCK, agent={"method": method}, ppo=ppo_settings)
    )
    metrics = ppo.update(ppo.compute_pre_update_outputs(batch, digests), None, 0)
    assert metrics["part_metrics"]["EveryFieldLoss"] > 0 and metrics["loss_weight"]["EveryFieldLoss"] == 0.5
    assert "separation_loss" not in metrics
    loss_batch = EveryFieldLoss.last_batch
    env_indices = [batch.rewards[:, 0].tolist().index(reward) for reward in loss_batch.rewards[:, 0].tolist()]
    for actual, expected in (
        (loss_batch.rewards, batch.rewards),
        (loss_batch.episode_starts, batch.first),
        (loss_batch.terminated, batch.terminated),
        (loss_batch.actions[..., :3].argmax(-1), batch.actions[..., 0]),
        (loss_batch.actions[..., 3:].argmax(-1), batch.actions[..., 1]),
    ):
        np.testing.assert_array_equal(actual, expected[env_indices])


def make_reader(compute_features):
    class Faulty(SlotReader):
        output_size = 64

        def forward(self, inputs, slots, attention_mask, context):
            return ReaderOutput(compute_features(inputs, slots.tokens, attention_mask.float()))

    return Faulty


def make_eviction_policy(compute_scores, has_parameters=False):
    class Faulty(EvictionPolicy):
        def __init__(self, embedding_size):
            super().__init__()
            self.layer = nn.Linear(2, 2) if has_parameters else None

        def forward(self, slots, context):
            return compute_scores(slots, context)

    return Faulty


def make_loss(compute_loss):
    class Faulty(AuxiliaryLoss):
        def forward(self, batch):
            return compute_loss(batch)

    return Faulty


@pytest.mark.parametrize(
    ("plugin_type", "message"),
    [
        (make_reader(lambda x, tokens, mask: tokens.mean(1)), r"features gave the shape \[3, 64\].*\[3, 7, 64\]"),
        (make_reader(lambda x, tokens, mask: mask.log().softmax(-1) @ tokens), "not finite.*first step"),
        (make_reader(lambda x, tokens, mask: (x @ tokens.mT).softmax(-1) @ tokens), "attention_mask hides"),
        (make_reader(lambda x, tokens, mask: mask[..., :1] @ tokens[:, :1]), "order of the slots"),
        (make_reader(lambda x, tokens, mask: mask @ tokens / mask.shape[-1]), "number of masked slots"),
        (make_reader(lambda x, tokens, mask: mask @ tokens + x.cumsum(1)), "one step than for many"),
        (make_reader(lambda x, tokens, mask: mask @ tokens - x.mean(0)), "mixes environments"),
        (make_reader(lambda x, tokens, mask: x.add_(mask @ tokens)), "changes inputs in place"),
        (make_reader(lambda x, tokens, mask: x + tokens), r"raised RuntimeError.*inputs \[3, 7, 64\]"),
        (make_eviction_policy(lambda slots, _: slots.tokens[:, 1:, 0]), r"forward gave the shape \[3, 8\].*\[3, 9\]"),
        (make_eviction_policy(lambda slots, _: torch.rand(3, 9)), "slots.noise"),
        (make_eviction_policy(lambda slots, _: slots.tokens[..., 0].log()), "gives NaN"),
        (make_eviction_policy(lambda slots, _: torch.arange(9).expand_as(slots.novelty)), "order of the stored slots"),
        (make_eviction_policy(lambda slots, _: slots.novelty, has_parameters=True), "compute_loss is missing"),
        (make_loss(lambda batch: batch.features.sum(-1)), r"forward gave the shape \[5, 7\].*\[\]"),
        (make_loss(lambda batch: batch.features.detach().mean()), "without a gradient"),
        (make_loss(lambda batch: batch.features[batch.rewards > 0].mean()), "nan for a batch without a reward"),
        (nn.Linear, "takes a subclass"),
    ],
)
def test_the_check_reports_each_fault(plugin_type, message):
    with pytest.raises(InputError, match=message):
        check_plugin(plugin_type)


class ShortScores(EvictionPolicy):
    def forward(self, slots, context):
        return slots.episode_steps[:, :-1]


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"agent": {"eviction_policy": "__main__:ShortScores"}}, r"ShortScores.forward gave.*\[3, 128\].*\[3, 129\]"),
        ({"agent": {"eviction_policy": "fifio"}}, "Did you mean 'fifo'"),
        ({"agent": {"eviction_policy": "fifo(protected_count=4)"}}, "protected_count"),
        ({"agent": {"eviction_policy": "random(2)"}}, "between 0 and 1"),
        ({"agent": {"eviction_policy": "fifo("}}, "Cannot read the eviction policy"),
        ({"agent": {"eviction_policy": "fifo", "options": {"keep_rare": False}}}, "keep_rare"),
        ({"agent": {"eviction_policy": "least-novel"}, "novelty": {"source": "none"}}, "needs a novelty.source"),
        ({"agent": {"slot_reader": "slot_plugins:LearnedEviction"}}, "subclass of vsmm.agent.SlotReader"),
        ({"agent": {"options": {"counts": "no"}}}, "counts = 'no' must be true, false or a number"),
        ({"agent": {"options": {"duplicate_sharpness": "high"}}}, "duplicate_sharpness = 'high' must be"),
        ({"ppo": {"auxiliary_losses": {"inverses": 1}}}, "Did you mean 'inverse'"),
        ({"ppo": {"auxiliary_losses": {"inverse": -1}}}, "greater than or equal to 0"),
        ({"agent": {"method": "lstm", "capacity": 64}}, "agent.capacity does not apply to the method 'lstm'"),
        ({"agent": {"method": "stack", "eviction_policy": "fifo"}}, "agent.eviction_policy does not apply"),
        ({"novelty": {"beta": 0.1}}, "novelty.beta does not apply to the method 'recall'"),
        ({"ppo": {"push_entropy": 0.1}}, "ppo.push_entropy does not apply"),
        ({"agent": {"method": "gru"}, "novelty": {"samples": 8}}, "does not apply to novelty.source = 'none'"),
    ],
)
def test_an_invalid_setting_is_rejected_before_the_run_is_created(sections, message, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "ShortScores", ShortScores, raising=False)
    with pytest.raises(InputError, match=message):
        resolve_config(configure({"task": {"name": "distractor"}}, sections))


def test_the_plugins_of_the_docs_work_through_processes_and_every_command(tmp_path, monkeypatch):
    page = (ROOT / "docs/own-parts.md").read_text()
    programs = [text for text in re.findall(r"(?s)```python\n(.*?)```", page) if "check_plugin(" in text]
    assert len(programs) == 3 and all(len(text.splitlines()) < 40 for text in programs)
    (tmp_path / "my_plugins.py").write_text("\n".join(programs))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assignments = [f"--set={text}" for text in re.findall(r"--set '(.*?)'", "".join(programs))]
    task = ["--task", "distractor", "--option", "length=4", "--capacity", 3, "--steps", 60_000, "--stop-at", 0.9]
    result = run_command("train", *task, *assignments, "--run-dir", "run")
    assert len(assignments) == 3 and "Solved at step" in result.stdout, result.stderr

    run = RunDir("run")
    assert run.read_metrics()[-1]["part_metrics"].keys() == {"RewardPredictionLoss"}
    assert resume(run.path, run.read_summary()["steps"] + SMALL_BATCH, Placement(serial=True)).summary["finished"]
    assert evaluate(run.path)["success_rate"] > 0.8
    explanation = explain(run.path, 100)
    assert explanation["success_rate_without_memory"] < 0.7 and explanation["frames"]["steps"][0]["step"] == 0
    assert replay(run.path, "episode.html").steps[-1].reads


@pytest.mark.parametrize("key", ["lab.ideas:MyLoss", '"lab.ideas:MyLoss"'])
def test_the_name_of_a_loss_may_contain_dots(key):
    tables = parse_assignments([f"ppo.auxiliary_losses.{key}=0.5"])
    assert tables == {"ppo": {"auxiliary_losses": {"lab.ideas:MyLoss": 0.5}}}
