"""User-defined memories, encoders and novelty sources."""

import json
import re
import runpy
import shutil

import numpy as np
import pytest
import torch
import user_plugins
from batches import make_learner_and_batch
from support import ROOT, SMALL_BATCH, make_small_config, run_command, train_serially, write_small_config

from vsmm.agent import Memory, check_memory
from vsmm.agent.memories.gru import Gru
from vsmm.agent.memories.transformer import Transformer
from vsmm.analysis.episode import record_episode
from vsmm.analysis.evaluation import evaluate
from vsmm.analysis.saved import SavedRun
from vsmm.common.data.arrays import select_by_prefix
from vsmm.common.errors import InputError
from vsmm.common.store.run_dir import RunDir
from vsmm.launch import Placement, resume, train
from vsmm.launch.study import run_study

EXAMPLE = ROOT / "examples/fading_memory.py"


def test_the_example_is_short_passes_the_check_and_learns_from_the_command_line(tmp_path, capsys):
    assert len(EXAMPLE.read_text().splitlines()) < 40
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out == "Fading passes.\n"
    shutil.copy(EXAMPLE, tmp_path)
    command = next(line for line in EXAMPLE.read_text().splitlines() if "vsmm train" in line).split()[1:]
    result = run_command(*command, "--run-dir", "run", cwd=tmp_path)
    assert "Solved at step" in result.stdout, result.stderr
    assert json.loads(run_command("eval", "run", "--episodes", 64, "--json", cwd=tmp_path).stdout)["success_rate"] > 0.9
    assert RunDir(tmp_path / "run").load_checkpoint().arrays["policy/core.memory.keep"].shape == (32,)


def test_a_memory_with_edge_cases_trains_identically_in_processes_and_serially_and_resumes(tmp_path):
    config = make_small_config(
        agent={"method": "user_plugins:Cell", "encoder": "user_plugins:Flat"}, run={"steps": 4 * SMALL_BATCH}
    )
    run, serial = RunDir(train(config, tmp_path / "run").run_dir), train_serially(tmp_path / "serial", config)
    np.testing.assert_equal(run.load_checkpoint().arrays, RunDir(serial.run_dir).load_checkpoint().arrays)
    initial_weights = select_by_prefix("policy", run.load_checkpoint().arrays)
    assert resume(run.path, 100_000, Placement(serial=True), changes={"run": {"stop_at": 0.95}}).summary[
        "solved_at_step"
    ]
    assert evaluate(run.path)["success_rate"] > 0.9

    final_weights = select_by_prefix("policy", run.load_checkpoint().arrays)
    unchanged = {
        name.split(".")[2]
        for name in initial_weights
        if name.startswith("core.memory") and (initial_weights[name] == final_weights[name]).all()
    }
    assert unchanged == {"frozen", "unused"}
    first, last = (run.read_metrics()[index]["part_metrics"] for index in (0, -1))
    assert (
        first.keys() == {"loss_parameter", "is.training"}
        and first["is.training"] == 1
        and last["loss_parameter"] > first["loss_parameter"]
    )


def test_a_study_compares_user_plugins(tmp_path):
    tables = '[conditions]\nmine.agent = {method = "user_plugins:Cell", options.width = 8}\n'
    tables += 'rare.novelty.source = "user_plugins:Bright"\n'
    base = 'seeds = 1\n[base]\ntask.name = "distractor"\nrun.steps = 2048\neval.every = 0\n'
    (tmp_path / "study.toml").write_text(base + tables)
    assert run_study(tmp_path / "study.toml", tmp_path / "out") == 0
    assert "part_metrics/loss_parameter" in json.loads((tmp_path / "out/results/mine.0.json").read_text())["curves"]


def test_the_documented_encoder_and_source_train(tmp_path, monkeypatch):
    classes = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/own-parts.md").read_text())
    (tmp_path / "manual.py").write_text("\n".join(classes))
    monkeypatch.syspath_prepend(tmp_path)
    plugin_settings = {"agent": {"encoder": "manual:Wide"}, "novelty": {"source": "manual:Distillation"}}
    config = make_small_config(task={"name": "CartPole-v1"}, run={"steps": 40 * SMALL_BATCH}, **plugin_settings)
    assert evaluate(train_serially(tmp_path / "run", config).run_dir, 50)["mean_return"] > 35


def test_a_users_encoder_gets_each_distinct_frame_once():
    ppo, batch, digests = make_learner_and_batch(
        make_small_config(agent={"encoder": "user_plugins:Flat", "capacity": 3})
    )
    user_plugins.Flat.row_count = 0
    ppo.compute_pre_update_outputs(batch, digests)
    assert user_plugins.Flat.row_count == len(digests) < batch.rewards.size / 50


@pytest.mark.parametrize("agent", [{"encoder": "user_plugins:Mirrored"}, {"method": "user_plugins:Delay"}], ids=str)
def test_the_network_that_acts_is_the_one_that_is_trained(agent):
    """Also for a subclass of the built-in encoder, which has a fast path."""
    ppo, batch, digests = make_learner_and_batch(make_small_config(task={"name": "memory"}, agent=agent))
    assert batch.log_probs.std() > 0.01
    np.testing.assert_allclose(ppo.compute_pre_update_outputs(batch, digests).log_probs, batch.log_probs, atol=1e-4)


