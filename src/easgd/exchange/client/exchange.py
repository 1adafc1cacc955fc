"""The asynchronous exchange with a center server: the paper's Algorithms 1 and 2.

The worker takes its gap against the center that it last fetched, and moves by exactly what it sends. The push
runs behind the next steps, and the next fetch is timed to end just before it is needed.
"""

import logging
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from easgd.core.codec import OffsetVector
from easgd.core.fragments import Fragment, tiles
from easgd.core.staging import CPU
from easgd.exchange.base import ExchangeContext, Parts, Restart, Round, Update
from easgd.exchange.client import transfers
from easgd.exchange.client.center_copy import CenterCopy, MirroredCopy
from easgd.exchange.client.driver import Driver
from easgd.exchange.client.store import LocalStore, Store
from easgd.exchange.client.transfer_lane import Application, OtherOrderError
from easgd.exchange.client.transfers import Call, Delivery, Target
from easgd.exchange.fragment_state import Fetched, Traffic
from easgd.protocol import messages as m
from easgd.rules.elastic import Rates
from easgd.rules.guard import Yardstick, is_dropped, root_mean_square

logger = logging.getLogger("easgd")

DOWNLOAD_VALUES = 2**24
# The last exchange sends all fragments at once. This many keep the link busy, and more would only take memory.
LAST_PUSHES_IN_FLIGHT = 3


@dataclass(frozen=True)
class Download:
    """The whole center, on its way behind the steps. In an island, only the leader's `future` ever ends."""

    future: Future[Any]
    center: Callable[[], Tensor]
    """Waits for it, and gives it as a flat vector."""
    drop: Callable[[], object]


