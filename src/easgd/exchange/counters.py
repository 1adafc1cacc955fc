"""A worker's counts and times."""

import math
import statistics
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from easgd.rules.elastic import Rates
from easgd.util.clock import SYSTEM_CLOCK, Clock, Timer


@dataclass(frozen=True, kw_only=True)
class Stats:
    """One worker's totals since its optimizer was built, and the state of its last exchange."""

    exchanges: int
    """Of the whole model: with fragments, one for each time that all of them have gone."""
    bytes_sent: int
    exchange_seconds: float
    """Training-thread time spent on the rule's arithmetic and on starting transfers."""
    wait_seconds: float
    """Time in which training stood still for the link or for other workers."""
    distance: float
    """The 2-norm of x - c, over the parameters."""
    alpha: float
    beta: float
    workers: int
    tau: int
    step_length: float | None = None
    """Under the streaming rule, the center's step as a multiple of a plain average's."""
    gain: float | None = None
    """Under the adaptive rule, the factor on the learning rate of an optimizer such as Adam."""


@dataclass
class Counters:
    """`Stats` as they are being counted."""

    exchanges: int = 0
    bytes_sent: int = 0
    exchange_seconds: float = 0.0
    wait_seconds: float = 0.0
    distances: dict[int, float] = field(default_factory=dict)
    """The norm of each fragment's last gap."""
    rates: Rates = field(default_factory=lambda: Rates(alpha=0.0, beta=0.0, workers=0))
    step_length: float | None = None
    gain: float | None = None

    def read(self, tau: int) -> Stats:
        totals = {name: value for name, value in vars(self).items() if name not in ("rates", "distances")}
        return Stats(**totals, **vars(self.rates), distance=math.hypot(*self.distances.values()), tau=tau)


class Stopwatch:
    """Times steps and waits by the clock of the device that trains.

    The host runs ahead of a GPU. Its own clock would time the queueing of a step, and would count as waiting the time
    in which the GPU is still busy. So on a GPU the marks are events, which are read once it has passed them.
    """

    def __init__(self, device: torch.device, counters: Counters, clock: Clock = SYSTEM_CLOCK) -> None:
        self._device = device
        self._counters = counters
        self._timer = Timer(clock)
        self._host_wait_seconds = self._this_step = 0.0
        self._recent_steps: deque[float] = deque(maxlen=9)
        self._last_mark = self._now()
        self._marks: deque[tuple[Any, str]] = deque()

    @property
    def step_seconds(self) -> float:
        """The median, because now and then the time between two steps holds an evaluation. Zero until it is known."""
        return statistics.median_low(self._recent_steps or [0.0])

    @property
    def seconds(self) -> float:
        """Since the first step."""
        return self._timer.seconds

    def note_step(self) -> None:
        self._mark("step")

    @contextmanager
    def waiting(self) -> Iterator[None]:
        began = self._timer.seconds
        self._mark("work")
        try:
            yield
        finally:
            self._mark("wait")
            self._host_wait_seconds += self._timer.seconds - began

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        began = self._timer.seconds - self._host_wait_seconds
        try:
            yield
        finally:
            self._counters.exchange_seconds += self._timer.seconds - self._host_wait_seconds - began

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return self._timer.seconds
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))

    def _mark(self, end_of: Literal["work", "wait", "step"]) -> None:
        self._marks.append((self._now(), end_of))
        on_host = self._device.type != "cuda"
        while self._marks and (on_host or (self._last_mark.query() and self._marks[0][0].query())):
            last = self._last_mark
            (self._last_mark, kind) = self._marks.popleft()
            seconds = self._last_mark - last if on_host else last.elapsed_time(self._last_mark) / 1e3
            if kind == "wait":
                self._counters.wait_seconds += seconds
            else:
                self._this_step += seconds
            if kind == "step":
                self._recent_steps.append(self._this_step)
                self._this_step = 0.0
