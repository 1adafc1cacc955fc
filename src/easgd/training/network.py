"""Which network interface a job uses, and whether its nodes can reach each other.

Gloo would take the address of the host's name. Where that is loopback, or a peer is walled off, it hangs for minutes.
"""

import json
import logging
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch.distributed as dist

from easgd.util.clock import SYSTEM_CLOCK, Timer
from easgd.util.errors import ExchangeError, UsageError
from easgd.util.routes import address_towards, facing_the_others

logger = logging.getLogger("easgd")

DIAL_SECONDS = 10.0


def reach_store(host: str, port: int, timeout: float) -> None:
    """`torchrun` opens its store before it starts any worker, so then there is little to wait for."""
    is_open = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    timer = Timer()
    has_warned = False
    while failure := _dial(host, port, min(timeout, DIAL_SECONDS)):
        problem = (
            f"cannot reach rank 0's node at {host}:{port} ({failure}). If that name is unknown here, or means "
            "loopback, give each node's torchrun --local-addr with an address that the others can reach, as "
            "launch/node.sh does. Otherwise check that the node is up, and that no firewall is between them."
        )
        waited = timer.seconds
        if waited > timeout or (is_open and waited > DIAL_SECONDS):
            raise ExchangeError(problem)
        if waited > DIAL_SECONDS and not has_warned:
            logger.warning("Trying again for up to %g s: %s", timeout, problem)
            has_warned = True
        SYSTEM_CLOCK.sleep(0.2)


def choose_interface(store: dist.Store, host: str, rank: int, workers: int) -> None:
    """A collective. Sets GLOO_SOCKET_IFNAME, unless the user has, and likewise NCCL_SOCKET_IFNAME to the same."""
    own = address_towards(host)
    own = facing_the_others(own, _gather(store, "route", own, rank, workers))
    if given := os.environ.get("GLOO_SOCKET_IFNAME"):
        own = _address_of(given.split(",")[0])
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={given}")
    elif interface := _interface_with(own):
        logger.debug("Using the interface %s (%s)", interface, own)
        os.environ["GLOO_SOCKET_IFNAME"] = interface
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    family = socket.AF_INET6 if ":" in own else socket.AF_INET
    with socket.create_server((own, 0), family=family, backlog=4096) as listener:
        doors = _gather(store, "door", f"{own} {listener.getsockname()[1]}", rank, workers)
        others = dict(door.split() for door in doors if door.split()[0] != own)
        with ThreadPoolExecutor(32) as pool:
            failures = list(pool.map(lambda address: _dial(address, int(others[address]), DIAL_SECONDS), others))
        found = [
            f"{own} cannot reach {to}:{others[to]} ({why})" for to, why in zip(others, failures, strict=True) if why
        ]
        reports = _gather(store, "verdict", "; ".join(found[:3]), rank, workers)
    if report := next(filter(None, reports), None):
        if rank == 0:
            SYSTEM_CLOCK.sleep(2)  # it may hold the store, from which the others have yet to read this
        raise ExchangeError(
            f"the node {report}. Workers connect to each other on arbitrary TCP ports: open the firewall between the "
            "nodes, set GLOO_SOCKET_IFNAME to an interface that they share, or use a standalone center, which needs "
            "only one port."
        )


def _gather(store: dist.Store, topic: str, value: str, rank: int, workers: int) -> list[str]:
    store.set(f"{topic}/{rank}", json.dumps(value))
    return [json.loads(entry) for entry in store.multi_get([f"{topic}/{other}" for other in range(workers)])]


def _dial(host: str, port: int, seconds: float) -> str | None:
    """Why a connection failed, if it did."""
    try:
        socket.create_connection((host, port), seconds).close()
    except OSError as error:
        return error.strerror or str(error)
    return None


def _interface_with(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next(
        (name for name, entries in interfaces if any(e.address.split("%")[0] == address for e in entries)), None
    )


def _address_of(interface: str) -> str:
    entries = sorted(psutil.net_if_addrs().get(interface, ()), key=lambda entry: entry.family)
    if found := [entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]:
        return found[0]
    raise UsageError(f"GLOO_SOCKET_IFNAME={interface} has no address; this node has {', '.join(psutil.net_if_addrs())}")
