"""Sending the center in two or four bits, without losing anything.

The center keeps a mirror of each worker's copy. It sends the encoded difference, and both sides add what that decodes
to. What rounding dropped is still in the difference, and goes with the next step. A mirror is one worker's own, so each
hears the newest center as often as its link allows. That costs the center one copy of the weights for each worker.

| The request's generation | The center sends                                               |
|--------------------------|----------------------------------------------------------------|
| The mirror's             | A step                                                         |
| An earlier one           | The mirror, which stays as it is: this is a retry              |
| 0, with no mirror        | Nothing if the digests agree, or else the whole chunk, encoded |
| Any other                | The whole chunk, exactly                                       |
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from easgd.core.codec import Codec
from easgd.core.wire import Wire
from easgd.protocol.messages import Buffer, Follow, ProtocolError
from easgd.util.memory import bytes_of, digest, tensor_of


class Answer(NamedTuple):
    payload: Buffer
    wire: Wire | None = None
    is_step: bool = False

    def apply_(self, values: Tensor) -> None:
        if self.is_step and not len(self.payload):
            return
        size = Codec(self.wire).bytes_for(len(values)) if self.wire else values.nbytes
        if len(self.payload) != size:
            raise ProtocolError(f"a chunk has {len(self.payload)} bytes instead of {size}")
        if self.wire is None:
            values.copy_(tensor_of(self.payload, values.dtype))
        else:
            Codec(self.wire).add_(values if self.is_step else values.zero_(), tensor_of(self.payload))


@dataclass
class Mirror:
    """One chunk's."""

    values: Tensor = field(default_factory=lambda: torch.empty(0))
    generation: int = 0

    def answer(self, request: Follow, center: Tensor) -> Answer:
        wire = request.wire if request.generation == self.generation else None
        if request.peek_at:
            return self._step(center, wire) if wire and self.generation else Answer(bytes_of(center))
        if request.generation < self.generation:
            return Answer(bytes_of(self.values))
        if request.digest and request.digest == digest(center):
            answer = Answer(b"", is_step=True)
            self.values = center.clone()
        elif wire is None:
            answer = Answer(bytes_of(center))
            self.values = center.clone()
        elif self.generation:
            (answer := self._step(center, wire)).apply_(self.values)
        else:
            answer = Answer(bytes_of(Codec(wire).encode_(center.clone())), wire)
            self.values = torch.empty_like(center)
            answer.apply_(self.values)
        self.generation = request.generation + 1
        return answer

    def _step(self, center: Tensor, wire: Wire) -> Answer:
        return Answer(bytes_of(Codec(wire).encode_(center - self.values)), wire, is_step=True)
