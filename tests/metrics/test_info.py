"""Numbers from `info`, the reward per step, and tasks that never end."""

import numpy as np
import pytest
from support import SMALL_BATCH, make_small_config, train_serially

from vsmm.analysis.curves import Curves
from vsmm.analysis.diagnosis import diagnose
from vsmm.analysis.evaluation import evaluate
from vsmm.common.data.episodes import Episodes
from vsmm.common.data.info import MAX_INFO_KEYS, collect_numbers
from vsmm.common.store.run_dir import RunDir
from vsmm.launch import Placement, resume


def train_task(run_dir, name, batch_count=2, evaluation=None, **task):
    config = make_small_config(
        task={"name": f"info_envs:{name}-v0"} | task,
        agent={"method": "memoryless"},
        run={"steps": batch_count * SMALL_BATCH},
        eval={"every": 10**6, "episodes": 8} | (evaluation or {}),
    )
    return RunDir(train_serially(run_dir, config).run_dir)


@pytest.mark.parametrize("name", ["Ladder", "NextStepLadder", "SameStepLadder"])
def test_the_last_info_and_chosen_keys_reach_metrics_and_evaluations(tmp_path, name):
    run = train_task(tmp_path / "run", name, options={"reward": 2.5}, info_keys=["odd", "nested.half", "absent"])
    episode_info, step_info = {"nested.half": 0.5, "time": 4}, {"odd": 3, "nested.half": 0.5, "absent": None}
    line, summary = run.read_metrics()[-1], resume(run.path, placement=Placement(serial=True)).summary
    for metrics in (line, summary, evaluate(run.path, episodes=5)):
        assert (metrics["episode_info"], metrics["step_info"]) == (episode_info, step_info)
        assert metrics["mean_step_reward"] == 2.5
    assert (line["eval_episode_info"], line["eval_step_info"]) == (episode_info, step_info)


def test_the_reward_per_step_is_measured_below_wrappers(tmp_path):
    run = train_task(tmp_path / "run", "Ladder", options={"length": 7, "reward": 3.0}, wrappers=["ClipReward(0, 1)"])
    assert [line["mean_step_reward"] for line in run.read_metrics()] == [3, 3]


def test_labels_are_bounded_and_the_first_keys_stay():
    infos = [{"kept": 1, f"key {row}": row, "line\nbreak": 1, "x" * 65: 1, 7: True} for row in range(100)]
    columns = collect_numbers(infos)
    assert len(columns) == MAX_INFO_KEYS and list(columns)[:3] == ["kept", "key 0", "7"]
    first, second = (Episodes(*np.zeros((8, 100)), info=info) for info in (columns, {"late": np.ones(100)}))
    assert list(Episodes.concatenate([first, second]).info) == list(columns)


def test_an_info_key_that_looks_like_an_evaluation_hides_none(tmp_path):
    line = '{"step": 5, "episode_info": {"eval_score": 1}, "eval_mean_return": {"task": 2}}\n'
    (tmp_path / "metrics.jsonl").write_text(line)
    (curves := Curves(tmp_path / "metrics.jsonl")).read_new_lines()
    series = {(series["key"], series["label"]): series["points"][0][1] for series in curves.to_json()}
    assert (series["episode_info", "eval_score"], series["eval_mean_return", "task"]) == (1, 2)


def test_a_task_that_never_ends_has_curves_evaluations_a_best_checkpoint_and_a_diagnosis(tmp_path):
    run = train_task(tmp_path / "run", "Echo", 30, {"every": 10 * SMALL_BATCH, "endless_length": 64})
    lines, summary = run.read_metrics(), run.read_summary()
    assert lines[0]["mean_step_reward"] < 0.6 and lines[-1]["mean_step_reward"] > 0.9
    assert summary["eval_mean_return"] == {"task": None} and summary["eval_mean_step_reward"]["task"] > 0.9
    result = evaluate(run.path, episodes=16, checkpoint="best")
    assert (result["step"], result["cut_off_length"], result["mean_return"]) == (summary["best_step"], 64, None)
    assert 0.9 < result["step_reward_interval"][0] <= result["mean_step_reward"] == np.mean(result["returns"]) / 64
    assert not {finding.name for finding in diagnose(run.path)} & {"no episode ends", "no reward"}


def test_a_declared_time_limit_is_played_to_its_end_although_no_training_episode_has_ended(tmp_path):
    options = {"length": 0, "max_episode_steps": 100}
    run = train_task(tmp_path / "run", "Ladder", 1, {"endless_length": 64}, options=options)
    assert (run.read_summary()["episodes"], run.read_summary()["eval_mean_return"]) == (0, {"task": 100})
