"""Checkpoint files: saved by all ranks or by none, and found again on nodes that share no disk.

Each rank writes a pending file, and all rename theirs once everyone's is on disk. So a step of which any rank
has a renamed file was complete, and a pending file of that step is as good as a renamed one.

An island has one file, of whole tensors, which its leader writes and all its ranks read. A file's rank is its worker's.
"""

import io
import logging
import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from easgd.core.identity import identity_difference
from easgd.exchange.collective.group import RankGroup
from easgd.training.islands import Place
from easgd.training.launch import on_every_rank
from easgd.util.errors import UsageError
from easgd.util.files import atomic_file, sync_folder
from easgd.util.tensor_files import DamagedFileError, load_tensors, save_tensors

logger = logging.getLogger("easgd")

FORMAT_VERSION = 1
NAME = re.compile(r"step-(?P<step>\d+)(?P<final>-final)?(?:\.rank(?P<rank>\d+))?\.pt(?P<pending>\.pending)?")


class Moment(NamedTuple):
    """A step, before or after the last exchange. No two different states of a run share one."""

    step: int
    final: bool

    @classmethod
    def of(cls, state: dict[str, Any]) -> "Moment":
        return cls(state["step"], state["final"])

    def file_name(self, rank: int) -> str:
        return f"step-{self.step:08d}{'-final' * self.final}{f'.rank{rank}' if rank else ''}.pt"


@dataclass(frozen=True)
class File:
    path: Path
    moment: Moment
    rank: int
    pending: bool = False


@dataclass(frozen=True)
class Resumed:
    state: dict[str, Any]
    own: bool
    """Whether this rank saved it. If not, only its center and the job's progress apply here."""


