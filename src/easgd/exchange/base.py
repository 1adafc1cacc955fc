"""What the optimizer needs from an exchange."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from easgd.core.codec import Codec, OffsetVector
from easgd.core.fingerprint import Fingerprint
from easgd.core.fragments import Fragment, FragmentCount, split_into_fragments
from easgd.core.layout import Layout
from easgd.core.staging import Staging, should_offload
from easgd.core.step_length import Length
from easgd.core.wire import Wire
from easgd.exchange.counters import Counters, Stopwatch
from easgd.exchange.fragment_state import FragmentState
from easgd.exchange.island.group import ALONE, Island
from easgd.exchange.island.stripes import Parts, Stripes
from easgd.exchange.state import ElasticState
from easgd.rules.delayed import DelayedCoupling
from easgd.rules.elastic import Coupling, Rates
from easgd.rules.guard import Yardstick
from easgd.rules.pacing import Period, Schedule, Transit, streaming_fragment_count
from easgd.rules.streaming import StreamingCoupling
from easgd.util.errors import UsageError

logger = logging.getLogger("easgd")

Restart = Literal["stale", "diverged"]
"""Why a worker takes the center's weights. Only one that diverged also loses its optimizer's state."""


@dataclass(frozen=True)
class ExchangeOptions:
    """What the user asked of the exchange, whichever it is."""

    coupling: Coupling
    period: Period
    codec: Codec | None
    """None is the center's own precision, or under the streaming rule, whatever suits the link."""
    timeout: float
    fragments: FragmentCount = 1
    offload: bool | None = None
    buffers: tuple[str, ...] = ()
    outlier_ratio: float | None = None
    has_server: bool = False
    island: Island = ALONE

    def shared_settings(self) -> dict[str, object]:
        """Those in which the ranks of an all-reduce may not differ."""
        coupling = vars(self.coupling) | self.coupling.describe()
        return coupling | {"wire": self.codec and self.codec.wire, "fragments": self.fragments}

    @property
    def is_encoded(self) -> bool:
        return self.codec is not None or self.is_streaming

    @property
    def is_streaming(self) -> bool:
        return isinstance(self.coupling, StreamingCoupling)

    @property
    def follows_link(self) -> bool:
        """A period is a span of time, in which each worker takes as many steps as it can."""
        return self.is_streaming and not self.period.fixed


def choose_codec(rule: str, wire: Wire | Literal["auto"] | None) -> Codec | None:
    if wire == "auto" and rule != "streaming":
        raise UsageError("wire='auto' is for the streaming rule; choose that rule, or name an encoding")
    return None if wire is None or wire == "auto" else Codec(wire)


class ExchangeContext:
    """What a stepper and its exchange share, from the first step on."""

    def __init__(
        self,
        options: ExchangeOptions,
        layout: Layout,
        state: ElasticState,
        counters: Counters,
        constants: Mapping[str, Fingerprint],
        local_settings: Mapping[str, str],
    ) -> None:
        self.local_settings = local_settings
        self.options = options
        self.layout = layout
        self.state = state
        self.counters = counters
        self.constants = constants
        self.island = options.island
        self.follow_loaded_state()
        count = options.fragments
        if options.is_streaming and count == "auto":
            count = streaming_fragment_count(layout.size, options.has_server)
        self.fragments = split_into_fragments(layout.size, count, self.island.rank, self.island.size)
        self.states = [FragmentState() for _ in self.fragments]
        self._is_exact = [layout.has_variance_in(fragment.span) for fragment in self.fragments]
        wish = options.offload
        if wish is None:
            wish = should_offload(layout.device, layout.dtype, self.fragments)
        # Where a tensor lies picks the backend of its collectives, so an island's ranks must agree.
        offload = any(self.island.poll("starting", lambda: wish))
        self.staging = Staging(layout.device, offload, len(self.fragments[0].stripe(0)), options.timeout)
        self.stripes = Stripes(self.island, layout, self.fragments, self.staging.tile)
        self.sums: dict[str, dict[Fragment, tuple[int, Tensor]]] = {}
        """The state's `remainders` by kind and fragment, each with its offset in this rank's stripe."""
        self.stopwatch = Stopwatch(layout.device, counters)
        self.schedule = self.new_schedule()
        counters.distances.clear()

    @property
    def streaming_coupling(self) -> StreamingCoupling:
        assert isinstance(self.options.coupling, StreamingCoupling)
        return self.options.coupling

    def follow_loaded_state(self) -> None:
        """A run that began before the streaming rule's step was adaptive keeps its momentum."""
        if self.options.is_streaming and self.streaming_coupling.is_adaptive and not self.state.may_adapt:
            logger.info("This run keeps center_momentum='auto', the default when it began")
            self.options = replace(self.options, coupling=replace(self.streaming_coupling, is_adaptive=False))

    def streaming_wire(self, fragment: Fragment, wish: Wire) -> Wire:
        """Variances differ by orders of magnitude, so in a rounded block the largest would swamp the others."""
        return "float32" if self._is_exact[fragment.index] else wish

    def new_schedule(self) -> Schedule:
        # The delayed rule exchanges after its local step, by when the step has been counted.
        first_step = self.state.step + isinstance(self.options.coupling, DelayedCoupling)
        return Schedule(self.options.period, self.state.pace, len(self.fragments), first_step)

    def reorder(self, names: list[str]) -> None:
        """Take the job's order of the tensors."""
        if names != list(self.layout.named):
            self.layout.reorder(names)
            self.state.drop_flat_state()
            self._is_exact = [self.layout.has_variance_in(fragment.span) for fragment in self.fragments]

    def parameters_in(self, fragment: Fragment, stripe: Tensor) -> Tensor:
        """This rank's stripe of a fragment, without the buffers at its end."""
        return stripe[: max(0, self.layout.parameter_size - fragment.own.start)]

    def empty(self, size: int, device: torch.device) -> Tensor:
        return self.staging.empty(size, self.layout.dtype, device)


