"""The standalone center's front end: one ZeroMQ port, which workers only dial."""

from collections import deque
from collections.abc import Callable
from itertools import takewhile

import zmq
from zmq.auth.thread import ThreadAuthenticator

from easgd.protocol import messages as m
from easgd.protocol import segments
from easgd.protocol.security import TOKEN_HELP, Address, Keys
from easgd.server.center import RETRY_SECONDS
from easgd.server.service import Service
from easgd.util.clock import Timer
from easgd.util.errors import UsageError

ABANDONED_SECONDS = 600.0


class ZmqFront:
    def __init__(self, listen: Address, keys: Keys | None) -> None:
        try:
            address = listen.resolve()
        except OSError as error:
            raise UsageError(f"cannot listen on {listen}: {error}") from None
        if keys is None and not address.is_loopback:
            raise UsageError(
                f"listening on {listen} would open the center to other machines, so it needs a token: {TOKEN_HELP}"
            )
        self._partial: dict[bytes, tuple[segments.Assembly, Timer]] = {}
        """For each connection in the middle of a request, oldest first: its segments, and the time since the last."""
        self._held: dict[bytes, deque[tuple[m.Frames, int]]] = {}
        """Each connection's requests without a reply, and the segment size for that."""
        self._context = zmq.Context()
        self._authenticator = ThreadAuthenticator(self._context)
        self._router = router = self._context.socket(zmq.ROUTER)
        router.maxmsgsize = m.MAX_SEALED_BYTES
        # A ROUTER drops replies to a peer that does not read them, so such a peer delays nobody.
        router.sndhwm = 2 * m.MAX_REQUESTS * segments.MAX_SEGMENTS
        router.rcvhwm = m.MAX_WINDOW
        router.tcp_keepalive = 1
        router.tcp_keepalive_idle = 60
        router.backlog = 1024
        router.ipv6 = address.is_ipv6
        if keys:
            self._authenticator.start()
            self._authenticator.configure_curve_callback(credentials_provider=keys)
            keys.secure_center(router)
        try:
            router.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
            self.close()
            raise UsageError(f"cannot listen on {listen}: {error.strerror}") from None
        self.address = Address.parse(router.get_string(zmq.LAST_ENDPOINT).removeprefix("tcp://"))

    def serve(self, service: Service, until: Callable[[], bool]) -> None:
        while not until():
            if self._router.poll(int(1000 * RETRY_SECONDS) if self._held else 100):
                self._answer_waiting(service)
            for address in list(self._held):
                self._answer(address, service)

    def close(self) -> None:
        self._authenticator.stop()
        self._context.destroy(linger=200)

    def _answer_waiting(self, service: Service) -> None:
        for _ in range(64):  # then look at the stop flag again
            try:
                sender, *frames = self._router.recv_multipart(zmq.NOBLOCK, copy=False)
            except zmq.Again:
                return
            address = sender.bytes
            try:
                self._receive(address, segments.split([frame.buffer for frame in frames]))
            except m.ProtocolError as error:
                self._held.pop(address, None)
                self._router.send_multipart([address, *m.encode(m.Refused(str(error)))])
            self._answer(address, service)

    def _receive(self, address: bytes, frames: m.Frames) -> None:
        request = self._partial.pop(address)[0] if address in self._partial else segments.Assembly()
        for stale in list(takewhile(lambda other: self._partial[other][1].seconds > ABANDONED_SECONDS, self._partial)):
            del self._partial[stale]
        if frames[0] == segments.SEGMENT and len(frames) == 2:
            request.add(frames[1])
            self._partial[address] = request, Timer()
            self._router.send_multipart([address, segments.SEGMENT])
            return
        if sizes := segments.read_envelope(frames[0]):
            frames = request.complete(frames[1:])
            if sum(map(len, frames[1:])) != sizes[1]:
                raise m.ProtocolError(f"a part of a request is missing; none of it arrived for {ABANDONED_SECONDS:g} s")
        if len(held := self._held.setdefault(address, deque())) >= m.MAX_REQUESTS:
            raise m.ProtocolError(f"a worker has at most {m.MAX_REQUESTS} requests under way")
        held.append((frames, sizes[0] if sizes else m.MAX_FRAME_BYTES))

    def _answer(self, address: bytes, service: Service) -> None:
        """In order, up to the first that the center holds back."""
        held = self._held.pop(address, None)
        while held and (reply := service.try_to_answer(held[0][0])):
            for message in segments.cut(reply, held.popleft()[1]):
                self._router.send_multipart([address, *segments.join(message)])  # which copies it
        if held:
            self._held[address] = held
