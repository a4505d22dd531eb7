"""Writes a run's metrics: one line of metrics.jsonl and one TensorBoard event per recorded update.

The n-th interval of 5,000 updates records one in n, so the files grow with the logarithm of the run's length. Every
evaluation is recorded, and so is the last update before a stop.
"""

import json
import os
import time
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # pyright: ignore[reportAttributeAccessIssue]
from tensorboard.summary.writer.record_writer import RecordWriter

from ..common.metrics import METRICS, iterate_samples
from ..common.store import metrics_file
from ..common.store.run_dir import METRICS as METRICS_FILE
from ..common.store.run_dir import TENSORBOARD
from ..common.store.run_writer import RunWriter

LINES_PER_INTERVAL = 5000
EVALUATION_LINE_GROUPS = ("progress", "task", "evaluation")  # of a line recorded only for its evaluation


class Recorder:
    def __init__(self, run: RunWriter, restart_count: int, step: int) -> None:
        """Continue after `step`, and discard the records of later steps."""
        self._lock, self._step, directory = run.lock, step, run.lock.get_directory()
        with (directory / METRICS_FILE).open("a+b") as file:
            file.truncate(metrics_file.find_end_offset(file, step))
        self._metrics_file = (directory / METRICS_FILE).open("ab", buffering=0)
        (directory / TENSORBOARD).mkdir(exist_ok=True)
        # TensorBoard reads files in name order, and a START event purges the events from its step on.
        events_path = directory / TENSORBOARD / f"events.out.tfevents.{restart_count:06d}"
        self._event_writer = RecordWriter(events_path.open("wb", buffering=0))
        self._write_event(Event(wall_time=time.time(), file_version="brain.Event:2"))
        self._write_event(Event(wall_time=time.time(), step=step + 1, session_log=SessionLog(status=SessionLog.START)))

    def _write_event(self, event: Any) -> None:
        self._event_writer.write(event.SerializeToString())

    def record(self, metrics: dict[str, Any], is_last: bool = False) -> None:
        self._lock.get_directory()  # raises if the run directory has been deleted
        batch = metrics["batch"]
        if not is_last and batch % (1 + (batch - 1) // LINES_PER_INTERVAL):
            if not any(METRICS[key].group == "evaluation" for key in metrics):
                return
            metrics = {key: value for key, value in metrics.items() if METRICS[key].group in EVALUATION_LINE_GROUPS}
        if metrics["step"] > self._step:
            self._step = metrics["step"]
            self._write_metrics(metrics)

    def _write_metrics(self, metrics: dict[str, Any]) -> None:
        rounded = {key: _round_floats(value) for key, value in metrics.items()}
        line = json.dumps(rounded, allow_nan=False).encode() + b"\n"
        while line:  # on a nearly full disk a write is partial, and only the next one fails
            line = line[self._metrics_file.write(line) :]
        event: Any = Event(wall_time=time.time(), step=metrics["step"])
        for metric, label, value in iterate_samples(metrics):
            tag = metric.tensorboard_tag if label is None else f"{metric.tensorboard_tag}/{label}"
            event.summary.value.add(tag=tag, simple_value=value)
        self._write_event(event)

    def sync(self) -> None:
        """Call before saving a checkpoint, so that no power failure leaves the checkpoint ahead of the metrics."""
        os.fsync(self._metrics_file.fileno())

    def close(self) -> None:
        self._metrics_file.close()
        self._event_writer.close()


def _round_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _round_floats(item) for key, item in value.items()}
    return float(f"{value:.7g}") if isinstance(value, float) else value
