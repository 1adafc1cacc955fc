"""What the optimizer needs from an exchange."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from easgd.core.codec import Codec
from easgd.core.rule import Coupling, Rates


@dataclass(frozen=True, kw_only=True)
class Stats:
    """One worker's totals since its optimizer was built, and the state of its last exchange."""

    exchanges: int
    bytes_sent: int
    exchange_seconds: float
    """Training-thread time spent on the rule's arithmetic and on starting transfers."""
    wait_seconds: float
    """Training-thread time spent blocked on the link or on other workers."""
    distance: float
    """The 2-norm of x - c."""
    alpha: float
    beta: float
    workers: int
    tau: int


@dataclass
class Counters:
    """`Stats` as they are being counted."""

    exchanges: int = 0
    bytes_sent: int = 0
    exchange_seconds: float = 0.0
    wait_seconds: float = 0.0
    distance: float = 0.0
    rates: Rates = field(default_factory=lambda: Rates(alpha=0.0, beta=0.0, workers=0))

    def read(self, tau: int) -> Stats:
        totals = {name: value for name, value in vars(self).items() if name != "rates"}
        return Stats(**totals, **vars(self.rates), tau=tau)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self.wait_seconds += time.perf_counter() - began

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        began = time.perf_counter() - self.wait_seconds
        try:
            yield
        finally:
            self.exchange_seconds += time.perf_counter() - self.wait_seconds - began


@dataclass(frozen=True)
class ExchangeOptions:
    """What the user asked of the exchange, whichever it is."""

    coupling: Coupling
    codec: Codec | None
    timeout: float


@dataclass(frozen=True)
class Round:
    """An exchange that may begin now."""

    rates: Rates
    restart: bool = False
    """The worker's weights are unfit, and it must first take the center's."""
    transfer_steps: float | None = None
    """How many steps a recent transfer lasted, if that has been measured since the last turn."""
    holds_last_gap: bool = True
    """False if this worker has joined anew since it last sent one, so that the center may be an older one."""


class Exchange(Protocol):
    """One worker's side of the exchanges. Each is: `collect`, write x - c into `gap`, `round_gap`, `send`."""

    center: Tensor
    """Flat. Between `collect` and `send` it is the center to take the gap against."""
    gap: Tensor
    """Flat. The optimizer's between `collect` and `send`, and the exchange's otherwise."""

    @property
    def is_urgent(self) -> bool:
        """The worker must restart from the center, so its next step exchanges whatever `tau` says."""

    def collect(self, *, last: bool = False) -> Round | None:
        """Wait for the previous exchange. None means that the center is out of reach, so skip this one."""

    def round_gap(self) -> None:
        """Make `gap` what the center will decode, so that the worker moves by just that and rounding loses nothing."""

    def send(self, distance: Tensor, *, last: bool = False) -> None:
        """Start moving the center by `gap`, and return at once. `distance` was the gap's norm; where that
        is not finite, the gap has been zeroed."""

    def note_step(self, steps_left: int) -> None:
        """A step has ended, and `steps_left` more come before the next one that exchanges."""

    def latest_center(self) -> Tensor:
        """The center after every exchange begun so far. It may be live memory, so copy it to keep it."""

    def leave(self) -> Round | None:
        """Complete the last exchange and release everything. A turn that is returned asks for a restart."""

    def close(self) -> None:
        """Release everything, without a last exchange."""
