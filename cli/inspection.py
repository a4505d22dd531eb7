"""`vsmm watch`, `replay`, `record`, `explain` and `diagnose`."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..common.config.parsing import parse_assignments
from . import options as o
from .explanation import print_explanation
from .output import print_json, print_stderr, redirect_stdout_to_stderr


def watch(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run directories, live or not.", show_default=False)],
    port: Annotated[
        int | None, Option(metavar="N", min=0, max=65535, help="Default: 8765, or any free port if 8765 is in use.")
    ] = None,
) -> None:
    """Serve a page with the runs' curves, their actors, and a player for their episodes."""
    from ..analysis.watch import watching

    with suppress(SystemExit), watching(runs, port) as url:  # a signal is the normal way to exit
        print(url, flush=True)
        print_stderr("Open this URL in a browser. Ctrl-C stops the server and does not affect any run.")
        threading.Event().wait()


def replay(
    run: o.Agent,
    out: Annotated[Path, Option(metavar="FILE", help="A .gif, a .mp4 or a self-contained .html. It is overwritten.")],
    seed: o.EvalSeed = 0,
    option: o.TaskOptions = None,
    task: o.OtherTask = None,
    greedy: o.Greedy = False,
    checkpoint: o.Checkpoint = "latest",
) -> None:
    """Write one episode with the agent's observation, push and slot contents at each step."""
    with redirect_stdout_to_stderr():
        from ..analysis import replays

        episode = replays.replay(run, out, seed, parse_assignments(option or []), greedy, checkpoint, task=task)
    print(f"Wrote {out}: {len(episode.steps):,} steps, {episode.outcome}, return {episode.total_reward:.3g}.")


def record(
    run: o.Agent,
    out: Annotated[Path, Option(metavar="FILE.npz", help="It is overwritten.")],
    episodes: o.Episodes = 100,
    info: Annotated[list[str] | None, Option(metavar="KEY", help="An entry of `info` to record. Repeatable.")] = None,
    seed: o.EvalSeed = 0,
    option: o.TaskOptions = None,
    task: o.OtherTask = None,
    greedy: o.Greedy = False,
    checkpoint: o.Checkpoint = "latest",
    observations: Annotated[bool, Option(help="Whether to record the observations.")] = True,
) -> None:
    """Write each step's observation, action, value, memory features and attention as NumPy arrays."""
    with redirect_stdout_to_stderr():
        from ..analysis import recording

        arguments = episodes, info or [], seed, parse_assignments(option or []), greedy, checkpoint
        arrays = recording.record(run, out, *arguments, task=task, observations=observations)
    print(f"Wrote {out}:")
    for name, array in arrays.items():
        print(f"  {name:<27} {array.dtype}{list(array.shape)}")


def explain(
    run: o.Agent,
    episodes: o.Episodes = 100,
    seed: o.EvalSeed = 0,
    option: o.TaskOptions = None,
    greedy: o.Greedy = False,
    checkpoint: o.Checkpoint = "latest",
    json: o.Json = False,
) -> None:
    """Find the past steps that cause its decisions, by removing and swapping them."""
    with redirect_stdout_to_stderr():
        from ..analysis import interventions

        result = interventions.explain(run, episodes, seed, parse_assignments(option or []), greedy, checkpoint)
    (print_json if json else print_explanation)(result)


def diagnose(run: o.Run, json: o.Json = False) -> None:
    """Report why a run has not learned, and what to try."""
    from ..analysis.diagnosis import RunDiagnoser

    with redirect_stdout_to_stderr():
        findings = list((diagnoser := RunDiagnoser(run)).iterate_findings())
    if json:
        print_json({"findings": list(map(vars, findings))})
    elif findings:
        print("\n\n".join(f"{finding.evidence}\n  {finding.advice}" for finding in findings))
    elif diagnoser.is_solved:
        print("No finding: the task is solved.")
    else:
        print("No finding: the return has risen and levelled off, and nothing shows that a higher one is possible.")
