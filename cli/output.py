"""Printing. Results go to standard output; progress, logs and errors go to standard error."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer

from ..common.errors import Interrupted


class _StderrHandler(logging.Handler):
    """Resolves sys.stderr for each record: the progress display replaces it to print lines above the bar."""

    def emit(self, record: logging.LogRecord) -> None:
        print_stderr(self.format(record))


def print_stderr(text: str) -> None:
    try:
        print(text, file=sys.stderr, flush=True)
    except OSError:  # a closed terminal must not prevent the checkpoint
        return


def configure_logging(with_times: bool = False) -> None:
    handler, logger = _StderrHandler(), logging.getLogger("vsmm")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s" if with_times else "%(message)s", "%F %T"))
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


@contextmanager
def redirect_stdout_to_stderr() -> Iterator[None]:
    """Keep an environment's output, from Python or C, out of the result on stdout."""
    sys.stdout.flush()
    stdout_fd = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout_fd, 1)
        os.close(stdout_fd)


@contextmanager
def exit_on_interruption() -> Iterator[None]:
    try:
        yield
    except Interrupted as interruption:
        print_stderr(str(interruption))
        raise typer.Exit(128 + interruption.signal_number) from None


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, allow_nan=False))


def print_markdown_table(rows: list[list[str]]) -> None:
    from rich.cells import cell_len, set_cell_size

    rows = [[" ".join(cell.splitlines()).replace("|", "\\|") for cell in row] for row in rows]
    widths = [max(3, *map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in [rows[0], ["-" * width for width in widths], *rows[1:]]:
        print("| " + " | ".join(set_cell_size(cell, width) for cell, width in zip(row, widths, strict=True)) + " |")


def format_estimate(value: float | None, interval: list[float] | None, format_spec: str) -> str:
    if value is None:
        return "-"
    return f"{value:{format_spec}}" + (
        f" [{interval[0]:{format_spec}}, {interval[1]:{format_spec}}]" if interval else ""
    )


def describe_checkpoint(result: dict[str, Any]) -> str:
    stage = result.get("curriculum_stage")
    return f"step {result['step']:,}" + ("" if stage is None else f", curriculum stage {stage}")


def print_evaluation(result: dict[str, Any]) -> None:
    cut_off = f", cut off after {result['cut_off_length']:,} steps" if "cut_off_length" in result else ""
    print(f"Evaluation at {describe_checkpoint(result)}, on {result['episodes']:,} fresh episodes{cut_off}:")
    _print_scores(result)
    for label, task_result in result.get("tasks", {}).items():
        print(f"{label}, {task_result['episodes']:,} episodes:")
        _print_scores(task_result)


def _print_scores(result: dict[str, Any]) -> None:
    ages = ", ".join("-" if age is None else f"{age:.1f}" for age in result["slot_age"].values())
    rows = [
        ("success", result["success_rate"], result["success_interval"], ".1%"),
        ("completed", result["completed_share"], None, ".1%"),
        ("return", result["mean_return"], result["return_interval"], ".3f"),
        ("return with wrappers", result.get("mean_wrapped_return"), None, ".3f"),
        ("reward per step", result["mean_step_reward"], result.get("step_reward_interval"), ".4g"),
        ("episode length", result["mean_length"], None, ".1f"),
        *((f"info {key}", mean, None, ".4g") for key, mean in result["episode_info"].items()),
        *((f"step info {key}", mean, None, ".4g") for key, mean in result.get("step_info", {}).items()),
        ("pushes an episode", result["pushes_per_episode"], None, ".2f"),
        ("steps unchanged", result["unchanged_length"], None, ".1f"),
        ("slots filled at the end", result["slot_occupancy"], None, ".0%"),
        ("slot ages at the end", ages or None, None, ""),
    ]
    for name, value, interval, format_spec in rows:
        if value is not None:
            print(f"  {name:<23} {format_estimate(value, interval, format_spec)}")
