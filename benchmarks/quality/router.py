"""Links with a speed and a latency, for kernels without netem. Gloo picks its own ports, so no proxy can help.

Each host is a network namespace whose only device is a tunnel to this router, which holds each packet for as long as
the sender's link, the distance and the receiver's link would.
"""

import ctypes
import fcntl
import heapq
import itertools
import math
import os
import select
import struct
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from benchmarks.lab import shell

QUEUE_BYTES = 64 * 1500
_CLONE_NEWNET, _TUNSETIFF, _IFF_TUN_NO_PI = 0x40000000, 0x400454CA, 0x1001


def _call(function: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function} failed")


class TunnelHost:
    """Building one leaves the calling process in its namespace."""

    def __init__(self, number: int, bytes_per_second: float | None) -> None:
        self.address, self.rate = f"10.78.0.{number + 1}", bytes_per_second or math.inf
        self.free_at = {"up": 0.0, "down": 0.0}
        _call("unshare", _CLONE_NEWNET)
        self._namespace, self.tunnel = os.open("/proc/self/ns/net", os.O_RDONLY), os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(self.tunnel, _TUNSETIFF, struct.pack("16sH22x", b"eth0", _IFF_TUN_NO_PI))
        for command in ("link set lo up", f"address add {self.address}/32 dev eth0", "link set eth0 up"):
            shell(f"ip {command}")
        # The links are scaled down with the model, and packets are not. TCP must not take their long queue for a loss.
        shell("ip route add 10.78.0.0/24 dev eth0 rto_min 3s")
        for setting in ("tcp_early_retrans", "tcp_slow_start_after_idle"):
            with suppress(OSError):
                Path("/proc/sys/net/ipv4", setting).write_text("0")

    def enter(self) -> None:
        _call("setns", self._namespace, 0)

    def carry(self, direction: str, size: int, now: float) -> float | None:
        """When a packet has passed this host's link, or None if its queue is full."""
        if max(0.0, self.free_at[direction] - now) > QUEUE_BYTES / self.rate:
            return None
        self.free_at[direction] = max(now, self.free_at[direction]) + size / self.rate
        return self.free_at[direction]


def route(hosts: Sequence[TunnelHost], round_trip: float, is_shaped: Callable[[], bool]) -> None:
    """Never returns. A packet is due first at its receiver's link, and then at the receiver."""
    senders, receivers = {h.tunnel: h for h in hosts}, {bytes(map(int, h.address.split("."))): h for h in hosts}
    due: list[tuple[float, int, bool, TunnelHost, bytes]] = []
    order = itertools.count()
    while True:
        for tunnel in select.select(list(senders), [], [], max(0.0, due[0][0] - time.monotonic()) if due else None)[0]:
            packet = os.read(tunnel, 2048)
            if (receiver := receivers.get(packet[16:20])) is None:
                continue
            if not is_shaped():
                os.write(receiver.tunnel, packet)
            elif sent := senders[tunnel].carry("up", len(packet), time.monotonic()):
                heapq.heappush(due, (sent + round_trip / 2, next(order), False, receiver, packet))
        while due and due[0][0] <= time.monotonic():
            at, _, has_arrived, receiver, packet = heapq.heappop(due)
            if has_arrived:
                os.write(receiver.tunnel, packet)
            elif arrives := receiver.carry("down", len(packet), at):
                heapq.heappush(due, (arrives, next(order), True, receiver, packet))
