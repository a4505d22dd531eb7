"""`vsmm study` and `report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..common.errors import RunError
from . import options as o
from .output import exit_on_interruption, print_markdown_table, print_stderr


def run_study_with_progress(
    file: Path, out: Path, jobs: int | None, retry_failed: bool, shard: str | None, ray: str | None
) -> int:
    """Return the number of unfinished runs."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    from ..common.store.run_dir import RunDir
    from ..launch.study import run_study
    from .progress import describe_pause

    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("checking the study", total=None)

        def update_progress(completed_count: int, total_count: int, running_paths: list[Path]) -> None:
            statuses = [RunDir(path).read_status() or {} for path in running_paths]
            steps = [
                f"{status.get('latest', {}).get('step', 0):,} {describe_pause(status)}".rstrip() for status in statuses
            ]
            bar.update(task, completed=completed_count, total=total_count, description="at step " + " · ".join(steps))

        with exit_on_interruption():
            return run_study(file, out, jobs, retry_failed, update_progress, shard, ray)


def study(
    file: Annotated[Path, Argument(metavar="STUDY.toml", help="The conditions and their seeds.", show_default=False)],
    out: Annotated[Path | None, Option(metavar="DIR", help="Default: runs/ and the file's name.")] = None,
    jobs: o.Jobs = None,
    retry_failed: o.RetryFailed = False,
    shard: o.Shard = None,
    ray: o.StudyRay = None,
) -> None:
    """Run a grid of settings over seeds. The same command continues an interrupted study."""
    from ..common.store.run_dir import quote_path

    out = out or Path("runs") / file.stem
    unfinished_count = run_study_with_progress(file, out, jobs, retry_failed, shard, ray)
    instruction = "Once all shards have ended, make" if shard else "Make"
    print(f"The study is in {out}. {instruction} its report with: vsmm report {quote_path(out)}")
    if unfinished_count:
        raise RunError(
            f"{unfinished_count} of its runs failed, or are still pending. The same command resumes pending runs. "
            "The report shows why a run failed, and --retry-failed retries it."
        )


def report(
    directory: Annotated[Path, Argument(metavar="DIR", help="A directory that `vsmm study` made.", show_default=False)],
    format: Annotated[
        str, Option(metavar="png|pdf|svg", help="Figure format; pdf and svg are sized for a paper.")
    ] = "png",
    ranges: Annotated[
        list[str] | None,
        Option("--range", metavar="TASK=LOW,HIGH", help="Returns that count as 0 and 1. TASK may hold *. Repeatable."),
    ] = None,
    columns: Annotated[
        list[str] | None,
        Option("--column", metavar="NAME", help="A column of the table, such as solved or mean_return. Repeatable."),
    ] = None,
    all_figures: Annotated[bool, Option("--all-figures", help="Draw every metric, also for many tasks.")] = False,
) -> None:
    """Write a study's report, figures, LaTeX tables and CSV files, and print its table as Markdown."""
    from ..analysis.report import write_report

    report_path, rows = write_report(directory, format, ranges or [], columns or [], all_figures)
    print_markdown_table(rows)
    print_stderr(f"The report is {report_path}")
