"""Serving metrics to Prometheus. They are collected on each scrape, so an unmonitored run has no overhead."""

import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .metrics import iterate_samples

GetMetrics = Callable[[], Mapping[str, Any]]


class _Collector(Collector):
    def __init__(self, get_metrics: GetMetrics) -> None:
        self._get_metrics = get_metrics

    def collect(self) -> Iterable[Metric]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for metric, label, value in iterate_samples(self._get_metrics()):
            if metric.key not in families:
                family_class = CounterMetricFamily if metric.counter else GaugeMetricFamily
                families[metric.key] = family_class(
                    metric.prometheus_name, metric.help, labels=[metric.label] if metric.label else []
                )
            families[metric.key].add_metric([] if label is None else [label], value)
        return families.values()


class _Server(ThreadingHTTPServer):
    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # no traceback for a client disconnect
            super().handle_error(request, client_address)


@contextmanager
def serve_http(listener: socket.socket, handler: Callable[..., BaseHTTPRequestHandler]) -> Iterator[None]:
    """Serve HTTP in a background thread. The caller owns `listener`, which stays open afterwards."""
    server = _Server(("", 0), handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.2}, daemon=True).start()
    try:
        yield
    finally:
        server.shutdown()


@contextmanager
def export_metrics(listener: socket.socket | None, get_metrics: GetMetrics) -> Iterator[None]:
    if listener is None:
        yield
        return
    registry = CollectorRegistry()
    registry.register(_Collector(get_metrics))
    with serve_http(listener, MetricsHandler.factory(registry)):
        yield


def get_gpu_bytes(process: str) -> dict[str, int]:
    """Reserved GPU memory, or 0 if the process uses no GPU. It neither imports torch nor initialises CUDA."""
    cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
    if not (hasattr(cuda, "memory_reserved") and cuda.is_initialized()):  # another thread may be importing torch
        return {process: 0}
    return {process: sum(map(cuda.memory_reserved, range(cuda.device_count())))}  # it may not use cuda:0
