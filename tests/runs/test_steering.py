"""Schedules, stop conditions, curricula, mixtures, and settings that change on resume."""

import json
import subprocess
import sys

import pytest
from support import SMALL_BATCH, edit_config, invoke_command, make_small_config, train_serially

from vsmm.analysis.evaluation import evaluate
from vsmm.analysis.report import write_report
from vsmm.common.errors import InputError
from vsmm.common.store.results import Condition, RunResult, StudyDir, StudyPlan, extract_curves
from vsmm.common.store.run_dir import RunDir
from vsmm.launch import Placement, resume, train
from vsmm.launch.configure import configure

SERIAL = Placement(serial=True)
CURRICULUM = [
    {"options": {"length": 1}, "until_success_rate": 0.9},
    {"options": {"length": 2, "reward": 5.0}, "until_return": 10},
    {"options": {"length": 2, "succeeds": False}, "until_step": 5 * SMALL_BATCH},
    {"options": {"length": 3}},
]
MIXTURE = [{"options": {"length": 2}, "weight": 3}, {"options": {"length": 8, "succeeds": False}, "label": "long"}]


def make_ladder_config(batch_count, task=None, run=None, **sections):
    return make_small_config(
        task={"name": "info_envs:Ladder-v0"} | (task or {}),
        run={"steps": batch_count * SMALL_BATCH} | (run or {}),
        **{"agent": {"method": "memoryless"}, "eval": {"every": 10**6, "episodes": 8, "at_peaks": False}} | sections,
    )


def train_ladder(run_dir, *arguments, **sections):
    return RunDir(train_serially(run_dir, make_ladder_config(*arguments, **sections)).run_dir)


def write_study(directory, runs):
    conditions = [Condition(label=label, name=label, seeds=[0]) for label in runs]
    (study := StudyDir(directory)).write_plan(StudyPlan(title="study", conditions=conditions))
    for condition, run in zip(conditions, runs.values(), strict=True):
        fields = {"config": run.read_config().to_tables(), "curves": extract_curves(run.read_metrics())}
        study.write_result(condition, 0, RunResult(status="finished", summary=run.read_summary(), **fields))
    return directory


def test_schedules_are_linear_in_the_step_and_continue_on_resume(tmp_path):
    def make_schedule(start, end):
        return [[SMALL_BATCH, start], [3 * SMALL_BATCH, end]]

    ppo = {"learning_rate": make_schedule(1e-3, 0), "action_entropy": make_schedule(0.1, 0.3), "min_pace": 1}
    run = train_ladder(tmp_path / "run", 2, ppo=ppo | {"auxiliary_losses": {"separation": make_schedule(0, 1)}})
    resume(run.path, 4 * SMALL_BATCH, SERIAL)
    weights = run.load_checkpoint().arrays["policy/heads.layer.weight"][:-1]
    resume(run.path, 5 * SMALL_BATCH, SERIAL)
    lines = run.read_metrics()
    assert [line["step_size"] for line in lines] == pytest.approx([1e-3, 1e-3, 5e-4, 0, 0])
    assert [line["loss_weight"]["action_entropy"] for line in lines] == pytest.approx([0.1, 0.1, 0.2, 0.3, 0.3])
    assert [line["loss_weight"]["separation"] for line in lines] == pytest.approx([0, 0, 0.5, 1, 1])
    assert (run.load_checkpoint().arrays["policy/heads.layer.weight"][:-1] == weights).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ppo": {"learning_rate": [[5, 0.1], [5, 0.2]]}}, "steps must increase"),
        ({"ppo": {"learning_rate": [0.1, 0.2]}}, r"\[step, value\] pairs"),
        ({"ppo": {"inverse": [[0, float("nan")]]}}, r"\[step, value\] pairs"),
        ({"ppo": {"learning_rate": [[0, 2]]}}, "less than or equal to 1"),
        ({"task": {"curriculum": [{}, {}]}}, "stage 0: every stage but the last needs"),
        ({"task": {"curriculum": [{"until_step": 5}]}}, "the last has none"),
        ({"task": {"curriculum": [{"until_step": 5}, {"until_step": 5}, {}]}}, "must increase"),
        ({"task": {"curriculum": [{"until_succes_rate": 1}]}}, "until_success_rate"),
        ({"task": {"mixture": [{}, {}]}}, "Give each a `label`"),
        ({"run": {"init_checkpoint": 5}}, "--init-from, which is not given"),
    ],
)
def test_invalid_settings_are_refused_with_their_cause(settings, message):
    with pytest.raises(InputError, match=message):
        configure(settings)


