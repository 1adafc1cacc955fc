"""A center's worker without threads: each request is answered at once."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from easgd.core.codec import Codec, OffsetVector
from easgd.core.fragments import Fragment
from easgd.exchange.base import Update
from easgd.exchange.client import transfers
from easgd.exchange.client.center_copy import CenterCopy
from easgd.exchange.client.session import Session
from easgd.exchange.client.store import LocalStore
from easgd.protocol import messages as m


class DirectClient:
    def __init__(
        self,
        answer: Callable[[m.Frames], m.Frames],
        name: str,
        identity: m.Identity,
        center: Tensor,
        codec: Codec | None,
    ) -> None:
        self._answer, self._session, self._codec = answer, Session(name, "the center"), codec
        self._whole = Fragment(0, 0, len(center))
        offsets = torch.zeros(codec.bytes_for(len(center)), dtype=torch.uint8) if codec else None
        self._store = LocalStore(center, [self._whole], codec, offsets)
        self._copy = CenterCopy(self._store)
        self._session.begin(reason=None)
        if m.decode_reply(answer(m.encode(self._session.hello(identity))))[0].start == "seed":
            self._call(self._copy.seed(self._session))

    def fetch(self) -> OffsetVector:
        self._call(self._copy.fetch(self._session, self._whole))
        return self._store.view(self._whole)

    def push(self, data: Tensor, rate: float) -> None:
        payload_of = partial(self._store.outgoing, Update(self._whole, data, torch.zeros(1), self._codec))
        self._call(transfers.push(self._session, 0, len(self._whole), payload_of, self._codec, rate, 0.0, 0))

    def _call(self, calls: Iterable[transfers.Call]) -> None:
        for call in calls:
            reply, payload = m.decode_reply(self._answer(m.encode(call.request, call.payload)))
            if not isinstance(reply, call.expects):
                raise FloatingPointError(f"the center refused an update: {reply}")
            call.on_reply(reply, payload)
