"""Keeping a worker's copy of a server's center up to date."""

from collections.abc import Iterator
from functools import partial

from easgd.core.fragments import Fragment
from easgd.core.wire import BITS, Wire
from easgd.exchange.client.session import Session
from easgd.exchange.client.store import Store
from easgd.exchange.client.transfers import Call, Target, chunks, load
from easgd.exchange.fragment_state import Traffic
from easgd.protocol import messages as m
from easgd.protocol.mirror import Answer
from easgd.protocol.reference import read_description
from easgd.util.memory import bytes_of, digest


class CenterCopy:
    """Each fragment as it was last fetched: exactly, or by `protocol/reference.py` if the store has a codec."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._generations: dict[tuple[int, int], int] = {}
        """Of each chunk's reference or mirror, by session and offset."""

    def seed(self, session: Session) -> Iterator[Call]:
        for fragment in self._store.fragments:
            for span in chunks(len(fragment)):
                part = self._store.read(fragment, span)
                yield Call(m.Seed(session.sender, fragment.start + span.start, len(part)), bytes_of(part), len(part))

    def fetch(self, session: Session, fragment: Fragment, exact: bool = False) -> Iterator[Call]:
        wire = self._store.codec.wire if self._store.codec and not exact else None
        for span in chunks(len(fragment)):
            start = fragment.start + span.start
            size = span.stop - span.start
            key = session.number, start
            known = self._generations[key] = 0 if exact else self._generations.get(key, 0)
            receive = (
                partial(self._follow_reference, fragment, span, key) if wire else partial(self._apply, fragment, span)
            )
            yield Call(m.Fetch(session.sender, "center", start, wire, known, size), b"", size, m.Chunk, receive)

    def _apply(self, fragment: Fragment, span: slice, reply: m.Chunk, payload: m.Buffer) -> None:
        self._store.apply(fragment, span, Answer(payload, reply.wire, reply.is_step))

    def _follow_reference(
        self, fragment: Fragment, span: slice, key: tuple[int, int], reply: m.Chunk, payload: m.Buffer
    ) -> None:
        store = self._store
        size = span.stop - span.start
        known = self._generations[key]
        assert store.codec
        answer, offset = read_description(store.codec, size, store.dtype.itemsize, known, reply.generation, payload)
        store.apply(fragment, span, answer, offset)
        self._generations[key] = reply.generation


class MirroredCopy(CenterCopy):
    """A copy that follows the center by encoded steps; see `protocol/mirror.py`."""

    def __init__(self, store: Store, traffic: list[Traffic], wires: list[Wire], may_start_rounded: bool) -> None:
        super().__init__(store)
        self._traffic = traffic
        self._may_start_rounded = may_start_rounded
        for own, wire in zip(traffic, wires, strict=True):
            own.wire = wire
        self.patience = 0.0

    def fetch(self, session: Session, fragment: Fragment, exact: bool = False) -> Iterator[Call]:
        for span in chunks(len(fragment)):
            start = fragment.start + span.start
            size = span.stop - span.start
            generation = self._generations.get((session.number, start), 0)
            self._generations[session.number, start] = generation + 1
            wire = None if exact else self._traffic[fragment.index].wire
            if wire and not generation:
                # A worker that takes these weights has no gap, and the steps that follow correct both alike. One that
                # keeps its own would mistake the rounding for its progress, and send that to the center.
                may_round = self._may_start_rounded and BITS[wire] <= 8 and session.unfit_since == session.number
                wire = "int8" if may_round else None
            holds = None if generation else digest(self._store.read(fragment, span))
            patience = round(self.patience, 3) if generation and not span.start else 0.0
            request = m.Follow(session.sender, start, size, generation, wire, holds, patience)
            receive = partial(self._apply, fragment, span)
            yield Call(request, b"", load(size, wire), m.Chunk, receive)

    def peek(self, session: Session, source: m.Source, fragment: Fragment, into: Target, at: int) -> Iterator[Call]:
        """Its difference from this copy comes in 8 bits, which leaves an error far below one period's progress."""
        wire: Wire = "float32" if self._traffic[fragment.index].wire == "float32" else "int8"

        def receive(span: slice, reply: m.Chunk, payload: m.Buffer) -> None:
            Answer(payload, reply.wire, reply.is_step).apply_(values := self._store.read(fragment, span))
            into[at + span.start : at + span.stop] = values

        for span in chunks(len(fragment)):
            start = fragment.start + span.start
            size = span.stop - span.start
            generation = self._generations.get((session.number, start), 0)
            request = m.Follow(session.sender, start, size, generation, wire, peek_at=source)
            yield Call(request, b"", size, m.Chunk, partial(receive, span))
