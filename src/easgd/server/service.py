"""A center that is running: the state machine with a clock, a folder and a snapshot thread."""

import logging
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from easgd.protocol import messages as m
from easgd.reporting.summary import Summary
from easgd.server.center import RETRY_SECONDS, Center
from easgd.server.keeper import SNAPSHOT_SECONDS, Keeper
from easgd.server.members import Limits
from easgd.server.records import FolderRecords
from easgd.server.snapshots import Snapshots
from easgd.util.files import lock_folder

logger = logging.getLogger("easgd")


class Service:
    """Front ends call `answer` from any thread."""

    def __init__(self, folder: Path, limits: Limits, snapshot_seconds: float = SNAPSHOT_SECONDS) -> None:
        self._folder = folder
        self._folder_lock = lock_folder(folder, "center", wait=5.0)
        self._records = FolderRecords(folder)
        self._snapshots = snapshots = Snapshots(folder / "snapshots")
        self._center = Center(limits, self._records, time.monotonic(), time.time)
        if state := snapshots.load():
            if state["job"] and not (folder / "model").is_dir():
                state["job"]["summary"] = None  # a job that had ended exports again
            self._center.load_state_dict(state, time.monotonic())
            logger.info("The center resumes from its snapshot, after %d exchanges", self._center.version)
            if self._center.job and self._center.job.outcome:
                logger.info(
                    "The job in %s has already finished. `easgd control` extends it; a new one needs another folder.",
                    folder,
                )
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._keeper = Keeper(self._center, snapshots, self._lock, snapshot_seconds)
        self._thread = threading.Thread(target=self._keep_house, name="easgd-snapshots", daemon=True)
        self._thread.start()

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

    def why_unsaved(self) -> str | None:
        """Set while the center has weights that are only in its memory, because its snapshots fail."""
        if self._snapshots.error and self._keeper.holds_unsaved_weights():
            return f"the center could not save its newest weights in {self._folder} ({self._snapshots.error})"
        return None

    def holds_unsaved_weights(self) -> bool:
        return self._keeper.holds_unsaved_weights()

    def close(self) -> Summary | None:
        """Take a last snapshot, and return the job's summary if there is a job."""
        self._closed.set()
        self._thread.join()
        self._records.close()
        self._keeper.save_now(time.monotonic())
        job = self._center.job if self._center.is_seeded else None
        summary = (job.outcome or job.summary("interrupted", time.monotonic())) if job else None
        if summary and not summary.succeeded:
            with suppress(OSError):
                summary.write(self._folder)
        self._folder_lock.release()
        return summary

    def _keep_house(self) -> None:
        while not self._closed.wait(self._keeper.tick(time.monotonic())):
            pass
