"""Transfers: runs of requests that move one thing, a chunk at a time."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from easgd.core.fragments import tiles
from easgd.core.wire import BITS, Wire
from easgd.exchange.base import Update
from easgd.exchange.client.session import Session
from easgd.protocol import messages as m
from easgd.util.memory import tensor_of


@dataclass(frozen=True)
class Call:
    request: m.Request
    payload: m.Buffer = b""
    values: int = 0
    """How many it moves, in either direction."""
    expects: type[m.Reply] = m.Ok
    on_reply: Callable[[Any, m.Buffer], None] = lambda reply, payload: None
    reached: float | None = None
    """The share of its transfer that lies before it, unless its offset in the model tells."""


@dataclass(frozen=True)
class Delivery:
    session: int
    first_reply: Any
    last_reply: Any
    """These two are of the replies that brought values."""
    seconds: float
    """From the first request to the last reply."""
    busy_seconds: float
    """The part of that in which no earlier transfer was still under way."""
    outcome: Any = None


@dataclass
class Transfer:
    calls: Callable[[], Iterator[Call]]
    session: int | None = None
    """With a number, it is void in any other session, and its result is None. Without, it starts again in the next."""
    conclude: Callable[[], object] = lambda: None
    """It runs after the last reply, and its result is the delivery's `outcome`."""
    future: Future[Delivery | None] = field(default_factory=Future)


class Target(Protocol):
    """Where a download goes: a flat tensor, or the ranks of an island."""

    @property
    def dtype(self) -> torch.dtype: ...

    def __len__(self) -> int: ...

    def __setitem__(self, span: slice, values: Tensor, /) -> None: ...


def chunks(size: int) -> Iterator[slice]:
    return tiles(size, m.CHUNK_VALUES)


def load(values: int, wire: Wire | None) -> int:
    """What they count for in the window. In a few bits, more of them must be under way to fill a link."""
    return values * BITS[wire] // 16 if wire and BITS[wire] < 8 else values


@dataclass(frozen=True)
class Push:
    update: Update
    payload_of: Callable[[slice], m.Buffer]
    """A span's bytes, encoded if the update has a codec."""
    rate: float
    work: m.Work | None
    fetched_version: int

    def calls(self, session: Session, distance: float) -> Iterator[Call]:
        fragment = self.update.fragment
        wire = self.update.codec.wire if self.update.codec else None
        for span in chunks(len(fragment)):
            request = m.Push(
                session.sender,
                session.next_push(),
                fragment.start + span.start,
                self.rate,
                self.fetched_version,
                float(f"{distance:.7g}"),  # a float32 has no more digits to send
                wire,
                size=span.stop - span.start,
                work=self.work,
                continues=span.stop < len(fragment),
            )
            yield Call(request, self.payload_of(span), load(request.size, wire))


def push_and_follow(pushes: Iterator[Call], follows: Iterator[Call]) -> Iterator[Call]:
    """The last chunk that goes up asks for the first that comes down, which saves a request and a reply."""
    for call in pushes:
        if not isinstance(call.request, m.Push) or call.request.continues:
            yield call
            continue
        first = next(follows)
        assert isinstance(first.request, m.Follow)
        request = call.request.joined_with(first.request)
        yield replace(first, request=request, payload=call.payload, values=max(call.values, first.values))
    yield from follows


def download(session: Session, source: m.Source, start: int, into: Target) -> Iterator[Call]:
    """Exact values, whatever the worker's encoding."""
    for span in chunks(len(into)):
        request = m.Fetch(session.sender, source, start + span.start, size=span.stop - span.start)
        yield Call(request, b"", request.size, m.Chunk, partial(_store_exact, into, span))


def exact_values(payload: m.Buffer, span: slice, dtype: torch.dtype) -> Tensor:
    if len(payload) != (size := (span.stop - span.start) * dtype.itemsize):
        raise m.ProtocolError(f"a chunk has {len(payload)} bytes instead of {size}")
    return tensor_of(payload, dtype)


def _store_exact(into: Target, span: slice, reply: m.Chunk, payload: m.Buffer) -> None:
    into[span] = exact_values(payload, span, into.dtype)
