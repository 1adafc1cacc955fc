"""The streaming rule with a center server. One transfer pushes a fragment and fetches it again."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial

from easgd.core.codec import Codec
from easgd.core.fragments import Fragment
from easgd.core.step_length import Length
from easgd.core.wire import BITS, Wire
from easgd.exchange.base import ExchangeContext, Update
from easgd.exchange.client.center_copy import MirroredCopy
from easgd.exchange.client.driver import Driver
from easgd.exchange.client.exchange import ServerExchange
from easgd.exchange.client.store import LocalStore, Store
from easgd.exchange.client.transfers import Call, Delivery, Target, push_and_follow
from easgd.exchange.fragment_state import Traffic
from easgd.protocol import messages as m
from easgd.rules.elastic import Rates
from easgd.rules.pacing import WIRES, Transit

CODECS = {wire: Codec(wire) for wire in BITS}
QUICK_SECONDS = 2.0
"""If an exact copy of the center takes longer than this, leaving and looking at the center use 8-bit differences."""


class StreamingServerExchange(ServerExchange):
    _copy: MirroredCopy

    def __init__(self, context: ExchangeContext, driver: Driver, own: LocalStore, store: Store) -> None:
        self.wish: Wire = context.options.codec.wire if context.options.codec else WIRES[0]
        super().__init__(context, driver, own, store)
        self.share = self.patience = 0.0
        self.length = Length()
        self._is_last_round = self._is_last_exact = False

    def _new_copy(self) -> MirroredCopy:
        self._codec = CODECS[self.wish]
        wires = [self._context.streaming_wire(fragment, self.wish) for fragment in self._context.fragments]
        return MirroredCopy(self._store, self._traffic, wires, may_start_rounded=True)

    def is_back(self, fragment: Fragment) -> bool:
        fetch = self._start_fetch(fragment)
        if not fetch.done() or fetch.exception():  # a failure is raised after the step
            return False
        if (delivery := fetch.result()) and delivery.session != self._session.number:
            self._traffic[fragment.index].fetch = None
            return self.is_back(fragment)
        return True

    def transit(self, fragment: Fragment) -> Transit:
        delivery = self._start_fetch(fragment).result()
        assert delivery
        return Transit(delivery.seconds - delivery.first_reply.held, delivery.first_reply.held)

    def begin_last_round(self, fragment: Fragment) -> bool:
        self._is_last_round = True
        self._is_last_exact = self._is_quick()
        return True

    def new_update(self, fragment: Fragment) -> Update:
        fine: Wire = "float32" if self._is_last_exact else "int8"
        wish = max(fine, self.wish, key=BITS.__getitem__) if self._is_last_round else self.wish
        wire = self._context.streaming_wire(fragment, wish)
        self._codec = CODECS[wire]
        self._traffic[fragment.index].wire = wire
        return super().new_update(fragment)

    def _queue_push(
        self, fragment: Fragment, calls: Callable[[], Iterator[Call]], session: int
    ) -> Future[Delivery | None]:
        """In a later session the push is void, and only the fetch is left."""
        self._copy.patience = 0.0 if self._is_last_round else self.patience
        own = self._session
        fetch = partial(self._copy.fetch, own, fragment, self._is_last_exact)
        return self._queue_fetch(
            fragment, lambda: push_and_follow(calls(), fetch()) if own.number == session else fetch()
        )

    def prefetch(self, steps_left: Callable[[Fragment], int]) -> None:
        pass

    def download(self, source: m.Source, start: int, into: Target) -> Future[Delivery | None]:
        """It covers whole fragments. The best center is exported, and so always comes exactly."""
        if source == "best" or self._is_quick():
            return super().download(source, start, into)
        peek = partial(self._copy.peek, self._session, source)
        fragments = [fragment for fragment in self._context.fragments if start <= fragment.start < start + len(into)]

        def calls() -> Iterator[Call]:
            for fragment in fragments:
                yield from peek(fragment, into, fragment.start - start)

        return self._submit(calls)

    def _download_spans(self) -> list[slice]:
        return [fragment.span for fragment in self._context.fragments]

    def _rates(self, traffic: Traffic, last: bool) -> Rates:
        assert traffic.fetched is not None
        delivery = traffic.fetched.delivery
        reply = delivery.last_reply
        if reply.is_step and reply.wire:
            # The push took half of the time, unless it went up while another fragment came down.
            traffic.exact_seconds = min(delivery.busy_seconds, delivery.seconds / 2) * 32 / BITS[reply.wire]
        self.share = reply.share
        self.length = Length(reply.step_length, reply.gain)
        return self._context.options.coupling.rates(reply.workers)

    def _weight(self, update: Update, rates: Rates) -> tuple[float, m.Work]:
        """The last round gets no momentum, since nothing would correct an overshoot."""
        momentum = 0.0 if self._is_last_round else self._context.streaming_coupling.momentum
        return 1.0, m.Work(
            steps=update.work,
            beta=rates.beta,
            momentum=momentum,
            age=self._context.state.step,
            lead_steps=update.lead_steps,
            parameters=self._context.layout.parameter_size,
            frozen=self._context.layout.frozen_size,
            takes_gain=update.takes_gain,
            period=update.period,
        )

    def _fetch_last(self) -> None:
        self._fetch(self._context.fragments, patiently=True, exact=self._is_last_exact)

    def _is_quick(self) -> bool:
        measured = [traffic.exact_seconds for traffic in self._traffic if traffic.exact_seconds is not None]
        return sum(measured) * len(self._traffic) <= QUICK_SECONDS * len(measured)
