"""The product's center and its housekeeping, on a virtual machine with a disk in memory."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from benchmarks.simulator.scheduler import Host, Scheduler
from easgd.protocol import messages as m
from easgd.reporting.summary import Summary
from easgd.server.center import Center
from easgd.server.keeper import SNAPSHOT_SECONDS, Keeper
from easgd.server.members import Limits
from easgd.util.disk import WriteError

FULL = "No space left on device"


class Disk:
    """A center's folder: its last snapshot, its curves and its export."""

    def __init__(self) -> None:
        self.is_full = False
        self.error: str | None = None
        self.snapshot: dict[str, Any] | None = None
        self.curves: defaultdict[str, list[tuple[int, dict[str, float]]]] = defaultdict(list)
        self.export: dict[str, bytearray] | None = None
        self.changes: object = None

    def save(self, state: dict[str, Any], center: Iterable[Tensor]) -> bool:
        self.error = FULL if self.is_full else None
        if not self.is_full:
            self.snapshot = copy.deepcopy(state | {"center": None}) | {"center": {"flat": torch.cat(list(center))}}
        return not self.is_full

    def begin(self, plan: m.Plan, resumed_at: int) -> None:
        pass

    def note_change(self, plan: m.Plan, at: int, changes: object, reopens: bool) -> None:
        self.changes = changes

    def add_points(self, run: str, step: int, scalars: dict[str, float]) -> None:
        self.curves[run].append((step, scalars))

    def publish(self, files: Mapping[str, bytearray], summary: Summary) -> Future[None]:
        written = Future[None]()
        if self.is_full:
            written.set_exception(WriteError(f"could not write the model ({FULL})"))
        else:
            self.export = dict(files)
            written.set_result(None)
        return written


class VirtualCenter:
    def __init__(self, clock: Scheduler, limits: Limits, snapshot_seconds: float = SNAPSHOT_SECONDS) -> None:
        self.disk = Disk()
        self.host = Host(is_dead=True)
        self.watch: Callable[[m.Frames, Callable[[], m.Frames]], m.Frames] = lambda request, answer: answer()
        """It wraps the answering of each request."""
        self._clock = clock
        self._limits = limits
        self._snapshot_seconds = snapshot_seconds
        self.start()

    def start(self) -> None:
        """From the last snapshot, if there is one."""
        clock = self._clock
        self.host = Host()
        self.machine = Center(self._limits, self.disk, clock.now(), clock.wall)
        if self.disk.snapshot:
            self.machine.load_state_dict(copy.deepcopy(self.disk.snapshot), clock.now())
        self.keeper = Keeper(self.machine, self.disk, nullcontext(), self._snapshot_seconds)
        self._keep_house()

    def kill(self) -> None:
        self._clock.kill(self.host)

    def stop(self) -> None:
        """As on a signal, with a last snapshot."""
        self.keeper.save_now(self._clock.now())
        self.kill()

    def answer(self, request: m.Frames) -> m.Frames:
        return self.watch(request, lambda: [bytes(frame) for frame in self.machine.handle(request, self._clock.now())])

    def weights(self) -> Tensor:
        return self.machine.weights.values.clone()

    def status(self) -> dict[str, Any]:
        return self.machine.describe(self._clock.now())

    def _keep_house(self) -> None:
        now = self._clock.now()
        self._clock.call_at(now + self.keeper.tick(now), self._keep_house, self.host)
