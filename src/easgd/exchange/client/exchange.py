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
from dataclasses import dataclass, field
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
from easgd.exchange.client.store import LocalStore, Store
from easgd.exchange.client.thread import ClientThread, OtherOrderError
from easgd.exchange.client.transfers import Call, Delivery, Target
from easgd.protocol import messages as m
from easgd.rules.elastic import Rates
from easgd.rules.guard import is_dropped

logger = logging.getLogger("easgd")

DOWNLOAD_VALUES = 2**24
# The last exchange sends all fragments at once. This many keep the link busy, and more would only take memory.
LAST_PUSHES_IN_FLIGHT = 3


@dataclass
class _Track:
    """Where one fragment stands."""

    fetch: Future[Delivery | None] | None = None
    """The one since its last push, once it has been started."""
    fetched: Delivery | None = None
    """The last one that was collected."""
    rates: Rates | None = None
    pushed: Delivery | None = None
    sent_in: int = 0
    """The session of its last push."""
    sent_at: int = 0
    """The step count then."""
    baseline: Delivery | None = None
    """The fetch against which this worker last took its gap, or from which it restarted."""
    own_at_fetch: int = 0
    own_at_baseline: int = 0
    """How many exchanges this worker had sent when it asked for each of those."""
    workers: deque[int] = field(default_factory=lambda: deque(maxlen=3))
    """How many shared the center in its last exchanges."""

    def worker_count(self) -> int:
        """It falls by one a period. Workers that finish together leave one after another, and if each then counted at
        once for a larger share, the last would replace their average by its own weights."""
        assert self.fetched is not None
        return max(int(self.fetched.first_reply.workers), self.workers[-1] - 1 if self.workers else 0)

    def baseline_chunk(self) -> m.Chunk | None:
        """None if the center has restarted since, or the worker has joined anew."""
        is_current = self.baseline and self.fetched and self.baseline.session == self.fetched.session
        return self.baseline.first_reply if self.baseline and is_current else None


@dataclass(frozen=True)
class Download:
    """The whole center, on its way behind the steps. In an island, only the leader's `future` ever ends."""

    future: Future[Any]
    center: Callable[[], Tensor]
    """Waits for it, and gives it as a flat vector."""
    drop: Callable[[], object]


