"""Addresses, the shared token, and the CURVE keys that both sides derive from it."""

import hashlib
import hmac
import ipaddress
import os
import socket
from dataclasses import dataclass, field
from pathlib import Path

import zmq
from zmq.utils import z85

from easgd.util.errors import UsageError

TOKEN_HELP = "set EASGD_TOKEN, or EASGD_TOKEN_FILE to a file that holds it"


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = str(text).rpartition(":")
        host = host.removeprefix("[").removesuffix("]")
        valid_host = host and host.isascii() and all(letter.isalnum() or letter in ".-_:" for letter in host)
        if not (valid_host and port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 2**16):
            raise UsageError(f"the center's address {text!r} must be HOST:PORT, such as 127.0.0.1:29600")
        return cls(host, int(port))

    def resolve(self) -> "Address":
        """The numeric address, IPv4 if there is one. Raises OSError."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except UnicodeError as error:
            raise OSError(f"{self.host} is not a host name") from error
        return Address(str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0]), self.port)

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.host).is_loopback

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if self.is_ipv6 else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Keys:
    """Holding the token is holding both key pairs, so each side can prove it to the other."""

    center_secret: bytes = field(repr=False)
    worker_secret: bytes = field(repr=False)

    @classmethod
    def find(cls, token_file: str | Path | None = None) -> "Keys | None":
        """From `token_file`, or else from the environment. None if there is no token."""
        token = os.fsencode(os.environ.get("EASGD_TOKEN", "")).strip()
        if path := token_file or (None if token else os.environ.get("EASGD_TOKEN_FILE")):
            try:
                token = Path(path).expanduser().read_bytes().removeprefix(b"\xef\xbb\xbf").strip()
            except OSError as error:
                # Not the path: it may be the token itself, put in the wrong place.
                raise UsageError(
                    f"cannot read the token file (--token-file or EASGD_TOKEN_FILE): {error.strerror}"
                ) from None
            if not token:
                raise UsageError(f"the token file {path} is empty")
        if not token:
            return None
        # A recorded handshake lets its holder test guesses offline, so each guess is made costly.
        secret = hashlib.scrypt(token, salt=b"easgd/curve/1", n=2**14, r=8, p=1, dklen=64)
        return cls(z85.encode(secret[:32]), z85.encode(secret[32:]))

    def secure_center(self, router: zmq.Socket[bytes]) -> None:
        router.curve_secretkey = self.center_secret
        router.curve_server = True

    def secure_worker(self, dealer: zmq.Socket[bytes]) -> None:
        dealer.curve_secretkey = self.worker_secret
        dealer.curve_publickey = zmq.curve_public(self.worker_secret)
        dealer.curve_serverkey = zmq.curve_public(self.center_secret)

    def callback(self, domain: str, key: bytes) -> bool:
        """For `zmq.auth`. CURVE proves that a client holds its secret key; this checks that it is the token's."""
        return hmac.compare_digest(key, zmq.curve_public(self.worker_secret))
