"""The all-reduce exchange, with ranks that take their steps in turn."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from benchmarks.simulator.cluster import Cluster, Learner, Moment
from easgd.core import rule
from easgd.core.layout import Layout
from easgd.core.state import ElasticState
from easgd.exchange.base import Counters, ExchangeOptions, Round
from easgd.optim.steppers import DelayedStepper


class _Ring:
    """Every rank's connector. It leaves out an encoded sum's second rounding, whose remainder is carried forward."""

    def __init__(self, workers: int) -> None:
        self.workers, self.rounds = workers, 0
        self.ranks: list[_Rank] = []

    def share_weights(self, tensors: Mapping[str, Tensor]) -> None:
        """They were built from one seed."""

    def open(
        self, options: ExchangeOptions, layout: Layout, center: Tensor, state: ElasticState, counters: Counters
    ) -> tuple["_Rank", bool]:
        if not self.ranks:
            self.center, self.options, self.rates = center, options, options.coupling.synchronous_rates(self.workers)
        self.ranks.append(_Rank(self))
        return self.ranks[-1], False

    def reduce_if_complete(self) -> None:
        if sum(rank.sent > self.rounds for rank in self.ranks) == self.workers:
            rule.move_center_(self.center, sum(rank.gap for rank in self.ranks), self.rates.center_rate)
            self.rounds += 1


class _Rank:
    is_urgent = False

    def __init__(self, ring: _Ring) -> None:
        self._ring, self.center, self.gap, self.sent = ring, ring.center, torch.zeros_like(ring.center), 0

    def collect(self, *, last: bool = False) -> Round | None:
        return Round(self._ring.rates) if self._ring.rounds == self.sent else None

    def round_gap(self) -> None:
        if codec := self._ring.options.codec:
            codec.round_(self.gap, codec.empty(len(self.gap)))

    def send(self, distance: Tensor, *, last: bool = False) -> None:
        self.sent += 1
        self._ring.reduce_if_complete()

    def note_step(self, steps_left: int) -> None:
        pass

    def latest_center(self) -> Tensor:
        return self.center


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
