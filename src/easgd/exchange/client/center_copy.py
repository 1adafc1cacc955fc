"""A worker's copy of a server's center, in host memory."""

import threading
from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor

from easgd.core.codec import Codec, OffsetVector, Wire
from easgd.core.fragments import Fragment
from easgd.exchange.base import Parts
from easgd.exchange.client.session import Session
from easgd.exchange.client.transfers import Call, chunks, load, store_exact
from easgd.protocol import messages as m
from easgd.protocol.mirror import Answer
from easgd.protocol.reference import Reference
from easgd.util.memory import bytes_of, digest


class CenterCopy:
    """Each fragment as it was last fetched. With an encoding it stays as it came, a reference plus an encoded offset,
    because decoding it would take a second copy of the model."""

    def __init__(self, values: Tensor, fragments: list[Fragment], codec: Codec | None, offsets: list[Tensor]) -> None:
        """`offsets` has zeroed room for each fragment's encoding, if there is a codec."""
        self.values, self._fragments, self._codec, self._offsets = values, fragments, codec, offsets
        self._references: dict[int, tuple[int, Reference]] = {}
        """For each chunk, with the session whose center shares it."""
        self._lock = threading.Lock()
        self.travelled = dict.fromkeys(fragments, 0.0)
        """For each fragment, at least as much as this copy has moved since the exchange last set this to zero."""
        self._last_seen: dict[int, tuple[int, float]] = {}
        """For each chunk, the session of its last fetch, and how far that session's center had travelled."""

    def view(self, fragment: Fragment) -> OffsetVector:
        """Good while no fetch of that fragment is under way."""
        return OffsetVector(
            self.values[fragment.span], self._offsets[fragment.index] if self._codec else None, self._codec
        )

    def parts(self) -> Parts:
        """Safe during a fetch: each part is a whole chunk, old or new."""
        for fragment in self._fragments:
            for span in chunks(len(fragment)):
                with self._lock:
                    part = self.view(fragment).read(span)
                    part = part if self._codec else part.clone()
                yield fragment.start + span.start, part

    def seed(self, session: Session) -> Iterator[Call]:
        for start, part in self.parts():
            yield Call(m.Seed(session.sender, start, len(part)), bytes_of(part), len(part))

    def fetch(self, session: Session, fragment: Fragment, exact: bool = False) -> Iterator[Call]:
        wire = self._codec.wire if self._codec and not exact else None
        for span in chunks(len(fragment)):
            start, values = fragment.start + span.start, self.values[fragment.span][span]
            if exact or self._references.get(start, (None,))[0] != session.number:
                self._references[start] = session.number, Reference(values)
            reference = self._references[start][1]
            request = m.Fetch(session.sender, "center", start, wire, reference.generation, len(values))
            store = partial(self._store, fragment, span, reference, wire is None)
            yield Call(
                request, b"", len(values), m.Chunk, partial(self._receive, session.number, fragment, span, store)
            )

    def _receive(
        self,
        session: int,
        fragment: Fragment,
        span: slice,
        store: Callable[[m.Chunk, m.Buffer], None],
        reply: m.Chunk,
        payload: m.Buffer,
    ) -> None:
        """A center says how far it has travelled. After a new join it may be another one, so the jump is measured."""
        last_session, then = self._last_seen.get(fragment.start + span.start, (None, 0.0))
        before = None if last_session == session else self.view(fragment).read(span).clone()
        store(reply, payload)
        if before is not None:
            self.travelled[fragment] += float(before.sub_(self.view(fragment).read(span)).norm())
        elif span.start == 0:
            self.travelled[fragment] += reply.travelled - then
        self._last_seen[fragment.start + span.start] = session, reply.travelled

    def _store(
        self, fragment: Fragment, span: slice, reference: Reference, is_exact: bool, reply: m.Chunk, payload: m.Buffer
    ) -> None:
        with self._lock:
            if is_exact:
                store_exact(reference.values, reply, payload)
            if self._codec:
                offset = self._codec.part(self._offsets[fragment.index], span)
                offset.zero_() if is_exact else offset.copy_(reference.follow(self._codec, reply.generation, payload))


class MirroredCopy(CenterCopy):
    """A copy that follows the center by encoded steps; see `protocol/mirror.py`."""

    def __init__(self, values: Tensor, fragments: list[Fragment], wire: Wire, may_start_rounded: bool) -> None:
        super().__init__(values, fragments, None, [])
        self._may_start_rounded = may_start_rounded
        self.wires = dict.fromkeys(fragments, wire)
        """Of each fragment's next fetch."""
        self.patience = 0.0
        self._generations: dict[tuple[int, int], int] = {}
        """By session and offset."""

    def fetch(self, session: Session, fragment: Fragment, exact: bool = False) -> Iterator[Call]:
        for span in chunks(len(fragment)):
            start, values = fragment.start + span.start, self.values[fragment.span][span]
            generation = self._generations.get((session.number, start), 0)
            self._generations[session.number, start] = generation + 1
            wire = None if exact else self.wires[fragment]
            if wire and not generation:
                # A worker that takes these weights has no gap, and the steps that follow correct both alike. One that
                # keeps its own would mistake the rounding for its progress, and send that to the center.
                wire = "int8" if session.unfit_since == session.number and self._may_start_rounded else None
            holds, patience = (
                None if generation else digest(values),
                round(self.patience, 3) if generation and not span.start else 0.0,
            )
            request = m.Follow(session.sender, start, len(values), generation, wire, holds, patience)
            receive = partial(self._receive, session.number, fragment, span, partial(self._apply, values))
            yield Call(request, b"", load(len(values), wire), m.Chunk, receive)

    def peek(self, session: Session, source: m.Source, fragment: Fragment, into: Tensor) -> Iterator[Call]:
        """Its difference from this copy comes in 8 bits, which leaves an error far below one period's progress."""

        def receive(span: slice, reply: m.Chunk, payload: m.Buffer) -> None:
            self._apply(into[span].copy_(self.values[fragment.span][span]), reply, payload)

        for span in chunks(len(fragment)):
            start, size = fragment.start + span.start, span.stop - span.start
            generation = self._generations.get((session.number, start), 0)
            request = m.Follow(session.sender, start, size, generation, "int8", peek_at=source)
            yield Call(request, b"", size, m.Chunk, partial(receive, span))

    def _apply(self, values: Tensor, reply: m.Chunk, payload: m.Buffer) -> None:
        with self._lock:
            Answer(payload, reply.wire, reply.is_step).apply_(values)
