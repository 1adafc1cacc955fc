"""Connecting to a center server: by address for a user's own loop, and through the trainer's client."""

import re
import socket
import uuid
from collections.abc import Callable, Mapping

import msgspec
from torch import Tensor

from easgd.core.layout import Layout
from easgd.core.staging import CPU
from easgd.exchange.base import ExchangeContext
from easgd.exchange.client.exchange import ServerExchange
from easgd.exchange.client.thread import ClientThread
from easgd.protocol import messages as m
from easgd.protocol.security import Address, Keys
from easgd.protocol.zmq_link import ZmqLink
from easgd.util.checks import require
from easgd.util.errors import UsageError


def new_worker_id() -> str:
    host = re.sub(r"[^A-Za-z0-9-]", "", socket.gethostname().partition(".")[0]).strip("-")[:40]
    return f"{host or 'host'}-{uuid.uuid4().hex[:6]}"


def check_worker_id(key: str, name: str | None) -> None:
    valid = name is None or bool(re.fullmatch(m.NAME_PATTERN, name))
    require(valid, key, repr(name), "up to 64 letters, digits, dots, dashes and underscores")


def identity_of(layout: Layout, data: str | None = None, settings: Mapping[str, str] | None = None) -> m.Identity:
    dtype = str(layout.dtype).removeprefix("torch.")
    try:
        fields = {"weights": layout.manifest, "dtype": dtype, "data": data, "settings": settings or {}}
        return msgspec.convert(fields, m.Identity)
    except msgspec.ValidationError as error:
        raise UsageError(f"a name or setting is too long for the center, or is not printable: {error}") from None


def dial(address: Address, keys: Keys | None, worker: str, timeout: float) -> ClientThread:
    return ClientThread(ZmqLink(address, keys), ZmqLink(address, keys), worker, timeout)


class ThreadConnector:
    def __init__(self, client: ClientThread, identity: m.Identity) -> None:
        self._client, self._identity = client, identity

    def share_weights(self, tensors: Mapping[str, Tensor]) -> None:
        """A worker takes the center's weights when it joins."""

    def open(self, context: ExchangeContext, offer: Callable[[Tensor], Tensor]) -> tuple[ServerExchange, bool]:
        exchange = ServerExchange(context, self._client, offer(context.empty(context.layout.size, CPU)))
        return exchange, exchange.join(self._identity)


class AddressConnector:
    """It holds no key and no socket, so that an optimizer can be copied or pickled."""

    def __init__(self, address: str, worker_id: str | None) -> None:
        self._address, self._worker_id = Address.parse(address), worker_id
        check_worker_id("worker_id", worker_id)

    def share_weights(self, tensors: Mapping[str, Tensor]) -> None:
        """A worker takes the center's weights when it joins."""

    def open(self, context: ExchangeContext, offer: Callable[[Tensor], Tensor]) -> tuple[ServerExchange, bool]:
        identity = identity_of(context.layout)
        client = dial(self._address, Keys.find(), self._worker_id or new_worker_id(), context.options.timeout)
        return ThreadConnector(client, identity).open(context, offer)
