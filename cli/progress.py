"""The progress display: a live bar on a terminal, otherwise periodic log lines."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from ..common.store.run_dir import RunDir
from .output import print_stderr

LOG_INTERVAL_SECONDS = 5


def describe_pause(status: dict[str, Any]) -> str:
    """Return why the run is not stepping, or an empty string if it is."""
    evaluating, waiting_for = status.get("evaluating"), status.get("waiting_for")
    parts = [evaluating and f"evaluating, {evaluating}", waiting_for and f"waiting for {waiting_for}"]
    return " · ".join(filter(None, parts))


def describe_progress(status: dict[str, Any], total_steps: int, stops_early: bool) -> str:
    latest, parts = status.get("latest") or {}, []
    if latest:
        parts.append(f"{latest['step']:,} steps")
    if "curriculum_stage" in latest:
        parts.append(f"stage {latest['curriculum_stage']}")
    pause = describe_pause(status)
    if rate := not pause and latest.get("steps_per_second"):
        parts.append(f"{rate:,.0f}/s")
    if latest.get("success_rate") is not None:
        parts.append(f"success {latest['success_rate']:.0%}")
    elif latest.get("mean_return") is not None:
        parts.append(f"return {latest['mean_return']:.3g}")
    elif latest:
        parts.append(f"first episodes under way, reward per step {latest.get('mean_step_reward') or 0:.3g}")
    if latest.get("pushes_per_episode") is not None:
        parts.append(f"{latest['pushes_per_episode']:.1f} pushes/episode")
    if pause:
        parts.append(pause)
    elif rate and status["state"] == "running":
        parts.append(
            f"{'≤ ' * stops_early}{timedelta(seconds=round(max(0, total_steps - latest['step']) / rate))} left"
        )
    return " · ".join(parts) or "starting"


@contextmanager
def display_progress(run: RunDir) -> Iterator[None]:
    config, console, start_time = run.read_config(), Console(stderr=True), time.time()
    print_stderr(
        f"Training {config.agent.method} on {'; '.join(config.task.mixture_labels) or config.task.name} in {run.path}"
    )
    print_stderr(f"Watch it with: {run.format_command('watch')}")

    def read_progress() -> tuple[str, int]:
        status = run.read_status() or {}
        status = status if status.get("time", 0) >= start_time else {}
        step = status.get("latest", {}).get("step", 0)
        return describe_progress(
            status, config.run.steps, (config.run.stop_at, config.run.stop_at_return) != (None, None)
        ), step

    def render_progress() -> Group:
        text, step = read_progress()
        return Group(Text(text), ProgressBar(config.run.steps, step, width=min(console.width, 80)))

    if console.is_terminal:
        with Live(console=console, get_renderable=render_progress, refresh_per_second=2):
            yield
        return

    done = threading.Event()

    def log_progress() -> None:
        while not done.wait(LOG_INTERVAL_SECONDS):
            print_stderr(read_progress()[0])

    threading.Thread(target=log_progress, daemon=True).start()
    try:
        yield
    finally:
        done.set()
    print_stderr(read_progress()[0])
