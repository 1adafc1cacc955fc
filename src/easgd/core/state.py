"""The part of an optimizer's `state_dict` that stock optimizers lack."""

from copy import deepcopy
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from easgd.core.health import Health
from easgd.core.layout import Layout, describe_difference, manifest_of
from easgd.core.period import Pace
from easgd.util.errors import UsageError

FORMAT_VERSION = 1


@dataclass
class DelayedState:
    """One worker's own, under the delayed rule. The tensors are flat."""

    snapshot: Tensor | None = None
    pull_at: int | None = None
    """The step count at which the snapshot's pull is due, until it is made."""
    trail: Tensor | None = None
    """What gives the center's velocity; see `rule.add_center_momentum_`."""

    def to(self, like: Tensor) -> "DelayedState":
        snapshot, trail = (None if flat is None else flat.to(like) for flat in (self.snapshot, self.trail))
        return DelayedState(snapshot, self.pull_at, trail)


@dataclass
class ElasticState:
    """It lies beside `state`, not in it, because `load_state_dict` casts that to each parameter's type."""

    step: int = 0
    center: dict[str, Tensor] | None = None
    """The center while no exchange holds it: after loading, and after `finish()`."""
    health: Health = field(default_factory=Health)
    pace: Pace = field(default_factory=Pace)
    remainders: dict[str, Tensor] = field(default_factory=dict)
    """What encoding has so far dropped from the sum of this rank's shard, by shard."""
    delayed: DelayedState = field(default_factory=DelayedState)

    def to_dict(self, center: dict[str, Tensor] | None) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "step": self.step,
            "center": center,
            "health": asdict(self.health),
            "pace": asdict(self.pace),
            "remainders": deepcopy(self.remainders),
            "delayed": asdict(self.delayed),
        }

    @classmethod
    def from_dict(cls, saved: dict[str, Any] | None, layout: Layout) -> "ElasticState":
        """`saved` is None in the state of a stock optimizer, which then starts a new center."""
        if saved is None:
            return cls()
        if saved["format_version"] > FORMAT_VERSION:
            raise UsageError(
                f"this optimizer state has format {saved['format_version']}, and this release of easgd reads "
                f"up to {FORMAT_VERSION}; upgrade easgd"
            )
        saved = deepcopy(saved)
        state = cls(
            saved["step"], saved["center"], Health(**saved["health"]), Pace(**saved["pace"]), saved["remainders"]
        )
        state.delayed = DelayedState(**saved.get("delayed", {}))
        state.check(layout)
        return state

    def check(self, layout: Layout) -> None:
        if self.center is not None and (
            difference := describe_difference(
                layout.manifest, manifest_of(self.center), "the trainable weights", "the saved center"
            )
        ):
            raise UsageError(f"the optimizer state belongs to another model: {difference}")
