"""The standalone center's front end: one ZeroMQ port, which workers only dial."""

from collections.abc import Callable

import zmq
from zmq.auth.thread import ThreadAuthenticator

from easgd.protocol.messages import MAX_SEALED_BYTES, MAX_WINDOW
from easgd.protocol.security import TOKEN_HELP, Address, Keys
from easgd.server.service import Service
from easgd.util.errors import UsageError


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
        self._context = zmq.Context()
        self._authenticator = ThreadAuthenticator(self._context)
        self._router = router = self._context.socket(zmq.ROUTER)
        router.maxmsgsize = MAX_SEALED_BYTES
        # A ROUTER drops replies to a peer that does not read them, so such a peer delays nobody.
        router.sndhwm, router.rcvhwm = 4 * MAX_WINDOW, MAX_WINDOW
        router.tcp_keepalive, router.tcp_keepalive_idle, router.backlog = 1, 60, 1024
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
            if self._router.poll(100):
                self._answer_waiting(service)

    def close(self) -> None:
        self._authenticator.stop()
        self._context.destroy(linger=200)

    def _answer_waiting(self, service: Service) -> None:
        for _ in range(64):  # then look at the stop flag again
            try:
                sender, *frames = self._router.recv_multipart(zmq.NOBLOCK, copy=False)
            except zmq.Again:
                return
            reply = service.answer([frame.buffer for frame in frames], copy=False)
            self._router.send_multipart([sender.bytes, *reply])  # which copies it