class Checkpoints:
    def __init__(self, folder: Path, ranks: RankGroup, keep: int, place: Place) -> None:
        self._folder, self._ranks, self._keep, self._place = folder, ranks, keep, place
        self._last = folder / "last.pt"

    def save(self, state: dict[str, Any], *, final: bool = False) -> bool:
        """A collective. When a disk fails it warns and returns False, and every earlier checkpoint stays."""
        rank = self._place.worker
        path = self._folder / Moment(state["step"], final).file_name(rank)
        pending, failure = path.with_name(f"{path.name}.pending"), None
        try:
            if self._place.is_leader:
                save_tensors(pending, self._stamped(state, final))
        except OSError as error:
            failure = f"{self._ranks.name(rank)} could not write to {self._folder}: {error}"
        if failures := [failure for failure in self._ranks.gather(failure, "saving a checkpoint") if failure]:
            with suppress(OSError):
                pending.unlink(missing_ok=True)
            logger.warning("No checkpoint at step %d; the earlier ones are kept. %s", state["step"], failures[0])
            return False
        if not self._place.is_leader:
            return True
        pending.replace(path)
        if rank == 0:
            self._point_last_at(path)
        sync_folder(self._folder)
        files = [file for file in self._files() if not file.pending]
        for moment in sorted({file.moment for file in files})[: -self._keep]:
            for file in files:
                if file.moment == moment:
                    file.path.unlink(missing_ok=True)
        return True

    def save_best(self, state: dict[str, Any]) -> None:
        try:
            if self._place.is_leader:
                save_tensors(self._folder / "best.pt", self._stamped(state, final=False))
        except OSError as error:
            logger.warning("best.pt was not updated: %s", error)

    def resume(self, identity: dict[str, Any]) -> Resumed | None:
        """A collective: the state of one step for every rank, or None if the run is new."""
        files = on_every_rank(self._ranks, "looking for checkpoints", lambda: [*self._files(), *self._lone_last()])
        listings = self._ranks.gather([file.moment for file in files if not file.pending], "listing checkpoints")
        moments = sorted({Moment(*moment) for listing in listings for moment in listing}, reverse=True)
        resumed = self._resume_exactly(files, moments) or self._resume_from_center(files, moments)
        if resumed is None:
            if moments or any(self._ranks.gather(self._last.exists(), "listing checkpoints")):
                raise UsageError(f"every checkpoint in {self._folder} is damaged; move them away to start again")
            return None

        def check() -> None:
            if difference := identity_difference(identity, resumed.state["identity"], "this run", "the checkpoint"):
                raise UsageError(
                    f"cannot resume from {self._folder}: {difference}. To train afresh, choose another run.dir"
                )

        on_every_rank(self._ranks, "checking the checkpoint", check)
        self._tidy(files, Moment.of(resumed.state))
        return resumed

    def _resume_exactly(self, files: list[File], moments: list[Moment]) -> Resumed | None:
        """The newest step at which every rank has its own state, since the worker count last changed."""
        for moment in moments:
            state = self._load([file for file in files if (file.moment, file.rank) == (moment, self._place.worker)])
            counts = self._ranks.gather(state and state["workers"], "reading checkpoints")
            if any(count not in (None, self._place.workers) for count in counts):
                break
            if state and all(counts):
                if moment != moments[0]:
                    logger.warning(
                        "The checkpoint of step %d is incomplete; using the one of step %d",
                        moments[0].step,
                        moment.step,
                    )
                return Resumed(state, own=True)
        return None

    def _resume_from_center(self, files: list[File], moments: list[Moment]) -> Resumed | None:
        """The newest step of which any rank has any file: each one holds the center."""
        rank = self._place.worker
        for moment in moments:
            own = self._load([file for file in files if (file.moment, file.rank) == (moment, rank)])
            other = self._load([file for file in files if file.moment == moment and file.rank != rank and not own])
            state = own or other
            holders = self._ranks.gather(state is not None, "reading checkpoints")
            if not any(holders):
                continue
            if not all(holders):
                stream = io.BytesIO()
                if self._ranks.rank == holders.index(True):
                    torch.save(state, stream)
                data = self._ranks.broadcast_bytes(stream.getvalue(), holders.index(True))
                state = state or torch.load(io.BytesIO(data), weights_only=True)
            assert state is not None
            return Resumed(state, own=own is not None)
        return None

    def _load(self, candidates: list[File]) -> dict[str, Any] | None:
        """A collective, so that a file from a later release stops every rank."""

        def first_readable() -> dict[str, Any] | None:
            for file in candidates:
                try:
                    return load_tensors(file.path, FORMAT_VERSION)
                except DamagedFileError as error:
                    logger.warning("%s", error)
            return None

        return on_every_rank(self._ranks, "reading checkpoints", first_readable)

    def _files(self) -> list[File]:
        matches = (NAME.fullmatch(path.name) for path in sorted(self._folder.glob("step-*")))
        return [
            File(
                self._folder / match[0],
                Moment(int(match["step"]), bool(match["final"])),
                int(match["rank"] or 0),
                bool(match["pending"]),
            )
            for match in matches
            if match
        ]

    def _lone_last(self) -> list[File]:
        """`last.pt`, when it is no link to a step's file: it may be all that was copied to this machine."""
        if self._place.worker != 0 or not self._last.exists() or any(map(self._is_last, self._files())):
            return []
        try:
            return [File(self._last, Moment.of(load_tensors(self._last, FORMAT_VERSION)), rank=0)]
        except DamagedFileError as error:
            logger.warning("%s; using the newest one that is whole", error)
            return []

    def _is_last(self, file: File) -> bool:
        return file.path.samefile(self._last)

    def _tidy(self, files: list[File], moment: Moment) -> None:
        """Set aside what is newer than the step resumed from, lest it mix with the steps that replace it."""
        for file in files:
            with suppress(FileNotFoundError):  # a rank on the same disk got there first
                if file.pending and file.moment == moment:
                    file.path.replace(file.path.with_suffix(""))
                elif file.pending:
                    file.path.unlink()
                elif file.moment > moment and file.path != self._last:
                    file.path.replace(file.path.with_name(f"{file.path.name}.unused"))
        for scratch in self._folder.glob(".step-*.tmp"):
            scratch.unlink(missing_ok=True)
        self._ranks.gather(None, "tidying checkpoints")
        newest = self._folder / moment.file_name(0)
        if self._ranks.rank == 0 and newest.exists():
            self._point_last_at(newest)

    def _point_last_at(self, path: Path) -> None:
        link = self._folder / ".last.pt.link"
        try:
            link.unlink(missing_ok=True)
            os.link(path, link)
            link.replace(self._last)
            link.unlink(missing_ok=True)  # renaming leaves it when both are already one file
        except OSError:  # no hard links on this file system
            with suppress(OSError), path.open("rb") as source, atomic_file(self._last) as target:
                shutil.copyfileobj(source, target)

    def _stamped(self, state: dict[str, Any], final: bool) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "workers": self._place.workers, "final": final, **state}
