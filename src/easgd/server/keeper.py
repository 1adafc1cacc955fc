"""A center's housekeeping: watching for lost workers, and deciding when to take a snapshot. It has no clock."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from easgd.protocol.messages import CHUNK_VALUES
from easgd.server.center import Center
from easgd.server.frozen import FrozenCenter
from easgd.server.job import Job
from easgd.util.disk import RETRY_SECONDS

logger = logging.getLogger("easgd")

SNAPSHOT_SECONDS = 15.0
WATCH_SECONDS = 0.5
FINISHING_SECONDS = 5.0
"""How long a snapshot waits for the rest of an update that has partly arrived."""
FINISHING_POLL_SECONDS = 0.02


class Store(Protocol):
    error: str | None
    """Why the last snapshot failed, if it did."""

    def save(self, state: dict[str, Any], center: Iterable[Tensor]) -> bool: ...


@dataclass(frozen=True)
class _Snapshot:
    """The ledger and the weights are of one moment, so the weights hold every lease that counts as done."""

    state: dict[str, Any]
    center: FrozenCenter
    size: int
    job: Job | None
    edits: int
    mark: object
    taken_at: float


class Keeper:
    def __init__(self, center: Center, store: Store, lock: AbstractContextManager[Any], interval: float) -> None:
        """`lock` guards the center. It is not held while a snapshot is written."""
        self._center = center
        self._store = store
        self._lock = lock
        self._interval = interval
        self._saved_mark = self._change_mark()
        self._tried_at = -math.inf
        self._tried_edits = 0
        self._pending: _Snapshot | None = None

    def tick(self, now: float) -> float:
        """Returns the seconds until the next tick."""
        try:
            with self._lock:
                self._center.keep_watch(now)
                if self._pending is None and self._is_due(now):
                    self._pending = self._take(now)
            if pending := self._pending:
                if pending.center.finishing and now < pending.taken_at + FINISHING_SECONDS:
                    return FINISHING_POLL_SECONDS
                self._pending = None
                self._write(pending)
        except Exception as error:  # or the center would serve on and never be saved again
            logger.warning("The center's housekeeping failed, and will be tried again: %r", error, exc_info=True)
        return min(WATCH_SECONDS, self._interval)

    def holds_unsaved_weights(self) -> bool:
        """Whether the center has weights that neither a snapshot nor the job's export has."""
        with self._lock:
            outcome = self._center.job and self._center.job.outcome
            is_exported = bool(outcome and outcome.succeeded)
            return self._center.is_seeded and not is_exported and self._change_mark() != self._saved_mark

    def save_now(self, now: float) -> None:
        with self._lock:
            snapshot = self._take(now)
        if snapshot:
            self._write(snapshot)

    def _change_mark(self) -> object:
        center = self._center
        return center.is_seeded, center.version, center.job and (center.job.edits, center.job.describe())

    def _edits(self) -> int:
        return self._center.job.edits if self._center.job else 0

    def _is_due(self, now: float) -> bool:
        job = self._center.job
        has_failed = job and job.outcome and job.outcome.error  # then the center only waits to be saved
        interval = min(self._interval, RETRY_SECONDS) if has_failed else self._interval
        is_time = now - self._tried_at >= interval or self._edits() != self._tried_edits
        return is_time and self._change_mark() != self._saved_mark

    def _take(self, now: float) -> _Snapshot | None:
        center = self._center
        self._tried_at = now
        self._tried_edits = self._edits()
        if (state := center.state_dict(now)) is None:
            return None
        size = len(center.weights)
        return _Snapshot(state, center.freeze(), size, center.job, self._edits(), self._change_mark(), now)

    def _write(self, snapshot: _Snapshot) -> None:
        is_saved = self._store.save(snapshot.state, self._chunks_of(snapshot))
        with self._lock:
            self._center.orders.snapshot_error = self._store.error
            if is_saved:
                self._saved_mark = snapshot.mark
            if is_saved and snapshot.job:
                snapshot.job.saved_edits = snapshot.edits

    def _chunks_of(self, snapshot: _Snapshot) -> Iterator[Tensor]:
        for start in range(0, snapshot.size, CHUNK_VALUES):
            with self._lock:
                snapshot.center.finishing.clear()
                chunk = snapshot.center.take(start)
            yield chunk
