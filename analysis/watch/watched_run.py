"""Provides the live page's data for one run."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ...common.errors import InputError, make_unknown_name_error
from ...common.store.checkpoints import get_latest_step
from ...common.store.run_dir import RunDir
from ..curves import Curves

if TYPE_CHECKING:  # imported lazily: it loads torch, which the page and its curves do not need
    from ..saved import SavedRun
    from .player_data import PlayerEpisode

MAX_KEPT_EPISODES = 4  # of a run, for several open pages
EXPLAINED_STEPS = 16  # per request
STATUS_TIMEOUT_SECONDS = 10  # a "running" status older than this means that the learner is presumed dead


class CheckpointId(NamedTuple):
    """Identifies a checkpoint. The step alone can recur after a rollback, or in a new run with the same name."""

    run: str
    start: int
    step: int


class _PlayLock:
    """Lets one thread play at a time. Environments are not thread-safe: Memory Gym's all draw on one surface.

    The player's single episode has priority, and runs between two steps of the memory summary's many episodes.
    """

    def __init__(self) -> None:
        self._play_lock, self._priority_lock, self._background_lock = (
            threading.Lock(),
            threading.Lock(),
            threading.Lock(),
        )

    @contextmanager
    def acquire_priority(self) -> Iterator[None]:
        with self._priority_lock, self._play_lock:
            yield

    @contextmanager
    def acquire_background(self) -> Iterator[None]:
        with self._background_lock, self._play_lock:
            yield

    def yield_to_priority(self) -> None:
        if self._priority_lock.locked():
            self._play_lock.release()
            with self._priority_lock:
                self._play_lock.acquire()


_play_lock = _PlayLock()


class WatchedRun:
    def __init__(self, path: str | Path, name: str) -> None:
        self._run, self._name, self._server_id = RunDir.open(path), name, uuid.uuid4().hex
        self._run.read_config()  # reports an invalid config before anything is served
        self._curves, self._curves_lock = Curves(self._run.metrics_file), threading.Lock()
        self._summaries: dict[str, tuple[CheckpointId | None, dict[str, Any]]] = {}  # by variant
        self._episodes: dict[str, PlayerEpisode] = {}  # by ID
        self._summary_lock, self._causes_lock = threading.Lock(), threading.Lock()

    def get_overview(self) -> dict[str, Any]:
        """Report a corrupt or deleted run as unreadable instead of raising, so that the page still shows the others."""
        try:
            config, status, summary = (
                self._run.read_config(),
                self._run.read_status() or {},
                self._run.read_summary() or {},
            )
            identity, checkpoint = f"{self._server_id}-{self._run.id}", self._get_checkpoint_id()
            with self._curves_lock:
                self._curves.read_new_lines()
                latest, revision = self._curves.latest, self._curves.revision
        except (InputError, OSError) as error:
            return {"name": self._name, "state": "unreadable", "note": str(error)}
        state = status.get("state") or ("finished" if summary.get("finished") else "not started")
        if state == "running" and time.time() - status.get("time", 0) > STATUS_TIMEOUT_SECONDS:
            state = "silent"
        waiting, evaluating = (state == "running" and status.get(key) for key in ("waiting_for", "evaluating"))
        error = state == "failed" and status.get("error")
        notes = waiting and f"Waiting for {waiting}.", evaluating and f"Evaluating: {evaluating}.", error
        return {
            "name": self._name,
            "id": identity,
            "state": state,
            "note": next(filter(None, notes), None),
            "task": config.task.name,
            "method": config.agent.method,
            "slots": config.slots,
            "variants": list(config.eval.variants),
            "solved_at_step": summary.get("solved_at_step"),
            "actors": status.get("actors", []),
            "latest": latest,
            "revision": revision,
            "checkpoint": checkpoint and checkpoint._asdict(),
        }

    def get_curves(self) -> list[dict[str, Any]]:
        with self._curves_lock:
            self._curves.read_new_lines()
            return self._curves.to_json()

    def get_episode(self, variant: str, seed: int) -> dict[str, Any]:
        with _play_lock.acquire_priority():
            from .player_data import PlayerEpisode

            player, episode_id = PlayerEpisode(self._load_saved_run(variant), seed), uuid.uuid4().hex
            self._episodes = dict([*self._episodes.items(), (episode_id, player)][-MAX_KEPT_EPISODES:])
        return player.to_json() | {"id": episode_id}

    def get_causes(self, episode_id: str, step: int) -> dict[int, dict[str, Any]]:
        """Explain the chunk of steps that includes `step`, of an episode that `get_episode` has returned."""
        if not (player := self._episodes.get(episode_id)):
            raise InputError("The server no longer has this episode. Reload the page.")
        with self._causes_lock:
            with _play_lock.acquire_priority():
                step_count = player.traces.lengths[0]
            start = min(step, step_count - 1) // EXPLAINED_STEPS * EXPLAINED_STEPS
            return player.explain_steps(start, start + EXPLAINED_STEPS)

    def get_memory_summary(self, variant: str) -> dict[str, Any]:
        with self._summary_lock:
            from ..interventions import Explainer
            from .memory_summary import EPISODE_COUNT, summarise_memory

            checkpoint = self._get_checkpoint_id()
            if variant not in self._summaries or self._summaries[variant][0] != checkpoint:
                with _play_lock.acquire_background():
                    saved = self._load_saved_run(variant)
                    saved.between_steps = _play_lock.yield_to_priority
                    explainer = Explainer(saved, EPISODE_COUNT)
                self._summaries[variant] = checkpoint, summarise_memory(explainer)
            return self._summaries[variant][1]

    def _get_checkpoint_id(self) -> CheckpointId | None:
        step = get_latest_step(self._run.checkpoints)
        return CheckpointId(self._run.id, self._run.starts, step) if self._run.checkpoints.exists() else None

    def _load_saved_run(self, variant: str) -> "SavedRun":
        """Accept only the run's configured variants, so that a request cannot set arbitrary environment options."""
        from ..episode import MAX_SHOWN_STEPS
        from ..saved import SavedRun

        variants = {"task": {}} | self._run.read_config().eval.variants
        if variant not in variants:
            raise make_unknown_name_error("variant", variant, variants)
        return SavedRun(self._run.path, variants[variant], MAX_SHOWN_STEPS)
