"""Writes metrics.jsonl, and whatever else `track_with` names."""

import json
import math
import time
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from roll.config.schema import Config
from roll.run.files import Files, Journal
from roll.run.metrics import Metrics


class Trackers:
    def __init__(self, files: Files, config: Config) -> None:
        self._lines = Journal(files, "metrics.jsonl")
        self._board = None
        if "tensorboard" in config.track_with:
            self._board = _Board(files)

    def write(self, step: int, metrics: Metrics) -> None:
        finite = {name: x for name, x in sorted(metrics.items()) if math.isfinite(x)}
        self._lines.write(json.dumps({"step": step, **finite}).encode() + b"\n")  # it has no NaN
        self._lines.publish()
        if self._board:
            self._board.add(step, finite)
            self._board.journal.publish()


class _Board:
    """A run that continues writes its past again, so that no step stands twice."""

    def __init__(self, files: Files) -> None:
        files.remove("tensorboard")
        self.journal = Journal(files, f"tensorboard/events.out.tfevents.{time.time():.0f}.roll")
        self._event(file_version="brain.Event:2")
        self._event(session_log=SessionLog(status=SessionLog.START))  # an open viewer forgets
        for metrics in read_metrics(files):
            self.add(metrics.pop("step"), metrics)

    def add(self, step: int, metrics: Metrics) -> None:
        values = [Summary.Value(tag=name, simple_value=x) for name, x in metrics.items()]
        self._event(step=step, summary=Summary(value=values))

    def _event(self, **fields: Any) -> None:
        RecordWriter(self.journal).write(Event(wall_time=time.time(), **fields).SerializeToString())


def read_metrics(files: Files) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl, less one that a kill cut short."""
    text = files.read("metrics.jsonl") if files.exists("metrics.jsonl") else b""
    return [json.loads(line) for line in text.split(b"\n")[:-1]]
