"""The half of a client that joins the center and carries the transfers.

Transfers go in the order in which they were submitted, so a fetch sees every push before it. The next request does not
wait for the last reply, so one fragment goes up while another comes down.
"""

import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from easgd.exchange.client import greetings
from easgd.exchange.client.leases import LeaseQueue
from easgd.exchange.client.session import News, Session
from easgd.exchange.client.transfers import Call, Delivery, Transfer
from easgd.protocol import messages as m
from easgd.protocol.channel import RETRY_SECONDS, Channel, Response
from easgd.util.errors import ExchangeError

logger = logging.getLogger("easgd")

REMEMBERED_TRANSFERS = 32


class OtherOrderError(ExchangeError):
    """A worker that has not begun can take the job's order and try again."""

    def __init__(self, center: str, names: list[str]) -> None:
        super().__init__(
            f"{center} was seeded anew by a worker whose tensors are in another order; start this one again"
        )
        self.names = names


@dataclass(frozen=True)
class Application:
    """What a worker brings to every join."""

    identity: m.Identity
    seed: Callable[[], Iterator[Call]]
    """It gives a center that has none its weights."""
    offers_template: bool = False


@dataclass
class _Started:
    transfer: Transfer
    calls: Iterator[Call] | None
    """Those still to be sent."""
    awaited: deque[Call] = field(default_factory=deque)
    began: float = math.inf
    moved: int = 0
    first_reply: Any = None
    last_reply: Any = None


@dataclass
class _Joining:
    hello_at: float = -math.inf
    seeded: int = -1
    moved_at: float = 0.0
    """How many values another worker has seeded, and when that last changed."""


