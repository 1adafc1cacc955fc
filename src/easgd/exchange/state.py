"""The part of an optimizer's `state_dict` that stock optimizers lack, and its earlier formats."""

import logging
import math
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from easgd.core.layout import Layout
from easgd.core.manifest import describe_difference, describe_difference_in_order, have_names, manifest_of, names_in
from easgd.rules.guard import Health, OutlierGuard
from easgd.rules.pacing import Pace
from easgd.util.errors import UsageError

logger = logging.getLogger("easgd")

FORMAT_VERSION = 6
ISLAND_FORMAT = 7
"""The later one, which `optim/island_state.py` describes, is written only where it is needed."""
ISLAND_FORMATS = 3, 5, ISLAND_FORMAT
"""Formats 4 and 5 are these two without the gains and the gauges' trends. 2 and 3 have no gauges or `may_adapt`."""
GAUGE = "gauge"
"""With this, the keys of the gauges among the `remainders` begin."""


@dataclass
class DelayedState:
    """One worker's own, under the delayed rule. Each entry is one fragment's, under its offset in the flat weights."""

    snapshots: dict[int, Tensor] = field(default_factory=dict)
    """Of the fragments whose pull is still to come."""
    pull_at: dict[int, int] = field(default_factory=dict)
    """The step counts at which those pulls are due."""
    trails: dict[int, Tensor] = field(default_factory=dict)
    """What gives the center's velocity; see `rules/delayed.py`."""


@dataclass
class NamedRuns:
    """Snapshots, trails or sums in tensors of the weights' shapes, so that they can be sharded like the weights."""

    lengths: dict[int, int]
    """Of the runs that hold any, by their offsets. Elsewhere the tensors hold the center, or for sums, zeros."""
    tensors: list[Tensor]

    def for_layout(self, layout: Layout) -> list[Tensor]:
        """It may have more buffers than were saved, at its end."""
        return self.tensors + layout.tensors[len(self.tensors) :]

    def or_zeros(self, layout: Layout) -> list[Tensor | None]:
        return [*self.tensors, *[None] * (len(layout.tensors) - len(self.tensors))]


@dataclass
class ElasticState:
    """It lies beside `state`, not in it, because `load_state_dict` casts that to each parameter's type."""

    step: int = 0
    center: dict[str, Tensor] | None = None
    """The center while no exchange holds it: after loading, and after `finish()`."""
    health: Health = field(default_factory=Health)
    pace: Pace = field(default_factory=Pace)
    remainders: dict[str, Tensor] = field(default_factory=dict)
    """What encoding has so far dropped from the sums that this rank adds up, by shard. Also their averages and
    gauges."""
    delayed: DelayedState = field(default_factory=DelayedState)
    guard: OutlierGuard = field(default_factory=OutlierGuard)
    named: dict[str, NamedRuns] = field(default_factory=dict)
    """What an island saved by name, from loading until the first step."""
    may_adapt: bool = True
    """False in a run that began before the streaming rule's step was adaptive."""

    def to_dict(self, center: dict[str, Tensor] | None) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "step": self.step,
            "center": center,
            "may_adapt": self.may_adapt,
            "health": asdict(self.health),
            "guard": asdict(self.guard),
            "pace": asdict(self.pace),
            "remainders": _on_host(self.remainders),
            "delayed": {name: _on_host(entries) for name, entries in vars(self.delayed).items()},
        }

    @classmethod
    def from_dict(cls, saved: dict[str, Any] | None) -> "ElasticState":
        """`saved` is None in the state of a stock optimizer, which then starts a new center."""
        if saved is None:
            return cls()
        if saved["format_version"] > ISLAND_FORMAT:
            raise UsageError(
                f"this optimizer state has format {saved['format_version']}, and this release of easgd reads "
                f"up to {ISLAND_FORMAT}; upgrade easgd"
            )
        saved = _from_format_1(saved) if saved["format_version"] == 1 else saved
        delayed = dict(saved["delayed"])
        named = {
            kind: NamedRuns(lengths, list(_on_host(saved[kind]).values()))
            for kind, lengths in delayed.pop("lengths", {}).items()
            if lengths
        }
        return cls(
            saved["step"],
            saved["center"] and _on_host(saved["center"]),
            Health(**deepcopy(saved["health"])),
            Pace(**deepcopy(saved["pace"])),
            _on_host(saved["remainders"]),
            DelayedState(**{name: _on_host(entries) for name, entries in delayed.items()}),
            OutlierGuard.from_dict(deepcopy(saved["guard"])),
            named,
            saved.get("may_adapt", False),
        )

    def align(self, layout: Layout) -> None:
        """Match the saved center to the model by name, and give the layout its order, in which the flat state lies."""
        if self.center is None:
            return
        # Buffers that were not averaged then may be now.
        added = [name for name in layout.chosen_buffers if name not in self.center]
        own = [entry for entry in layout.manifest if entry[0] not in added]
        saved = manifest_of(self.center)
        sides = "the trainable weights", "the saved center"
        if difference := describe_difference(own, saved, *sides):
            if set(names_in(own)) == set(self.center) or describe_difference_in_order(own, saved, *sides):
                raise UsageError(f"the optimizer state belongs to another model: {difference}")
            new, old = next((new, old) for new, old in zip(names_in(own), self.center, strict=True) if new != old)
            message = "The saved center's tensors have other names, such as '%s' for '%s'. Their shapes agree, so they "
            logger.warning(message + "are matched by position.", old, new)
        elif have_names(own, saved):
            own = [[name, shape] for name, shape in saved]
        self.center = dict(zip(names_in(own), self.center.values(), strict=True))
        layout.reorder([*self.center, *added])

    def drop_flat_state(self) -> None:
        """For when the layout's order changes under it."""
        self.remainders = {}
        self.delayed = DelayedState()
        self.guard.latest = {}
        self.named = {}


def _on_host(entries: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value.to("cpu", copy=True) if isinstance(value, Tensor) else value for key, value in entries.items()}


def _from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had no fragments, so all that it holds belongs to one at offset 0."""
    health = dict(saved["health"])
    old = saved.get("delayed", {})
    if non_finite := health.pop("unhandled"):
        health["unread"] = {0: dict.fromkeys(non_finite, math.nan)}
    delayed: dict[str, Any] = {} if old.get("trail") is None else {"trails": {0: old["trail"]}}
    if old.get("pull_at") is not None:
        delayed |= {"snapshots": {0: old["snapshot"]}, "pull_at": {0: old["pull_at"]}}
    return saved | {"health": health, "delayed": delayed, "guard": {}}
