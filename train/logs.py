"""`metrics.jsonl` and TensorBoard events."""

import json
import math
import os
import re
import time
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from ..common.files import atomic

METRICS = "metrics.jsonl"


def _step_of(line: bytes) -> float:
    whole = re.fullmatch(rb'{"step": (\d+),.*}\r?\n', line)
    return int(whole[1]) if whole else math.inf


class Logs:
    """Both logs hold each step once: opening them drops damaged lines, and all after `done` steps."""

    def __init__(self, folder: Path, done: int, history: Path) -> None:
        """`history` is the run whose checkpoint this one goes on from: itself, or its trunk."""
        with atomic(folder / METRICS) as scratch, scratch.open("wb") as kept:
            if (history / METRICS).exists():
                with (history / METRICS).open("rb") as lines:
                    kept.writelines(line for line in lines if _step_of(line) <= done)
        self.metrics = (folder / METRICS).open("a", buffering=1, encoding="utf-8")
        events = folder / "tensorboard" / f"events.out.tfevents.{time.time_ns()}"
        events.parent.mkdir(exist_ok=True)
        # SummaryWriter writes from a thread of its own, where a full disk becomes a traceback.
        self.events = RecordWriter(events.open("wb", buffering=0))
        self._event(0, file_version="brain.Event:2")
        self._event(done + 1, session_log=SessionLog(status=SessionLog.START))

    def _event(self, step: int, **content: Any) -> None:
        self.events.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())

    def scalars(self, step: int, values: dict[str, float]) -> None:
        self.metrics.write(json.dumps({"step": step, **values}) + "\n")
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=x) for tag, x in values.items()])
        self._event(step, summary=summary)

    def expert_counts(self, step: int, counts: np.ndarray, domains: list[str]) -> None:
        """A histogram over experts for each layer and domain, from counts [layers, domains, experts]."""
        experts = np.arange(counts.shape[-1])
        values = [
            Summary.Value(
                tag=f"experts/{domain}/layer-{layer:02d}",
                histo=HistogramProto(
                    min=-0.5, max=experts[-1] + 0.5, num=row.sum(), sum=row @ experts,
                    sum_squares=row @ experts**2, bucket_limit=experts + 0.5, bucket=row,
                ),
            )
            for layer, rows in enumerate(counts)
            for domain, row in zip(domains, rows, strict=True)
            if row.any()
        ]  # fmt: skip
        self._event(step, summary=Summary(value=values))

    def sync(self) -> None:
        os.fsync(self.metrics.fileno())

    def close(self) -> None:
        self.metrics.close()
        self.events.close()
