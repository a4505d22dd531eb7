"""Writes one episode to a GIF, MP4 or HTML file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..common.errors import InputError
from ..common.files import write_output
from ..common.store.checkpoints import CheckpointName
from ..envs.tasks import select_env_function
from .animation import render_gif
from .episode import MAX_SHOWN_STEPS, Episode, record_episode
from .renderings import RenderingRecorder
from .saved import SavedRun
from .video import encode_video
from .watch.assets import render_standalone_page
from .watch.player_data import PlayerEpisode

MAX_EXPLAINED_STEPS = 128  # the last ones of an .html


def replay(
    run_dir: str | Path,
    out: str | Path,
    seed: int = 0,
    options: dict[str, Any] | None = None,
    greedy: bool = False,
    checkpoint: CheckpointName = "latest",
    env: Callable | None = None,
    vector_env: Callable | None = None,
    task: str | None = None,
) -> Episode:
    """Play one episode and write it to `out`: a .gif, a self-contained .html, or a .mp4 with the task's rendering."""
    out = Path(out)
    if (suffix := out.suffix.lower()) not in (".gif", ".html", ".mp4"):
        raise InputError(f"Unknown output format of {out}. End its name with .gif, .html or .mp4.")
    run = SavedRun(run_dir, options, MAX_SHOWN_STEPS, checkpoint, select_env_function(env, vector_env), task)
    if suffix == ".html":
        player = PlayerEpisode(run, seed, greedy)
        episode, causes = player.episode, player.explain_steps(-MAX_EXPLAINED_STEPS, MAX_SHOWN_STEPS)
        write_output(out, render_standalone_page(player.to_json() | {"causes": causes}))
    else:
        episode = record_episode(run, seed, greedy, renderings := RenderingRecorder() if suffix == ".mp4" else None)
        write_output(out, encode_video(episode, renderings) if renderings else render_gif(episode))
    return episode
