"""Connecting to a center server: by address for a user's own loop, and through the trainer's client."""

import logging
import re
import socket
import uuid
from collections.abc import Callable, Mapping
from contextlib import closing
from weakref import WeakKeyDictionary

import msgspec
from torch import Tensor

from easgd.core.constants import Fingerprint, architecture_of
from easgd.core.layout import Layout, some_values
from easgd.core.rule import Coupling
from easgd.core.staging import CPU
from easgd.exchange.base import ExchangeContext, ExchangeOptions
from easgd.exchange.client.exchange import ServerExchange
from easgd.exchange.client.streaming import StreamingServerExchange
from easgd.exchange.client.thread import ClientThread, OtherOrderError
from easgd.exchange.client.transfers import chunks, store_exact
from easgd.protocol import messages as m
from easgd.protocol.connection import Connection
from easgd.protocol.security import Address, Keys
from easgd.protocol.zmq_link import ZmqLink
from easgd.util.checks import require
from easgd.util.errors import UsageError
from easgd.util.memory import digest_all

logger = logging.getLogger("easgd")

# This process's workers, with their centers and a digest of the weights that they came with.
_joined: WeakKeyDictionary[ServerExchange, tuple[Address, str | None]] = WeakKeyDictionary()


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

    def look(self, layout: Layout, options: ExchangeOptions, constants: Mapping[str, Fingerprint]) -> None:
        pass

    def open(self, context: ExchangeContext, offer: Callable[[Tensor], Tensor]) -> tuple[ServerExchange, bool]:
        center = context.empty(context.layout.size, CPU)

        def join() -> tuple[ServerExchange, bool]:
            identity = identity_of(
                context.layout, context.options.coupling, context.constants, self._data, self._settings
            )
            kind = StreamingServerExchange if context.options.is_streaming else ServerExchange
            exchange = kind(context, self._client, offer(center))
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

    def dial(self, timeout: float) -> ClientThread:
        return dial(self._address, Keys.find(), self._worker_id or new_worker_id(), timeout)

    def share_weights(self, tensors: Mapping[str, Tensor]) -> None:
        """A worker takes the center's weights when it joins."""

    def look(self, layout: Layout, options: ExchangeOptions, constants: Mapping[str, Fingerprint]) -> Tensor | None:
        """It may change the layout's order to the job's."""
        with closing(Connection(ZmqLink(self._address, Keys.find()), "this worker", options.timeout)) as connection:
            reply, _ = connection.call(m.Look(0, 1, identity_of(layout, constants=constants)))
            if isinstance(reply, m.Reorder):
                layout.reorder(reply.names)
            elif not isinstance(reply, m.Chunk):
                if isinstance(reply, m.Busy) and reply.is_seeding:
                    logger.warning(
                        "%s is still being seeded. In its place, this is this worker's own.", connection.link.name
                    )
                return None
            center = layout.empty()
            for span in chunks(layout.size):
                reply, payload = connection.call(m.Look(span.start))
                if not isinstance(reply, m.Chunk):
                    return None
                store_exact(center[span], reply, payload)
        return center

    def open(self, context: ExchangeContext, offer: Callable[[Tensor], Tensor]) -> tuple[ServerExchange, bool]:
        first_weights = (
            None
            if context.state.center
            else digest_all(
                some_values(tensor)
                for _, tensor in sorted(context.layout.named.items())
                if tensor.requires_grad and tensor.numel()
            )
        )
        client = self.dial(context.options.timeout)
        try:
            exchange, restart = ThreadConnector(client).open(context, offer)
        except BaseException:
            client.close()
            raise
        here = [weights for other, (address, weights) in _joined.items() if address == self._address and other.is_open]
        if first_weights and any(weights not in (None, first_weights) for weights in here):
            logger.warning(
                "A second model in this process has joined %s, with other weights than the first. If it is another "
                "network of the same shape, it needs a center of its own: this one averages the two.",
                client.name,
            )
        _joined[exchange] = self._address, first_weights
        return exchange, restart
