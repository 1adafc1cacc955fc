"""The product's own client and center, on a virtual clock and virtual links. Only threads and sockets are replaced."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from easgd.core.staging import CPU
from easgd.exchange.base import ExchangeContext
from easgd.exchange.client.connector import ThreadConnector
from easgd.exchange.client.session import Session
from easgd.exchange.client.transfers import Call, Delivery
from easgd.exchange.counters import Counters, Stopwatch
from easgd.protocol import messages as m
from easgd.server.center import RETRY_SECONDS, Center
from easgd.server.members import Limits
from easgd.server.records import FolderRecords

FRAMING_BYTES, PACKET_OVERHEAD = 200, 1.07
"""What ZeroMQ, CURVE and TCP add to each message, and to each byte."""
ARITHMETIC_SHARE = 0.005
"""Of the fastest step, for each snapshot and each pull."""


@dataclass
class Pipe:
    """One direction of a link."""

    bytes_per_second: float
    free_at: float = 0.0

    def carry(self, frames: m.Frames, now: float) -> float:
        size = PACKET_OVERHEAD * sum(map(len, frames)) + FRAMING_BYTES
        self.free_at = max(now, self.free_at) + size / self.bytes_per_second
        return self.free_at


class Network:
    """Events in order of time. With `shared`, all workers' traffic passes through one link."""

    def __init__(self, bytes_per_second: float, round_trip: float, shared: bool, fastest_step: float) -> None:
        self.now, self.round_trip, self.fastest_step = 0.0, round_trip, fastest_step
        self.center = Center(
            Limits(lost_after=math.inf, absence=math.inf), FolderRecords(Path()), 0.0, lambda: self.now
        )
        self.is_clock_running = False
        """Until it is, messages take no time."""
        self._rate, self._events, self._order = bytes_per_second, [], itertools.count()
        self._shared = (Pipe(bytes_per_second), Pipe(bytes_per_second)) if shared else None

    def link(self) -> tuple[Pipe, Pipe]:
        return self._shared or (Pipe(self._rate), Pipe(self._rate))

    def deliver(self, pipe: Pipe, frames: m.Frames, then: Callable[[], None]) -> None:
        at = pipe.carry(frames, self.now) + self.round_trip / 2 if self.is_clock_running else self.now
        self.schedule(at, then)

    def schedule(self, at: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (at, next(self._order), event))

    def run(self, until: float = math.inf, done: Callable[[], bool] = lambda: False) -> None:
        while self._events and self._events[0][0] <= until and not done():
            self.now, _, event = heapq.heappop(self._events)
            event()

    def weights(self) -> Tensor:
        return self.center.weights.values.clone()


class VirtualClient(ThreadConnector):
    """Stands in for `ClientThread`, and is its own connector."""

    name, failure, bytes_sent = "the center", None, 0

    def __init__(self, network: Network, worker: str, step_seconds: float) -> None:
        super().__init__(self)
        self.session, self._network, self._step_seconds = Session(worker, self.name), network, step_seconds
        self._up, self._down = network.link()
        self._held: list[Callable[[], None]] | None = []
        """Transfers that were submitted before the join."""
        self._arrived: deque[tuple[m.Frames, Callable[[m.Frames], None]]] = deque()
        self.lost_seconds = 0.0
        """For which the exchange has held training up, until the caller takes them."""

    def open(self, context: ExchangeContext, offer: Callable[[Tensor], Tensor]) -> Any:
        context.stopwatch = _VirtualStopwatch(self, context.counters)
        return super().open(context, offer)

    def join(self, identity: m.Identity, seed: Callable[[], Iterator[Call]]) -> None:
        self.session.begin(reason=None)
        self.session.note_welcome(welcome := self._ask(self.session.hello(identity)))
        if welcome.start == "seed":
            for call in seed():
                self._ask(call.request, call.payload)
            self.session.note_member(welcome)
        held, self._held = self._held, None
        for start in held:
            start()

    def report_soon(self) -> None:
        self.session.absorb(report := self.session.report(), self._ask(report))

    def submit(self, calls: Callable[[], Iterator[Call]], session: int | None = None) -> Future[Delivery | None]:
        network, future, replies = self._network, Future(), []

        def start() -> None:
            began, listed = network.now, list(calls())

            def send(call: Call) -> None:
                def arrive() -> None:
                    self._arrived.append((request, lambda answer: receive(call, *m.decode_reply(answer))))
                    if len(self._arrived) == 1:
                        self._answer()

                request = [bytes(frame) for frame in m.encode(call.request, call.payload)]
                network.deliver(self._up, request, arrive)

            def receive(call: Call, reply: m.AnyReply, payload: m.Buffer) -> None:
                if not isinstance(reply, call.expects):
                    raise FloatingPointError(f"the center refused an update: {reply}")
                call.on_reply(reply, payload)
                replies.append(reply)
                if len(replies) == len(listed):
                    seconds = network.now - began
                    future.set_result(Delivery(self.session.number, replies[0], reply, seconds, seconds))

            for call in listed:
                send(call)

        start() if self._held is None else self._held.append(start)
        return future

    def wait(self, future: Future[Any], *, patiently: bool = True) -> bool:
        """Only the network goes on meanwhile, so the others may hear from the center a little early."""
        began = self._network.now
        self._network.run(done=future.done)
        self.lost_seconds += self._network.now - began
        return True

    def close(self) -> None:
        pass

    def _answer(self) -> None:
        """In order, up to the first request that the center holds back."""
        network = self._network
        while self._arrived:
            if not (answer := [bytes(frame) for frame in network.center.handle(self._arrived[0][0], network.now)]):
                return network.schedule(network.now + RETRY_SECONDS, self._answer)
            network.deliver(self._down, answer, partial(self._arrived.popleft()[1], answer))
        return None

    def _ask(self, request: m.Request, payload: m.Buffer = b"") -> Any:
        return m.decode_reply(self._network.center.handle(m.encode(request, payload), self._network.now))[0]


class _VirtualStopwatch(Stopwatch):
    def __init__(self, client: VirtualClient, counters: Counters) -> None:
        super().__init__(CPU, counters)
        self._client = client

    @property
    def step_seconds(self) -> float:
        return self._client._step_seconds

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        yield
        self._counters.exchange_seconds += (seconds := ARITHMETIC_SHARE * self._client._network.fastest_step)
        self._client.lost_seconds += seconds
