"""`vsmm benchmark`."""

import json

import pytest
from support import run_command

from vsmm.analysis.capabilities.page import write_scorecards
from vsmm.analysis.capabilities.scores import build_table, read_scorecards
from vsmm.common.errors import InputError
from vsmm.common.store.results import Condition, RunResult, StudyDir, StudyPlan
from vsmm.envs.capabilities.suite import CAPABILITIES
from vsmm.launch.benchmark import plan_benchmark
from vsmm.launch.configure import configure


def test_shards_train_each_method_and_the_same_command_prints_the_scorecard(tmp_path):
    (tmp_path / "mine.toml").write_text('agent.method = "gru"\ntask.name = "mortar"\nrun.seed = 3\nbatch.envs = 16')
    command = "benchmark", "memoryless", "mine.toml", "--only=updating", "--seeds=1", "--steps=2e4", "--json"
    first, second = (run_command(*command, f"--shard={index}/2", cwd=tmp_path) for index in range(2))
    assert (first.returncode, first.stdout, second.returncode) == (0, "", 0), first.stderr + second.stderr
    scorecards, directory = json.loads(second.stdout), tmp_path / "runs/benchmark-vectors-20000"
    assert scorecards["memoryless"]["scores"]["updating"] < 0.1 < 0.5 < scorecards["mine.toml"]["scores"]["updating"]
    assert list(scorecards["mine.toml"]["returns"]["updating"]) == ["2", "8", "24"]
    assert json.loads((directory / "scorecard.json").read_text()) == scorecards
    assert (directory / "scorecard.pdf").read_bytes().startswith(b"%PDF")
    assert len(list(directory.glob("runs/*/checkpoints"))) == 2


def write_results(directory, returns_by_seed):
    """Write a study of `retention` with the same return at every difficulty. None is a failed run."""
    condition = Condition(label="<b>, retention", name="b", seeds=list(range(3)))
    directory.write_plan(StudyPlan(title="", conditions=[condition]))
    for seed, value in enumerate(returns_by_seed):
        returns = {f"difficulty-{level}": value for level in CAPABILITIES["retention"].trials[0].evaluation_levels}
        summary = {"eval_mean_return": returns, "steps": 600, "seconds": 2}
        result = RunResult(status="finished" if value else "failed", config={}, summary=summary, curves={})
        directory.write_result(condition, seed, result)
    return read_scorecards(directory.path, {"<b>": "<b>"}, ["retention"])


def test_a_failed_run_scores_0_and_a_pending_one_gives_no_scorecard(tmp_path):
    assert write_results(StudyDir(tmp_path), [0.9, None]) is None
    scorecards = write_results(StudyDir(tmp_path), [0.9, None, 0.6])
    assert build_table(scorecards) == [
        ["capability", "<b>"],
        ["retention", "0.50 [0.00, 0.90]"],
        ["mean", "0.50"],
        ["steps a second", "300"],
        ["failed runs", "1"],
    ]
    page = write_scorecards(tmp_path, scorecards, "A title").read_text()
    assert "<th>&lt;b&gt;</th>" in page and CAPABILITIES["retention"].description in page
    assert write_results(StudyDir(tmp_path), [-0.1, -0.2, 0.1])["<b>"]["scores"] == {"retention": 0}


def test_an_edited_module_gets_new_conditions(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    labels = []
    for comment in ("first", "first", "second"):
        (tmp_path / "edited_memory.py").write_text(f"from user_plugins import Cell\nclass Mine(Cell): ...  # {comment}")
        labels += plan_benchmark(["edited_memory:Mine"], ["retention"], 1, 1, "vectors")[0]["conditions"]
    assert labels[0] == labels[1] != labels[2]


def test_every_condition_is_valid_and_unknown_names_are_refused():
    conditions = plan_benchmark(["guided"], list(CAPABILITIES), 1, 1, "images")[0]["conditions"]
    assert len(conditions) > len(CAPABILITIES) and all(configure(tables).task.vector for tables in conditions.values())
    for methods, names, message in (
        (["lsmt"], ["chain"], "lstm"),
        (["gru"], ["chian"], "chain"),
        (["no.toml"], [], "no"),
    ):
        with pytest.raises(InputError, match=message):
            plan_benchmark(methods, names, 1, 1, "vectors")
