"""Connecting to a center server: by address for a user's own loop, and through the trainer's client."""

import logging
import re
import socket
import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from weakref import WeakKeyDictionary

import msgspec
from torch import Tensor

from easgd.core.constants import architecture_of
from easgd.core.fingerprint import Fingerprint
from easgd.core.layout import Layout, some_values
from easgd.core.staging import CPU
from easgd.exchange.base import ExchangeContext, ExchangeOptions
from easgd.exchange.client.driver import Driver, ThreadDriver
from easgd.exchange.client.exchange import ServerExchange
from easgd.exchange.client.island import IslandExchange
from easgd.exchange.client.store import LocalStore, Store
from easgd.exchange.client.streaming import StreamingServerExchange
from easgd.exchange.client.transfer_lane import OtherOrderError
from easgd.exchange.client.transfers import chunks, exact_values
from easgd.protocol import messages as m
from easgd.protocol.connection import Connection
from easgd.protocol.security import Address, Keys
from easgd.protocol.zmq_link import ZmqLink
from easgd.rules.elastic import Coupling
from easgd.util.checks import require
from easgd.util.errors import UsageError
from easgd.util.memory import digest_all
from easgd.util.ticker import Ticker

logger = logging.getLogger("easgd")

AnyExchange = ServerExchange | IslandExchange
# This process's workers, with their centers and a digest of the weights that they came with.
_joined: WeakKeyDictionary[AnyExchange, tuple[Address, str | None]] = WeakKeyDictionary()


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
    local: Mapping[str, str] | None = None,
) -> m.Identity:
    fields = {
        "weights": layout.manifest,
        "dtype": str(layout.dtype).removeprefix("torch."),
        "data": data,
        "settings": settings or {},
        "rule": coupling.describe() if coupling else {},
        "architecture": architecture_of(layout.model),
        "constants": constants or {},
        "local": local or {},
    }
    try:
        identity = msgspec.convert(fields, m.Identity)
        m.encode(m.Look(0, 1, identity))
    except UnicodeError as error:
        raise UsageError(f"a center takes only valid Unicode, which {getattr(error, 'object', '')!r} is not") from None
    except (msgspec.ValidationError, m.ProtocolError) as error:
        raise UsageError(f"a center cannot take this model or its settings: {error}") from None
    return identity


def dial(address: Address, keys: Keys | None, worker: str, timeout: float) -> Driver:
    return ThreadDriver(ZmqLink(address, keys), ZmqLink(address, keys), worker, timeout)


class DriverConnector:
    """Through a client that exists already. In an island, only the leader has a `driver`."""

    def __init__(
        self,
        driver: Driver | None,
        data: str | None = None,
        settings: Mapping[str, str] | None = None,
        offers_template: bool = False,
    ) -> None:
        """`data` and `settings` are a job's, which all its workers must share."""
        self._driver = driver
        self._data = data
        self._settings = settings
        self._offers_template = offers_template

    def share_weights(self, tensors: Mapping[str, Tensor]) -> None:
        """A worker takes the center's weights when it joins."""

    def look(self, layout: Layout, options: ExchangeOptions, constants: Mapping[str, Fingerprint]) -> None:
        pass

    def open(self, context: ExchangeContext, offer: Callable[[Tensor], Tensor]) -> tuple[AnyExchange, bool]:
        center = context.empty(context.stripes.size, CPU)
        if self._driver:
            context.stopwatch = self._driver.stopwatch(context.layout.device, context.counters)

        def build(own: LocalStore, store: Store) -> ServerExchange:
            assert self._driver
            kind = StreamingServerExchange if context.options.is_streaming else ServerExchange
            return kind(context, self._driver, own, store)

        def join() -> tuple[AnyExchange, bool]:
            identity = identity_of(
                context.layout,
                context.options.coupling,
                context.constants,
                self._data,
                self._settings,
                context.local_settings,
            )
            own = LocalStore.of(context, offer(center))
            exchange = IslandExchange(context, own, partial(build, own)) if context.island.size > 1 else build(own, own)
            return exchange, exchange.join(identity, self._offers_template)

        try:
            return join()
        except OtherOrderError as error:
            context.reorder(error.names)
        return join()


class AddressConnector:
    """It holds no key and no socket, so that an optimizer can be copied or pickled."""

    def __init__(self, address: str, worker_id: str | None) -> None:
        self._address = Address.parse(address)
        self._worker_id = worker_id
        check_worker_id("worker_id", worker_id)

    def dial(self, timeout: float) -> Driver:
        return dial(self._address, Keys.find(), self._worker_id or new_worker_id(), timeout)

    def share_weights(self, tensors: Mapping[str, Tensor]) -> None:
        """A worker takes the center's weights when it joins."""

    def look(self, layout: Layout, options: ExchangeOptions, constants: Mapping[str, Fingerprint]) -> Tensor | None:
        """It may change the layout's order to the job's."""
        island = options.island
        identity = identity_of(layout, constants=constants)
        doing = "looking at the center"
        with ExitStack() as cleanup:
            connection = island.lead(doing, lambda: cleanup.enter_context(closing(self._connect(options.timeout))))

            def ask(request: m.Look) -> tuple[m.Reply, bytes]:
                assert connection
                reply, payload = connection.call(request)
                return reply, bytes(payload)

            reply, _ = island.decide(doing, partial(ask, m.Look(0, 1, identity)))
            if isinstance(reply, m.Reorder):
                layout.reorder(reply.names)
            elif not isinstance(reply, m.Chunk):
                if isinstance(reply, m.Busy) and reply.is_seeding and connection:
                    name = connection.link.name
                    logger.warning("%s is still being seeded. In its place, this is this worker's own.", name)
                return None
            views = layout.views(center := layout.empty())
            ticker = Ticker()
            for span in chunks(layout.size):
                if connection:
                    ticker.show("Fetching the center", span.start / layout.size, connection.channel.bytes_moved)
                reply, payload = island.decide(doing, partial(ask, m.Look(span.start)))
                if not isinstance(reply, m.Chunk):
                    return None
                layout.write_(exact_values(payload, span, layout.dtype), span.start, views)
        return center

    def _connect(self, timeout: float) -> Connection:
        return Connection.over(ZmqLink(self._address, Keys.find()), "this worker", timeout)

    def open(self, context: ExchangeContext, offer: Callable[[Tensor], Tensor]) -> tuple[AnyExchange, bool]:
        weights = (tensor for _, tensor in sorted(context.layout.named.items()) if tensor.requires_grad)
        first_weights = None if context.state.center else digest_all(map(some_values, weights))
        driver = context.island.lead("joining the center", lambda: self.dial(context.options.timeout))
        try:
            exchange, restart = DriverConnector(driver).open(context, offer)
        except BaseException:
            if driver:
                driver.close()
            raise
        here = [weights for other, (address, weights) in _joined.items() if address == self._address and other.is_open]
        if driver and first_weights and any(weights not in (None, first_weights) for weights in here):
            logger.warning(
                "A second model in this process has joined %s, with other weights than the first. If it is another "
                "network of the same shape, it needs a center of its own: this one averages the two.",
                driver.client.center,
            )
        _joined[exchange] = self._address, first_weights
        return exchange, restart