class Round(NamedTuple):
    """One fragment's exchange, which may begin now."""

    rates: Rates
    restart: Restart | None = None
    """The worker's weights are unfit, and it must first take the whole center's."""
    holds_last_gap: bool = True
    """False if this worker has joined anew since it last sent this fragment, so that the center may be an older one."""
    yardstick: Yardstick = Yardstick()
    absence: float = 0.0
    """The part of the last update's span of time in which the center went on without this worker."""


@dataclass
class Update:
    """One fragment's gap on its way to the center. The exchange provides the memory, and the stepper fills it.

    In an island, `data` is this rank's stripe, and `distance` is the whole fragment's.
    """

    fragment: Fragment
    data: Tensor
    """The gap, encoded if there is a codec."""
    distance: Tensor
    """One value: the gap's norm. Where that is negative or not finite, the gap has been zeroed."""
    codec: Codec | None = None
    prepare: Callable[[], None] = lambda: None
    """Arithmetic that the stepper leaves to the background, which calls this before it reads `data` and `distance`."""
    work: float = 0.0
    period: float = 0.0
    lead_steps: float = 0.0
    """The streaming rule's; see `Effort`."""
    takes_gain: bool = False
    """Its steps were taken at the learning rate times the streaming rule's gain."""
    number: int = 0
    """By which an island's leader asks the other ranks for their stripes."""


class Exchange(Protocol):
    """One worker's side of the exchanges. A fragment's is: `collect`, fill a `new_update` from its `center`, `send`."""

    @property
    def is_urgent(self) -> bool:
        """The worker must restart from the center, without waiting for a fragment's turn."""

    @property
    def others_training(self) -> int:
        """After `leave`, how many workers go on moving the center."""

    def collect(self, fragment: Fragment, *, last: bool = False) -> Round | None:
        """Wait for the fragment's previous exchange. None means that the center is out of reach, so skip this one."""

    def center(self, fragment: Fragment) -> OffsetVector:
        """Good from `collect` until `send`. After a round that asks for a restart, every fragment's is."""

    def new_update(self, fragment: Fragment) -> Update: ...

    def send(self, update: Update, *, leaving: bool = False) -> None:
        """Start moving the center by it, and return at once. `leaving` marks this worker's very last."""

    def note_step(self) -> None:
        """The last call of a step. A transfer that was asked for during the step may start only now."""

    def prefetch(self, steps_left: Callable[[Fragment], int]) -> None:
        """`steps_left` gives the whole steps that come before a fragment is next collected."""

    def transfer_steps(self) -> float | None:
        """How many steps a period's transfers lasted, if that has been measured since the last call."""

    def latest_center(self) -> Parts | Tensor:
        """The center after every exchange begun so far."""

    def saved_center(self) -> Parts:
        """The center for a checkpoint."""

    def leave(self) -> tuple[Tensor, Restart | None] | None:
        """Complete the last exchange and release everything. Returns this rank's stripes of the center, and whether the
        worker must restart from it. Returns None if the center has lost that exchange, which must be made again."""

    def close(self) -> None:
        """Release everything, without a last exchange."""


class StreamingExchange(Exchange, Protocol):
    """What the streaming rule needs besides. It weighs each update by its work."""

    wish: Wire
    """The encoding that would suit this worker's link. The stepper sets it."""
    patience: float
    """For how many seconds a fragment may be held back for the other workers' updates. The stepper sets it."""
    share: float
    """This worker's part in the center's last move."""
    length: Length
    """Its gain changes only in `collect`."""

    def is_back(self, fragment: Fragment) -> bool:
        """Whether `collect` would return at once."""

    def transit(self, fragment: Fragment) -> Transit:
        """Of one that has just come back."""

    def begin_last_round(self, fragment: Fragment) -> bool:
        """Whether the last round, in a fine encoding, may begin with that fragment, which has been collected.
        If not, exchange it as usual and ask again with the next."""


@runtime_checkable
class Connector(Protocol):
    """An optimizer's way to its center: chosen at construction, and opened at the first step."""

    def share_weights(self, tensors: Mapping[str, Tensor]) -> None:
        """Give workers that start together the same weights."""

    def look(self, layout: Layout, options: ExchangeOptions, constants: Mapping[str, Fingerprint]) -> Tensor | None:
        """The flat center, if there is one that this worker would start from. It does not join."""

    def open(self, context: ExchangeContext, offer: Callable[[Tensor], Tensor]) -> tuple[Exchange, bool]:
        """`offer` fills in this rank's stripes of its center. Also says if the worker must start from the job's."""
