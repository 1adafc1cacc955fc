"""The memory that a worker's transfers read and write: its copy of the center, and the updates on their way."""

import threading
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from easgd.core.codec import Codec, OffsetVector
from easgd.core.fragments import Fragment
from easgd.exchange.base import ExchangeContext, Update
from easgd.exchange.island.stripes import Parts, Stripes
from easgd.protocol.messages import Buffer
from easgd.protocol.mirror import Answer
from easgd.util.memory import bytes_of, tensor_of


class Store(Protocol):
    """What the client's thread needs. Spans count from a fragment's start, and begin at a block."""

    fragments: list[Fragment]
    codec: Codec | None
    """Of the offsets, if there are any."""
    dtype: torch.dtype

    def read(self, fragment: Fragment, span: slice) -> Tensor:
        """A copy of the center's values."""

    def apply(self, fragment: Fragment, span: slice, answer: Answer | None, offset: Buffer = b"") -> None:
        """Change the base by `answer`, and replace the offset. No bytes stand for an offset of zero."""

    def outgoing(self, update: Update, span: slice) -> Buffer: ...


class LocalStore:
    """In this process's host memory. In an island it holds this rank's stripes, and spans count from their starts.

    With a codec the center stays as it came, a base plus an encoded offset, as decoding would take a second copy.
    """

    def __init__(
        self, values: Tensor, fragments: list[Fragment], codec: Codec | None = None, offsets: Tensor | None = None
    ) -> None:
        """`offsets` has zeroed room for all fragments' encodings, if there is a codec."""
        self.values = values
        self.fragments = fragments
        self.codec = codec
        self.dtype = values.dtype
        sizes = [codec.bytes_for(len(fragment.own)) for fragment in fragments] if codec else []
        self._offsets = () if offsets is None else offsets.split(sizes)
        self._views = [
            OffsetVector(values[fragment.kept], self._offsets[fragment.index] if codec else None, codec)
            for fragment in fragments
        ]
        self._lock = threading.Lock()

    @classmethod
    def of(cls, context: ExchangeContext, center: Tensor) -> "LocalStore":
        codec = context.options.codec
        fragments = context.fragments
        # Under 8 bits are too few for an offset that grows over many rounds. Such a copy follows by steps.
        if codec is None or codec.bits < 8 or context.options.is_streaming:
            return cls(center, fragments)
        size = sum(codec.bytes_for(len(fragment.own)) for fragment in fragments)
        return cls(center, fragments, codec, context.staging.empty(size, torch.uint8, center.device).zero_())

    def view(self, fragment: Fragment) -> OffsetVector:
        """Good while no fetch of that fragment is under way."""
        return self._views[fragment.index]

    def read(self, fragment: Fragment, span: slice) -> Tensor:
        """Safe during a fetch: each value is old or new."""
        with self._lock:
            values = self.view(fragment).read(span)
            return values if self.codec else values.clone()

    def parts(self, stripes: Stripes) -> Parts:
        for fragment in self.fragments:
            yield from stripes.spread(fragment, partial(self.read, fragment))

    def apply(self, fragment: Fragment, span: slice, answer: Answer | None, offset: Buffer = b"") -> None:
        with self._lock:
            if answer:
                answer.apply_(self.view(fragment).base[span])
            if self.codec:
                part = self.codec.part(self._offsets[fragment.index], span)
                part.copy_(tensor_of(offset)) if len(offset) else part.zero_()

    def outgoing(self, update: Update, span: slice) -> Buffer:
        return bytes_of(update.codec.part(update.data, span) if update.codec else update.data[span])
