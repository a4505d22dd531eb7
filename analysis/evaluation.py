"""Evaluates a run's policy on episodes that were not used in training."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..common.data.scores import Score, describe_evaluation_gap
from ..common.store.checkpoints import CheckpointName
from ..envs.tasks import select_env_function
from ..rollout.play import PlayResult
from .intervals import estimate_mean, estimate_proportion
from .saved import SavedRun

log = logging.getLogger(__name__)


def evaluate(
    run_dir: str | Path,
    episodes: int = 300,
    seed: int = 0,
    options: dict[str, Any] | None = None,
    greedy: bool = False,
    checkpoint: CheckpointName = "latest",
    env: Callable | None = None,
    vector_env: Callable | None = None,
    task: str | None = None,
) -> dict[str, Any]:
    """Play `episodes` complete episodes. `options` override the task's options, as in {"size": 21}.

    `task` is another task with the same spaces, or the label of one in the run's mixture. `env` or `vector_env` is
    required if the run's environment was passed as a function. Intervals are at 95%.
    """
    run = SavedRun(run_dir, options, checkpoint_name=checkpoint, env=select_env_function(env, vector_env), task=task)
    regression, results = run.saved.warn_of_regression(), run.play_tasks(episodes, seed, greedy)
    total = PlayResult.concatenate(results)
    score = Score.from_episodes(total.episodes.fill_missing_scores(run.known_scores))
    training_score = None if options or greedy or task else run.saved.checkpoint.scores.training
    if gap := describe_evaluation_gap(score, training_score, bool(run.config.task.stateful)):
        log.warning("%s", gap)
    summary = {"step": run.step} | run.stage_field | _summarise_result(run, total)
    if labels := run.config.task.mixture_labels:
        parts = zip(labels, results, strict=True)
        summary["tasks"] = {label: _summarise_result(run, part) for label, part in parts if len(part.episodes)}
    return summary | ({"warnings": list(filter(None, (regression, gap)))} if regression or gap else {})


def _summarise_result(run: SavedRun, result: PlayResult) -> dict[str, Any]:
    episodes, means = result.episodes, result.compute_means(run.config, run.known_scores)
    summary = {"episodes": len(episodes)} | means | {"returns": episodes.returns.tolist()}
    if result.is_endless:
        summary["cut_off_length"] = int(episodes.lengths.max())
        summary["step_reward_interval"] = estimate_mean(episodes.returns / episodes.lengths)[1]
    return summary | {
        "success_interval": None if means["success_rate"] is None else estimate_proportion(episodes.successes == 1)[1],
        "return_interval": None if result.is_endless else estimate_mean(episodes.returns)[1],
    }
