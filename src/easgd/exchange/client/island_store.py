"""An island's store, which is spread over its ranks.

Only the leader talks to the center, and sends the very messages that a plain worker would. It puts each chunk together
from the stripes that the chunk covers, and cuts each reply into them. The ranks decode their own parts.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from easgd.core.codec import Codec
from easgd.core.fragments import Fragment
from easgd.exchange.base import Update
from easgd.exchange.client.store import LocalStore
from easgd.exchange.island.relay import Relay
from easgd.protocol.messages import Buffer
from easgd.protocol.mirror import Answer
from easgd.util.memory import bytes_of, tensor_of


class StripeServer:
    """Each rank's side. The relay's thread calls its methods, and the training thread sets its fields."""

    def __init__(self, store: LocalStore) -> None:
        self._store = store
        self.barrier: Callable[[], None] = lambda: None
        """Waits for the device's work on this memory."""
        self.updates: dict[int, Update] = {}
        self.downloads: dict[int, Tensor] = {}
        """Both by number. A download is a vector of this rank's stripes."""

    def read(self, index: int, span: slice) -> bytes:
        return bytes(bytes_of(self._store.read(self._store.fragments[index], span)))

    def apply(self, index: int, span: slice, answer: Answer | None, offset: bytes) -> None:
        self.barrier()
        self._store.apply(self._store.fragments[index], span, answer, offset)

    def outgoing(self, index: int, span: slice, number: int) -> bytes:
        self.barrier()
        return bytes(self._store.outgoing(self.updates[number], span))

    def put(self, index: int, span: slice, number: int, values: bytes) -> None:
        if (stripes := self.downloads.get(number)) is not None:  # or it has been given up
            stripes[self._store.fragments[index].kept][span] = tensor_of(values, stripes.dtype)


class IslandStore:
    """The leader's side."""

    def __init__(self, own: LocalStore, relay: Relay) -> None:
        self.fragments = own.fragments
        self.codec = own.codec
        self.dtype = own.dtype
        self._relay = relay

    def read(self, fragment: Fragment, span: slice) -> Tensor:
        return tensor_of(b"".join(self._call("read", fragment, span, lambda _: ())), self.dtype)

    def apply(self, fragment: Fragment, span: slice, answer: Answer | None, offset: Buffer = b"") -> None:
        def cut(part: slice) -> tuple[Answer | None, bytes]:
            codec = Codec(answer.wire) if answer and answer.wire else None
            own = answer and answer._replace(payload=self._bytes(answer.payload, codec, part))
            return own, self._bytes(offset, self.codec, part)

        self._call("apply", fragment, span, cut)

    def outgoing(self, update: Update, span: slice) -> Buffer:
        return b"".join(self._call("outgoing", update.fragment, span, lambda _: (update.number,)))

    def put(self, number: int, start: int, values: Tensor) -> None:
        """Into the download with that number. `start` is in the flat order."""
        for fragment in self.fragments:
            if (first := max(start, fragment.start)) < (stop := min(start + len(values), fragment.stop)):
                self._put(number, fragment, first - fragment.start, values[first - start : stop - start])

    def _put(self, number: int, fragment: Fragment, at: int, values: Tensor) -> None:
        self._call("put", fragment, slice(at, at + len(values)), lambda part: (number, bytes(bytes_of(values[part]))))

    def _call(
        self, method: str, fragment: Fragment, span: slice, more: Callable[[slice], tuple[Any, ...]]
    ) -> list[Any]:
        """`more` gives a rank's further arguments, from its part of the span."""
        arguments = {rank: (fragment.index, own, *more(part)) for rank, own, part in _overlaps(fragment, span)}
        return self._relay.call(method, arguments)

    def _bytes(self, data: Buffer, codec: Codec | None, part: slice) -> bytes:
        start, stop = (codec.bytes_for(end) if codec else end * self.dtype.itemsize for end in (part.start, part.stop))
        return bytes(data[start:stop])


class IslandDownload:
    """Takes a download of the whole model, as a tensor would."""

    def __init__(self, store: IslandStore, number: int) -> None:
        self._store = store
        self._number = number
        self.dtype = store.dtype

    def __len__(self) -> int:
        return self._store.fragments[-1].stop

    def __setitem__(self, span: slice, values: Tensor) -> None:
        self._store.put(self._number, span.start, values)


def _overlaps(fragment: Fragment, span: slice) -> Iterator[tuple[int, slice, slice]]:
    """Each rank whose stripe the span touches, with the overlap counted from the stripe's start and from the span's."""
    start = fragment.start + span.start
    stop = fragment.start + span.stop
    for rank in range(fragment.ranks):
        stripe = fragment.stripe(rank)
        if (first := max(start, stripe.start)) < (last := min(stop, stripe.stop)):
            yield rank, slice(first - stripe.start, last - stripe.start), slice(first - start, last - start)
