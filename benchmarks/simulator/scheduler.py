"""A virtual clock, and programs that wait on it.

Each program runs on a thread of its own, so that it can be any blocking code, such as a user's training loop. Only one
thread runs at a time, and the events' order alone decides which. So a seeded run repeats exactly.
"""

import heapq
import itertools
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from easgd.util.clock import Clock

EPOCH = 1e9


class Killed(BaseException):
    """It unwinds a program whose host has been killed."""


@dataclass(eq=False)
class Host:
    """A machine. Its events wait while it is paused, and are dropped once it is dead."""

    paused_until: float = -math.inf
    is_dead: bool = False


@dataclass(eq=False)
class Program:
    host: Host
    result: Future[Any] = field(default_factory=Future)
    waits: int = 0
    """It counts them, so that the end of an earlier wait does not end this one."""
    turn: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))


class Scheduler(Clock):
    """The thread that makes it is its first program. An error in any event is raised there."""

    def __init__(self) -> None:
        self.after_event: Callable[[], None] = lambda: None
        self.events = 0
        self._now = 0.0
        self._queue: list[tuple[float, int, Host, Callable[[], object]]] = []
        self._order = itertools.count()
        self._main = self._running = Program(Host())
        self._resumed: Program | None = None
        self._error: BaseException | None = None
        self._threads: dict[Program, threading.Thread] = {}

    def now(self) -> float:
        return self._now

    def wall(self) -> float:
        return EPOCH + self._now

    def sleep(self, seconds: float) -> None:
        self.wait(None, seconds)

    @property
    def host(self) -> Host:
        """Of the program that is running."""
        return self._running.host

    def call_at(self, at: float, event: Callable[[], object], host: Host | None = None) -> None:
        assert at < math.inf, "a wait has no deadline"
        heapq.heappush(self._queue, (max(at, self._now), next(self._order), host or self._main.host, event))

    def wait(self, future: Future[Any] | None, seconds: float) -> None:
        """Let time pass until the future is done, for that long at most."""
        program = self._running
        if not program.host.is_dead:
            wait = program.waits = program.waits + 1

            def resume() -> None:
                if program.waits == wait:
                    program.waits += 1
                    self._resumed = program

            self.call_at(self._now + seconds, resume, program.host)
            if future:
                future.add_done_callback(lambda _: self.call_at(self._now, resume, program.host))
            if (following := self._run_events()) is not program:
                self._hand_over(following)
                program.turn.acquire()
        if program.host.is_dead:
            raise Killed
        if program is self._main and (error := self._error):
            self._error = None
            raise error

    def start(self, function: Callable[[], Any], host: Host | None = None) -> Program:
        program = Program(host or Host())

        def run() -> None:
            program.turn.acquire()
            try:
                if program.host.is_dead:
                    raise Killed
                program.result.set_result(function())
            except BaseException as error:
                program.result.set_exception(error)
            del self._threads[program]
            self._hand_over(self._run_events())

        self._threads[program] = threading.Thread(target=run, name="simulated program", daemon=True)
        self._threads[program].start()
        self._resume_soon(program)
        return program

    def result(self, program: Program, seconds: float = 3600.0) -> Any:
        self.wait(program.result, seconds)
        assert program.result.done(), f"a program still runs after {seconds:g} s"
        return program.result.result()

    def kill(self, host: Host) -> None:
        host.is_dead = True
        for program in self._threads:
            if program.host is host:
                self._resume_soon(program)

    def close(self) -> None:
        """End the programs that still run."""
        self.after_event = lambda: None
        self._queue.clear()
        for program in list(self._threads):
            self.kill(program.host)
        self.sleep(0.0)

    def _resume_soon(self, program: Program) -> None:
        def resume() -> None:
            if program in self._threads:
                self._resumed = program

        self.call_at(self._now, resume)

    def _run_events(self) -> Program:
        """Until one of them resumes a program."""
        self._resumed = None
        try:
            while self._resumed is None:
                self._now, _, host, event = heapq.heappop(self._queue)
                if host.is_dead:
                    continue
                if host.paused_until > self._now:
                    self.call_at(host.paused_until, event, host)
                    continue
                event()
                self.events += 1
                self.after_event()
        except BaseException as error:
            self._error = error
            self._main.waits += 1
            return self._main
        return self._resumed

    def _hand_over(self, program: Program) -> None:
        self._running = program
        program.turn.release()
