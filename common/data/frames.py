"""A frame is one complete observation. It is hashed once, and is referred to by an integer index afterwards.

Each component has its own table, so a changing vector does not duplicate the unchanged image in the same frame.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, count

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from .spaces import ObservationComponent

Pixels = NDArray[np.uint8]  # [..., height, width, channels]
IndexArray = NDArray[np.int32]
BoolArray = NDArray[np.bool_]
Frame = list[np.ndarray]  # a C-contiguous array per component

# The index of an empty slot. As the last element of a lookup array it needs no special case: see `look_up`.
EMPTY = -1
DIGEST_BYTES = 16


def compute_digest(value: np.ndarray) -> bytes:
    return xxh3_128_digest(value.data)


def view_rows_as_items(rows: np.ndarray) -> np.ndarray:
    """[..., n] -> [..., 1]: each row as one void item, which NumPy copies several times faster than its bytes."""
    return rows.view(f"V{rows.shape[-1] * rows.itemsize}")


def _combine_digests(digests: Sequence[bytes]) -> bytes:
    """Compute a frame's digest from the digests of its components."""
    return digests[0] if len(digests) == 1 else xxh3_128_digest(b"".join(digests))


def look_up(values: NDArray, indices: NDArray, empty: float = EMPTY) -> NDArray:
    """values[indices], with `empty` for an empty slot."""
    return np.append(values, np.array(empty, values.dtype))[indices]


def find_distinct(indices: NDArray, size: int) -> tuple[NDArray, IndexArray]:
    """The values of range(size) that occur in `indices`, and a map from value to position among them. Ignores EMPTY.

    Unlike np.unique it does not sort. position[EMPTY] is EMPTY.
    """
    is_used = np.zeros(size + 1, bool)
    is_used[indices] = True
    used_indices = np.flatnonzero(is_used[:size])
    position = np.full(size + 1, EMPTY, np.int32)
    position[used_indices] = np.arange(len(used_indices))
    return used_indices, position


def _compact_rows(rows: IndexArray, sizes: Iterable[int]) -> tuple[list[NDArray], IndexArray]:
    """Return the indices that `rows` use in each table, and `rows` renumbered to positions among those indices."""
    distinct_by_column = [find_distinct(column, size) for column, size in zip(rows.T, sizes, strict=True)]
    columns = [position[column] for (_, position), column in zip(distinct_by_column, rows.T, strict=True)]
    return [used_indices for used_indices, _ in distinct_by_column], np.stack(columns, axis=1)


@dataclass(frozen=True)
class Frames:
    """Distinct frames."""

    tables: list[np.ndarray]  # the distinct values of each component
    rows: np.ndarray  # int32 [frames, components]: each frame's index in each table

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, frame_indices: np.ndarray | slice) -> list[np.ndarray]:
        """The values of each component for `frame_indices`."""
        return [
            table[value_indices] for table, value_indices in zip(self.tables, self.rows[frame_indices].T, strict=True)
        ]

    def select(self, frame_indices: np.ndarray) -> "Frames":
        used_indices, rows = _compact_rows(self.rows[frame_indices], map(len, self.tables))
        return Frames(
            [table[value_indices] for table, value_indices in zip(self.tables, used_indices, strict=True)], rows
        )

    def validate_components(self, components: Sequence[ObservationComponent]) -> None:
        """Raise ValueError unless the frames are valid for `components`."""
        if (
            len(self.tables) != len(components)
            or self.rows.dtype != np.int32
            or self.rows.shape[1:] != (len(components),)
        ):
            raise ValueError("its frame components differ from the task's")
        for table, value_indices, component in zip(self.tables, self.rows.T, components, strict=True):
            if table.dtype != component.dtype or table.shape[1:] != component.shape:
                raise ValueError(
                    f"frames is {table.dtype}{list(table.shape)}, not {component.dtype}{['n', *component.shape]}"
                )
            if len(table) > len(self) or not ((value_indices >= 0) & (value_indices < len(table))).all():
                raise ValueError("a frame index is out of range")
            if table.dtype != np.uint8 and not np.isfinite(table).all():
                raise ValueError("a frame is not finite")


class FrameMerger:
    """Merges several `Frames` into one, deduplicating their values."""

    def __init__(self, all_frames: Sequence[Frames]) -> None:
        self._tables = [
            tables[0] if len(tables) == 1 else np.empty((sum(map(len, tables)), *tables[0].shape[1:]), tables[0].dtype)
            for tables in zip(*(frames.tables for frames in all_frames), strict=True)
        ]
        self._index_by_digest: list[dict[bytes, int]] = [{} for _ in self._tables]
        self._index_by_row: dict[tuple[int, ...], int] = {}

    def add(self, frames: Frames) -> IndexArray:
        """Add `frames`, and return the index of each in the result."""
        columns = []
        for table, index_by_digest, source_table, column in zip(
            self._tables, self._index_by_digest, frames.tables, frames.rows.T, strict=True
        ):
            previous_count, position = (
                len(index_by_digest),
                np.array(
                    [index_by_digest.setdefault(compute_digest(value), len(index_by_digest)) for value in source_table]
                ),
            )
            unique_indices, first_occurrences = np.unique(position, return_index=True)
            new_rows = first_occurrences[unique_indices >= previous_count]
            table[previous_count : len(index_by_digest)] = (
                source_table if len(new_rows) == len(source_table) else source_table[new_rows]
            )
            columns.append(position[column].tolist())
        rows = zip(*columns, strict=True)
        return np.array([self._index_by_row.setdefault(row, len(self._index_by_row)) for row in rows], np.int32)

    def get_result(self) -> tuple[Frames, list[bytes]]:
        """Return the merged frames and the digest of each."""
        tables = [
            table[: len(index_by_digest)]
            for table, index_by_digest in zip(self._tables, self._index_by_digest, strict=True)
        ]
        digests, rows = list(map(list, self._index_by_digest)), list(self._index_by_row)
        return Frames(tables, np.array(rows, np.int32)), [
            _combine_digests(list(map(list.__getitem__, digests, row))) for row in rows
        ]