class TransferLane:
    """Any thread may call the methods from `join` to `fail`. After one failure, every transfer fails with it."""

    def __init__(self, channel: Channel, session: Session, news: News, leases: LeaseQueue, timeout: float) -> None:
        self.channel = channel
        self.wake: Callable[[], None] = lambda: None
        self.on_news: Callable[[], None] = lambda: None
        """Called when there is a session to report on, and when this lane is over."""
        self.is_over = False
        self.failure: Exception | None = None
        self._session = session
        self._news = news
        self._leases = leases
        self._timeout = timeout
        self._application: Application | None = None
        self._joining: _Joining | None = None
        self._has_joined = False
        self._is_closing = False
        self._lock = threading.RLock()
        self._queued: deque[Transfer] = deque()
        self._started: deque[_Started] = deque()
        self._idle_since = -math.inf
        self._speeds: deque[float] = deque([0.0], maxlen=REMEMBERED_TRANSFERS)
        self.link_bytes_per_second = 0
        """Of the fastest recent transfer. The others queued behind something, or were held back by the center."""

    @property
    def is_busy(self) -> bool:
        return bool(self._application and (self._started or self._queued) and not self.failure)

    @property
    def oldest_call(self) -> Call | None:
        return self._started[0].awaited[0] if self._started and self._started[0].awaited else None

    @property
    def seeded_by_another(self) -> int | None:
        """While this worker waits for another to seed the center, how many values that one has sent."""
        return self._joining.seeded if self._joining and self._joining.seeded >= 0 else None

    def join(self, application: Application) -> None:
        """Transfers wait for the join, also those that were submitted before."""
        self._application = application
        self.wake()

    def submit(self, calls: Callable[[], Iterator[Call]], session: int | None = None) -> Future[Delivery | None]:
        future = self.queue(calls, session)
        self.wake()
        return future

    def queue(
        self,
        calls: Callable[[], Iterator[Call]],
        session: int | None = None,
        conclude: Callable[[], object] = lambda: None,
    ) -> Future[Delivery | None]:
        """Like `submit`, but the transfer may wait for `flush`.

        This lane's thread competes for Python's lock, so a step ends sooner if it wakes the lane last of all.
        """
        transfer = Transfer(calls, session, conclude)
        with self._lock:
            if self.failure or self._is_closing:
                transfer.future.set_exception(self.failure or ExchangeError("this worker has left the center"))
            else:
                self._queued.append(transfer)
        return transfer.future

    def flush(self) -> None:
        if self._queued:
            self.wake()

    def close(self) -> None:
        """It completes the transfers that it has, until its channel's deadline."""
        with self._lock:
            self._is_closing = True
        self.wake()

    def fail(self, error: Exception) -> None:
        with self._lock:
            self.failure = self.failure or error
            unfinished = [*(started.transfer for started in self._started), *self._queued]
            self._queued.clear()
        for transfer in unfinished:
            _settle(transfer.future.set_exception, self.failure)
        self.wake()

    def advance(self, now: float) -> float:
        """Put at most one more request into the channel. Returns when to call this again, if nothing happens before.

        Making a request may wait for a device or for an island's ranks, which is why heartbeats have their own lane.
        """
        with self._lock:
            is_over = bool(self.failure) or (self._is_closing and not self.is_busy)
        if is_over:
            self.is_over = True
            self.on_news()
        if not self.is_busy:
            return math.inf
        if not (self._has_joined or self._joining):
            self._begin_session(reason=None)
        if self._joining:
            return self._say_hello(self._joining, now)
        return now if self._has_room() and self._send_next(now) else math.inf

    def absorb(self, response: Response, now: float) -> None:
        reply = response.reply
        if self._joining:
            return self._note_hello_reply(self._joining, reply, now)
        if isinstance(reply, m.Rejoin):
            return self._begin_session(reply.reason)
        oldest = self._started[0]
        call = oldest.awaited.popleft()
        if not isinstance(reply, call.expects):
            raise m.ProtocolError(f"it answered with {type(reply).__name__} out of turn")
        call.on_reply(reply, response.payload)
        oldest.began = min(oldest.began, response.asked_at)
        oldest.moved += len(call.payload) + len(response.payload)
        if isinstance(reply, m.Chunk):
            oldest.first_reply = oldest.first_reply or reply
            oldest.last_reply = reply
        return self._deliver_completed(now)

    def _has_room(self) -> bool:
        awaited = [call.values for started in self._started for call in started.awaited]
        return len(awaited) < m.MAX_REQUESTS and sum(awaited) < self._news.window * m.CHUNK_VALUES

    def _send_next(self, now: float) -> bool:
        while (self._started and self._started[-1].calls) or self._start_next():
            newest = self._started[-1]
            assert newest.calls is not None
            if not newest.transfer.future.cancelled() and (call := next(newest.calls, None)):
                newest.awaited.append(call)
                self.channel.send(call.request, call.payload)
                return True
            newest.calls = None
            self._deliver_completed(now)
        return False

    def _start_next(self) -> bool:
        while True:
            with self._lock:
                if not self._queued:
                    return False
                transfer = self._queued.popleft()
                if transfer.session in (None, self._session.number):
                    self._started.append(_Started(transfer, transfer.calls()))
                    return True
            _settle(transfer.future.set_result, None)

    def _deliver_completed(self, now: float) -> None:
        while self._started and self._started[0].calls is None and not self._started[0].awaited:
            outcome = self._started[0].transfer.conclude()
            with self._lock:
                done = self._started.popleft()
            seconds = now - min(now, done.began)
            busy_seconds = min(seconds, now - self._idle_since)
            self._idle_since = now
            if done.moved and seconds > 0:
                self._speeds.append(done.moved / seconds)
                self.link_bytes_per_second = int(max(self._speeds))
            delivery = Delivery(self._session.number, done.first_reply, done.last_reply, seconds, busy_seconds, outcome)
            _settle(done.transfer.future.set_result, delivery)

    def _begin_session(self, reason: str | None) -> None:
        """With a reason, the center ended the last session because this worker's weights are unfit."""
        session = self._session
        if reason:
            logger.warning("%s restarts from the center: %s", session.worker, reason)
        self.channel.abandon()
        session.begin(is_unfit=bool(reason))
        self._news.begin_session(session.number)
        self._leases.begin_session(session.number)
        self._joining = _Joining()
        with self._lock:  # back in the queue, where each starts again or is found void
            self._queued.extendleft(started.transfer for started in reversed(self._started))
            self._started.clear()

    def _say_hello(self, joining: _Joining, now: float) -> float:
        if self.channel.is_busy:
            return math.inf
        if now < joining.hello_at:
            return joining.hello_at
        application = self._application
        assert application
        past = self._news.resume_info()
        hello = m.Hello(*self._session.sender, application.identity, self._news.plan, past, application.offers_template)
        self.channel.send(hello)
        return math.inf

    def _note_hello_reply(self, joining: _Joining, reply: m.AnyReply, now: float) -> None:
        center = self.channel.center
        if isinstance(reply, m.Welcome):
            self._note_welcome(reply)
        elif isinstance(reply, m.Reorder) and self._has_joined:
            raise OtherOrderError(center, reply.names)
        elif isinstance(reply, m.Reorder):
            self._withdraw(OtherOrderError(center, reply.names))
        elif isinstance(reply, m.Busy):
            if reply.seeded != joining.seeded:
                joining.seeded = reply.seeded
                joining.moved_at = now
            if now > min(joining.moved_at + self._timeout, self.channel.deadline):
                raise ExchangeError(f"another worker is seeding {center}, and has sent nothing for {self._timeout:g} s")
            joining.hello_at = now + RETRY_SECONDS
        else:
            raise m.ProtocolError(f"it answered with {type(reply).__name__} out of turn")

    def _withdraw(self, error: OtherOrderError) -> None:
        """Wait for another `join`."""
        self._joining = None
        with self._lock:
            self._application = None
            refused = list(self._queued)
            self._queued.clear()
        for transfer in refused:
            _settle(transfer.future.set_exception, error)

    def _note_welcome(self, welcome: m.Welcome) -> None:
        assert self._application
        session = self._session
        past = self._news.resume_info()
        greetings.announce(welcome, past, session.worker, self.channel.center, is_first=not self._has_joined)
        self._has_joined = True
        self._joining = None
        self._news.plan = welcome.plan
        if welcome.start == "seed":
            seeding = Transfer(self._application.seed, session.number)
            seeding.future.add_done_callback(lambda done: self._note_seeded(done, welcome))
            with self._lock:
                self._queued.appendleft(seeding)
        else:
            self._news.remember(welcome.resume_info)
        session.note_welcome(welcome)
        self.on_news()

    def _note_seeded(self, done: Future[Delivery | None], welcome: m.Welcome) -> None:
        if not done.exception() and done.result():
            self._news.remember(welcome.resume_info)
            self._session.phase = "member"
            self.on_news()


def _settle(setter: Callable[[Any], None], outcome: object) -> None:
    with suppress(InvalidStateError):  # it was cancelled, or has failed already
        setter(outcome)
