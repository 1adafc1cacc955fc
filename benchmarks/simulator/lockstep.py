"""The all-reduce exchange, with ranks that take their steps in turn."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from benchmarks.simulator.cluster import Cluster, Learner, Moment, SimulatedExchange
from easgd.core.fragments import Fragment
from easgd.exchange.base import ExchangeContext, Parts, Round, Update
from easgd.optim.delayed import DelayedStepper
from easgd.rules.elastic import move_center_


class _Ring:
    """Every rank's connector. It leaves out an encoded sum's second rounding, whose remainder is carried forward."""

    def __init__(self, workers: int) -> None:
        self.workers, self.rounds = workers, 0
        self.ranks: list[_Rank] = []

    def share_weights(self, tensors: Mapping[str, Tensor]) -> None:
        """They were built from one seed."""

    def look(self, *_: object) -> None:
        pass

    def open(self, context: ExchangeContext, offer: Callable[[Tensor], Tensor]) -> tuple["_Rank", bool]:
        if not self.ranks:
            self.center, self.options = offer(context.layout.empty()), context.options
            self.rates = self.options.coupling.synchronous_rates(self.workers)
        self.ranks.append(_Rank(self, context))
        return self.ranks[-1], False

    def reduce_if_complete(self) -> None:
        if sum(rank.sent > self.rounds for rank in self.ranks) == self.workers:
            move_center_(self.center, sum(rank.gap for rank in self.ranks), self.rates.center_rate)
            self.rounds += 1


class _Rank(SimulatedExchange):
    def __init__(self, ring: _Ring, context: ExchangeContext) -> None:
        self._ring, self.sent = ring, 0
        self.attach(ring.center, context)

    def collect(self, fragment: Fragment, *, last: bool = False) -> Round | None:
        return Round(self._ring.rates) if self._ring.rounds == self.sent else None

    def send(self, update: Update, *, leaving: bool = False) -> None:
        update.prepare()
        self.gap = self.codec.decode(update.data, torch.empty_like(self.values)) if self.codec else update.data
        self.sent += 1
        self._ring.reduce_if_complete()

    def latest_center(self) -> Parts:
        yield 0, self.values


def simulate_allreduce(learners: Sequence[Learner], cluster: Cluster) -> Iterator[Moment]:
    """A moment for each exchange, at the time when its transfer ends."""
    ring, now, arrival, steps = _Ring(len(learners)), 0.0, 0.0, 0
    for learner in learners:
        learner.couple(server=ring)
    while True:
        rounds, steps = ring.rounds, steps + 1
        for learner in learners:
            learner.train()
        now += max(cluster.step_seconds)
        if ring.rounds == rounds:
            continue
        for learner in learners:  # without a delay, those that came first could not wait for the rest
            if isinstance(stepper := learner.optimizer._running, DelayedStepper):
                stepper.pull_if_due()
        transfer = cluster.allreduce_seconds(len(ring.center), ring.options.codec and ring.options.codec.wire)
        delay = getattr(ring.options.coupling, "delay", None)
        now = max(now, arrival) + cluster.exchange_seconds
        arrival = now + transfer
        if delay is not None:
            now += max(0.0, transfer - delay * max(cluster.step_seconds))
        yield Moment(arrival, steps * len(learners), lambda: ring.center)
