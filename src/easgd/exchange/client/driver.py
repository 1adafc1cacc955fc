"""Running a client: giving its lanes their turns, and letting the training thread wait for it."""

import math
import threading
from abc import ABC, abstractmethod
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

import torch

from easgd.exchange.client.machine import Client, Lane
from easgd.exchange.client.progress import TransferProgress
from easgd.exchange.counters import Counters, Stopwatch
from easgd.protocol import messages as m
from easgd.protocol.connection import Connection
from easgd.protocol.links import Link
from easgd.util.clock import SYSTEM_CLOCK, Clock
from easgd.util.errors import ExchangeError

POLL_SECONDS = 0.01
"""A lane that waits for a reply looks this often for new requests."""
MIN_PAUSE_SECONDS = 0.02
MAX_PAUSE_SECONDS = 0.25
CLOSING_SECONDS = 2.0


class Driver(ABC):
    """All but the waiting, which the simulator does in its own way."""

    def __init__(self, transfers: Link, heartbeats: Link, worker: str, timeout: float, clock: Clock) -> None:
        self.clock = clock
        self.client = Client(transfers.name, worker, timeout, clock.wall)
        self.progress = TransferProgress(self.client, clock)
        self._connections: dict[Lane, Connection] = {
            lane: Connection(link, lane.channel, clock)
            for lane, link in ((self.client.transfers, transfers), (self.client.heartbeats, heartbeats))
        }
        self._is_closed = False

    def take_turn(self, lane: Lane, seconds: float) -> float:
        """Send what the lane has, and wait that long for a reply. Returns when its next turn is due."""
        connection = self._connections[lane]
        try:
            due = lane.advance(now := self.clock.now())
            if lane.is_over:
                return math.inf
            connection.flush()
            if lane is self.client.transfers:
                self.progress.show(now)
            if due > now and lane.channel.expects_reply and (response := connection.receive(seconds)):
                lane.absorb(response, self.clock.now())
                return now
            return min(due, lane.channel.due)
        except m.ProtocolError as error:
            lane.fail(ExchangeError(f"cannot talk to {self.client.center}: {error}"))
        except Exception as error:  # the training thread raises it
            lane.fail(error)
        return -math.inf

    def wait(self, future: Future[Any], *, patiently: bool = True) -> bool:
        """For the training thread. Unless `patiently`, it gives up once the center is unresponsive."""
        seconds = MIN_PAUSE_SECONDS
        while not future.done() and (patiently or self.is_responsive()):
            self.progress.is_awaited = True
            self.idle(future, seconds)
            if not future.done():
                self.client.vitals.note_alive(waits_for_link=True)
            seconds = min(2 * seconds, MAX_PAUSE_SECONDS)
        self.progress.is_awaited = False
        return future.done()

    def idle(self, future: Future[Any], seconds: float) -> None:
        """Training stands still until the future is done, for that long at most."""
        self.client.transfers.flush()
        began = self.clock.now()
        self.pause(future, seconds)
        self.client.vitals.waited += self.clock.now() - began

    def is_responsive(self) -> bool:
        return self.client.is_responsive(self.clock.now())

    def is_out_of_reach(self) -> bool:
        return self.client.heartbeats.is_out_of_reach(self.clock.now())

    def give_up_after(self, seconds: float) -> None:
        self.client.give_up_at(self.clock.now() + seconds)

    def close(self) -> None:
        """Complete what takes only a moment, say goodbye, and end the lanes."""
        if not self._is_closed:
            self._is_closed = True
            self.client.close(self.clock.now() + CLOSING_SECONDS)
            self._wait_for_lanes(CLOSING_SECONDS + 2 * self.client.heartbeats.patience + 1)

    def stopwatch(self, device: torch.device, counters: Counters) -> Stopwatch:
        return Stopwatch(device, counters, self.clock)

    @abstractmethod
    def pause(self, future: Future[Any], seconds: float) -> None:
        """Until the future is done, for that long at most."""

    @abstractmethod
    def _wait_for_lanes(self, seconds: float) -> None: ...


class ThreadDriver(Driver):
    """A thread for each lane, so that the training thread never touches the link."""

    def __init__(self, transfers: Link, heartbeats: Link, worker: str, timeout: float) -> None:
        super().__init__(transfers, heartbeats, worker, timeout, SYSTEM_CLOCK)
        self._threads = [
            threading.Thread(target=self._run, args=(lane,), name=f"easgd-{name}", daemon=True)
            for lane, name in zip(self._connections, ("client", "heartbeat"), strict=True)
        ]
        for thread in self._threads:
            thread.start()

    def pause(self, future: Future[Any], seconds: float) -> None:
        wait([future], seconds)

    def _wait_for_lanes(self, seconds: float) -> None:
        deadline = self.clock.now() + seconds
        if threading.current_thread() not in self._threads:  # the garbage collector may close it from any thread
            for thread in self._threads:
                thread.join(max(0.0, deadline - self.clock.now()))

    def _run(self, lane: Lane) -> None:
        woken = threading.Event()
        lane.wake = woken.set
        while not lane.is_over:
            woken.clear()
            seconds = self.take_turn(lane, POLL_SECONDS) - self.clock.now()
            if seconds > 0 and not (lane.channel.expects_reply or lane.is_over):
                woken.wait(None if seconds == math.inf else seconds)
        with suppress(Exception):
            self._connections[lane].close()
