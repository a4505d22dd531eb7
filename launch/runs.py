"""Starting and resuming runs. All possible validation happens before a process starts."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from ..common.config import KEYS, MUTABLE_SETTINGS, STOP_SETTINGS, Config, find_changed_settings, merge_tables
from ..common.config.parsing import nest_value
from ..common.data.spaces import Spaces
from ..common.errors import InputError, Interrupted
from ..common.store.checkpoints import Checkpoint, get_latest_step
from ..common.store.locks import DirectoryLockedError
from ..common.store.run_dir import RunDir
from ..common.store.run_writer import RunWriter, create_run, lock_run
from ..envs.tasks import register_env_function, select_env_function
from ..learner.progress import Progress
from .callback import Callback, CallbackRunner
from .configure import Settings, configure, probe_and_resolve_config
from .local import LocalRun, Placement
from .local_definitions import register_local_env
from .signals import stop_on_signals

# Entered when the run's directory exists, and exited when training ends.
Display = Callable[[RunDir], AbstractContextManager]


@dataclass(frozen=True)
class Result:
    run_dir: Path
    summary: dict[str, Any]  # as in summary.json


def train(
    config: Settings | None = None,
    run_dir: str | Path | None = None,
    placement: Placement | None = None,
    display: Display = nullcontext,
    env: Callable | None = None,
    callback: Callback | None = None,
    vector_env: Callable | None = None,
) -> Result:
    """Train a new run. `config` is a TOML file's path, or nested tables such as {"run": {"seed": 1}}.

    `env` is a function that creates the environment, replacing `task.name`. It gets `task.options` as keywords.
    `vector_env` instead creates a `VectorEnv`, and first gets the number of its environments.
    `callback` receives each update's metrics. If it returns True or raises, the run stops with a checkpoint.

    Without `run_dir`, the run gets a new directory under runs/. If `run_dir` contains an unfinished run with the same
    settings, it is resumed. On Ctrl-C or SIGTERM it writes a checkpoint and raises `Interrupted`, which is a
    KeyboardInterrupt. A second Ctrl-C does not wait for the checkpoint.
    """
    layers: list[Settings] = [config or {}]
    if env is not None or vector_env is not None:
        name = register_local_env(select_env_function(env, vector_env))
        layers.append({"task": {"name": name, "vector": vector_env is not None}})
    if vector_env is not None and isinstance(config, Config):  # whose defaults were chosen for single environments
        layers.append({"batch": {"stagger": False}})
    full_config = configure(*layers)
    if placement and placement.ray and full_config.run.actors is None:
        full_config = full_config.apply_overrides({"run": {"actors": full_config.batch.segments}})
    if run_dir is not None and _is_unfinished(RunDir(run_dir)):
        changes = _get_continuation_changes(RunDir.open(run_dir), full_config)
        return resume(run_dir, placement=placement, display=display, changes=changes, callback=callback)
    return start_run(full_config, run_dir, placement or Placement(), display, callback)


def start_run(
    config: Config,
    run_dir: str | Path | None,
    placement: Placement,
    display: Display = nullcontext,
    callback: Callback | None = None,
    is_new_run: bool = True,
) -> Result:
    """Create the run and train it. `is_new_run=False` skips the checks from which stored runs are exempt."""
    config, probe_result = probe_and_resolve_config(config, is_new_run)
    return _run_training(config, probe_result.spaces, create_run(run_dir, config), placement, display, callback)


def _is_unfinished(run: RunDir) -> bool:
    """A run whose last evaluation was interrupted counts as unfinished."""
    if not run.exists:
        return False
    summary = run.read_summary() or {}
    return not summary.get("finished") or (run.read_config().eval.every > 0 and summary.get("eval_episodes", 0) is None)


def _get_continuation_changes(run: RunDir, config: Config) -> dict[str, Any]:
    """Return the hardware settings that `config` specifies. Raises `DirectoryLockedError` if any other differs."""
    recorded_config = run.read_config()
    config, changes = config.adopt_task_fit(recorded_config), {}
    for key in KEYS:
        value, recorded_value = config.get_value(key), recorded_config.get_value(key)
        if key in MUTABLE_SETTINGS and key not in STOP_SETTINGS:
            if value is not None and (key, value) != ("run.precision", "auto"):
                changes = merge_tables(changes, nest_value(key, value))
        elif to_jsonable_python(value) != to_jsonable_python(recorded_value) and (key, value) != (
            "novelty.source",
            "auto",
        ):
            raise DirectoryLockedError(
                f"{run.path} is not empty, and a run is never overwritten. It holds a run with {key} = "
                f"{recorded_value!r}, and not {value!r}. Continue it with `{run.format_command('resume')}`, "
                "or choose another --run-dir."
            )
    return changes


def resume(
    run_dir: str | Path,
    steps: int | None = None,
    placement: Placement | None = None,
    display: Display = nullcontext,
    changes: dict[str, Any] | None = None,
    env: Callable | None = None,
    callback: Callback | None = None,
    vector_env: Callable | None = None,
) -> Result:
    """Resume a run from its last intact checkpoint, up to a total of `steps` steps if given.

    `changes`, such as {"ppo": {"learning_rate": 1e-4}}, may override any setting that the weights still fit. `env` or
    `vector_env` is for a run whose environment was passed as a function. `callback` is as for `train`.
    """
    with lock_run(run_dir) as run:
        checkpoint = run.load_checkpoint()
        changes = merge_tables(changes or {}, {} if steps is None else {"run": {"steps": steps}})
        config, run_changes = run.read_config(), changes.get("run", {})
        if config.apply_overrides(changes).task.name != config.task.name:  # the options were the other task's
            config = config.replace_task(config.task.model_copy(update={"options": {}}))
        config = config.apply_overrides(changes)
        register_env_function(config.task.name, select_env_function(env, vector_env))
        if checkpoint and "steps" in run_changes and config.run.steps < checkpoint.step:
            raise InputError(f"The run has made {checkpoint.step:,} steps, and --steps is the total. Increase it.")
        if checkpoint and (changed_keys := find_changed_settings(checkpoint.config, config)):
            from .setting_changes import apply_setting_changes, require_changeable  # torch takes seconds to import

            require_changeable(checkpoint, config)
            if any(key.startswith("task.") for key in changed_keys) and "stateful" not in changes.get("task", {}):
                config = config.apply_overrides({"task": {"stateful": config.task.stateful or None}})
            config, probe_result = probe_and_resolve_config(config, is_new_run=False)
            changed_checkpoint = apply_setting_changes(checkpoint, config, probe_result.spaces)
        else:
            (config, probe_result), changed_checkpoint = probe_and_resolve_config(config, is_new_run=False), None
        has_only_new_steps = "steps" in run_changes and not run_changes.keys() & {"stop_at", "stop_at_return"}
        if checkpoint and has_only_new_steps and _has_reached_stop_goal(changed_checkpoint or checkpoint, config):
            config = config.apply_overrides({"run": {"stop_at": None, "stop_at_return": None}})
        run_context = _save_on_entry(run, config, changed_checkpoint)
        return _run_training(config, probe_result.spaces, run_context, placement or Placement(), display, callback)


@contextmanager
def _save_on_entry(run: RunWriter, config: Config, changed_checkpoint: Checkpoint | None) -> Iterator[RunWriter]:
    """config.toml comes first: after a crash in between, the next `resume` finds the change there."""
    if changed_checkpoint:
        run.reconfigure(config)
        try:
            run.recover()
            run.save(changed_checkpoint)
        except OSError as error:
            raise InputError(f"Cannot write to {run.path}: {error.strerror}.") from None
    yield run


def _has_reached_stop_goal(checkpoint: Checkpoint, config: Config) -> bool:
    """Return whether an unchanged stop condition ended the run, and would end it again immediately."""
    progress, old_run = Progress(config), checkpoint.config.run
    progress.restore(checkpoint.state, checkpoint.arrays)
    is_unchanged = (config.run.stop_at, config.run.stop_at_return) == (old_run.stop_at, old_run.stop_at_return)
    return progress.at_stop_goal and is_unchanged


def _run_training(
    config: Config,
    spaces: Spaces,
    run_context: AbstractContextManager[RunWriter],
    placement: Placement,
    display: Display,
    callback: Callback | None,
) -> Result:
    stop = threading.Event()
    callback_runner = None if callback is None else CallbackRunner(callback, stop)
    if placement.serial and (placement.ray or placement.listen):
        raise InputError("--serial keeps everything in one process, so it is incompatible with --ray or --listen.")
    if placement.redis:
        from ..critic_service.redis_counts import connect

        connect(placement.redis).close()
    with ExitStack() as stack:
        if placement.serial:
            from . import serial

            train_function = partial(serial.train, redis_url=placement.redis)
        else:
            train_function = LocalRun(config, placement, stack).train
        signals = stack.enter_context(stop_on_signals(stop))
        run = stack.enter_context(run_context)
        run.reconfigure(config)
        with display(run), run.record_failure():
            train_function(run, spaces, stop, callback_runner)
        if callback_runner and callback_runner.has_stopped and not signals:
            callback_runner.raise_error()
            return Result(run.path, run.read_summary() or {})
        result = get_result(run, signals, f"Continue with: {run.format_command('resume')}")
        if signals:  # a caller that loops over runs must not start the next
            is_evaluated = result.summary.get("eval_episodes") or not config.eval.every
            advice = "" if is_evaluated else f" For its last evaluation: {run.format_command('resume')}"
            raise Interrupted(f"Stopped, with the run in {run.path} finished.{advice}", signals[0])
    return result


def describe_outcome(summary: dict[str, Any]) -> str:
    """Summarise a finished run's results in one or two sentences."""
    sentences = [f"Solved at step {summary['solved_at_step']:,}."] if summary["solved_at_step"] else []
    success, mean_return = ((summary.get(key) or {}).get("task") for key in ("eval_success_rate", "eval_mean_return"))
    if not sentences and (success is not None or summary["success_rate"] is not None):
        sentences.append("Not solved.")
    if "curriculum_stage" in summary:
        sentences.append(f"Scores are from curriculum stage {summary['curriculum_stage']}.")
    if not summary["episodes"]:
        sentences.append("No episode has ended.")
    if mean_return is not None:
        scores = [f"success {success:.0%}"] if success is not None else []
        sentences.append(
            f"On {summary['eval_episodes']:,} fresh episodes: {', '.join([*scores, f'return {mean_return:.3g}'])}."
        )
    elif (step_reward := (summary.get("eval_mean_step_reward") or {}).get("task")) is not None:
        sentences.append(f"On {summary['eval_episodes']:,} fresh episodes: reward per step {step_reward:.3g}.")
    elif summary.get("eval_episodes"):
        sentences.append("The last evaluation has no result.")
    return " ".join([*sentences, *summary.get("warnings", ())])


def get_result(run: RunDir, signals: list[int], advice: str) -> Result:
    """Raises `Interrupted`, with `advice`, for an unfinished run."""
    summary = run.read_summary() or {}
    if not summary.get("finished"):
        raise Interrupted(f"Stopped at step {get_latest_step(run.checkpoints):,}. {advice}", *signals[:1])
    return Result(run.path, summary)
