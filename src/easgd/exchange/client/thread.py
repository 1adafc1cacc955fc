"""The thread that carries a worker's transfers, so that the training thread never touches the link.

Transfers go in the order in which they were submitted, so a fetch sees every push before it. The next request does not
wait for the last reply, so one fragment goes up while another comes down.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from easgd.exchange.client.heartbeat import Heartbeat
from easgd.exchange.client.meter import LinkMeter
from easgd.exchange.client.session import Session
from easgd.exchange.client.transfers import Call, Delivery, Transfer
from easgd.protocol import messages as m
from easgd.protocol.connection import RETRY_SECONDS, Connection
from easgd.protocol.links import Link, LinkDownError
from easgd.util.errors import ExchangeError
from easgd.util.ticker import Ticker

logger = logging.getLogger("easgd")

POLL_SECONDS = 0.01


class OtherOrderError(ExchangeError):
    """A worker that has not begun can take the job's order and try again."""

    def __init__(self, center: str, names: list[str]) -> None:
        super().__init__(
            f"{center} was seeded anew by a worker whose tensors are in another order; start this one again"
        )
        self.names = names


@dataclass
class _Started:
    transfer: Transfer
    calls: Iterator[Call] | None
    """Those still to be sent."""
    awaited: deque[Call]
    began: float = 0.0
    moved: int = 0
    first_reply: Any = None
    last_reply: Any = None


