"""`vsmm train`, `resume`, `eval` and `export`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ..common.config import merge_tables
from ..common.config.parsing import parse_assignments, read_toml
from . import options as o
from .output import exit_on_interruption, print_evaluation, print_json, print_stderr, redirect_stdout_to_stderr

if TYPE_CHECKING:
    from ..launch import Result


def train(
    config: o.ConfigFile = None,
    task: o.Task = None,
    option: o.TaskOptions = None,
    wrapper: o.Wrappers = None,
    vector: o.Vector = False,
    method: o.Method = None,
    init_from: o.InitFrom = None,
    init_checkpoint: o.InitCheckpoint = None,
    capacity: o.Capacity = None,
    seed: o.Seed = None,
    steps: o.Steps = None,
    stop_at: o.StopAt = None,
    stop_at_return: o.StopAtReturn = None,
    actors: o.Actors = None,
    device: o.Device = None,
    redis: o.Redis = None,
    ray: o.Ray = None,
    run_dir: o.RunDirectory = None,
    sets: o.Sets = None,
    listen: o.Listen = None,
    key_file: o.KeyFile = None,
    metrics_port: o.MetricsPort = 0,
    serial: o.Serial = False,
) -> None:
    """Train a new run."""
    from .. import launch
    from ..launch.configure import configure
    from .progress import display_progress

    flags = {"task": task, "method": method, "capacity": capacity, "seed": seed, "steps": steps, "stop_at": stop_at}
    full_config = configure(
        *o.collect_setting_layers(
            config,
            option,
            sets,
            actors=actors,
            device=device,
            init_from=init_from,
            init_checkpoint=init_checkpoint,
            stop_at_return=stop_at_return,
            wrappers=wrapper or None,
            vector=vector or None,
            **flags,
        )
    )
    placement = launch.Placement(redis, listen, key_file, metrics_port, serial, ray)
    train_and_report(lambda: launch.train(full_config, run_dir, placement, display_progress))


def resume(
    run: o.Run,
    config: o.ConfigFile = None,
    option: o.TaskOptions = None,
    sets: o.Sets = None,
    steps: o.Steps = None,
    stop_at: o.StopAt = None,
    stop_at_return: o.StopAtReturn = None,
    actors: o.Actors = None,
    device: o.Device = None,
    redis: o.Redis = None,
    ray: o.Ray = None,
    listen: o.Listen = None,
    key_file: o.KeyFile = None,
    metrics_port: o.MetricsPort = 0,
    serial: o.Serial = False,
) -> None:
    """Continue a run from its last checkpoint, with any changed settings that its weights still fit."""
    from .. import launch
    from .progress import display_progress

    flags = {"steps": steps, "stop_at": stop_at, "stop_at_return": stop_at_return, "actors": actors, "device": device}
    changes = merge_tables(read_toml(config) if config else {}, *o.collect_setting_layers(None, option, sets, **flags))
    placement = launch.Placement(redis, listen, key_file, metrics_port, serial, ray)
    train_and_report(lambda: launch.resume(run, placement=placement, display=display_progress, changes=changes))


def train_and_report(run_training: Callable[[], "Result"]) -> None:
    from ..launch.runs import describe_outcome

    with exit_on_interruption():
        result = run_training()
    summary = result.summary
    print(
        f"Finished after {summary['steps']:,} steps and {summary['seconds']:,.0f} s. "
        f"{describe_outcome(summary)}".rstrip()
    )
    print(f"The run is in {result.run_dir}", flush=True)
    _print_main_finding(result.run_dir)


def _print_main_finding(path: Path) -> None:
    """The run is already finished and saved, so an environment error here must not fail the command."""
    from ..analysis.diagnosis import RunDiagnoser

    try:
        with redirect_stdout_to_stderr():
            diagnoser = RunDiagnoser(path, seconds=4)
            finding = None if diagnoser.has_learned else next(diagnoser.iterate_findings(), None)
    except Exception as error:
        print_stderr(f"Diagnosis failed: {error}")
        return
    if finding:
        print_stderr(f"{finding.evidence} {finding.advice}")


def evaluate(
    run: o.Agent,
    episodes: o.Episodes = 300,
    seed: o.EvalSeed = 0,
    option: o.TaskOptions = None,
    task: o.OtherTask = None,
    greedy: o.Greedy = False,
    checkpoint: o.Checkpoint = "latest",
    json: o.Json = False,
) -> None:
    """Evaluate a run's checkpoint on fresh episodes."""
    with redirect_stdout_to_stderr():
        from ..analysis import evaluation

        result = evaluation.evaluate(
            run, episodes, seed, parse_assignments(option or []), greedy, checkpoint, task=task
        )
    (print_json if json else print_evaluation)(result)


def export(
    run: o.Agent,
    out: Annotated[Path, Option(metavar="FILE", help="A .safetensors or a .onnx. It is overwritten.")],
    checkpoint: o.Checkpoint = "latest",
) -> None:
    """Write a run's agent as one file for vsmm, or as ONNX with its memory as inputs and outputs."""
    with redirect_stdout_to_stderr():
        from ..agent import export as agent_export

        inputs = agent_export.export(run, out, checkpoint)
    print(f"Wrote {out}.{' Its inputs:' * bool(inputs)}")
    for name, example in inputs.items():
        print(f"  {name:<28}{str(example.dtype).removeprefix('torch.')}{list(example.shape)}")
