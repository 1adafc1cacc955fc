"""The paper's asynchronous algorithm as it is written: a worker reads and moves the center in one instant."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from benchmarks.simulator.cluster import Cluster, Learner, Moment, SimulatedExchange
from easgd.core.fragments import Fragment
from easgd.exchange.base import ExchangeContext, Parts, Round, Update
from easgd.rules.elastic import move_center_


class SharedCenter(SimulatedExchange):
    """Every worker's connector and exchange."""

    def __init__(self, workers: int, capped: bool) -> None:
        self.values = torch.empty(0)
        self._workers = workers
        self._capped = capped

    def share_weights(self, tensors: Mapping[str, Tensor]) -> None:
        """They were built from one seed."""

    def look(self, *_: object) -> None:
        pass

    def open(self, context: ExchangeContext, offer: Callable[[Tensor], Tensor]) -> tuple["SharedCenter", bool]:
        coupling = context.options.coupling
        self._rates = (coupling.asynchronous_rates if self._capped else coupling.rates)(self._workers)
        self.attach(offer(context.layout.empty()), context)
        return self, False

    def collect(self, fragment: Fragment, *, last: bool = False) -> Round:
        return Round(self._rates)

    def send(self, update: Update, *, leaving: bool = False) -> None:
        update.prepare()
        if not update.distance.isfinite():
            raise FloatingPointError("a worker diverged")
        gap = self.codec.decode(update.data, torch.empty_like(self.values)) if self.codec else update.data
        move_center_(self.values, gap, self._rates.center_rate)

    def latest_center(self) -> Parts:
        yield 0, self.values


def simulate_server(learners: Sequence[Learner], cluster: Cluster, capped: bool = True) -> Iterator[Moment]:
    """A moment for each step of any worker. Without `capped`, rates that the product would cap stay as they are."""
    center = SharedCenter(len(learners), capped)
    for learner in learners:
        learner.couple(server=center)
    ends = list(cluster.step_seconds)
    steps = 0
    while True:
        number = ends.index(now := min(ends))
        ends[number] += cluster.step_seconds[number]
        steps += 1
        learners[number].train()
        yield Moment(now, steps, lambda: center.values.clone())
