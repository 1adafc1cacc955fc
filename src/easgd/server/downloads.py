"""What a center keeps in order to send its weights in few bits: each member's mirrors, and the shared references."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakValueDictionary

from torch import Tensor

from easgd.core.codec import Codec
from easgd.core.wire import Wire
from easgd.protocol import messages as m
from easgd.protocol.mirror import Answer, Mirror
from easgd.protocol.reference import Reference
from easgd.server.members import Member


@dataclass
class _Kept:
    """For one member."""

    references: dict[tuple[Wire, int, int], Reference] = field(default_factory=dict)
    mirrors: dict[tuple[int, int], Mirror] = field(default_factory=dict)
    values: int = 0
    """In all of those."""
    held_since: float | None = None
    """When the center began to hold its `Follow` back."""


class Downloads:
    def __init__(self, size: int) -> None:
        self._size = size
        self._kept: WeakKeyDictionary[Member, _Kept] = WeakKeyDictionary()
        self._references: WeakValueDictionary[tuple[Wire, int, int], Reference] = WeakValueDictionary()
        """By encoding, offset and size. Each lasts as long as a member that uses it."""

    def hold(self, member: Member, seconds: float, now: float) -> bool:
        """Hold the member's `Follow` back, unless it has waited that long already."""
        kept = self._of(member)
        if kept.held_since is None:
            kept.held_since = now
        return now - kept.held_since < seconds

    def release(self, member: Member, now: float) -> float:
        """Returns for how long it was held."""
        kept = self._of(member)
        held = 0.0 if kept.held_since is None else now - kept.held_since
        kept.held_since = None
        return held

    def follow(self, member: Member, follow: m.Follow, chunk: Tensor) -> Answer:
        kept = self._of(member)
        if (key := (follow.offset, len(chunk))) not in kept.mirrors:
            self._reserve(kept, len(chunk))
            kept.mirrors[key] = Mirror()
        return kept.mirrors[key].answer(follow, chunk)

    def fetch(self, member: Member, fetch: m.Fetch, chunk: Tensor, workers: int) -> tuple[m.Buffer, int]:
        """The encoded chunk, and the generation of its reference."""
        assert fetch.wire
        kept = self._of(member)
        if (key := (fetch.wire, fetch.offset, len(chunk))) not in kept.references:
            self._reserve(kept, len(chunk))
            reference = self._references.get(key) or Reference(chunk.clone(), generation=1)
            kept.references[key] = self._references[key] = reference
        reference = kept.references[key]
        return reference.describe(chunk, Codec(fetch.wire), fetch.generation, workers), reference.generation

    def drop_mirrors_except(self, members: list[Member]) -> None:
        """Each member's mirrors are as large as the model."""
        for member in [member for member, kept in self._kept.items() if kept.mirrors and member not in members]:
            del self._kept[member]

    def _of(self, member: Member) -> _Kept:
        return self._kept.setdefault(member, _Kept())

    def _reserve(self, kept: _Kept, values: int) -> None:
        if kept.values + values > self._size:
            raise m.ProtocolError("a worker must keep to one encoding and one set of fragments")
        kept.values += values
