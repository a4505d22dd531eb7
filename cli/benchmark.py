"""`vsmm benchmark`."""

import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..common.config import validate_config
from ..common.config.parsing import parse_value
from ..common.errors import RunError
from . import options as o
from .output import print_json, print_markdown_table, print_stderr, redirect_stdout_to_stderr
from .studies import run_study_with_progress


def benchmark(
    methods: Annotated[
        list[str], Argument(metavar="METHOD...", help="A built-in method, attention, module:Class or CONFIG.toml.")
    ],
    steps: Annotated[str, Option(metavar="N", help="Steps of each run, at most.")] = "150000",
    seeds: Annotated[int, Option(metavar="N", min=1, max=1000, help="Runs of each task.")] = 2,
    images: Annotated[bool, Option("--images", help="Show the tasks as images that never repeat.")] = False,
    only: Annotated[list[str] | None, Option(metavar="CAPABILITY", help="Measure only this. Repeatable.")] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Default: runs/benchmark-FORM-STEPS.")] = None,
    jobs: o.Jobs = None,
    retry_failed: o.RetryFailed = False,
    shard: o.Shard = None,
    ray: o.StudyRay = None,
    json: o.Json = False,
) -> None:
    """Score each method on small tasks that isolate one capability of a memory each. The same command continues."""
    import tomli_w

    from ..envs.capabilities.suite import CAPABILITIES
    from ..launch.benchmark import plan_benchmark

    step_count = validate_config({"run": {"steps": parse_value(steps)}, "agent": {"method": "memoryless"}}).run.steps
    form = "images" if images else "vectors"
    out, names = out or Path("runs", f"benchmark-{form}-{step_count}"), list(dict.fromkeys(only or CAPABILITIES))
    with redirect_stdout_to_stderr(), tempfile.TemporaryDirectory() as directory:
        tables, version_names = plan_benchmark(methods, names, step_count, seeds, form)
        (file := Path(directory, "benchmark.toml")).write_bytes(tomli_w.dumps(tables).encode())
        unfinished_count = run_study_with_progress(file, out, jobs, retry_failed, shard, ray)

    from ..analysis.capabilities.page import write_scorecards
    from ..analysis.capabilities.scores import build_table, read_scorecards

    if scorecards := read_scorecards(out, version_names, names):
        print_json(scorecards) if json else print_markdown_table(build_table(scorecards))
        page = write_scorecards(out, scorecards, f"{tables['title']}, within {step_count:,} steps")
        print_stderr(f"The scorecard is {page}, with a PDF figure beside it. The runs are in {out / 'runs'}")
    else:
        print_stderr(f"Some runs in {out} are pending. Once all have ended, the same command prints the scorecard.")
    if unfinished_count:
        raise RunError(
            f"{unfinished_count} runs failed, or are still pending. --retry-failed retries those that failed."
        )
