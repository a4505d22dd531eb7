"""Caching the outputs of the frozen modules in a user's encoder, such as a pretrained backbone.

A row's key is a digest of the module's weights and of that row of its input, so an entry is never stale, whatever the
encoder does before the call. An actor sends its new entries with each segment, and the learner need not compute them.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten
from xxhash import xxh3_128, xxh3_128_digest

from ...common.data.frames import DIGEST_BYTES

MAX_ROW_BYTES, MAX_CACHE_BYTES = 2**17, 2**28
TRIAL_ROW_COUNT = 3


def find_frozen_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost modules that have parameters, none of them trainable."""
    parameters = list(module.parameters())
    if parameters and not any(parameter.requires_grad for parameter in parameters):
        yield module
    else:
        for child in module.children():
            yield from find_frozen_modules(child)


def _view_row_bytes(tensor: Tensor) -> np.ndarray:
    return tensor.detach().reshape(len(tensor), -1).cpu().contiguous().view(torch.uint8).numpy()


def _has_rows(values: Any, row_count: int) -> bool:
    leaves = tree_leaves(values)
    return bool(leaves) and all(
        isinstance(leaf, Tensor) and leaf.shape[:1] == (row_count,) and not leaf.requires_grad for leaf in leaves
    )


class _OutputLayout(NamedTuple):
    structure: TreeSpec
    shapes: list[torch.Size]  # of one row of each float32 leaf

    @property
    def row_bytes(self) -> int:
        return 4 * sum(shape.numel() for shape in self.shapes)


class FrozenCache:
    """Until `select_modules` is called, it caches nothing."""

    def __init__(self) -> None:
        self.frame_bytes = 0  # of the entries that one new frame adds
        self._layouts: dict[nn.Module, _OutputLayout] = {}
        self._weight_digests: dict[nn.Module, bytes] = {}
        self._entries: OrderedDict[bytes, bytes] = OrderedDict()  # the least recently used first
        self._cached_bytes = 0
        self._new_keys: dict[bytes, None] = {}

    def select_modules(self, modules: Sequence[nn.Module], encode: Callable[[list[int]], Tensor]) -> None:
        """Select those of `modules` that map rows to rows. `encode` runs the encoder on example frames, by index.

        None is selected if caching changes the encoder's output, as when a hook reads an inner layer.
        """
        calls: dict[nn.Module, list[tuple[Any, Any]]] = {module: [] for module in modules}

        def record_call(module: nn.Module, forward: Callable, /, *arguments: Any, **keywords: Any) -> Any:
            calls[module].append(((arguments, keywords), output := forward(*arguments, **keywords)))
            return output

        frame_indices = list(range(TRIAL_ROW_COUNT))
        with _replace_forward(modules, record_call), torch.enable_grad():
            expected = encode(frame_indices)
        for module, module_calls in calls.items():
            flat_outputs = [tree_flatten(output) for _, output in module_calls]
            if module_calls and _has_rows(module_calls, TRIAL_ROW_COUNT):
                layouts = [_OutputLayout(tree, [x.shape[1:] for x in leaves]) for leaves, tree in flat_outputs]
                is_float32 = all(leaf.dtype == torch.float32 for leaves, _ in flat_outputs for leaf in leaves)
                if is_float32 and layouts.count(layouts[0]) == len(layouts) and layouts[0].row_bytes <= MAX_ROW_BYTES:
                    self._layouts[module] = layouts[0]
                    self.frame_bytes += len(layouts) * (DIGEST_BYTES + layouts[0].row_bytes)
        self.read_weights()
        with self.activate(), torch.no_grad():
            encode(frame_indices)
            actual = encode(frame_indices[::-1]).flip(0)
        if not torch.allclose(actual, expected, atol=1e-3 * float(expected.detach().abs().max())):
            self._layouts, self.frame_bytes = {}, 0
        self._entries, self._cached_bytes, self._new_keys = OrderedDict(), 0, {}

    def read_weights(self) -> None:
        """Call whenever the weights may have changed."""
        for index, module in enumerate(self._layouts):
            digest = xxh3_128(seed=index)
            for tensor in module.state_dict().values():
                digest.update(_view_row_bytes(tensor[None]).data)
            self._weight_digests[module] = digest.digest()

    def activate(self) -> Any:
        """Return a context in which the selected modules use the cache."""
        return _replace_forward(list(self._layouts), self._call_module)

    def _call_module(self, module: nn.Module, forward: Callable, /, *arguments: Any, **keywords: Any) -> Any:
        inputs, input_structure = tree_flatten((arguments, keywords))
        if not (inputs and isinstance(inputs[0], Tensor) and _has_rows(inputs, len(inputs[0]))):
            return forward(*arguments, **keywords)
        layout, device, prefix = self._layouts[module], inputs[0].device, self._weight_digests[module]
        keys = [
            xxh3_128_digest(b"".join([prefix, *map(xxh3_128_digest, rows)]))
            for rows in zip(*map(_view_row_bytes, inputs), strict=True)
        ]
        values = {key: self._entries.get(key, b"") for key in keys}
        if missing_rows := {key: row for row, key in enumerate(keys) if len(values[key]) != layout.row_bytes}:
            selected_inputs = [tensor[list(missing_rows.values())] for tensor in inputs]
            selected_arguments, selected_keywords = tree_unflatten(selected_inputs, input_structure)
            outputs = tree_leaves(forward(*selected_arguments, **selected_keywords))
            values |= zip(
                missing_rows, map(np.ndarray.tobytes, np.hstack(list(map(_view_row_bytes, outputs)))), strict=True
            )
            self._new_keys |= dict.fromkeys(missing_rows)
        for key, value in values.items():
            self._store_entry(key, value)
        rows = torch.frombuffer(bytearray().join(map(values.__getitem__, keys)), dtype=torch.float32).to(device)
        columns = rows.view(len(keys), -1).split([shape.numel() for shape in layout.shapes], dim=1)
        return tree_unflatten(
            [part.reshape(len(keys), *shape).contiguous() for part, shape in zip(columns, layout.shapes, strict=True)],
            layout.structure,
        )

    def _store_entry(self, key: bytes, value: bytes) -> None:
        # Each entry also costs about 256 bytes of Python objects.
        self._cached_bytes += len(value) - len(self._entries[key]) if key in self._entries else len(value) + 256
        self._entries[key] = value
        self._entries.move_to_end(key)
        while self._cached_bytes > MAX_CACHE_BYTES:
            old_key, old_value = self._entries.popitem(last=False)
            self._cached_bytes -= len(old_value) + 256
            self._new_keys.pop(old_key, None)

    def take_new_entries(self) -> list[np.ndarray]:
        """Return the entries computed since the last call: for each value size, uint8 [entries, key and value]."""
        rows_by_size: dict[int, list[bytes]] = {}
        for key in self._new_keys:
            rows_by_size.setdefault(len(value := self._entries[key]), []).append(key + value)
        self._new_keys = {}
        return [np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), -1) for rows in rows_by_size.values()]

    def add_entries(self, tables: Sequence[np.ndarray]) -> None:
        for row in (row for table in tables for row in table):
            self._store_entry(row[:DIGEST_BYTES].tobytes(), row[DIGEST_BYTES:].tobytes())


@contextmanager
def _replace_forward(modules: Sequence[nn.Module], function: Callable) -> Iterator[None]:
    """`function` gets the module, its original `forward`, and the call's arguments."""
    originals = {module: module.forward for module in modules}
    for module, forward in originals.items():
        module.forward = partial(function, module, forward)
    try:
        yield
    finally:
        for module, forward in originals.items():
            module.forward = forward
