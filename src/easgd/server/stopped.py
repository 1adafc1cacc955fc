"""Answering an owner's requests from a center's folder, with no center running."""

import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from filelock import Timeout

from easgd.protocol import messages as m
from easgd.server.center import Center
from easgd.server.members import Limits
from easgd.server.records import FolderRecords
from easgd.server.snapshots import Snapshots
from easgd.server.steering import Changes
from easgd.util.errors import UsageError
from easgd.util.files import lock_folder


class _HeldRecords(FolderRecords):
    """With no center running, a change that cannot be saved is not made, and must leave no trace."""

    _change: tuple[m.Plan, int, Changes, bool] | None = None

    def note_change(self, plan: m.Plan, at: int, changes: Changes, reopens: bool) -> None:
        self._change = plan, at, changes, reopens

    def release(self) -> None:
        if self._change:
            super().note_change(*self._change)


def read_center(folder: Path) -> tuple[Center, float]:
    """As in its last snapshot, with the time of that. It changes nothing in the folder, whose center may be running."""
    state = _newest_state(folder)
    center = Center(Limits(), FolderRecords(folder), time.monotonic(), time.time)
    center.load_state_dict(state, time.monotonic(), resumes=False)
    return center, state["saved_at"]


def carry_out(folder: Path, order: m.Order) -> m.Reply:
    _require_snapshots(folder)
    try:
        lock = lock_folder(folder, "center", wait=0.0)
    except UsageError as error:
        if isinstance(error.__context__, Timeout):
            raise UsageError(f"a center is running in {folder}; give its address instead") from None
        raise
    with ExitStack() as cleanup:
        cleanup.callback(lock.release)
        records = cleanup.enter_context(closing(_HeldRecords(folder)))
        state, center = _newest_state(folder), Center(Limits(), records, now := time.monotonic(), time.time)
        center.load_state_dict(state, now, resumes=False)
        if isinstance(reply := center.orders.answer(order, center.job, now), m.Rejected):
            return reply
        changed, snapshots = center.state_dict(now), Snapshots(folder / "snapshots")
        assert changed and center.job
        # The time of the old snapshot tells the next center for how long there was none.
        if not snapshots.save(changed | {"saved_at": state["saved_at"]}):
            raise OSError(f"the order could not be saved: {snapshots.error}")
        records.release()
        center.job.saved_edits = center.job.edits
        return center.orders.answer(order, center.job, now)


def _require_snapshots(folder: Path) -> None:
    if not (folder / "snapshots").is_dir():
        hint = "; a run over the all-reduce has its center in its checkpoints" * (folder / "checkpoints").is_dir()
        raise UsageError(f"{folder} has no snapshots of a center{hint}")


def _newest_state(folder: Path) -> dict[str, Any]:
    _require_snapshots(folder)
    if (state := Snapshots(folder / "snapshots").load(read_only=True)) is None:
        raise UsageError(f"{folder} has no snapshot that can be read")
    return state
