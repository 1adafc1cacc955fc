"""TensorBoard curves, appended without a thread or an open file, so that a center can keep any number."""

import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

logger = logging.getLogger("easgd")


class Curves:
    """The runs in one TensorBoard folder. Points after `resumed_at` from earlier attempts are withdrawn."""

    def __init__(self, folder: Path, resumed_at: int | None = None) -> None:
        self.folder = folder
        self._resumed_at = resumed_at
        # TensorBoard reads a run's files in the order of their names.
        self._file_name = f"events.out.tfevents.{time.time():.6f}"
        self._failed = False

    def add(self, run: str, step: int, scalars: Mapping[str, float]) -> None:
        self.add_values(run, step, [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()])

    def add_values(self, run: str, step: int, values: Sequence[Summary.Value]) -> None:
        path, now = self.folder / run / self._file_name, time.time()
        events = [Event(wall_time=now, step=step, summary=Summary(value=values))]
        try:
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                if self._resumed_at is not None:
                    start = SessionLog(status=SessionLog.START)
                    events.insert(0, Event(wall_time=now, step=min(step, self._resumed_at + 1), session_log=start))
                events.insert(0, Event(wall_time=now, file_version="brain.Event:2"))
            with path.open("ab") as file:
                for event in events:
                    RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            if not self._failed:
                logger.warning("TensorBoard curves are not being written: %s", error)
            self._failed = True
