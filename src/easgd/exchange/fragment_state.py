"""Where one fragment stands in its exchanges.

    RESTING --collect--> COLLECTED --send--> IN_FLIGHT --arrive--> BACK --collect--> COLLECTED --send--> ...

The stepper makes every transition, so the ranks of an island are always in the same phase.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Literal

from easgd.core.wire import Wire
from easgd.rules.elastic import Rates

if TYPE_CHECKING:  # they need more than torch
    from easgd.exchange.client.transfers import Delivery
    from easgd.protocol.messages import Chunk


class Phase(Enum):
    RESTING = auto()
    """Nothing has happened since the optimizer started."""
    COLLECTED = auto()
    """This worker's copy of the center is up to date. It may be pulled towards it, and take its gap against it."""
    IN_FLIGHT = auto()
    """Its update is on its way, and the copy may change at any moment."""
    BACK = auto()
    """The new center has arrived, so collecting it will not wait."""


Event = Literal["collect", "send", "arrive"]

TRANSITIONS: dict[tuple[Phase, Event], Phase] = {
    (Phase.RESTING, "collect"): Phase.COLLECTED,
    (Phase.COLLECTED, "send"): Phase.IN_FLIGHT,
    (Phase.IN_FLIGHT, "arrive"): Phase.BACK,
    (Phase.BACK, "collect"): Phase.COLLECTED,
    # A saved state may be owed a pull, whose center came with the join.
    (Phase.RESTING, "arrive"): Phase.BACK,
    # Only the streaming rule looks for arrivals. The others collect at a fixed step, and wait if they must.
    (Phase.IN_FLIGHT, "collect"): Phase.COLLECTED,
    # It was collected for its pull, and now it is its turn to be sent.
    (Phase.COLLECTED, "collect"): Phase.COLLECTED,
}


@dataclass(frozen=True)
class Fetched:
    fetch: "Future[Delivery | None]"
    delivery: "Delivery"
    own_exchanges: int
    """How many this worker had sent when it asked."""


@dataclass
class Traffic:
    """A fragment's transfers with a center server. `ServerExchange` writes it."""

    fetch: "Future[Delivery | None] | None" = None
    """The one since its last push, once it has been started."""
    own_exchanges: int = 0
    """How many this worker had sent when it started that."""
    fetched: Fetched | None = None
    """The last one that was collected."""
    baseline: Fetched | None = None
    """The one against which this worker last took its gap, or from which it restarted."""
    rates: Rates | None = None
    pushed: "Delivery | None" = None
    pushed_in: int = 0
    """The session of its last push."""
    pushed_at: int = 0
    """The steps since joining, at its last push."""
    workers: deque[int] = field(default_factory=lambda: deque(maxlen=3))
    """How many shared the center in its last exchanges."""
    wire: Wire | None = None
    """Of its next fetch, if that follows a mirror."""
    exact_seconds: float | None = None
    """How long its last fetch would have taken in float32."""

    def is_collected_in(self, session: int) -> bool:
        return self.fetched is not None and self.fetched.fetch is self.fetch and self.session == session

    @property
    def session(self) -> int:
        """Of the last fetch that was collected."""
        return self.fetched.delivery.session if self.fetched else 0

    @property
    def header(self) -> "Chunk":
        """What the center said with that fetch."""
        assert self.fetched
        header: Chunk = self.fetched.delivery.first_reply
        return header


@dataclass
class FragmentState:
    phase: Phase = Phase.RESTING
    sent_at: int = 0
    """The step at which it was last sent."""
    was_sent: bool = False
    """Since the worker last started from the center."""
    has_missed_turn: bool = False
    """Since it was last sent, a turn was skipped because the center was out of reach."""
    prepare: Callable[[], None] | None = None
    """The arithmetic for its last update, while that may still be running in the background."""
    traffic: Traffic = field(default_factory=Traffic)

    def finish_preparing(self) -> None:
        if self.prepare:
            self.prepare()
            self.prepare = None

    def note(self, event: Event) -> None:
        if (self.phase, event) not in TRANSITIONS:
            raise RuntimeError(f"a fragment cannot {event} while it is {self.phase.name}")
        self.phase = TRANSITIONS[self.phase, event]
