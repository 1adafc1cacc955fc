"""The machines of a simulation, and what it reports."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from easgd.core.codec import Codec, Wire
from easgd.core.layout import Layout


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


class Learner(Protocol):
    """One worker's model and data."""

    layout: Layout
    optimizer: Any

    def couple(self, **connector: Any) -> None:
        """Make `optimizer` an elastic one with that connector, and open it."""

    def train(self) -> None:
        """One step."""
