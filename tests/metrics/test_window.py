"""Training metrics are computed from an unbiased sample of episodes."""

from itertools import chain, repeat
from types import SimpleNamespace

import numpy as np
import pytest
from support import SMALL_BATCH, make_edge_case_task, make_small_config, train_serially

from vsmm.analysis.evaluation import evaluate
from vsmm.common.data.episodes import SUCCESS_WINDOW, Episodes
from vsmm.common.store.run_dir import RunDir
from vsmm.launch import Placement, resume
from vsmm.learner.episode_window import EpisodeWindow
from vsmm.learner.progress import Progress

STEPS = 8


class ScriptedEnv:
    """An environment whose episodes have the given lengths. Each episode's return is its own number."""

    def __init__(self, seed, lengths, numbers):
        self.sequence_number, self._lengths, self._numbers, self.age = seed << 32, lengths, numbers, 0
        self.number, self._length = next(numbers), lengths()

    def collect_segment(self):
        """Return the sequence number, the initial episode age, and (episode number, age, done) for each step."""
        self.sequence_number, steps, first_age = self.sequence_number + 1, [], self.age
        for _ in range(STEPS):
            steps.append((self.number, self.age, self.age + 1 == self._length))
            self.age += 1
            if self.age == self._length:
                self.number, self._length, self.age = next(self._numbers), self._lengths(), 0
        return self.sequence_number, first_age, steps


def make_batch(envs):
    sequence_numbers, ages, steps = map(np.array, zip(*(env.collect_segment() for env in envs), strict=True))
    done = steps[..., 2].astype(bool)
    numbers, lengths = steps[..., 0].T[done.T].astype(float), steps[..., 1].T[done.T] + 1.0
    ages_at_end = np.zeros((len(lengths), 0))
    episodes = Episodes(numbers, lengths, 1.0 * (lengths == 1), lengths, lengths, ages_at_end, lengths, numbers)
    return SimpleNamespace(
        sequence_numbers=sequence_numbers,
        starts_episode=ages == 0,
        done=done,
        episodes=episodes,
        steps=steps,
        valid=np.ones_like(done),
        step_totals=np.zeros((len(envs), 2, 1)),
    )


def make_envs(count, lengths):
    numbers = iter(range(10**9))
    return [ScriptedEnv(seed, lengths, numbers) for seed in range(count)]


@pytest.mark.parametrize("seed", range(4))
def test_the_window_is_the_last_episodes_started_before_the_oldest_unfinished_one(seed):
    rng = np.random.default_rng(seed)
    envs = make_envs(1 + 5 * seed, lambda: int(rng.choice([1, 3, 40, 900], p=[0.8, 0.15, 0.049, 0.001])))
    window, start_positions, ended = EpisodeWindow(Episodes.create_empty(0)), {}, set()
    for number in range(300):
        window.add(batch := make_batch(envs))
        for row, steps in enumerate(batch.steps.tolist()):
            for time, (episode, _, ends) in enumerate(steps):
                start_positions.setdefault(episode, (number * STEPS + time, row))
                ended |= {episode} if ends else set()
        if number % 7 == 0:
            oldest = min((start_positions[episode][0] for episode in start_positions.keys() - ended), default=np.inf)
            expected = sorted(
                (episode for episode in ended if start_positions[episode][0] < oldest), key=start_positions.get
            )
            assert window.episodes.returns.tolist() == expected[-SUCCESS_WINDOW:]
        assert len(window._pending_episodes) <= (len(envs) + 1) * SUCCESS_WINDOW
    assert len(window.episodes) == SUCCESS_WINDOW


def test_actors_that_join_pause_leave_and_lose_segments_do_not_bias_the_rate():
    rng, rates = np.random.default_rng(0), []
    envs = make_envs(4000, lambda: 1 if rng.random() < 0.8 else 100)
    window, active_envs, paused = EpisodeWindow(Episodes.create_empty(0)), [envs.pop() for _ in range(48)], []
    for number in range(1500):
        if number % 10 == 9:
            rng.shuffle(active_envs)
            joining = paused if number % 20 == 9 else [envs.pop() for _ in range(12)]
            active_envs, paused = active_envs[12:] + (joining or active_envs[:12]), active_envs[:12] if joining else []
            make_batch(active_envs[:4])  # collected, and dropped
        window.add(make_batch(active_envs))
        if len(window.episodes) == SUCCESS_WINDOW:
            rates.append(window.episodes.successes.mean())
    assert len(set(rates)) > 20 and np.mean(rates) == pytest.approx(0.8, abs=0.01) and max(rates) < 0.9


