"""Runs a network pass on `HostInputs`.

The networks are small, so on a GPU nearly all of an eager pass's time goes into launching kernels. There, inputs are
padded to a few fixed shapes, and each shape's pass is captured once and replayed as a CUDA graph.
"""

import gc
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..common.compute.inputs import DeviceInputs, HostInputs, Ragged

ALIGNMENT = 256  # bytes; cuDNN and cuBLAS choose their kernels by it
HEADROOM = 1.25

PassFunction = Callable[[DeviceInputs], dict[str, Tensor]]  # all results must have the same shape


class Results(NamedTuple):
    names: tuple[str, ...]
    values: Tensor  # stacked


def _stack_results(results: dict[str, Tensor]) -> Results:
    return Results(tuple(results), torch.stack([value.detach() for value in results.values()]))


class Runner:
    """For the CPU, where inputs are used without copying."""

    def upload_table(self, name: str, table: np.ndarray) -> Tensor:
        return torch.from_numpy(table)

    def upload_inputs(self, inputs: HostInputs) -> DeviceInputs:
        return {
            name: torch.from_numpy(value.array if isinstance(value, Ragged) else value)
            for name, value in inputs.items()
        }

    def run(self, name: str, function: PassFunction, inputs: HostInputs) -> Results:
        """Functions with the same `name` must run the same operations on inputs of the same shapes."""
        return _stack_results(function(self.upload_inputs(inputs)))


class LayoutEntry(NamedTuple):
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    span: tuple[int, int]  # byte range in the packed buffer


Layout = tuple[LayoutEntry, ...]


def _unpack_inputs(packed: Tensor, layout: Layout) -> DeviceInputs:
    return {
        name: packed[slice(*span)].view(getattr(torch, dtype.name)).view(shape) for name, dtype, shape, span in layout
    }


class PackedRunner(Runner):
    """Uploads each pass's inputs to the device in one asynchronous copy."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def upload_table(self, name: str, table: np.ndarray) -> Tensor:
        return torch.from_numpy(table).to(self._device)

    def _get_padded_length(self, pass_name: str, name: str, length: int) -> int:
        return length

    def _pack_inputs(self, pass_name: str, inputs: HostInputs) -> tuple[Tensor, Layout]:
        layout, arrays, start = [], [], 0
        for name, value in inputs.items():
            array = value.array if isinstance(value, Ragged) else value
            shape = list(array.shape)
            if isinstance(value, Ragged):
                shape[value.axis] = self._get_padded_length(pass_name, name, shape[value.axis])
            size = array.itemsize * torch.Size(shape).numel()
            layout.append(LayoutEntry(name, array.dtype, tuple(shape), (start, start + size)))
            arrays.append(array)
            start += size + -size % ALIGNMENT
        packed = torch.empty(start, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        (host := packed.numpy()).fill(0)
        for (_, dtype, shape, span), array in zip(layout, arrays, strict=True):
            host[slice(*span)].view(dtype).reshape(shape)[tuple(map(slice, array.shape))] = array
        return packed, tuple(layout)

    def run(self, name: str, function: PassFunction, inputs: HostInputs) -> Results:
        packed, layout = self._pack_inputs(name, inputs)
        return _stack_results(function(_unpack_inputs(packed.to(self._device, non_blocking=True), layout)))


class PaddedRunner(PackedRunner):
    """Pads each ragged array and table to a capacity that grows only when exceeded, so tables keep their addresses."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._lengths: Counter[tuple[str, str]] = Counter()
        self._tables: dict[str, Tensor] = {}

    def _get_padded_length(self, pass_name: str, name: str, length: int) -> int:
        if max(1, length) > self._lengths[pass_name, name]:
            self._lengths[pass_name, name] = 8 * (int(HEADROOM * length) // 8 + 1)
            self._invalidate_graphs(pass_name)
        return self._lengths[pass_name, name]

    def _invalidate_graphs(self, pass_name: str) -> None:
        """Called when a capacity grows. `pass_name` is empty for a table, which all passes read."""

    def upload_table(self, name: str, table: np.ndarray) -> Tensor:
        row_count, host_table = self._get_padded_length("", name, len(table)), torch.from_numpy(table)
        if len(self._tables.get(name, ())) < row_count:
            self._tables[name] = host_table.new_zeros(row_count, *host_table.shape[1:], device=self._device)
        self._tables[name][: len(host_table)].copy_(host_table)
        return self._tables[name]


class CapturedGraph(NamedTuple):
    packed: Tensor
    graph: "torch.cuda.CUDAGraph"
    results: Results


class GraphRunner(PaddedRunner):
    """A shape's first pass is eager, which lets cuDNN initialise. Its second is captured."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._graphs: dict[tuple[str, Layout], CapturedGraph | None] = {}
        self._stream = torch.cuda.Stream(device)

    def _invalidate_graphs(self, pass_name: str) -> None:
        torch.cuda.synchronize(self._device)  # a graph may still be running
        self._graphs = {key: graph for key, graph in self._graphs.items() if pass_name and key[0] != pass_name}

    def run(self, name: str, function: PassFunction, inputs: HostInputs) -> Results:
        packed, layout = self._pack_inputs(name, inputs)
        with torch.cuda.device(self._device):
            if (name, layout) not in self._graphs:
                self._graphs[name, layout] = None
                return self._run_eagerly(function, _unpack_inputs(packed.to(self._device, non_blocking=True), layout))
            graph = self._graphs[name, layout] = self._graphs[name, layout] or self._capture_graph(
                function, packed, layout
            )
            graph.packed.copy_(packed, non_blocking=True)
            graph.graph.replay()
            return graph.results._replace(values=graph.results.values.clone())

    def _run_eagerly(self, function: PassFunction, inputs: DeviceInputs) -> Results:
        """Run on the capture stream, since autograd records the stream. Host-to-device copies must not use it."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            results = _stack_results(function(inputs))
        torch.cuda.current_stream().wait_stream(self._stream)
        return results

    def _capture_graph(self, function: PassFunction, packed: Tensor, layout: Layout) -> CapturedGraph:
        device_buffer, graph = torch.empty_like(packed, device=self._device), torch.cuda.CUDAGraph()
        was_gc_enabled = gc.isenabled()
        gc.disable()  # freeing an old graph would invalidate the capture
        try:
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                results = _stack_results(function(_unpack_inputs(device_buffer, layout)))
        finally:
            if was_gc_enabled:
                gc.enable()
        return CapturedGraph(device_buffer, graph, results)


def make_runner(device: torch.device, has_user_plugins: bool) -> Runner:
    """With `has_user_plugins`, inputs are not padded and the plug-ins' Python code runs on every pass."""
    if device.type == "cpu":
        return Runner()
    return (
        PackedRunner(device)
        if has_user_plugins
        else GraphRunner(device)
        if device.type == "cuda"
        else PaddedRunner(device)
    )
