"""Handing the model to `easgd.pull`. Each pull reads one frozen center, however long its link takes."""

from collections.abc import Callable
from dataclasses import dataclass

from easgd.protocol import messages as m
from easgd.server.frozen import FrozenCenter
from easgd.util.memory import bytes_of

MAX_PULLS = 2
"""Each may come to hold a copy of the model."""
ABANDONED_SECONDS = 120.0
ALIVE_SECONDS = 1.0
"""A pull says that it is there this often."""
SILENT_SECONDS = 6.0
"""A pull that has been silent for this long gives its place to one that waits, and begins again if it returns."""
FINISHING_SECONDS = 30.0
"""An update that has stood still for this long is not waited for."""


@dataclass
class Pull:
    offer: m.Offer
    center: FrozenCenter
    template: bytes
    heard_at: float


class Pulls:
    def __init__(self, begin: Callable[[bool, float], Pull | m.Reply]) -> None:
        """`begin` is told whether the best center is wanted, and the time."""
        self._begin = begin
        self._pulls: dict[str, Pull] = {}

    def answer(self, request: m.PullRequest, now: float) -> list[m.Buffer]:
        if isinstance(request, m.PullStart):
            return m.encode(self._start(request, now))
        if isinstance(request, m.PullEnd):
            self._pulls.pop(request.id, None)
            return m.encode(m.Ok())
        if pull := self._pulls.get(request.id):
            pull.heard_at = now
        if isinstance(request, m.PullAlive):
            return m.encode(m.Ok())
        if pull is None or pull.center.finishing:
            return m.encode(m.Rejoin())
        start = request.number * m.CHUNK_VALUES
        is_center = request.of == "center"
        part = bytes_of(pull.center.peek(start)) if is_center else pull.template[start : start + m.CHUNK_VALUES]
        return m.encode(m.Chunk(pull.offer.exchanges, 1), part)

    def __len__(self) -> int:
        return len(self._pulls)

    def drop_abandoned(self, now: float, seconds: float = ABANDONED_SECONDS) -> None:
        self._pulls = {name: pull for name, pull in self._pulls.items() if now - pull.heard_at < seconds}

    def _start(self, request: m.PullStart, now: float) -> m.Reply:
        if request.id not in self._pulls:
            if len(self._pulls) >= MAX_PULLS:
                self.drop_abandoned(now, SILENT_SECONDS)
            if len(self._pulls) >= MAX_PULLS:
                return m.Pending(f"the center is serving {MAX_PULLS} other pulls")
            if isinstance(begun := self._begin(request.best, now), m.Reply):
                return begun
            self._pulls[request.id] = begun
        pull = self._pulls[request.id]
        pull.heard_at = now
        senders = pull.center.finishing
        senders -= {member for member in senders if member.ended or now - member.inflow.arrived_at > FINISHING_SECONDS}
        return m.Pending("a worker's update is still arriving") if senders else pull.offer