def test_an_unsolvable_task_is_not_reported_solved_at_the_start_or_after_a_resume(tmp_path):
    config = make_small_config(
        task=make_edge_case_task("Lottery"), batch={"envs": 64}, run={"stop_at": 0.95, "steps": 1}
    )
    run = RunDir(train_serially(tmp_path / "run", config).run_dir)
    assert run.read_summary()["episodes"] > SUCCESS_WINDOW and run.read_summary()["success_rate"] is None
    for batches in (14, 16, 30):
        summary = resume(run.path, batches * config.batch.size, Placement(serial=True)).summary
        assert (summary["steps"], summary["solved_at_step"]) == (batches * config.batch.size, None)
    lines = [line for line in run.read_metrics() if line["success_rate"] is not None]
    assert len(lines) > 15
    assert all(0.72 < line["success_rate"] < 0.88 and 19 < line["mean_length"] < 43 for line in lines)


@pytest.mark.parametrize(
    ("infos", "success", "share"),
    [
        ([{"is_success": True, "completed_share": 0.5}, {}, {"other": 1}], 1, 0.5),
        ([{"success": 1, "completed_share": 1}, {"success": 0, "completed_share": 0.25}, {}], 0, 0.25),
        ([{"is_success": False}, {"is_success": "none", "completed_share": "none"}], 0, None),
        ([{}, {}], None, None),
    ],
)
def test_an_episodes_latest_report_counts(tmp_path, infos, success, share):
    result = train_serially(
        tmp_path / "run",
        make_small_config(task=make_edge_case_task("Reporting", infos=infos), run={"steps": SMALL_BATCH}),
    )
    for means in (result.summary, evaluate(result.run_dir, episodes=3)):
        assert (means["success_rate"], means["completed_share"]) == (success, share)


def test_where_training_has_seen_a_success_an_evaluation_without_one_is_0(tmp_path):
    unscored_options = {"infos": [{}]}
    task, evaluation = (
        make_edge_case_task("Reporting", infos=[{"is_success": True}]),
        {"every": 10**6, "variants": {"hard": unscored_options}},
    )
    result = train_serially(tmp_path / "run", make_small_config(task=task, run={"steps": SMALL_BATCH}, eval=evaluation))
    assert result.summary["eval_success_rate"] == {"task": 1, "hard": 0}
    assert evaluate(result.run_dir, episodes=3, options=unscored_options)["success_rate"] == 0


def test_a_run_is_not_solved_by_a_stale_window_after_its_policy_has_regressed():
    """One long episode blocks the window. When it ends, another blocks it at the step where failures began."""
    numbers, progress = (
        iter(range(10**9)),
        Progress(make_small_config(agent={"method": "memoryless"}, run={"stop_at": 0.95})),
    )
    length_schedules = [chain([600], repeat(1)), chain([1] * 400, [10**6]), chain([1] * 400, repeat(2))]
    envs = [ScriptedEnv(seed, schedule.__next__, numbers) for seed, schedule in enumerate(length_schedules)]
    rates = [progress.advance(make_batch(envs))["success_rate"] for _ in range(80)]
    assert rates[-1] == 1 and not progress.finished and progress.counters.solved_at_step is None


def test_the_score_of_long_episodes_describes_recent_ones_without_favouring_the_short():
    rng, progress = np.random.default_rng(0), Progress(make_small_config(agent={"method": "memoryless"}))
    envs, lengths = make_envs(16, lambda: int(rng.choice([40, 360]))), []
    for batch_index in range(2000):
        metrics = progress.advance(make_batch(envs))
        if batch_index > 500:  # an episode's return is its number, and about 16 begin in 200 steps
            assert max(env.number for env in envs) - metrics["mean_return"] < 70
            lengths.append(metrics["mean_length"])
    assert np.mean(lengths) == pytest.approx(200, rel=0.1)
