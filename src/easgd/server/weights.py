"""A center's values: seeding them, and applying each chunk of an update exactly once.

An update is added chunk by chunk as it arrives, and a fetch reads the live values. So a worker that stops half-way
holds neither memory nor a lock, and each coordinate still follows the paper's Algorithm 1.
"""

import math
from collections.abc import Iterable
from weakref import WeakSet

import torch
from torch import Tensor

from easgd.core.codec import Codec
from easgd.core.wire import Wire
from easgd.protocol import messages as m
from easgd.rules.arrivals import Arrivals
from easgd.rules.elastic import move_center_
from easgd.server.downloads import Downloads
from easgd.server.frozen import FrozenCenter
from easgd.server.members import Member
from easgd.util.memory import tensor_of


class NotFiniteError(Exception):
    pass


class Weights:
    def __init__(self, values: Tensor, seeded: int = 0) -> None:
        self.values = values
        self.seeded = seeded
        """How many of the values have arrived."""
        self.arrivals = Arrivals(len(values))
        self.downloads = Downloads(len(values))
        self._frozen: WeakSet[FrozenCenter] = WeakSet()

    def __len__(self) -> int:
        return len(self.values)

    def span(self, request: m.Seed | m.Fetch | m.Follow | m.Push | m.Look) -> slice:
        if request.offset >= len(self):
            raise m.ProtocolError(f"the model has no value at offset {request.offset}")
        return slice(request.offset, min(len(self), request.offset + request.size))

    def freeze(self, members: Iterable[Member] = ()) -> FrozenCenter:
        """It stays as it is for as long as the caller holds it, except that `members` may finish their updates."""
        frozen = FrozenCenter(self.values, members)
        self._frozen.add(frozen)
        return frozen

    def seed(self, seed: m.Seed, payload: m.Buffer) -> None:
        if seed.offset < self.seeded:  # a retry
            return
        if seed.offset > self.seeded:
            raise m.ProtocolError("a chunk was skipped")
        target = self.values[self.span(seed)]
        target.copy_(_decode(payload, target))
        self.seeded += len(target)

    def push(self, member: Member, everyone: list[Member], push: m.Push, payload: m.Buffer, now: float) -> bool:
        """Returns False for a retry of what is already in the center."""
        inflow = member.inflow
        if push.sequence < inflow.next_sequence:
            return False
        if push.sequence > inflow.next_sequence:
            raise m.ProtocolError("a chunk was skipped")
        span = self.span(push)
        move = _decode(payload, self.values[span], push.wire)
        rate = push.rate
        if push.work:
            move = self.arrivals.move(member, everyone, push.work, span.start, move, self.values[span], now)
            rate = push.work.beta
        for frozen in self._frozen:
            kept = frozen.read(span)
            if member in frozen.finishing:
                move_center_(kept, move, rate)
                if not push.continues:
                    frozen.finishing.remove(member)
        move_center_(self.values[span], move, rate)
        inflow.next_sequence += 1
        inflow.is_mid_update = push.continues
        inflow.arrived_at = now
        return True


def _decode(payload: m.Buffer, like: Tensor, wire: Wire | None = None) -> Tensor:
    """Refusing values whose squares overflow also keeps the center far from overflow."""
    if len(payload) != (size := Codec(wire).bytes_for(len(like)) if wire else like.nbytes):
        raise m.ProtocolError(f"a chunk has {len(payload)} bytes instead of {size}")
    values = Codec(wire).decode(tensor_of(payload), torch.empty(len(like))) if wire else tensor_of(payload, like.dtype)
    if not math.isfinite(values.dot(values)):
        raise NotFiniteError
    return values
