import itertools
import json

import gymnasium as gym
import numpy as np
import pytest
from support import make_small_config, train_serially

from vsmm.analysis.causes.traces import TraceRecorder
from vsmm.analysis.evaluation import evaluate
from vsmm.analysis.interventions import Explainer, explain
from vsmm.analysis.interventions.conditions import StatePatch
from vsmm.analysis.interventions.paired_evaluation import PairedEvaluator, estimate_proportion
from vsmm.analysis.saved import SavedRun
from vsmm.cli import inspection
from vsmm.cli.explanation import print_explanation
from vsmm.common.errors import InputError
from vsmm.envs.tasks import make_env
from vsmm.launch.local_definitions import register_local_env


def test_in_the_maze_empty_slots_give_chance_success_and_a_swapped_cue_flips_the_choice(solved_maze, capsys):
    inspection.explain(solved_maze, 300, json=True)
    result = json.loads(capsys.readouterr().out)
    assert result["success_rate"] > 0.9
    assert result["success_rate_without_memory"] < 0.5 + 3 * (0.25 / 300) ** 0.5
    (slot,) = result["slots"]
    # Losing information cannot bring success below one half; only acting on the wrong cue can.
    assert slot["swapped"]["success_interval"][1] < 0.5
    assert slot["swapped"]["flip_interval"][0] > 0.5 and result["causes"]["verdicts"]["found"] > 0.9


def test_the_intact_row_is_the_evaluation(solved):
    result, expected = explain(solved, 100, seed=3), evaluate(solved, 100, seed=3)
    assert result["success_rate"] == expected["success_rate"]
    assert result["intact"]["mean_return"] == pytest.approx(expected["mean_return"])
    assert result["slots"][0]["swapped"]["flip_rate"] > 0.9


def test_only_the_slot_that_holds_the_cue_matters(tmp_path):
    """`stack` pushes every frame, so at the decision the cue is in slot 2 and the corridor in slots 0 and 1."""
    config = make_small_config(agent={"method": "stack", "capacity": 3}, run={"stop_at": 0.99, "steps": 500_000})
    slots = explain(train_serially(tmp_path / "run", config).run_dir)["slots"]
    assert slots[2]["emptied"]["success_rate"] < 0.6 < min(slot["emptied"]["success_rate"] for slot in slots[:2])
    assert slots[2]["swapped"]["flip_rate"] > 0.9
    assert slots[0]["swapped"] is None  # every episode stored the same corridor frame in that slot


def test_a_patch_that_changes_nothing_flips_no_episode_of_an_agent_that_often_fails(lstm):
    evaluator = PairedEvaluator(SavedRun(lstm), 150, 0, False)  # more episodes than environments
    patches = {int(row) + 1: {} for row in evaluator.traces.first_rows[::3]}
    row = evaluator.measure_patch(StatePatch(evaluator.traces, 150, patches))
    assert (row["episodes"], row["flip_rate"]) == (50, 0) and 0.2 < row["success_rate"] < 0.9


def test_an_episode_keeps_its_random_numbers_when_others_end_earlier(tmp_path):
    class EndOddEpisodes(TraceRecorder):
        def on_decision(self, driver, decision):
            decision.actions[driver.episode_ids[decision.env_indices] % 2 == 1] = 0
            super().on_decision(driver, decision)

    config = make_small_config(task={"name": "CartPole-v1"}, agent={"method": "memoryless"}, run={"steps": 1})
    evaluator = PairedEvaluator(run := SavedRun(train_serially(tmp_path / "run", config).run_dir), 100, 0, False)
    evaluator.measure(condition := EndOddEpisodes(run.policy, 100))
    lengths, expected = condition.get_traces().lengths, evaluator.traces.lengths
    assert lengths[::2].tolist() == expected[::2].tolist() and lengths[1::2].sum() < expected[1::2].sum()


def test_episodes_that_their_seed_does_not_repeat_give_no_flips(solved, capsys):
    class IgnoreSeed(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=next(seeds))

    seeds, run = itertools.count(), SavedRun(solved)
    task = run.config.task.model_copy(
        update={"name": register_local_env(lambda **options: IgnoreSeed(make_env("distractor", options)))}
    )
    run.config = run.config.replace_task(task)
    explainer = Explainer(run, 100)
    print_explanation(result := explainer.summarise() | explainer.measure_interventions())
    assert 0.3 < result["repeated_share"] < 0.7  # by chance, with two cues
    assert result["slots"][0]["swapped"]["episodes"] < 45 and "of the episodes repeat" in capsys.readouterr().out
    assert result["causal_steps"].count([0]) > 90  # which need no environment


def test_a_recurrent_memory_is_emptied_and_a_method_without_memory_says_so(lstm, tmp_path, capsys):
    result = explain(lstm, 20)
    assert result["slots"] == [] and result["success_rate_without_memory"] is not None
    config = make_small_config(agent={"method": "memoryless"}, run={"steps": 1})
    inspection.explain(train_serially(tmp_path / "run", config).run_dir, 20)
    assert "memoryless has no memory" in capsys.readouterr().out


def test_a_task_without_success_is_explained_by_its_return(stripes, capsys):
    result = explain(stripes, 40)
    low, high = result["without_memory"]["return_interval"]
    assert result["success_rate"] is None and low < result["without_memory"]["mean_return"] < high
    assert result["slots"][0]["swapped"]["flip_rate"] is None
    inspection.explain(stripes, 1)  # one episode has no interval and no donor episode
    assert capsys.readouterr().out.count("nothing to swap") == 3


@pytest.mark.parametrize("success_count", [0, 13, 40])
def test_the_interval_is_wilsons(success_count):
    n, p, z = 40, success_count / 40, 1.959964
    centre, margin = p + z * z / (2 * n), z * (p * (1 - p) / n + z * z / (4 * n * n)) ** 0.5
    expected = [(centre + sign * margin) / (1 + z * z / n) for sign in (-1, 1)]
    assert estimate_proportion(np.arange(n) < success_count) == (p, pytest.approx(expected, abs=1e-6))


@pytest.mark.parametrize("episodes", [0, 10**9])
def test_a_bad_number_of_episodes_is_refused(solved, episodes):
    with pytest.raises(InputError, match="--episodes"):
        explain(solved, episodes)
