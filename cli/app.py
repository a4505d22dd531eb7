"""The `vsmm` commands. Each imports its dependencies lazily, so that help and usage errors print quickly."""

import sys
from typing import Annotated

import typer

from ..common.errors import InputError, RunError
from ..common.machine import VERSION
from . import inspection, services, studies, training
from .benchmark import benchmark
from .output import configure_logging, print_stderr
from .tabular import tabular

app = typer.Typer(
    help="Train agents that choose which frames to remember, and inspect their memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"vsmm {VERSION}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


app.command()(training.train)
app.command()(training.resume)
app.command("eval")(training.evaluate)
app.command()(training.export)
app.command()(inspection.watch)
app.command()(inspection.replay)
app.command()(inspection.record)
app.command()(inspection.explain)
app.command()(inspection.diagnose)
app.command()(studies.study)
app.command()(studies.report)
app.command()(benchmark)
app.command()(tabular)
app.command()(services.keygen)
app.command()(services.learner)
app.command()(services.critic)
app.command()(services.actor)


def run_app() -> None:
    configure_logging()
    try:
        app()
    except (InputError, RunError) as error:
        print_stderr(f"vsmm: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
