"""The address at which the other nodes of a job can reach this one."""

import ipaddress
import socket
from collections.abc import Iterable

from easgd.util.errors import ExchangeError


def address_towards(host: str) -> str:
    """Connecting a datagram socket asks the routing table, and sends nothing."""
    for family, kind, _, _, target in sorted(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM), key=lambda e: e[0]):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                return str(probe.getsockname()[0])
        except OSError:
            continue
    raise ExchangeError(f"this node has no route to {host}; all nodes must share a network")


def facing_the_others(own: str, addresses: Iterable[str]) -> str:
    """Given every node's address towards the rendezvous host. On that host itself, `own` may be loopback."""
    remote = [address for address in addresses if not ipaddress.ip_address(address).is_loopback]
    return address_towards(remote[0]) if remote and ipaddress.ip_address(own).is_loopback else own