@pytest.mark.parametrize(
    ("task", "subject"),
    [
        ({"curriculum": [{"until_step": 5}, {"options": {"width": 2}}]}, "task.curriculum, stage 1 has"),
        ({"mixture": [{}, {"name": "CartPole-v1"}]}, "task.mixture, 'CartPole-v1' has"),
    ],
)
def test_other_spaces_are_refused_before_training(tmp_path, task, subject):
    with pytest.raises(InputError, match=subject):
        train_ladder(tmp_path / "run", 1, task)
    assert not (tmp_path / "run").exists()


def test_stop_at_return_solves_a_run_and_its_report_has_the_chosen_columns(tmp_path, monkeypatch):
    task, goals = {"options": {"reward": -0.1, "succeeds": False}}, {"reached": -0.4, "missed": 0.0}
    runs = {name: train_ladder(tmp_path / name, 3, task, {"stop_at_return": goal}) for name, goal in goals.items()}
    assert [run.read_summary()["solved_at_step"] for run in runs.values()] == [SMALL_BATCH, None]
    monkeypatch.setattr("vsmm.analysis.report.CurvePlotter.draw", lambda *_: b"")
    study = write_study(tmp_path / "study", runs)
    header, *rows = write_report(study)[1]
    assert header[1:4] == ["Solved", "Median steps to solve", "Success"]
    assert [row[1:3] for row in rows] == [["1 of 1", "512"], ["0 of 1", "unsolved"]]
    table = write_report(study, columns=["episode_info/time", "steps"])[1]
    assert table == [
        ["Condition", "episode_info/time", "Steps"],
        ["reached", "4.00", "512"],
        ["missed", "4.00", "1536"],
    ]
    with pytest.raises(InputError, match="mean_return"):
        write_report(study, columns=["mean_retrun"])
    assert resume(runs["reached"].path, 2 * SMALL_BATCH, SERIAL).summary["steps"] == 2 * SMALL_BATCH


def test_a_curriculum_advances_by_score_and_step_and_no_score_mixes_stages(tmp_path):
    config = make_ladder_config(4, {"curriculum": CURRICULUM}, {"stop_at": 0.9, "checkpoint_every": SMALL_BATCH})
    run = RunDir(train(config, tmp_path / "run").run_dir)  # with an actor in another process
    assert (run.read_summary()["curriculum_stage"], run.read_summary()["solved_at_step"]) == (2, None)
    summary = resume(run.path, 20 * SMALL_BATCH, SERIAL).summary
    lines = run.read_metrics()
    assert [line["curriculum_stage"] for line in lines] == [0, 1, 2, 2, 2, 3, 3]
    assert [line["mean_return"] for line in lines] == [1, 10, 2, 2, 2, 3, 3]
    assert all(line["stage_mean_return"] == {str(line["curriculum_stage"]): line["mean_return"]} for line in lines)
    assert [line["eval_mean_return"]["task"] for line in lines if "eval_mean_return" in line] == [1, 10, 2, 2, 3]
    assert [(stage["last_step"] / SMALL_BATCH, stage["mean_return"]) for stage in summary["stages"]] == [
        (1, 1), (2, 10), (5, 2), (7, 3)
    ]  # fmt: skip
    assert summary["solved_at_step"] == summary["best_step"] == 7 * SMALL_BATCH and not summary["warnings"]
    results = [evaluate(run.path, 4, checkpoint=name) for name in (2 * SMALL_BATCH, "latest")]
    assert [(result["curriculum_stage"], result["mean_return"]) for result in results] == [(1, 10), (3, 3)]
    assert evaluate(run.path, 4, options={"length": 6})["mean_return"] == 6


def test_a_stage_whose_step_has_passed_still_gets_a_batch(tmp_path):
    run = train_ladder(tmp_path / "run", 3, {"curriculum": [{"until_step": 1}, {"until_step": 2}, {}]})
    assert [line["curriculum_stage"] for line in run.read_metrics()] == [0, 1, 2]


@pytest.mark.parametrize("name", ["Ladder", "NextStepLadder"])
def test_a_mixture_has_scores_by_task_and_weighs_them_regardless_of_length(tmp_path, name):
    run = train_ladder(tmp_path / "run", 2, {"name": f"info_envs:{name}-v0", "mixture": MIXTURE}, {"actors": 2})
    summary = resume(run.path, 4 * SMALL_BATCH, SERIAL).summary
    assert summary["task_mean_return"] == {"length=2": 2, "long": 8}
    assert summary["task_success_rate"] == {"length=2": 1, "long": 0}
    assert summary["mean_return"] == 3.5 and summary["solved_at_step"] is None
    assert summary["eval_mean_return"] == {"task": 3.5, "length=2": 2, "long": 8}
    result = evaluate(run.path, 8)
    assert result["returns"] == [2] * 6 + [8] * 2 and result["tasks"]["long"]["episodes"] == 2
    assert evaluate(run.path, 3, task="long")["returns"] == [8] * 3