class ComponentTable:
    """Distinct arrays, indexed in insertion order."""

    def __init__(self) -> None:
        self.values: list[np.ndarray] = []
        self.digests: list[bytes] = []
        self._index_by_digest: dict[bytes, int] = {}
        self._block: np.ndarray | None = None

    def add(self, value: np.ndarray) -> int:
        """Return the index of `value`. A new value is copied, since environments reuse their buffers."""
        value_index = self._index_by_digest.setdefault(digest := xxh3_128_digest(value.data), len(self.values))
        if value_index == len(self.values):
            self.values.append(self._store_value(value_index, value))
            self.digests.append(digest)
        return value_index

    def _store_value(self, value_index: int, value: np.ndarray) -> np.ndarray:
        if self._block is None:
            return value.copy()
        self._block[value_index] = value
        return self._block[value_index]

    def reserve(self, extra_count: int) -> None:
        self._block = np.empty((len(self.values) + extra_count, *self.values[0].shape), self.values[0].dtype)
        self.values = [self._store_value(value_index, value) for value_index, value in enumerate(self.values)]

    def release_frames(self, used_indices: NDArray, retained_indices: NDArray) -> np.ndarray:
        """Return the block compacted to `used_indices`, and retain `retained_indices`. Both must be ascending."""
        block, self._block = self._block, None
        assert block is not None
        self.retain(retained_indices)
        self.values = [value.copy() for value in self.values]
        for new_index in np.flatnonzero(used_indices != np.arange(len(used_indices))):
            block[new_index] = block[used_indices[new_index]]
        return block[: len(used_indices)]

    def retain(self, retained_indices: NDArray) -> None:
        old_indices = retained_indices.tolist()
        self.values, self.digests = (
            [self.values[old_index] for old_index in old_indices],
            [self.digests[old_index] for old_index in old_indices],
        )
        self._index_by_digest = dict(zip(self.digests, count()))


class FrameTable:
    """Distinct frames, indexed in insertion order."""

    def __init__(self) -> None:
        self.tables: list[ComponentTable] = []
        self.rows: list[tuple[int, ...]] = []  # each frame's index in each table
        self._index_by_row: dict[tuple[int, ...], int] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Frame:
        return [table.values[value_index] for table, value_index in zip(self.tables, self.rows[index], strict=True)]

    def get_digest(self, index: int) -> bytes:
        return _combine_digests(
            [table.digests[value_index] for table, value_index in zip(self.tables, self.rows[index], strict=True)]
        )

    def add(self, frame: Frame) -> int:
        if not self.tables:
            self.tables = [ComponentTable() for _ in frame]
        index = self._index_by_row.setdefault(row := tuple(map(ComponentTable.add, self.tables, frame)), len(self.rows))
        if index == len(self.rows):
            self.rows.append(row)
        return index

    def add_batch(self, frames: Frame, row_indices: Sequence[int]) -> list[int]:
        """Add the rows `row_indices` of `frames`, whose components have a leading batch axis."""
        return [self.add([component[row] for component in frames]) for row in row_indices]

    def stack_frames(self) -> Frames:
        return Frames([np.stack(table.values) for table in self.tables], np.array(self.rows, np.int32))

    def reserve(self, extra_count: int) -> None:
        """Allocate blocks for `release_frames`, with `extra_count` spare rows. Rows consume memory once written."""
        for table in self.tables:
            table.reserve(extra_count)

    def release_frames(self, used_indices: NDArray, *index_arrays: IndexArray) -> Frames:
        """Return the frames at `used_indices` without copying them, then apply `retain(*index_arrays)`."""
        value_indices, rows = self._select_rows(used_indices)
        retained_indices = self._renumber_frames(index_arrays)
        return Frames(
            [
                table.release_frames(*index_pair)
                for table, *index_pair in zip(self.tables, value_indices, retained_indices, strict=True)
            ],
            rows,
        )

    def retain(self, *index_arrays: IndexArray) -> None:
        """Drop every frame that `index_arrays` do not reference, and renumber those arrays in place."""
        for table, retained_indices in zip(self.tables, self._renumber_frames(index_arrays), strict=True):
            table.retain(retained_indices)

    def _renumber_frames(self, index_arrays: Sequence[IndexArray]) -> list[NDArray]:
        used_indices, position = find_distinct(
            np.concatenate([index_array.ravel() for index_array in index_arrays]), len(self)
        )
        value_indices, rows = self._select_rows(used_indices)
        self.rows = list(zip(*rows.T.tolist(), strict=True))
        self._index_by_row = dict(zip(self.rows, count()))
        for index_array in index_arrays:
            index_array[...] = position[index_array]
        return value_indices

    def _select_rows(self, frame_indices: NDArray) -> tuple[list[NDArray], IndexArray]:
        rows = np.fromiter(chain.from_iterable(self.rows), np.int32).reshape(-1, len(self.tables))
        return _compact_rows(rows[frame_indices], (len(table.values) for table in self.tables))