class ClientThread:
    """After one failure, every transfer fails with it."""

    def __init__(self, transfers: Link, heartbeats: Link, worker: str, timeout: float) -> None:
        self.name, self._timeout = transfers.name, timeout
        self.session = Session(worker, transfers.name)
        self.failure: Exception | None = None
        self._connection = Connection(transfers, worker, timeout, self._note_outage)
        self._meter, self._model_size, self._is_awaited = LinkMeter(transfers, worker), 1, False
        self._queued: deque[Transfer] = deque()
        self._started: deque[_Started] = deque()
        self._changed = threading.Condition()
        self._closing, self._links_down, self._idle_since = False, 0, 0.0
        self._identity: m.Identity | None = None
        self._has_joined = False
        connection = Connection(heartbeats, worker, timeout, self._note_outage)
        self._heartbeat = Heartbeat(connection, self.session, self._rejoin_soon, self._fail)
        self.report_soon = self._heartbeat.report_soon
        self._thread = threading.Thread(target=self._run, name="easgd-client", daemon=True)
        self._thread.start()

    @property
    def bytes_sent(self) -> int:
        return self._connection.bytes_sent + self._heartbeat.connection.bytes_sent

    def join(self, identity: m.Identity, seed: Callable[[], Iterator[Call]]) -> None:
        """Transfers submitted from now on follow the join. `seed` gives a center that has none its weights."""
        with self._changed:
            self._identity, self._seed, self._model_size = identity, seed, max(1, identity.size())
            self._changed.notify()

    def submit(self, calls: Callable[[], Iterator[Call]], session: int | None = None) -> Future[Delivery | None]:
        transfer = Transfer(calls, session)
        with self._changed:
            if self.failure or self._closing:
                transfer.future.set_exception(self.failure or ExchangeError("this worker has left the center"))
            else:
                self._queued.append(transfer)
                self._changed.notify()
        return transfer.future

    def wait(self, future: Future[Any], *, patiently: bool = True) -> bool:
        """For the training thread. Unless `patiently`, it gives up once the center is unresponsive."""
        while not future.done() and (patiently or self.is_responsive()):
            self._is_awaited, began = True, time.monotonic()
            if wait([future], timeout=0.02).not_done:
                self.session.note_alive(waits_for_link=True)
            self.session.waited += time.monotonic() - began
        self._is_awaited = False
        return future.done()

    def is_responsive(self) -> bool:
        """A link is slow, and not unresponsive, as long as bytes keep coming."""
        asked_at = self._heartbeat.asked_at
        is_late = asked_at is not None and time.monotonic() - asked_at > self._heartbeat.patience
        is_silent = (is_late or self._heartbeat.connection.is_down) and not self._bytes_are_moving()
        return not (self.failure or self._connection.is_down or is_silent)

    def is_out_of_reach(self) -> bool:
        """The center refuses connections, or has been silent for so long that it takes this worker for lost."""
        return self._heartbeat.connection.is_down and not self._bytes_are_moving()

    def give_up_after(self, seconds: float) -> None:
        self._connection.deadline = min(self._connection.deadline, time.monotonic() + seconds)

    def close(self, seconds: float = 2.0) -> None:
        """Complete what takes no longer than `seconds`, say goodbye, and end the threads."""
        self.give_up_after(seconds)
        with self._changed:
            is_first, self._closing = not self._closing, True
            self._changed.notify()
        if is_first:
            if threading.current_thread() is not self._thread:
                self._thread.join(seconds + 1)
            self._heartbeat.close(goodbye=not self.is_out_of_reach())

    def _bytes_are_moving(self) -> bool:
        return time.monotonic() - self._connection.link.moved_at < self._heartbeat.patience

    def _run(self) -> None:
        try:
            while self._wait_for_work():
                if not self._has_joined and not self._join_first():
                    continue
                self._send_what_fits()
                if self._started and self._started[0].awaited and not self._connection.is_down:
                    self._meter.watch(self._started[0].awaited[0], self._model_size, self._is_awaited)
                if self._started and (answer := self._connection.receive(POLL_SECONDS)):
                    self._absorb(*answer)
        except m.ProtocolError as error:
            self._fail(ExchangeError(f"cannot talk to {self.name}: {error}"))
        except Exception as error:  # the training thread raises it
            self._fail(error)
        with suppress(Exception):
            self._connection.close()

    def _join_first(self) -> bool:
        try:
            self._join(reason=None)
        except OtherOrderError as error:
            with self._changed:
                refused, self._queued, self._identity = self._queued, deque(), None
            for transfer in refused:
                _settle(transfer.future.set_exception, error)
            return False
        self._has_joined = True
        return True

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(
                lambda: self._started or (self._queued and self._identity) or self._closing or self.failure
            )
            return bool(self._identity and (self._started or self._queued) and not self.failure)

    def _send_what_fits(self) -> None:
        while self._has_room():
            if not self._started or self._started[-1].calls is None:
                if not self._start_next():
                    return
                continue
            newest = self._started[-1]
            assert newest.calls is not None
            if newest.transfer.future.cancelled() or (call := next(newest.calls, None)) is None:
                newest.calls = None
                self._deliver_completed()
            else:
                newest.began = newest.began or time.monotonic()
                newest.awaited.append(call)
                self._connection.send(call.request, call.payload)

    def _has_room(self) -> bool:
        awaited = [call.values for started in self._started for call in started.awaited]
        return len(awaited) < m.MAX_REQUESTS and sum(awaited) < self.session.window * m.CHUNK_VALUES

    def _start_next(self) -> bool:
        with self._changed:
            if not self._queued:
                return False
            transfer = self._queued.popleft()
            is_void = transfer.session not in (None, self.session.number)
            if not is_void:
                self._started.append(_Started(transfer, transfer.calls(), deque()))
        if is_void:
            _settle(transfer.future.set_result, None)
        return True

    def _absorb(self, reply: m.AnyReply, payload: m.Buffer) -> None:
        if isinstance(reply, m.Rejoin):
            return self._join(reply.reason)
        oldest = self._started[0]
        if not isinstance(reply, (call := oldest.awaited.popleft()).expects):
            raise m.ProtocolError(f"it answered with {type(reply).__name__} out of turn")
        call.on_reply(reply, payload)
        oldest.moved += len(call.payload) + len(payload)
        oldest.first_reply, oldest.last_reply = oldest.first_reply or reply, reply
        return self._deliver_completed()

    def _deliver_completed(self) -> None:
        while self._started and self._started[0].calls is None and not self._started[0].awaited:
            with self._changed:
                done, now = self._started.popleft(), time.monotonic()
            began = done.began or now
            delivery = Delivery(
                self.session.number, done.first_reply, done.last_reply, now - began, now - max(began, self._idle_since)
            )
            self._idle_since = now
            self._meter.note_transfer(done.moved, delivery.seconds)
            self.session.link_bytes_per_second = self._meter.bytes_per_second
            _settle(done.transfer.future.set_result, delivery)

    def _join(self, reason: str | None) -> None:
        assert self._identity is not None
        session = self.session
        self._connection.abandon()
        session.begin(reason)
        with self._changed:  # back in the queue, where each starts again or is found void
            self._queued.extendleft(started.transfer for started in reversed(self._started))
            self._started.clear()
        seeded, moved_at, ticker = -1, 0.0, Ticker()
        while not isinstance(welcome := self._connection.call(session.hello(self._identity))[0], m.Welcome):
            if isinstance(welcome, m.Reorder):
                raise OtherOrderError(self.name, welcome.names)
            if not isinstance(welcome, m.Busy):
                raise m.ProtocolError(f"it answered with {type(welcome).__name__} out of turn")
            if welcome.seeded != seeded:
                seeded, moved_at = welcome.seeded, time.monotonic()
            if time.monotonic() > min(moved_at + self._timeout, self._connection.deadline):
                raise ExchangeError(
                    f"another worker is seeding {self.name}, and has sent nothing for {self._timeout:g} s"
                )
            ticker.show(f"{session.worker} waits while another worker seeds the center", seeded / self._model_size)
            time.sleep(RETRY_SECONDS)
        session.note_welcome(welcome)
        self.report_soon()
        if welcome.start == "seed":
            seeding = Transfer(self._seed, session.number)
            seeding.future.add_done_callback(lambda done: self._note_seeded(done, welcome))
            with self._changed:
                self._queued.appendleft(seeding)

    def _note_seeded(self, done: Future[Delivery | None], welcome: m.Welcome) -> None:
        if not done.exception() and done.result():
            self.session.note_member(welcome)
            self.report_soon()

    def _rejoin_soon(self, refused: m.Report) -> None:
        """Only this thread joins. Asking again from here gets it the same answer, in its place among the transfers."""
        self.submit(lambda: iter([Call(refused, expects=m.ReportReply)]), refused.sender[2])

    def _note_outage(self, cause: LinkDownError | None) -> None:
        with self._changed:
            self._links_down += 1 if cause else -1
            if cause and self._links_down == 1:
                logger.warning("Cannot reach %s (%s); trying again for up to %g s", self.name, cause, self._timeout)
            elif not self._links_down:
                logger.info("%s has reached %s", self.session.worker, self.name)

    def _fail(self, error: Exception) -> None:
        with self._changed:
            self.failure = self.failure or error
            unfinished = [*(started.transfer for started in self._started), *self._queued]
            self._queued.clear()
            self._changed.notify()
        self.give_up_after(0)
        for transfer in unfinished:
            _settle(transfer.future.set_exception, self.failure)


def _settle(setter: Callable[[Any], None], outcome: object) -> None:
    with suppress(InvalidStateError):  # it was cancelled, or has failed already
        setter(outcome)