def test_resume_takes_and_records_settings_that_the_weights_fit(tmp_path):
    run = train_ladder(tmp_path / "run", 1, ppo={"min_pace": 1}, run={"checkpoint_every": SMALL_BATCH})
    arguments = "--set", "ppo.learning_rate=2e-4", "--set", "ppo.inverse=1", "--option", "reward=-1.0", "--serial"
    with pytest.raises(InputError, match="Increase --steps too"):
        invoke_command("resume", run.path, *arguments)
    invoke_command("resume", run.path, *arguments, "--steps", 2 * SMALL_BATCH)
    line, summary = run.read_metrics()[-1], run.read_summary()
    assert (line["step_size"], line["mean_return"], "inverse_loss" in line) == (2e-4, -4, True)
    assert {"step": SMALL_BATCH, "key": "ppo.learning_rate", "old": 1e-3, "new": 2e-4} in summary["setting_changes"]
    assert summary["best_step"] == 2 * SMALL_BATCH and not summary["warnings"]  # the earlier task paid more

    files = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file() and path.name[0] != "."}
    for changes, message in (
        ({"agent": {"hidden": 7}}, "fit only agent.hidden = 128"),
        ({"run": {"seed": 5}}, "cannot change"),
        ({"agent": {"capacity": 2}}, "does not apply"),
        ({"task": {"options": {"width": 2}}}, "the policy expects"),
    ):
        with pytest.raises(InputError, match=message):
            resume(run.path, 3 * SMALL_BATCH, SERIAL, changes=changes)
    assert all(path.read_bytes() == content for path, content in files.items())

    edit_config(run.path, ppo={"inverse": 0})
    assert len(resume(run.path, 3 * SMALL_BATCH, SERIAL).summary["setting_changes"]) == 4
    assert [evaluate(run.path, 1, checkpoint=step)["step"] for step in (0, 2 * SMALL_BATCH)] == [0, 2 * SMALL_BATCH]


def test_resume_can_change_the_number_of_slots(tmp_path):
    run = train_ladder(tmp_path / "run", 1, agent={"method": "recall", "capacity": 2})
    summary = resume(run.path, 2 * SMALL_BATCH, SERIAL, changes={"agent": {"capacity": 3}}).summary
    assert summary["slot_age"] == {"0": 1, "1": 2, "2": 3}


def test_init_from_keeps_the_task_of_the_source_unless_another_is_named(tmp_path):
    task = {"options": {"reward": 2.0}, "wrappers": ["ClipReward(0, 1)"], "curriculum": CURRICULUM}
    source = {"run": {"init_from": str(train_ladder(tmp_path / "run", 1, task).path)}}
    inherited = configure(source, {"task": {"options": {"succeeds": False}}}).task
    assert (inherited.name, inherited.wrappers, inherited.curriculum) == ("info_envs:Ladder-v0", task["wrappers"], [])
    assert inherited.options == {"reward": 2.0, "length": 1, "succeeds": False}
    assert configure(source, {"task": {"name": "info_envs:Ladder-v0"}}).task.options == {}


def test_eval_gives_intervals_and_returns_and_takes_another_task(tmp_path):
    run = train_ladder(tmp_path / "run", 1, {"options": {"length": 2}})
    arguments = "--task", "info_envs:SameStepLadder-v0", "--episodes", 4, "--checkpoint", SMALL_BATCH, "--json"
    result = json.loads(invoke_command("eval", run.path, *arguments))
    assert (result["returns"], result["return_interval"]) == ([4] * 4, [4, 4])
    assert result["success_interval"] == pytest.approx([0.5101, 1], abs=1e-4)
    with pytest.raises(InputError, match="the policy expects"):
        evaluate(run.path, task="CartPole-v1")


def test_a_greedy_evaluation_takes_the_likeliest_action(tmp_path):
    settings = {"task": {"name": "info_envs:Echo-v0", "options": {"max_episode_steps": 50}}}
    evaluation = {"every": 10**6, "greedy": True, "at_peaks": False}
    summary = train_ladder(tmp_path / "run", 2, eval=evaluation, **settings).read_summary()
    assert summary["eval_mean_return"]["task"] == 50 and evaluate(tmp_path / "run", 32)["mean_return"] < 49


def test_the_launcher_does_not_import_torch():
    code = "import sys, vsmm.launch.runs; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", code], check=False).returncode == 0