class ServerExchange:
    """Only the training thread changes it. What it submits to the client touches just the buffers that it is given."""

    def __init__(self, context: ExchangeContext, driver: Driver, own: LocalStore, store: Store) -> None:
        """Transfers use `store`. It is `own`, unless this is an island's leader."""
        self._context = context
        self._own = own
        self._store = store
        self._driver = driver
        self._client = driver.client
        self._session = driver.client.session
        self._submit = driver.client.transfers.submit
        self._client.vitals.ranks = context.island.size
        for state in context.states:
            state.traffic = Traffic()
        self._traffic = [state.traffic for state in context.states]
        self._parameters = [context.parameters_in(fragment, own.view(fragment).base) for fragment in context.fragments]
        self._codec = context.options.codec
        self._copy = self._new_copy()
        self._pool = context.staging.pool(torch.uint8 if self._codec else own.dtype, CPU)
        self._pushes: deque[tuple[Update, Future[Delivery | None], int]] = deque()
        """Each with the session in which it counts."""
        self._spare_distances: list[Tensor] = []
        self._dropped: list[float] = []
        """The distances of updates that were dropped since the last restart. The client adds to it."""
        self._restarted_in = self._steps = self._exchanges = 0
        self._is_leaving = self._warned_of_cap = False
        self._bytes_before = context.counters.bytes_sent
        self._finalizer = weakref.finalize(self, driver.close)

    def _new_copy(self) -> CenterCopy:
        if self._codec and not self._store.codec:
            return MirroredCopy(
                self._store, self._traffic, [self._codec.wire] * len(self._traffic), may_start_rounded=False
            )
        return CenterCopy(self._store)

    @property
    def is_open(self) -> bool:
        return self._finalizer.alive

    @property
    def others_training(self) -> int:
        """At the last fetch."""
        return max((traffic.header.workers - 1 for traffic in self._traffic if traffic.fetched), default=0)

    @property
    def is_urgent(self) -> bool:
        return self._session.unfit_since > self._restarted_in

    def join(self, identity: m.Identity, offers_template: bool) -> bool:
        """Returns whether the worker must start from the job's center, which has then been fetched."""
        try:
            for fragment in self._context.fragments:  # first, so that all are there to fail if the join does
                self._start_fetch(fragment)
            self._driver.progress.model_size = max(1, identity.size())
            self._client.transfers.join(Application(identity, partial(self._copy.seed, self._session), offers_template))
            self._fetch(self._context.fragments, patiently=True)
            is_overtaken = False
            if (seeded_at := self._session.seeded_at) is not None:
                # While a slow worker fetches what it has just seeded, others may already have trained on it.
                fetches = [traffic.fetched for traffic in self._traffic if traffic.fetched]
                is_overtaken = any(fetched.delivery.last_reply.version > seeded_at for fetched in fetches)
                for traffic in self._traffic:
                    traffic.baseline = traffic.fetched
            return self._take_restart() is not None or is_overtaken
        except OtherOrderError:
            self._finalizer.detach()  # the client lives on, for a try in the job's order
            raise
        except BaseException:
            self.close()
            raise

    def collect(self, fragment: Fragment, *, last: bool = False) -> Round | None:
        if last and not self._is_leaving:
            self._is_leaving = True
            self._learn_version()
        if last and len(self._pushes) >= LAST_PUSHES_IN_FLIGHT:
            self._wait(self._pushes[-LAST_PUSHES_IN_FLIGHT][1])
        traffic = self._traffic[fragment.index]
        if not (traffic.is_collected_in(self._session.number) or self._fetch([fragment], patiently=last)):
            return None
        if self.is_urgent and not self._fetch(self._context.fragments, patiently=last):
            return None
        restart = self._take_restart()
        traffic.rates = self._rates(traffic, last)
        assert traffic.fetched
        delivery = traffic.fetched.delivery
        yardstick = Yardstick(delivery.outcome, delivery.first_reply.version // delivery.first_reply.workers)
        holds_last_gap = traffic.pushed_in == delivery.session
        return Round(traffic.rates, restart, holds_last_gap, yardstick, delivery.last_reply.absence)

    def _rates(self, traffic: Traffic, last: bool) -> Rates:
        coupling = self._context.options.coupling
        workers = _worker_count(traffic)
        rates = coupling.asynchronous_rates(workers)
        if rates != (asked := coupling.rates(workers)) and not self._warned_of_cap:
            self._warned_of_cap = True
            message = "alpha=%g with beta=%g can diverge on %d asynchronous worker(s); capped at alpha=%g, beta=%g"
            logger.warning(message, asked.alpha, asked.beta, workers, rates.alpha, rates.beta)
        if not last and self._steps - traffic.pushed_at >= self._context.schedule.tau - 1:
            return rates
        # No later exchange may correct this one. So it counts as one among the workers of late, or for a straggler,
        # among all the exchanges that the center has had since its previous one.
        since = 0
        if (baseline := traffic.baseline) and baseline.delivery.session == traffic.session:
            since = self._client.news.version - baseline.delivery.first_reply.version
            since -= max(0, self._exchanges - baseline.own_exchanges - 1)  # a fragment may have seen two of its own
        return coupling.asynchronous_rates(max(workers, since, *traffic.workers if last else ()))

    def center(self, fragment: Fragment) -> OffsetVector:
        return self._own.view(fragment)

    def new_update(self, fragment: Fragment) -> Update:
        self._reap_pushes()
        size = self._codec.bytes_for(len(fragment.own)) if self._codec else len(fragment.own)
        distance = self._spare_distances.pop() if self._spare_distances else self._context.empty(1, CPU)
        return Update(fragment, self._pool.take(size), distance, self._codec)

    def updates_in_flight(self) -> list[int]:
        return [update.number for update, *_ in self._pushes]

    def send(self, update: Update, *, leaving: bool = False) -> None:
        fragment = update.fragment
        traffic = self._traffic[fragment.index]
        assert traffic.rates is not None
        rate, work = self._weight(update, traffic.rates)
        push = transfers.Push(update, partial(self._store.outgoing, update), rate, work, traffic.header.version)
        others = [norm for index, norm in self._context.counters.distances.items() if index != fragment.index]
        barrier = self._context.staging.barrier()
        # The closures must not hold this object, or a dropped optimizer would never leave the center.
        client = self._client
        dropped = self._dropped
        session = traffic.session
        trained = client.leases.cover(session, fragment.index, len(self._traffic))

        def calls() -> Iterator[Call]:
            barrier()
            update.prepare()
            if is_dropped(norm := float(update.distance)):
                dropped.append(norm)
                yield Call(m.Diverged(client.session.sender, client.leases.spent(), -norm if norm < 0 else None))
            else:
                yield from push.calls(client.session, math.hypot(norm, *others))

        def confirm(done: Future[Delivery | None]) -> None:
            if _delivery_in(session, done) and client.leases.confirm(session, fragment.index, trained):
                client.heartbeats.report_soon()

        traffic.fetch = None
        future = self._queue_push(fragment, calls, session)
        future.add_done_callback(confirm)
        self._pushes.append((update, future, session))
        traffic.baseline = traffic.fetched
        traffic.pushed_in = session
        traffic.pushed_at = self._steps
        traffic.workers.append(_worker_count(traffic))
        self._exchanges += fragment is self._context.fragments[-1]  # as the center counts them

    def _queue_push(
        self, fragment: Fragment, calls: Callable[[], Iterator[Call]], session: int
    ) -> Future[Delivery | None]:
        return self._client.transfers.queue(calls, session)

    def _weight(self, update: Update, rates: Rates) -> tuple[float, m.Work | None]:
        return rates.center_rate, None

    def note_step(self) -> None:
        if self._client.failure:
            raise self._client.failure
        self._steps += 1
        self._client.vitals.note_step(self._context.stopwatch.step_seconds)
        self._reap_pushes()
        self._client.transfers.flush()

    def prefetch(self, steps_left: Callable[[Fragment], int]) -> None:
        """It looks at most half a period ahead, which bounds the pushes that can pile up, and so their memory."""
        step_seconds = self._context.stopwatch.step_seconds
        in_turn = [self._context.fragments[index] for index in self._context.schedule.in_turn()]
        for place, fragment in enumerate(sorted(in_turn, key=steps_left)):
            steps = steps_left(fragment)
            fetched = self._traffic[fragment.index].fetched
            is_near = fetched and steps * step_seconds <= 1.5 * fetched.delivery.seconds and 2 * place < len(in_turn)
            if steps == 0 or is_near:
                self._start_fetch(fragment)

    def transfer_steps(self) -> float | None:
        pushes = [traffic.pushed for traffic in self._traffic if traffic.pushed]
        fetches = [traffic.fetched.delivery for traffic in self._traffic if traffic.fetched]
        if len(pushes + fetches) < 2 * len(self._traffic) or not (seconds := self._context.stopwatch.step_seconds):
            return None
        return sum(delivery.busy_seconds for delivery in pushes + fetches) / seconds

    def latest_center(self) -> Parts:
        """A download of its own, which leaves the copy that the next exchanges use alone."""
        spans = self._download_spans()
        buffer = self._context.empty(max(span.stop - span.start for span in spans), CPU)
        for span in spans:
            if not self.has_arrived(self.download("latest", span.start, part := buffer[: span.stop - span.start])):
                yield from self.saved_center()  # all of it, so that old and new are not mixed
                return
            yield span.start, part

    def has_arrived(self, download: Future[Any]) -> bool:
        """Waits as long as the center answers. If it does not, this worker's copy must do, and it says so."""
        if self._driver.wait(download, patiently=False) and not download.exception():
            return True
        download.cancel()
        cause = self._client.failure or f"{self._client.center} does not answer"
        logger.warning(
            "In place of the center, this is %s's copy from its last exchange: %s", self._session.worker, cause
        )
        return False

    def complete(self, download: Future[Any]) -> None:
        self._driver.wait(download)
        download.result()

    def start_download(self, source: m.Source) -> Download:
        future = self.download(source, 0, flat := self._context.layout.empty())

        def center() -> Tensor:
            self.complete(future)
            return flat

        return Download(future, center, future.cancel)

    def download(self, source: m.Source, start: int, into: Target) -> Future[Delivery | None]:
        return self._submit(partial(transfers.download, self._session, source, start, into))

    def _download_spans(self) -> list[slice]:
        return list(tiles(self._context.layout.size, DOWNLOAD_VALUES))

    def saved_center(self) -> Parts:
        """This worker's copy, so that a checkpoint costs no download."""
        return self._own.parts(self._context.stripes)

    def leave(self) -> tuple[Tensor, Restart | None] | None:
        self._fetch_last()
        restart = self._take_restart()
        if not restart and any(traffic.pushed_in != traffic.session for traffic in self._traffic):
            return None
        self.close()
        self._reap_pushes()
        return self._own.values, restart

    def _fetch_last(self) -> None:
        for traffic in self._traffic:
            traffic.fetch = None
        self._fetch(self._context.fragments, patiently=True, exact=True)  # the center that outlasts the run is exact

    def close(self) -> None:
        self._finalizer()

    def _learn_version(self) -> None:
        """The last fetch may be old, and so may the last heartbeat."""
        probe = self._submit(partial(transfers.download, self._session, "latest", 0, self._context.empty(1, CPU)))
        self._wait(probe)
        if delivery := probe.result():
            self._client.news.note_version(delivery.first_reply.version)

    def _wait(self, future: Future[Any], patiently: bool = True) -> bool:
        if future.done():
            return True
        with self._context.stopwatch.waiting():
            return self._driver.wait(future, patiently=patiently)

    def _start_fetch(self, fragment: Fragment, exact: bool = False) -> Future[Delivery | None]:
        fetch = partial(self._copy.fetch, self._session, fragment, exact)
        return self._traffic[fragment.index].fetch or self._queue_fetch(fragment, fetch)

    def _queue_fetch(self, fragment: Fragment, fetch: Callable[[], Iterator[Call]]) -> Future[Delivery | None]:
        barrier = self._context.staging.barrier()

        def calls() -> Iterator[Call]:
            barrier()
            yield from fetch()

        # The guard needs the center's size, which is measured here and not in a step.
        parameters = self._parameters[fragment.index]
        traffic = self._traffic[fragment.index]
        traffic.fetch = self._client.transfers.queue(calls, conclude=lambda: float(root_mean_square(parameters)))
        traffic.own_exchanges = self._exchanges
        return traffic.fetch

    def _fetch(self, fragments: list[Fragment], *, patiently: bool, exact: bool = False) -> bool:
        """Wait until those fragments have all been fetched in the current session."""
        wanted = [self._traffic[fragment.index] for fragment in fragments]
        while True:
            fetches = [self._start_fetch(fragment, exact) for fragment in fragments]
            for traffic, fetch in zip(wanted, fetches, strict=True):
                if not self._wait(fetch, patiently):
                    return False
                delivery = fetch.result()
                assert delivery
                traffic.fetched = Fetched(fetch, delivery, traffic.own_exchanges)
            # Others are of a center that has since restarted, or moved on without this worker.
            stale = [traffic for traffic in wanted if traffic.session != self._session.number]
            if not stale:
                self._reap_pushes()
                return True
            for traffic in stale:
                traffic.fetch = None

    def _take_restart(self) -> Restart | None:
        """Whether to restart now: the center has ordered it, and every fragment has been fetched since."""
        if not self.is_urgent:
            return None
        session = min(traffic.session if traffic.fetch else 0 for traffic in self._traffic)
        if session < self._session.unfit_since:
            return None
        self._restarted_in = session
        for traffic in self._traffic:
            traffic.baseline = traffic.fetched
        if not self._dropped:
            return "stale"
        distance = self._dropped[0]
        self._dropped.clear()
        state = self._context.state
        state.health.workers_to_reset({self._session.worker: distance})
        if distance < 0 and not self._traffic[-1].header.healthy_workers:
            state.guard.note_everyone_jumped()
        return "diverged"

    def _reap_pushes(self) -> None:
        counters = self._context.counters
        counters.bytes_sent = self._bytes_before + self._client.bytes_sent
        while self._pushes and self._pushes[0][1].done():
            update, future, session = self._pushes.popleft()
            if delivery := _delivery_in(session, future):
                fragment = update.fragment
                self._traffic[fragment.index].pushed = delivery
                counters.distances[fragment.index] = distance = float(update.distance)
                ends_period = fragment is self._context.fragments[-1]
                self._context.state.guard.note_accepted(self._session.worker, fragment.start, distance, ends_period)
                self._context.state.health.exchanges += fragment.index == 0
                self._pool.give(update.data)  # a void one's may still be being filled
                self._spare_distances.append(update.distance)


def _delivery_in(session: int, done: Future[Delivery | None]) -> Delivery | None:
    delivery = None if done.exception() else done.result()
    return delivery if delivery and delivery.session == session else None


def _worker_count(traffic: Traffic) -> int:
    """It falls by one a period.

    Workers that finish together leave one after another. If each then counted at once for a larger share, the last
    would replace their average by its own weights.
    """
    return max(traffic.header.workers, traffic.workers[-1] - 1 if traffic.workers else 0)
