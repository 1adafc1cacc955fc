"""A worker's line to a standalone center."""

import socket
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import zmq
from zmq.utils.monitor import recv_monitor_message

from easgd.protocol import segments
from easgd.protocol.links import LinkDownError
from easgd.protocol.messages import MAX_REQUESTS, MAX_SEALED_BYTES, Frames
from easgd.protocol.security import TOKEN_HELP, Address, Keys
from easgd.util.errors import ExchangeError

PROBE_SECONDS = 10.0
SEGMENT_SECONDS = 0.25
MIN_SEGMENT_BYTES = 2**12
_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
_GREETING = b"\xff" + bytes(8) + b"\x7f\x03"  # the start of a ZMTP 3 greeting (ZeroMQ RFC 23)


@dataclass
class _SegmentSize:
    """What one direction of the link moves in a fraction of a second. On a fast link, a whole payload."""

    size: int = MIN_SEGMENT_BYTES

    def note(self, payload_bytes: int, seconds: float) -> None:
        if payload_bytes > self.size or (payload_bytes and seconds > 4 * SEGMENT_SECONDS):
            moved = int(payload_bytes * SEGMENT_SECONDS / max(seconds, 1e-6))
            self.size = max(MIN_SEGMENT_BYTES, min(moved, MAX_SEALED_BYTES))


class ZmqLink:
    """Each socket lives for one TCP connection. So replies come in order, and none outlives a retry.

    A large payload goes in `segments`, so that its bytes are seen to move.
    """

    def __init__(self, address: Address, keys: Keys | None) -> None:
        self.name = f"the center at {address}"
        self.on_bytes: Callable[[int], None] = lambda count: None
        self._address = address
        self._keys = keys
        self._sockets: tuple[zmq.Socket[bytes], zmq.Socket[bytes]] | None = None
        self._has_worked = False
        self._failed_handshakes = 0
        self._awaited: deque[tuple[float, int]] = deque()
        """When each request without a reply was sent, and the size of its payload."""
        self.reset()

    def send(self, request: Frames) -> None:
        dealer, monitor = self._sockets or self._dial()
        *leading, last = segments.cut(request, self._up.size)
        try:
            for message in [*leading, [segments.envelope(self._down.size, request), *last]]:
                dealer.send_multipart(segments.join(message), zmq.NOBLOCK)
                self._unacknowledged.append(sum(map(len, message[1:])))
        except zmq.Again:
            self._fail(monitor)
        self._awaited.append((time.monotonic(), sum(map(len, request[1:]))))

    def receive(self, seconds: float) -> Frames | None:
        assert self._sockets is not None
        dealer, monitor = self._sockets
        until = time.monotonic() + seconds
        while ready := zmq.select([dealer, monitor], [], [], max(0.0, until - time.monotonic()))[0]:
            if dealer not in ready:
                self._fail(monitor)
            first, *rest = segments.split([frame.buffer for frame in dealer.recv_multipart(copy=False)])
            self._has_worked = True
            # The center acknowledges each message, in order, with one that has no payload or with the reply.
            is_answer = first != segments.SEGMENT or not rest
            acknowledged = self._unacknowledged.popleft() if is_answer and self._unacknowledged else 0
            self.on_bytes(sum(map(len, rest)) + acknowledged)
            if first != segments.SEGMENT:
                return self._note_reply(self._reply.complete([first, *rest]))
            for segment in rest:
                self._reply.add(segment)
        return None

    def reset(self) -> None:
        self._awaited.clear()
        self._unacknowledged: deque[int] = deque()
        self._reply = segments.Assembly()
        self._up = _SegmentSize()
        self._down = _SegmentSize()
        if self._sockets:
            (dealer, monitor) = self._sockets
            self._sockets = None
            dealer.disable_monitor()
            monitor.close(linger=0)
            dealer.close(linger=0)

    close = reset

    def _note_reply(self, reply: Frames) -> Frames:
        sent_at, sent = self._awaited.popleft()
        # From the sending, because a reply that arrived together with the one before would seem to have taken no time.
        seconds = time.monotonic() - sent_at
        self._up.note(sent, seconds)
        self._down.note(sum(map(len, reply[1:])), seconds)
        return reply

    def _dial(self) -> tuple[zmq.Socket[bytes], zmq.Socket[bytes]]:
        try:
            address = self._address.resolve()  # each time, since a restarted center may have moved
        except OSError as error:
            raise LinkDownError(f"its name does not resolve: {error}") from None
        dealer: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        dealer.reconnect_ivl = -1
        dealer.maxmsgsize = MAX_SEALED_BYTES
        dealer.ipv6 = address.is_ipv6
        dealer.sndhwm = dealer.rcvhwm = 2 * MAX_REQUESTS * segments.MAX_SEGMENTS
        if self._keys:
            self._keys.secure_worker(dealer)
        events = zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED | _HANDSHAKE_FAILED
        self._sockets = dealer, dealer.get_monitor_socket(events, f"inproc://easgd-{id(self)}-{time.monotonic_ns()}")
        dealer.connect(f"tcp://{address}")
        return self._sockets

    def _fail(self, monitor: zmq.Socket[bytes]) -> NoReturn:
        event = recv_monitor_message(monitor)["event"] if monitor.poll(100) else zmq.EVENT_DISCONNECTED
        self.reset()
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
            with socket.create_connection((self._address.host, self._address.port), PROBE_SECONDS) as probe:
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
