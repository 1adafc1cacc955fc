"""Asynchronous workers of given speeds, and the product's center."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.simulator.client import DirectClient
from benchmarks.simulator.cluster import Cluster, Learner, Moment, SimulatedExchange
from easgd.core.codec import Codec, OffsetVector
from easgd.core.fragments import Fragment
from easgd.core.layout import Layout
from easgd.exchange.base import ExchangeContext, Parts, Round, Update
from easgd.exchange.client.connector import identity_of
from easgd.server.center import Center
from easgd.server.members import Limits
from easgd.server.records import FolderRecords


class Hub:
    """The center, and when its link is next free in each direction. A message acts at once, and is paid for in time."""

    def __init__(self, cluster: Cluster, capped: bool) -> None:
        self.cluster, self.capped = cluster, capped
        # It keeps records only for a trainer's job.
        self.center = Center(Limits(lost_after=math.inf, absence=math.inf), FolderRecords(Path()), 0.0, lambda: 0.0)
        self.inbound_free = self.outbound_free = 0.0

    def weights(self) -> Tensor:
        return torch.cat([view.flatten() for view in self.center.state_dict(0.0)["center"].values()])


class Line(SimulatedExchange):
    """One worker's connector and exchange. Like the real one, it fetches just before the center is needed."""

    def __init__(self, hub: Hub, number: int) -> None:
        self.hub, self._name, self._step_seconds = hub, f"w{number}", hub.cluster.step_seconds[number]
        self.now = self._pushed_at = 0.0
        self._fetched_at: float | None = None

    def share_weights(self, tensors: Mapping[str, Tensor]) -> None:
        """They were built from one seed."""

    def look(self, *_: object) -> None:
        pass

    def open(self, context: ExchangeContext, offer: Callable[[Tensor], Tensor]) -> tuple["Line", bool]:
        coupling, self._whole = context.options.coupling, context.fragments[0]
        rates = coupling.asynchronous_rates if self.hub.capped else coupling.rates
        self._rates = rates(len(self.hub.cluster.step_seconds))
        self.attach(offer(context.layout.empty()), context)
        self.join(context.layout, self.values, self.codec)
        self._fetched = OffsetVector(self.values)
        return self, False

    def join(self, layout: Layout, center: Tensor, codec: Codec | None = None) -> None:
        self._seconds = self.hub.cluster.transfer_seconds(len(center), codec and codec.wire)
        answer = partial(self.hub.center.handle, now=0.0)
        self._client = DirectClient(answer, self._name, identity_of(layout), center, codec)

    def push(self, values: Tensor, rate: float) -> None:
        self._client.push(values, rate)
        self._pushed_at = self.hub.inbound_free = max(self.now, self.hub.inbound_free) + self._seconds
        self._fetched_at = None

    def collect(self, fragment: Fragment, *, last: bool = False) -> Round:
        self.now = max(self.now, self._fetch() if self._fetched_at is None else self._fetched_at)
        return Round(self._rates)

    def center(self, fragment: Fragment) -> OffsetVector:
        return self._fetched

    def send(self, update: Update, *, leaving: bool = False) -> None:
        update.prepare()
        if not update.distance.isfinite():
            raise FloatingPointError("a worker diverged")
        self.push(update.data, self._rates.center_rate)

    def prefetch(self, steps_left: Callable[[Fragment], int]) -> None:
        if self._fetched_at is None and steps_left(self._whole) * self._step_seconds < 1.5 * self._seconds:
            self._fetch()

    def latest_center(self) -> Parts:
        yield 0, self.hub.weights()

    def _fetch(self) -> float:
        self._fetched = self._client.fetch()
        self.hub.outbound_free = max(self.now, self.hub.outbound_free) + self._seconds
        self._fetched_at = max(self.hub.outbound_free, self._pushed_at + self._seconds)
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
