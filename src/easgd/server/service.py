"""A center that is running: the state machine with a clock, a folder and a snapshot thread."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from easgd.protocol import messages as m
from easgd.reporting.summary import Summary
from easgd.server.center import RETRY_SECONDS, Center
from easgd.server.frozen import FrozenCenter
from easgd.server.members import Limits
from easgd.server.records import FolderRecords
from easgd.server.snapshots import Snapshots
from easgd.util.files import lock_folder

logger = logging.getLogger("easgd")

SNAPSHOT_SECONDS = 15.0
FINISHING_SECONDS = 5.0
"""How long a snapshot waits for the rest of an update that has partly arrived."""


class Service:
    """Front ends call `answer` from any thread."""

    def __init__(self, folder: Path, limits: Limits, snapshot_seconds: float = SNAPSHOT_SECONDS) -> None:
        self._folder, self._snapshot_seconds = folder, snapshot_seconds
        self._folder_lock = lock_folder(folder, "center", wait=5.0)
        self._records, self._snapshots = FolderRecords(folder), Snapshots(folder / "snapshots")
        self._center = Center(limits, self._records, time.monotonic(), time.time)
        if state := self._snapshots.load():
            if state["job"] and not (folder / "model").is_dir():
                state["job"]["summary"] = None  # a job that had ended exports again
            self._center.load_state_dict(state, time.monotonic())
            logger.info("The center resumes from its snapshot, after %d exchanges", self._center.version)
            if self._center.job and self._center.job.outcome:
                logger.info(
                    "The job in %s has already finished. `easgd control` extends it; a new one needs another folder.",
                    folder,
                )
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._keeper = threading.Thread(target=self._keep_house, name="easgd-snapshots", daemon=True)
        self._keeper.start()

    def answer(self, frames: m.Frames) -> list[m.Buffer]:
        """For a front end with a thread for each link. The center holds a request back for a few seconds at most."""
        while not (reply := self.try_to_answer(frames, copy=True)):
            time.sleep(RETRY_SECONDS)
        return reply

    def try_to_answer(self, frames: m.Frames, *, copy: bool = False) -> list[m.Buffer]:
        """Empty if the request is held back. Without `copy`, the reply is good only until the next request."""
        with self._lock:
            try:
                reply = self._center.handle(frames, time.monotonic())
            except Exception:  # whatever one request does, it must cost only its sender
                logger.exception("A request could not be served")
                return m.encode(m.Refused("the center failed on this request; its log says why"))
            return [memoryview(bytearray(frame)) for frame in reply] if copy else reply

    def replan(self, identity: m.Identity, plan: m.Plan) -> None:
        with self._lock:
            self._center.replan(identity, plan)

    def ask_workers_to_stop(self) -> None:
        self._center.closing = True

    def outcome(self) -> Summary | None:
        with self._lock:
            return self._center.job.outcome if self._center.job else None

    def describe(self) -> dict[str, Any]:
        with self._lock:
            return self._center.describe(time.monotonic())

    def expects_workers(self) -> bool:
        with self._lock:
            return bool(self._center.members.expected(time.monotonic()))

    def is_being_pulled(self) -> bool:
        with self._lock:
            return len(self._center.pulls) > 0

    def close(self) -> Summary | None:
        """Take a last snapshot, and return the job's summary if there is a job."""
        self._closed.set()
        self._keeper.join()
        self._records.close()
        self._snapshot()
        job = self._center.job if self._center.is_seeded else None
        summary = (job.outcome or job.summary("interrupted", time.monotonic())) if job else None
        if summary and not summary.succeeded:
            with suppress(OSError):
                summary.write(self._folder)
        self._folder_lock.release()
        return summary

    def _keep_house(self) -> None:
        saved, saved_at, tried_edits = self._change_mark(), -self._snapshot_seconds, 0
        while not self._closed.wait(min(0.5, self._snapshot_seconds)):
            try:
                with self._lock:
                    now, mark = time.monotonic(), self._change_mark()
                    self._center.keep_watch(now)
                    edits = self._center.job.edits if self._center.job else 0
                if mark != saved and (now - saved_at >= self._snapshot_seconds or edits != tried_edits):
                    saved_at, tried_edits = now, edits
                    saved = mark if self._snapshot() else saved
            except Exception as error:  # without this thread, the center would serve on and never be saved again
                logger.warning("The center's housekeeping failed, and will be tried again: %r", error, exc_info=True)

    def _change_mark(self) -> object:
        center = self._center
        return center.is_seeded, center.version, center.job and (center.job.edits, center.job.describe())

    def _snapshot(self) -> bool:
        """The ledger and the weights are of one moment, so the weights hold every lease that counts as done."""
        with self._lock:
            if (state := self._center.state_dict(time.monotonic())) is None:
                return False
            frozen, job = self._center.freeze(), self._center.job
            edits, size = job.edits if job else 0, len(self._center.weights)
        deadline = time.monotonic() + FINISHING_SECONDS
        while frozen.finishing and time.monotonic() < deadline and not self._closed.wait(0.02):
            pass
        is_saved = self._snapshots.save(state, self._chunks_of(frozen, size))
        with self._lock:
            self._center.orders.snapshot_error = self._snapshots.error
            if job and is_saved:
                job.saved_edits = edits
        return is_saved

    def _chunks_of(self, frozen: FrozenCenter, size: int) -> Iterator[Tensor]:
        for start in range(0, size, m.CHUNK_VALUES):
            with self._lock:
                frozen.finishing.clear()
                chunk = frozen.take(start)
            yield chunk
