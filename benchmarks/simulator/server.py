"""Asynchronous workers of given speeds, and the product's center."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.simulator.cluster import Cluster, Learner, Moment
from easgd.core.codec import Codec
from easgd.core.layout import Layout
from easgd.core.state import ElasticState
from easgd.exchange.base import Counters, ExchangeOptions, Round
from easgd.exchange.client.connector import identity_of
from easgd.exchange.client.session import Session, SessionEndedError
from easgd.protocol.links import LocalLink
from easgd.server.center import Center
from easgd.server.members import Limits
from easgd.server.records import FolderRecords


class Hub:
    """The center, and when its link is next free in each direction. A message acts at once, and is paid for in time."""

    def __init__(self, cluster: Cluster, capped: bool) -> None:
        self.cluster, self.capped = cluster, capped
        # It keeps records only for a trainer's job.
        self.center = Center(Limits(lost_after=math.inf, absence=math.inf), FolderRecords(Path()), now=0.0)
        self.inbound_free = self.outbound_free = 0.0

    def weights(self) -> Tensor:
        return torch.cat([view.flatten() for view in self.center.state_dict(0.0)["center"].values()])


class Line:
    """One worker's connector and exchange. Like the real one, it fetches just before the center is needed."""

    is_urgent = False

    def __init__(self, hub: Hub, number: int) -> None:
        self._hub, self._step_seconds = hub, hub.cluster.step_seconds[number]
        self._session = Session(LocalLink(lambda frames: hub.center.handle(frames, 0.0)), f"w{number}", timeout=60)
        self.now = self._pushed_at = 0.0
        self._fetched_at: float | None = None

    def share_weights(self, tensors: Mapping[str, Tensor]) -> None:
        """They were built from one seed."""

    def open(
        self, options: ExchangeOptions, layout: Layout, center: Tensor, state: ElasticState, counters: Counters
    ) -> tuple["Line", bool]:
        rates = options.coupling.asynchronous_rates if self._hub.capped else options.coupling.rates
        self._rates = rates(len(self._hub.cluster.step_seconds))
        self.attach(layout, center, options.codec)
        return self, False

    def attach(self, layout: Layout, center: Tensor, codec: Codec | None = None) -> None:
        self.center, self.gap, self._codec = center, torch.zeros_like(center), codec
        self._outgoing = codec.empty(len(center)) if codec else self.gap
        self._seconds = self._hub.cluster.transfer_seconds(len(center), codec and codec.wire)
        self._session.join(identity_of(layout), center)

    def push(self, values: Tensor, rate: float) -> None:
        try:
            self._session.push(values, self._codec, rate, distance=0.0, fetched_version=0)
        except SessionEndedError:
            raise FloatingPointError("the center refused an update that was not finite") from None
        self._pushed_at = self._hub.inbound_free = max(self.now, self._hub.inbound_free) + self._seconds
        self._fetched_at = None

    def collect(self, *, last: bool = False) -> Round:
        self.now = max(self.now, self._fetch() if self._fetched_at is None else self._fetched_at)
        return Round(self._rates)

    def round_gap(self) -> None:
        if self._codec:
            self._codec.round_(self.gap, self._outgoing)

    def send(self, distance: Tensor, *, last: bool = False) -> None:
        if not distance.isfinite():
            raise FloatingPointError("a worker diverged")
        self.push(self._outgoing, self._rates.center_rate)

    def note_step(self, steps_left: int) -> None:
        if self._fetched_at is None and steps_left * self._step_seconds < 1.5 * self._seconds:
            self._fetch()

    def latest_center(self) -> Tensor:
        return self._hub.weights()

    def _fetch(self) -> float:
        self._session.fetch("center", self.center, self._codec)
        self._hub.outbound_free = max(self.now, self._hub.outbound_free) + self._seconds
        self._fetched_at = max(self._hub.outbound_free, self._pushed_at + self._seconds)
        return self._fetched_at


def simulate_server(learners: Sequence[Learner], cluster: Cluster, capped: bool = True) -> Iterator[Moment]:
    """A moment for each step of any worker. Without `capped`, rates that the product would cap stay as they are."""
    hub = Hub(cluster, capped)
    lines = [Line(hub, number) for number in range(len(learners))]
    for learner, line in zip(learners, lines, strict=True):
        learner.couple(server=line)
    steps = 0
    while True:
        number = min(range(len(lines)), key=lambda n: lines[n].now + cluster.step_seconds[n])
        lines[number].now += cluster.step_seconds[number]
        now, steps = lines[number].now, steps + 1
        learners[number].train()
        yield Moment(now, steps, hub.weights)
