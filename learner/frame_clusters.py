"""Clusters near-duplicate frames, and finds the clusters that recur."""

import numpy as np

from ..common.data.frames import EMPTY, Frames, IndexArray
from ..common.data.thumbnails import compute_thumbnails

TOLERANCE = 16  # maximum difference per block, in grey levels, between near-duplicates
MAX_CLUSTERS, MAX_COMPARED = 128, 512


def are_mostly_unique(visits: np.ndarray) -> bool:
    """Whether most steps observe a frame that no other step of the batch observes."""
    return bool(2 * (visits == 1).sum() > visits.sum())


def cluster_recurring_frames(frames: Frames, visits: np.ndarray) -> IndexArray:
    """Return each frame's cluster ID, or EMPTY if its cluster was visited at most once.

    If most steps observe a recurring frame, each frame is its own cluster. Otherwise frames that consist of one uint8
    image may differ only by noise, so a sample of them is clustered by thumbnail similarity.
    """
    images, *other_tables = frames.tables
    if other_tables or images.ndim != 4 or images.dtype != np.uint8 or not are_mostly_unique(visits):
        return np.where(visits > 1, np.arange(len(frames)), EMPTY).astype(np.int32)
    cluster_ids, visited_indices = np.full(len(frames), EMPTY, np.int32), np.flatnonzero(visits)
    sample = visited_indices[:: -(-len(visited_indices) // MAX_COMPARED)]
    unassigned, thumbnails = np.arange(len(sample)), compute_thumbnails(images[frames.rows[sample, 0]]).astype(np.int16)
    brightness = thumbnails.mean(1)
    for cluster_id in range(MAX_CLUSTERS):
        if not len(unassigned):
            break
        candidates = unassigned[np.abs(brightness[unassigned] - brightness[unassigned[0]]) <= TOLERANCE]  # prefilter
        members = candidates[np.abs(thumbnails[candidates] - thumbnails[unassigned[0]]).max(1) <= TOLERANCE]
        if visits[sample[members]].sum() > 1:
            cluster_ids[sample[members]] = cluster_id
        unassigned = np.setdiff1d(unassigned, members, assume_unique=True)
    return cluster_ids
