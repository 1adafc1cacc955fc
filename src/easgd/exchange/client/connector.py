"""Connecting to a center server: by address for a user's own loop, and through the trainer's client."""

import re
import socket
import uuid
from collections.abc import Callable, Mapping
from contextlib import closing

import msgspec
from torch import Tensor

from easgd.core.constants import Fingerprint, architecture_of
from easgd.core.layout import Layout
from easgd.core.rule import Coupling
from easgd.core.staging import CPU
from easgd.exchange.base import ExchangeContext, ExchangeOptions
from easgd.exchange.client.exchange import ServerExchange
from easgd.exchange.client.thread import ClientThread, OtherOrderError
from easgd.exchange.client.transfers import chunks, store_exact
from easgd.protocol import messages as m
from easgd.protocol.connection import Connection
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


def identity_of(
    layout: Layout,
    coupling: Coupling | None = None,
    constants: Mapping[str, Fingerprint] | None = None,
    data: str | None = None,
    settings: Mapping[str, str] | None = None,
) -> m.Identity:
    fields = {
        "weights": layout.manifest,
        "dtype": str(layout.dtype).removeprefix("torch."),
        "data": data,
        "settings": settings or {},
        "rule": coupling.describe() if coupling else {},
        "architecture": architecture_of(layout.model),
        "constants": constants or {},
    }
    try:
        return msgspec.convert(fields, m.Identity)
    except msgspec.ValidationError as error:
        raise UsageError(f"a name or setting is too long for the center, or is not printable: {error}") from None


def dial(address: Address, keys: Keys | None, worker: str, timeout: float) -> ClientThread:
    return ClientThread(ZmqLink(address, keys), ZmqLink(address, keys), worker, timeout)


class ThreadConnector:
    """`data` and `settings` are a trainer's, which all its workers must share."""

    def __init__(
        self, client: ClientThread, data: str | None = None, settings: Mapping[str, str] | None = None
    ) -> None:
        self._client, self._data, self._settings = client, data, settings

    def share_weights(self, tensors: Mapping[str, Tensor]) -> None:
        """A worker takes the center's weights when it joins."""

    def look(self, layout: Layout, options: ExchangeOptions) -> None:
        pass

    def open(self, context: ExchangeContext, offer: Callable[[Tensor], Tensor]) -> tuple[ServerExchange, bool]:
        center = context.empty(context.layout.size, CPU)

        def join() -> tuple[ServerExchange, bool]:
            identity = identity_of(
                context.layout, context.options.coupling, context.constants, self._data, self._settings
            )
            exchange = ServerExchange(context, self._client, offer(center))
            return exchange, exchange.join(identity)

        try:
            return join()
        except OtherOrderError as error:
            context.reorder(error.names)
        return join()


class AddressConnector:
    """It holds no key and no socket, so that an optimizer can be copied or pickled."""

    def __init__(self, address: str, worker_id: str | None) -> None:
        self._address, self._worker_id = Address.parse(address), worker_id
        check_worker_id("worker_id", worker_id)

    def share_weights(self, tensors: Mapping[str, Tensor]) -> None:
        """A worker takes the center's weights when it joins."""

    def look(self, layout: Layout, options: ExchangeOptions) -> Tensor | None:
        """It may change the layout's order to the job's."""
        with closing(Connection(ZmqLink(self._address, Keys.find()), "this worker", options.timeout)) as connection:
            reply, _ = connection.call(m.Look(0, 1, identity_of(layout)))
            if isinstance(reply, m.Reorder):
                layout.reorder(reply.names)
            elif not isinstance(reply, m.Chunk):
                return None
            center = layout.empty()
            for span in chunks(layout.size):
                reply, payload = connection.call(m.Look(span.start))
                if not isinstance(reply, m.Chunk):
                    return None
                store_exact(center[span], reply, payload)
        return center

    def open(self, context: ExchangeContext, offer: Callable[[Tensor], Tensor]) -> tuple[ServerExchange, bool]:
        client = dial(self._address, Keys.find(), self._worker_id or new_worker_id(), context.options.timeout)
        try:
            return ThreadConnector(client).open(context, offer)
        except BaseException:
            client.close()
            raise
