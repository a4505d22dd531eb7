"""The protocol of novelty sources, and their factory."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ..common.config import Config
from ..common.config.methods import needs_frames
from ..common.data.arrays import Arrays
from ..common.data.frames import Frames
from ..common.data.spaces import Spaces
from .counts import CountStore, MemoryCounts
from .frequency import FrequencySource
from .hashes import PerceptualHasher


class Source(Protocol):
    def restore(self, batch: int, state: Arrays | None) -> None:
        """Load a snapshot taken after `batch` batches, or initialise if `state` is None. Called once, first."""

    def score(
        self, batch: int, digests: Sequence[bytes], frames: Frames | None, visits: np.ndarray
    ) -> tuple[np.ndarray, dict[str, float]]:
        """Return the novelty of each distinct frame of the next batch, and metrics."""
        ...

    def learn(self) -> None:
        """Run the deferred training on the last batch, after the response has been sent."""

    def compute_novelty(self, digests: Sequence[bytes], frames: Frames) -> np.ndarray:
        """Return each frame's novelty without changing state. Used to inspect a saved run."""
        ...

    def snapshot(self, batch: int) -> Arrays: ...

    def close(self) -> None: ...


def make_source(config: Config, spaces: Spaces, store: CountStore | None = None, device: str = "cpu") -> Source:
    name = config.novelty.source
    if needs_frames(name) and name != "phash":
        from .learned import LearnedSource  # a critic that only counts never loads torch

        return LearnedSource(config, spaces, device)
    # For `surprise` the learner sends transition digests instead of frame digests.
    return FrequencySource(
        store or MemoryCounts(config.novelty.max_counts),
        PerceptualHasher(spaces.components) if name == "phash" else None,
    )
