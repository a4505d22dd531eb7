import random
import shutil

import gymnasium as gym
import numpy as np
import pytest
from support import SMALL_BATCH, make_small_config, train_serially
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from vsmm.common.metrics import METRICS, iterate_samples
from vsmm.common.store import metrics_file
from vsmm.common.store.run_dir import RunDir
from vsmm.envs.builtin.distractor import Distractor, DistractorOptions
from vsmm.launch import Placement, resume
from vsmm.launch.configure import configure

EVALUATION = {"every": 2 * SMALL_BATCH, "episodes": 8, "variants": {"longer": {"length": 9}}}


class GlobalRngDistractor(Distractor):
    """Seeds the global generators, and draws its rewards from them."""

    def __init__(self, length=2):
        super().__init__(DistractorOptions(length=length))

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
        return super().reset(seed=seed)

    def step(self, action):
        frame, _, *rest = super().step(action)
        return frame, random.random() + np.random.random(), *rest


gym.register("GlobalRngDistractor-v0", GlobalRngDistractor, disable_env_checker=True)


def train_run(path, batches, **sections):
    return RunDir(train_serially(path, make_small_config(run={"steps": batches * SMALL_BATCH}, **sections)).run_dir)


def assert_tensorboard_agrees(run):
    expected = {}
    for line in run.read_metrics():
        for metric, label, value in iterate_samples(line):
            tag = "/".join(filter(None, [metric.group, metric.key, label]))
            expected.setdefault(tag, []).append((line["step"], pytest.approx(value, rel=1e-5)))
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert {"task/success_rate", "memory/slot_age/0", "evaluation/eval_mean_length/longer"} <= expected.keys()
    assert expected == {
        tag: [(event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(tag)]
        for tag in events.Tags()["tensors"]
    }


def test_a_rollback_truncates_lines_and_events(tmp_path):
    run, serial = train_run(tmp_path / "run", 3, eval=EVALUATION), Placement(serial=True)
    checkpoint_backup = shutil.copytree(run.checkpoints, tmp_path / "saved")
    resume(run.path, 8 * SMALL_BATCH, serial)
    assert_tensorboard_agrees(run)
    before = run.read_metrics()
    assert not any(METRICS[key].live_only for line in before for key in line)

    # As after a crash: the later checkpoints were never written, and both files end in the middle of a record.
    shutil.rmtree(run.checkpoints)
    checkpoint_backup.rename(run.checkpoints)
    for path in (run.metrics_file, max((run.path / "tensorboard").iterdir())):
        path.write_bytes(path.read_bytes()[:-9])
    resume(run.path, 5 * SMALL_BATCH, serial)
    after = run.read_metrics()
    assert [line["batch"] for line in after] == [1, 2, 3, 4, 5] and after[:3] == before[:3] and after[3] != before[3]
    assert_tensorboard_agrees(run)


def test_evaluation_runs_on_schedule_and_at_the_end_for_each_variant(tmp_path):
    lines = train_run(tmp_path / "run", 5, eval=EVALUATION).read_metrics()
    lengths = {line["batch"]: line["eval_mean_length"] for line in lines if "eval_mean_length" in line}
    assert lengths == {batch: {"task": 4, "longer": 11} for batch in (2, 4, 5)}


def test_the_maze_is_also_evaluated_ten_cells_longer():
    assert configure({"task": {"options": {"size": 13}}}).eval.variants == {"longer": {"size": 23}}


@pytest.mark.parametrize(
    "sections",
    [
        {},
        {"agent": {"method": "lstm"}},
        {"agent": {"method": "vsmm-autoencoder"}},
        {"task": {"name": "GlobalRngDistractor-v0"}},
    ],
    ids=["guided", "lstm", "autoencoder", "global randomness"],
)
def test_evaluation_changes_nothing_that_is_learned(tmp_path, sections):
    evaluated_run = train_run(tmp_path / "with", 6, eval=EVALUATION, **sections)
    baseline_run = train_run(tmp_path / "without", 6, **sections)
    assert (
        "eval_mean_return" in evaluated_run.read_metrics()[1]
        and "eval_mean_return" not in baseline_run.read_metrics()[1]
    )
    first, second = evaluated_run.load_checkpoint().arrays, baseline_run.load_checkpoint().arrays
    assert first.keys() == second.keys() and any(name.startswith("policy") for name in first)
    assert [name for name in first if first[name].tobytes() != second[name].tobytes()] == []


def test_a_long_run_records_fewer_updates_but_every_evaluation_and_its_last(tmp_path, monkeypatch):
    monkeypatch.setattr("vsmm.learner.recorder.LINES_PER_INTERVAL", 3)
    run = train_run(tmp_path / "run", 11, eval=EVALUATION | {"every": 5 * SMALL_BATCH})
    lines = {line["batch"]: line for line in run.read_metrics()}
    assert [batch for batch in lines if "kl" in lines[batch]] == [1, 2, 3, 4, 6, 9, 11]
    assert [batch for batch in lines if "eval_mean_return" in lines[batch]] == [5, 10, 11]
    assert lines[5]["success_rate"] is not None
    assert_tensorboard_agrees(run)


def test_the_end_offset_of_a_step_is_found_despite_later_or_corrupt_lines(tmp_path):
    lines = [b'{"step": %d, "kl": 0.5}\n' % step for step in range(1, 20_000)]
    (path := tmp_path / "metrics.jsonl").write_bytes(b"".join(lines) + b'\0\0\n[]\n{"step": 3')
    with path.open("rb") as file:
        for step in (0, 1, 2, 9_999, 19_999, 10**9):
            assert metrics_file.find_end_offset(file, step) == sum(map(len, lines[:step]))