class ServerExchange:
    """Only the training thread changes it. What it submits to the client touches just the buffers that it is given."""

    def __init__(self, context: ExchangeContext, client: ClientThread, own: LocalStore, store: Store) -> None:
        """Transfers use `store`. It is `own`, unless this is an island's leader."""
        self._own, self._store = own, store
        self._context, self._client, self._session = context, client, client.session
        self._session.ranks = context.island.size
        self._codec, staging = context.options.codec, context.staging
        self._copy = self._new_copy()
        self._pool = staging.pool(torch.uint8 if self._codec else own.dtype, CPU)
        self._tracks = {fragment: _Track() for fragment in context.fragments}
        self._pushes: deque[tuple[Update, Future[Delivery | None]]] = deque()
        self._dropped: list[float] = []
        """The distances of updates that were dropped since the last restart. The client adds to it."""
        self._restarted_in = self._steps = self._exchanges = 0
        self._is_leaving = False
        self._bytes_before, self._warned_of_cap = context.counters.bytes_sent, False
        self._finalizer = weakref.finalize(self, client.close)

    def _new_copy(self) -> CenterCopy:
        if self._codec and not self._store.codec:
            return MirroredCopy(self._store, self._codec.wire, may_start_rounded=False)
        return CenterCopy(self._store)

    @property
    def is_open(self) -> bool:
        return self._finalizer.alive

    @property
    def others_training(self) -> int:
        """At the last fetch."""
        return max(
            (track.fetched.first_reply.workers - 1 for track in self._tracks.values() if track.fetched), default=0
        )

    @property
    def is_urgent(self) -> bool:
        return self._session.unfit_since > self._restarted_in

    def join(self, identity: m.Identity) -> bool:
        """Returns whether the worker must start from the job's center, which has then been fetched."""
        try:
            for fragment in self._context.fragments:  # first, so that all are there to fail if the join does
                self._start_fetch(fragment)
            self._client.join(identity, partial(self._copy.seed, self._session))
            self._fetch(self._context.fragments, patiently=True)
            # While a slow worker fetches what it has just seeded, others may already have trained on it.
            versions = [track.fetched.last_reply.version for track in self._tracks.values() if track.fetched]
            is_overtaken = (seeded_at := self._session.seeded_at) is not None and max(versions) > seeded_at
            for track in self._tracks.values() if seeded_at is not None else ():
                track.baseline = track.fetched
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
            with self._context.stopwatch.waiting():
                self._client.wait(self._pushes[-LAST_PUSHES_IN_FLIGHT][1])
        if not self._fetch([fragment], patiently=last):
            return None
        if self.is_urgent and not self._fetch(self._context.fragments, patiently=last):
            return None
        restart, track = self._take_restart(), self._tracks[fragment]
        assert track.fetched is not None
        track.rates = self._rates(fragment, last)
        # The others' periods may be far shorter.
        usual = track.fetched.first_reply.largest_distance * self._context.schedule.tau
        return Round(
            track.rates, restart, track.sent_in == track.fetched.session, self._copy.travelled[fragment], usual
        )

    def _rates(self, fragment: Fragment, last: bool) -> Rates:
        track = self._tracks[fragment]
        coupling, workers = self._context.options.coupling, track.worker_count()
        rates = coupling.asynchronous_rates(workers)
        if rates != (asked := coupling.rates(workers)) and not self._warned_of_cap:
            self._warned_of_cap = True
            message = "alpha=%g with beta=%g can diverge on %d asynchronous worker(s); capped at alpha=%g, beta=%g"
            logger.warning(message, asked.alpha, asked.beta, workers, rates.alpha, rates.beta)
        if not last and self._steps - track.sent_at >= self._context.schedule.tau - 1:
            return rates
        # No later exchange may correct this one. So it counts as one among the workers of late, or for a straggler,
        # among all the exchanges that the center has had since its previous one.
        since = self._session.center_version - baseline.version if (baseline := track.baseline_chunk()) else 0
        since -= max(0, self._exchanges - track.own_at_baseline - 1)  # a fragment may have seen two of its own
        return coupling.asynchronous_rates(max(workers, since, *track.workers if last else ()))

    def center(self, fragment: Fragment) -> OffsetVector:
        return self._own.view(fragment)

    def new_update(self, fragment: Fragment) -> Update:
        self._reap_pushes()
        size = self._codec.bytes_for(len(fragment.own)) if self._codec else len(fragment.own)
        return Update(fragment, self._pool.take(size), self._context.empty(1, CPU), self._codec)

    def updates_in_flight(self) -> list[int]:
        return [update.number for update, _ in self._pushes]

    def send(self, update: Update, *, leaving: bool = False) -> None:
        fragment, session, codec, dropped = update.fragment, self._session, update.codec, self._dropped
        track, barrier = self._tracks[fragment], self._context.staging.barrier()
        assert track.fetched is not None and track.rates is not None
        number, version = track.fetched.session, track.fetched.first_reply.version
        rate, work = self._weight(update, track.rates)
        others = [norm for index, norm in self._context.counters.distances.items() if index != fragment.index]
        leases, payload_of = session.leases, partial(self._store.outgoing, update)
        trained = leases.cover(number, fragment.index, len(self._tracks)) if leases else 0

        def calls() -> Iterator[Call]:
            barrier()
            update.prepare()
            if not is_dropped(norm := float(update.distance)):
                distance = math.hypot(norm, *others)
                yield from transfers.push(
                    session, fragment.start, len(fragment), payload_of, codec, rate, distance, version, work
                )
            else:
                dropped.append(norm)
                yield Call(m.Diverged(session.sender, leases.spent() if leases else [], -norm if norm < 0 else None))

        future, report_soon = self._client.submit(calls, number), self._client.report_soon

        def confirm(done: Future[Delivery | None]) -> None:
            if leases and not done.exception() and done.result() and leases.confirm(number, fragment.index, trained):
                report_soon()

        future.add_done_callback(confirm)
        self._pushes.append((update, future))
        track.fetch, track.sent_in, track.baseline = None, number, track.fetched
        track.sent_at, self._copy.travelled[fragment] = self._steps, 0.0
        track.own_at_baseline = track.own_at_fetch
        self._exchanges += fragment is self._context.fragments[-1]  # as the center counts them
        track.workers.append(track.worker_count())

    def _weight(self, update: Update, rates: Rates) -> tuple[float, m.Work | None]:
        return rates.center_rate, None

    def note_step(self) -> None:
        if self._client.failure:
            raise self._client.failure
        self._steps += 1
        self._session.note_step(self._context.stopwatch.step_seconds)
        self._reap_pushes()

    def prefetch(self, steps_left: Callable[[Fragment], int]) -> None:
        """It looks at most half a period ahead, which bounds the pushes that can pile up, and so their memory."""
        step_seconds = self._context.stopwatch.step_seconds
        in_turn = [self._context.fragments[index] for index in self._context.schedule.in_turn()]
        for place, fragment in enumerate(sorted(in_turn, key=steps_left)):
            track, steps = self._tracks[fragment], steps_left(fragment)
            is_near = track.fetched and steps * step_seconds <= 1.5 * track.fetched.seconds and 2 * place < len(in_turn)
            if steps == 0 or is_near:
                self._start_fetch(fragment)

    def transfer_steps(self) -> float | None:
        deliveries = [delivery for track in self._tracks.values() for delivery in (track.pushed, track.fetched)]
        if not all(deliveries) or not (step_seconds := self._context.stopwatch.step_seconds):
            return None
        return sum(delivery.busy_seconds for delivery in deliveries if delivery) / step_seconds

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
        if self._client.wait(download, patiently=False) and not download.exception():
            return True
        download.cancel()
        cause = self._client.failure or f"{self._client.name} does not answer"
        logger.warning(
            "In place of the center, this is %s's copy from its last exchange: %s", self._session.worker, cause
        )
        return False

    def complete(self, download: Future[Any]) -> None:
        self._client.wait(download)
        download.result()

    def start_download(self, source: m.Source) -> Download:
        future = self.download(source, 0, flat := self._context.layout.empty())

        def center() -> Tensor:
            self.complete(future)
            return flat

        return Download(future, center, future.cancel)

    def download(self, source: m.Source, start: int, into: Target) -> Future[Delivery | None]:
        return self._client.submit(partial(transfers.download, self._session, source, start, into))

    def _download_spans(self) -> list[slice]:
        return list(tiles(self._context.layout.size, DOWNLOAD_VALUES))

    def saved_center(self) -> Parts:
        """This worker's copy, so that a checkpoint costs no download."""
        return self._own.parts(self._context.stripes)

    def leave(self) -> tuple[Tensor, Restart | None] | None:
        self._fetch_last()
        restart = self._take_restart()
        if not restart and any(
            track.fetched and track.sent_in != track.fetched.session for track in self._tracks.values()
        ):
            return None
        self.close()
        self._reap_pushes()
        return self._own.values, restart

    def _fetch_last(self) -> None:
        for track in self._tracks.values():
            track.fetch = None
        self._fetch(self._context.fragments, patiently=True, exact=True)  # the center that outlasts the run is exact

    def close(self) -> None:
        self._finalizer()

    def _learn_version(self) -> None:
        """The last fetch may be old, and so may the last heartbeat."""
        with self._context.stopwatch.waiting():
            self._client.wait(
                probe := self._client.submit(
                    partial(transfers.download, self._session, "latest", 0, self._context.empty(1, CPU))
                )
            )
        if delivery := probe.result():
            self._session.note_version(delivery.first_reply.version)

    def _start_fetch(self, fragment: Fragment, exact: bool = False) -> Future[Delivery | None]:
        if (track := self._tracks[fragment]).fetch is None:
            copy, session, barrier = self._copy, self._session, self._context.staging.barrier()

            def calls() -> Iterator[Call]:
                barrier()
                yield from copy.fetch(session, fragment, exact)

            track.fetch, track.own_at_fetch = self._client.submit(calls), self._exchanges
        return track.fetch

    def _fetch(self, fragments: list[Fragment], *, patiently: bool, exact: bool = False) -> bool:
        """Wait until those fragments have all been fetched in the current session."""
        with self._context.stopwatch.waiting():
            while True:
                for fragment, fetch in [(fragment, self._start_fetch(fragment, exact)) for fragment in fragments]:
                    if not self._client.wait(fetch, patiently=patiently):
                        return False
                    self._tracks[fragment].fetched = fetch.result()
                # Others are of a center that has since restarted, or moved on without this worker.
                tracks = [self._tracks[fragment] for fragment in fragments]
                if not (
                    stale := [
                        track for track in tracks if track.fetched and track.fetched.session != self._session.number
                    ]
                ):
                    self._reap_pushes()
                    return True
                for track in stale:
                    track.fetch = None

    def _take_restart(self) -> Restart | None:
        """Whether to restart now: the center has ordered it, and every fragment has been fetched since."""
        sessions = [track.fetched.session if track.fetched and track.fetch else 0 for track in self._tracks.values()]
        if not self._restarted_in < self._session.unfit_since <= min(sessions):
            return None
        self._restarted_in, state = min(sessions), self._context.state
        for fragment, track in self._tracks.items():
            track.baseline, self._copy.travelled[fragment] = track.fetched, 0.0
            track.own_at_baseline = track.own_at_fetch
        if not self._dropped:
            return "stale"
        distance, self._dropped[:] = self._dropped[0], []
        state.health.workers_to_reset({self._session.worker: distance})
        if distance < 0 and track.fetched and not track.fetched.first_reply.healthy_workers:
            state.guard.note_everyone_jumped()
        return "diverged"

    def _reap_pushes(self) -> None:
        counters = self._context.counters
        counters.bytes_sent = self._bytes_before + self._client.bytes_sent
        while self._pushes and self._pushes[0][1].done():
            update, future = self._pushes.popleft()
            if not future.exception() and (delivery := future.result()):
                self._tracks[update.fragment].pushed = delivery
                counters.distances[update.fragment.index] = float(update.distance)
                ends_period = update.fragment is self._context.fragments[-1]
                self._context.state.guard.note_accepted(
                    self._session.worker, update.fragment.start, float(update.distance), ends_period
                )
                self._context.state.health.exchanges += update.fragment.index == 0
                self._pool.give(update.data)  # a void one's may still be being filled
