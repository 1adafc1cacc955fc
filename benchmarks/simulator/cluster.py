"""The machines of a simulation, and what it reports."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from easgd.core.codec import Codec, OffsetVector
from easgd.core.fragments import Fragment
from easgd.core.layout import Layout
from easgd.core.wire import Wire
from easgd.exchange.base import ExchangeContext, Update


@dataclass(frozen=True)
class Cluster:
    step_seconds: Sequence[float]
    """For each worker."""
    bytes_per_second: float = float("inf")
    """Of each host's link, in each direction."""
    exchange_seconds: float = 0.0
    """What an overlapped all-reduce still takes from training, on a core that it shares with it."""

    def transfer_seconds(self, values: int, wire: Wire | None = None) -> float:
        return (Codec(wire).bytes_for(values) if wire else 4 * values) / self.bytes_per_second

    def allreduce_seconds(self, values: int, wire: Wire | None = None) -> float:
        workers = len(self.step_seconds)
        return 2 * (workers - 1) / workers * self.transfer_seconds(values, wire)


@dataclass(frozen=True)
class Moment:
    seconds: float
    steps: int
    """Of all workers together."""
    weights: Callable[[], Tensor]
    """The flat model that the method would hand over now. Good until the simulation goes on."""


class SimulatedExchange:
    """What both simulated exchanges share. They send the model whole."""

    is_urgent, others_training = False, 0

    def attach(self, center: Tensor, context: ExchangeContext) -> None:
        if len(context.fragments) > 1:
            raise ValueError("the simulator does not model fragments; set easgd.fragments=1")
        self.values, self.codec = center, context.options.codec

    def center(self, fragment: Fragment) -> OffsetVector:
        return OffsetVector(self.values)

    def new_update(self, fragment: Fragment) -> Update:
        size = self.codec.bytes_for(len(fragment)) if self.codec else len(fragment)
        return Update(
            fragment,
            self.values.new_empty(size, dtype=self.codec and torch.uint8),
            self.values.new_empty(1),
            self.codec,
        )

    def note_step(self) -> None:
        pass

    def prefetch(self, steps_left: Callable[[Fragment], int]) -> None:
        pass

    def transfer_steps(self) -> None:
        pass


class Learner(Protocol):
    """One worker's model and data."""

    layout: Layout
    optimizer: Any

    def couple(self, **connector: Any) -> None:
        """Make `optimizer` an elastic one with that connector, and open it."""

    def train(self) -> None:
        """One step."""
