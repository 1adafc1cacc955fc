"""A worker's line to a standalone center."""

import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import zmq
from zmq.utils.monitor import recv_monitor_message

from easgd.protocol.links import LinkDownError
from easgd.protocol.messages import MAX_SEALED_BYTES, Frames
from easgd.protocol.security import TOKEN_HELP, Address, Keys
from easgd.util.errors import ExchangeError

REPLY_SECONDS = 5.0
MAX_REPLY_SECONDS = 80.0
_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
_GREETING = b"\xff" + bytes(8) + b"\x7f\x03"  # the start of a ZMTP 3 greeting (ZeroMQ RFC 23)


class ZmqLink:
    """Each socket lives for one TCP connection. So replies come in order, and none outlives a retry."""

    def __init__(self, address: Address, keys: Keys | None) -> None:
        self.name = f"the center at {address}"
        self._address, self._keys = address, keys
        self._sockets: tuple[zmq.Socket[bytes], zmq.Socket[bytes]] | None = None
        self._reply_seconds = REPLY_SECONDS
        self._has_worked = False
        self._failed_handshakes = 0

    def call(self, requests: Sequence[Frames], give_up: Callable[[], bool]) -> Iterator[Frames]:
        dealer, monitor = self._sockets or self._dial()
        try:
            for request in requests:
                dealer.send_multipart(request, zmq.NOBLOCK)
        except zmq.Again:
            self._fail(monitor)
        poller = zmq.Poller()
        poller.register(dealer, zmq.POLLIN)
        poller.register(monitor, zmq.POLLIN)
        for _ in requests:
            began = time.monotonic()
            while dealer not in (ready := dict(poller.poll(100))):
                if monitor in ready:
                    self._fail(monitor)
                if time.monotonic() - began > self._reply_seconds or give_up():
                    # The link may only be slow, so the next try is more patient.
                    self._reply_seconds = min(2 * self._reply_seconds, MAX_REPLY_SECONDS)
                    self.close()
                    raise LinkDownError("no reply")
            self._has_worked = True
            self._reply_seconds = max(REPLY_SECONDS, 0.9 * self._reply_seconds, 2 * (time.monotonic() - began))
            yield [frame.buffer for frame in dealer.recv_multipart(copy=False)]

    def close(self) -> None:
        if self._sockets:
            (dealer, monitor), self._sockets = self._sockets, None
            dealer.disable_monitor()
            monitor.close(linger=0)
            dealer.close(linger=0)

    def _dial(self) -> tuple[zmq.Socket[bytes], zmq.Socket[bytes]]:
        try:
            address = self._address.resolve()  # each time, since a restarted center may have moved
        except OSError as error:
            raise LinkDownError(f"its name does not resolve: {error}") from None
        dealer: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        dealer.reconnect_ivl, dealer.maxmsgsize, dealer.ipv6 = -1, MAX_SEALED_BYTES, address.is_ipv6
        if self._keys:
            self._keys.secure_worker(dealer)
        events = zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED | _HANDSHAKE_FAILED
        self._sockets = dealer, dealer.get_monitor_socket(events, f"inproc://easgd-{id(self)}-{time.monotonic_ns()}")
        dealer.connect(f"tcp://{address}")
        return self._sockets

    def _fail(self, monitor: zmq.Socket[bytes]) -> NoReturn:
        event = recv_monitor_message(monitor)["event"] if monitor.poll(100) else zmq.EVENT_DISCONNECTED
        self.close()
        if event == zmq.EVENT_CLOSED:
            raise LinkDownError("nothing accepts connections there")
        self._failed_handshakes += 1
        if not self._has_worked and self._failed_handshakes >= 3 and (cause := self._why_handshakes_fail()):
            raise ExchangeError(f"{self.name} {cause}")
        raise LinkDownError(
            "the handshake failed; is the token the same?" if event & _HANDSHAKE_FAILED else "it hung up"
        )

    def _why_handshakes_fail(self) -> str | None:
        """A center that rejects a key just hangs up, as does a proxy with nothing behind it. Its greeting tells."""
        try:
            with socket.create_connection((self._address.host, self._address.port), REPLY_SECONDS) as probe:
                probe.sendall(_GREETING)
                greeting = probe.makefile("rb").read(32)
        except OSError:
            return None
        mechanism = greeting[12:].rstrip(b"\0") if greeting.startswith(b"\xff") else b""
        if mechanism == b"CURVE":
            return (
                "rejected the token: use the same one on both sides" if self._keys else f"needs a token: {TOKEN_HELP}"
            )
        if mechanism == b"NULL" and self._keys:
            return "has no token, so it cannot prove who it is: give it the token, or unset the token here"
        return None
