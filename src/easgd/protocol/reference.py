"""Sending the center in a small encoding, without rounding its weights.

Eight bits of a weight are coarser than much of training's progress. So what is encoded is the center's offset from a
reference that both sides hold, and the reference itself follows now and then by an encoded step. Workers with the same
encoding and fragments share their references, so the center's memory does not grow with their number.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from easgd.core.codec import Codec
from easgd.protocol.messages import Buffer, ProtocolError
from easgd.protocol.mirror import Answer
from easgd.util.memory import bytes_of

# Each step of the reference costs every worker one more transfer; in between, the offset grows and coarsens.
ROUNDS_BETWEEN_STEPS = 16


@dataclass
class Reference:
    """One chunk's, at the center. Generation 0 is a worker's that holds nothing yet."""

    values: Tensor
    generation: int = 0
    last_step: Tensor | None = None
    uses: int = 0

    def describe(self, center: Tensor, codec: Codec, known: int, workers: int) -> Buffer:
        """What a worker at generation `known` lacks of the reference, then the offset."""
        self.uses += 1
        if self.uses > ROUNDS_BETWEEN_STEPS * workers:
            self.last_step = codec.encode_(center - self.values)
            codec.add_(self.values, self.last_step)
            self.generation = self.generation + 1
            self.uses = 0
        offset = codec.encode_(center - self.values)
        if known == self.generation:
            return bytes_of(offset)
        step = self.last_step if known == self.generation - 1 else None
        return bytes_of(torch.cat([self.values.view(torch.uint8) if step is None else step, offset]))


def read_description(
    codec: Codec, size: int, itemsize: int, known: int, newest: int, payload: Buffer
) -> tuple[Answer | None, Buffer]:
    """The worker's side: what brings its reference of `size` values up to date, and the encoded offset."""
    encoded = codec.bytes_for(size)
    is_one_behind = known > 0 and newest == known + 1
    lacking = 0 if newest == known else encoded if is_one_behind else size * itemsize
    if len(payload) != lacking + encoded:
        raise ProtocolError(f"a chunk has {len(payload)} bytes instead of {lacking + encoded}")
    data = memoryview(payload)
    answer = Answer(data[:lacking], codec.wire, is_step=True) if is_one_behind else Answer(data[:lacking])
    return answer if lacking else None, data[lacking:]
