"""The product's client and center on a virtual clock. Only the threads, the sockets and the disk are replaced.

    with World() as world:
        optimizer = easgd.EASGD(parameters, 0.1, 4, server=world.connector("a"))

A loop calls `world.clock.sleep` for the time that its step takes. `world.clock.start` runs further loops beside it.
"""

import math
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch

from benchmarks.simulator.center import VirtualCenter
from benchmarks.simulator.network import Route, VirtualLink
from benchmarks.simulator.scheduler import Scheduler
from easgd.exchange.client.connector import AddressConnector
from easgd.exchange.client.driver import Driver
from easgd.exchange.client.machine import Lane
from easgd.exchange.counters import Counters, Stopwatch
from easgd.protocol.connection import Connection
from easgd.server.keeper import SNAPSHOT_SECONDS
from easgd.server.members import Limits


class World:
    def __init__(
        self, snapshot_seconds: float = SNAPSHOT_SECONDS, arithmetic_seconds: float = 0.0, **limits: Any
    ) -> None:
        """Each snapshot and each pull takes `arithmetic_seconds` from its worker. `limits` are the center's."""
        self.clock = Scheduler()
        self.center = VirtualCenter(self.clock, Limits(**limits), snapshot_seconds)
        self.arithmetic_seconds = arithmetic_seconds

    def connector(self, worker: str, route: Route | None = None) -> "VirtualConnector":
        """What an optimizer takes as its `server`."""
        return VirtualConnector(self, worker, route or Route())

    def link(self, route: Route, is_light: bool = False) -> VirtualLink:
        """From the machine of the program that is running."""
        return VirtualLink(self.clock, self.clock.host, route, self.center, is_light)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clock.close()


class VirtualConnector(AddressConnector):
    def __init__(self, world: World, worker: str, route: Route) -> None:
        super().__init__(f"world-{id(world)}:1", worker)
        self._world = world
        self._route = route

    def dial(self, timeout: float) -> "VirtualDriver":
        return VirtualDriver(self._world, self._route, self._worker_id, timeout)

    def _connect(self, timeout: float) -> Connection:
        return Connection.over(self._world.link(self._route), "this worker", timeout, self._world.clock)


class VirtualDriver(Driver):
    """A lane's turn is an event."""

    clock: Scheduler

    def __init__(self, world: World, route: Route, worker: str, timeout: float) -> None:
        links = world.link(route), world.link(route, is_light=True)
        super().__init__(*links, worker, timeout, world.clock)
        self._host = world.clock.host
        self._arithmetic_seconds = world.arithmetic_seconds
        self._next_turn = dict.fromkeys(self._connections, math.inf)
        for lane, link in zip(self._connections, links, strict=True):
            lane.wake = link.on_arrival = partial(self._plan_turn, lane, -math.inf)
            lane.wake()

    def pause(self, future: Future[Any], seconds: float) -> None:
        self.clock.wait(future, seconds)

    def stopwatch(self, device: torch.device, counters: Counters) -> Stopwatch:
        return _ChargingStopwatch(device, counters, self.clock, self._arithmetic_seconds)

    def _wait_for_lanes(self, seconds: float) -> None:
        """They end as time passes. The garbage collector may be the caller, and it must not move the clock."""

    def _plan_turn(self, lane: Lane, at: float) -> None:
        at = max(at, self.clock.now())
        if at < self._next_turn[lane]:
            self._next_turn[lane] = at
            self.clock.call_at(at, partial(self._turn, lane, at), self._host)

    def _turn(self, lane: Lane, planned_at: float) -> None:
        if self._next_turn[lane] != planned_at or lane.is_over:  # an earlier turn has replaced this one
            return
        self._next_turn[lane] = math.inf
        while (due := self.take_turn(lane, 0.0)) <= self.clock.now():
            pass
        assert due < math.inf or not lane.is_busy, f"{self.client.session.worker} waits with no deadline"
        self._plan_turn(lane, due)


class _ChargingStopwatch(Stopwatch):
    """Arithmetic takes no virtual time by itself."""

    def __init__(self, device: torch.device, counters: Counters, clock: Scheduler, seconds: float) -> None:
        super().__init__(device, counters, clock)
        self._clock = clock
        self._charge = seconds

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        with super().exchanging():
            yield
            if self._charge:
                self._clock.sleep(self._charge)