def test_a_users_source_learns_in_the_critic_and_is_saved_with_the_run(tmp_path):
    config = make_small_config(
        novelty={"source": "user_plugins:Distilled", "learning_rate": 0.01}, run={"steps": 8 * SMALL_BATCH}
    )
    run = RunDir(train(config, tmp_path / "run").run_dir)
    initial_novelty = record_episode(SavedRun(run.path)).novelty
    resume(run.path, 40 * SMALL_BATCH, Placement(serial=True))
    assert [line["part_metrics"]["visits"] for line in run.read_metrics()] == [
        line["step"] for line in run.read_metrics()
    ]
    assert (np.array(record_episode(SavedRun(run.path)).novelty) < np.array(initial_novelty) / 2).all()


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        ({"method": "user_plugins:Cel"}, "Did you mean 'user_plugins:Cell'"),
        ({"method": "user_plugins:Flat"}, "must be a subclass of vsmm.agent.Memory"),
        ({"encoder": "os:system"}, "must be a subclass of vsmm.agent.Encoder"),
        ({"encoder": "pooler"}, "Did you mean 'pooled'"),
        ({"method": "user_plugins:Cell", "options": {"widht": 3}}, "Did you mean 'width'"),
        ({"method": "transformer", "options": {"width": 30}}, "a multiple of twice the heads"),
        ({"method": "gru", "capacity": 4}, "agent.capacity does not apply"),
        ({"method": "lstm", "options": {"width": 4}}, "agent.options does not apply"),
        (
            {"method": "user_plugins:Narrow"},
            r"Narrow.step gave the shape \[1, 31\], and must give a tensor of \[1, 32\]",
        ),
        ({"encoder": "user_plugins:Broken"}, r"(?s)user_plugins\.py.*misspelt"),
    ],
)
def test_an_invalid_plugin_is_reported_before_the_run_is_created(tmp_path, agent, message):
    with pytest.raises(InputError, match=message):
        train(make_small_config(agent=agent), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_class_that_has_changed_since_training_is_reported(tmp_path, monkeypatch):
    run = train_serially(
        tmp_path / "run", make_small_config(agent={"method": "user_plugins:Cell"}, run={"steps": 1})
    ).run_dir
    monkeypatch.setattr(user_plugins.Cell.__init__, "__defaults__", (16,))
    with pytest.raises(InputError, match=r"Has a class of yours changed.*core\.memory\.start"):
        evaluate(run)


def test_the_default_name_of_a_run_has_no_colon(tmp_path):
    result = run_command(
        "train",
        write_small_config(tmp_path, agent={"method": "vsmm.agent.memories.gru:Gru"}),
        "--steps",
        1,
        "--serial",
        cwd=tmp_path,
    )
    assert "The run is in runs/distractor-vsmm-agent-memories-gru-Gru-s0-" in result.stdout, result.stderr


@pytest.mark.parametrize(
    ("memory_class", "options"), [(Gru, {}), (Transformer, {}), (Transformer, {"span": 2}), (user_plugins.Cell, {})]
)
def test_valid_memories_pass_the_check(memory_class, options):
    assert check_memory(memory_class, **options) is None


def test_the_gru_matches_torch():
    gru, reference = Gru(5, 7), torch.nn.GRU(5, 7)
    names = "weight_ih_l0", "bias_ih_l0", "weight_hh_l0", "bias_hh_l0"
    reference.load_state_dict(dict(zip(names, gru.parameters(), strict=True)))
    x = torch.randn(6, 3, 5)
    torch.testing.assert_close(gru.unroll(x, torch.zeros(6, 3, dtype=torch.bool), gru.initial(3))[0], reference(x)[0])


def test_a_transformers_layer_attends_only_within_its_span():
    memory, x = Transformer(4, layers=1, span=3), torch.randn(8, 1, 4, requires_grad=True)
    outputs, _ = memory.unroll(x, torch.zeros(8, 1, dtype=torch.bool), memory.initial(1))
    (gradient,) = torch.autograd.grad(outputs[-1, 0, 0], x)
    assert gradient.any(2)[:, 0].tolist() == [False] * 4 + [True] * 4


def make_faulty_memory(**methods):
    return type("Faulty", (Gru,), {"unroll": Memory.unroll} | methods)


def step_in_place(self, x, state):
    state["hidden"] += Gru.step(self, x, state)[0]
    return state["hidden"], state


def step_with_instance_state(self, x, state):
    self.calls = getattr(self, "calls", 0) + 1
    return Gru.step(self, x + self.calls / 50, state)


@pytest.mark.parametrize(
    ("memory_class", "message"),
    [
        (
            make_faulty_memory(unroll=lambda self, x, first, state: Gru.unroll(self, x, first & False, state)),
            "across a reset",
        ),
        (
            make_faulty_memory(unroll=lambda self, x, first, state: Gru.unroll(self, 1.1 * x, first, state)),
            "step and unroll",
        ),
        (
            make_faulty_memory(unroll=lambda self, x, first, state: Gru.unroll(self, x + x[-1], first, state)),
            "outputs before it",
        ),
        (make_faulty_memory(step=lambda self, x, state: Gru.step(self, x - x.mean(0), state)), "into another's"),
        (
            make_faulty_memory(step=lambda self, x, state: Gru.step(self, x, {"hidden": state["hidden"].detach()})),
            "detached",
        ),
        (make_faulty_memory(step=lambda self, x, state: Gru.step(self, x, self.initial(len(x)))), "remembers nothing"),
        (make_faulty_memory(step=lambda self, x, state: Gru.step(self, x.log(), state)), "not finite"),
        (make_faulty_memory(step=lambda self, x, state: (Gru.step(self, x, state)[0], {})), "Keep its form"),
        (make_faulty_memory(initial=lambda self, n: torch.zeros(n, 128)), "a dict of tensors"),
        (make_faulty_memory(step=step_in_place), "in place"),
        (make_faulty_memory(step=step_with_instance_state), "not in self"),
        (torch.nn.GRU, "takes a subclass"),
    ],
)
def test_the_check_reports_each_fault(memory_class, message):
    with pytest.raises(InputError, match=message):
        check_memory(memory_class)
