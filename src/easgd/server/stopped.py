"""Answering an owner's requests from a center's folder, with no center running."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from filelock import Timeout

from easgd.protocol import messages as m
from easgd.protocol.links import Link, LocalLink
from easgd.server.center import Center
from easgd.server.members import Limits
from easgd.server.records import FolderRecords
from easgd.server.snapshots import Snapshots
from easgd.server.steering import Changes
from easgd.util.clock import SYSTEM_CLOCK
from easgd.util.errors import UsageError
from easgd.util.files import lock_folder

NOW = 0.0
"""No time passes for a center that is not running."""


class _HeldRecords(FolderRecords):
    """With no center running, a change that cannot be saved is not made, and must leave no trace."""

    _change: tuple[m.Plan, int, Changes, bool] | None = None

    def note_change(self, plan: m.Plan, at: int, changes: Changes, reopens: bool) -> None:
        self._change = plan, at, changes, reopens

    def release(self) -> None:
        if self._change:
            super().note_change(*self._change)


def link_to_snapshot(folder: Path) -> tuple[Link, float]:
    """To the center of the last snapshot, with that snapshot's age. It changes nothing, as a center may be running."""
    state = _newest_state(folder)
    center = _center_from(state, FolderRecords(folder))
    return LocalLink(lambda frames: center.handle(frames, NOW)), SYSTEM_CLOCK.wall() - state["saved_at"]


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
        center = _center_from(_newest_state(folder), records)
        if isinstance(reply := center.orders.answer(order, center.job, NOW), m.Rejected):
            return reply
        changed = center.state_dict(NOW)
        snapshots = Snapshots(folder / "snapshots")
        assert changed and center.job
        if not snapshots.save(changed):
            raise OSError(f"the order could not be saved: {snapshots.error}")
        records.release()
        center.job.saved_edits = center.job.edits
        return center.orders.answer(order, center.job, NOW)


def _center_from(state: dict[str, Any], records: FolderRecords) -> Center:
    """Its date stays that of the snapshot, which tells the next center for how long there was none."""
    center = Center(Limits(), records, NOW, lambda: state["saved_at"])
    center.load_state_dict(state, NOW, resumes=False)
    return center


def _require_snapshots(folder: Path) -> None:
    if not (folder / "snapshots").is_dir():
        hint = "; a run over the all-reduce has its center in its checkpoints" * (folder / "checkpoints").is_dir()
        raise UsageError(f"{folder} has no snapshots of a center{hint}")


def _newest_state(folder: Path) -> dict[str, Any]:
    _require_snapshots(folder)
    if (state := Snapshots(folder / "snapshots").load(read_only=True)) is None:
        raise UsageError(f"{folder} has no snapshot that can be read")
    return state
