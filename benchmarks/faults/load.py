"""One center under many clients: its throughput beside a bare ZeroMQ echo, and its memory."""

import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
import zmq

from benchmarks.lab import Lab
from easgd.protocol import messages as m
from easgd.util.memory import bytes_of

CHUNKS = 48  # 25M float32 values
MODEL_BYTES = 4 * CHUNKS * m.CHUNK_VALUES
OFFSETS = range(0, CHUNKS * m.CHUNK_VALUES, m.CHUNK_VALUES)
IDENTITY = m.Identity([("weight", [CHUNKS * m.CHUNK_VALUES])], "float32")
PLAN = m.Plan(10**9, 10**9, 10**9, "loss", False, None, {}, "")
CENTER, ECHO = "127.0.0.1:29600", "127.0.0.1:29601"
ROUND_SECONDS, ROUNDS = 4.0, 5
PAYLOAD = bytes_of(torch.randn(m.CHUNK_VALUES))


class Client:
    """Speaks the protocol and nothing more, so that one core can play 64 workers."""

    def __init__(self, address: str, name: str | None) -> None:
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.linger, self.socket.rcvtimeo = 0, 60_000
        self.socket.connect(f"tcp://{address}")
        self.requests: Iterator[list[m.Buffer]] = itertools.repeat([b"echo", PAYLOAD])
        if name:
            self.sender = (name, "only", 1)
            welcome = self.ask(m.Hello(*self.sender, IDENTITY, PLAN))
            if isinstance(welcome, m.Welcome) and welcome.start == "seed":
                for offset in OFFSETS:
                    self.ask(m.Seed(self.sender, offset), PAYLOAD)
            self.requests = self._exchanges()

    def ask(self, request: m.Request, payload: m.Buffer = b"") -> m.Reply:
        self.socket.send_multipart(m.encode(request, payload))
        reply, _ = m.decode_reply(self.socket.recv_multipart())
        if isinstance(reply, m.Refused | m.Rejoin):
            raise RuntimeError(reply)
        return reply

    def send(self) -> int:
        frames = next(self.requests)
        self.socket.send_multipart(frames, copy=False)
        return sum(map(len, frames[1:]))

    def receive(self) -> int:
        header, *payloads = self.socket.recv_multipart(copy=False)
        if not any(kind in header.bytes for kind in (b"echo", b'"Ok"', b'"Chunk"')):
            raise RuntimeError(header.bytes)
        return sum(map(len, payloads))

    def _exchanges(self) -> Iterator[list[m.Buffer]]:
        # Real workers are at different phases. Alternating gives that even mix within a few seconds.
        for sequence, offset in enumerate(itertools.cycle(OFFSETS)):
            yield m.encode(m.Fetch(self.sender, "center", offset))
            yield m.encode(m.Push(self.sender, sequence, offset, 1e-3, 0, 1.0), PAYLOAD)


def drive(clients: list[Client], server: psutil.Process) -> tuple[float, int]:
    """Keeps one request in flight for each client. Returns payload bytes a second, and the server's peak memory."""
    poller, busy = zmq.Poller(), {client.socket: client for client in clients}
    began, moved, peak, sampled = time.monotonic(), 0, 0, 0.0
    for client in clients:
        poller.register(client.socket, zmq.POLLIN)
        moved += client.send()
    while busy:
        if not (ready := poller.poll(60_000)):
            raise TimeoutError("the server stopped answering")
        now = time.monotonic()
        for socket, _ in ready:
            moved += busy[socket].receive()
            if now < began + ROUND_SECONDS:
                moved += busy[socket].send()
            else:
                del busy[socket]
        if now > sampled + 0.1:
            peak, sampled = max(peak, server.memory_info().rss), now
    return moved / (time.monotonic() - began), peak


def echo() -> None:
    router: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
    router.bind(f"tcp://{ECHO}")
    while True:
        router.send_multipart(router.recv_multipart(copy=False), copy=False)


def run(folder: Path) -> dict[str, Any]:
    with Lab(folder) as lab:
        flags = ["--listen", CENTER, "--dir", folder / "center", "--absence", 3600, "--max-workers", 2000]
        center = psutil.Process(lab.python("center", "easgd.center", *flags).pid)
        mirror = psutil.Process(lab.python("echo", __spec__.name).pid)
        Client(CENTER, None).ask(m.StatusRequest())
        empty = center.memory_info().rss
        clients: list[Client] = []
        copies = {}
        for count in (1, 4, 16, 64):
            clients += [Client(CENTER, f"client-{number}") for number in range(len(clients), count)]
            copies[count] = (drive(clients, center)[1] - empty) / MODEL_BYTES
        echoers = [Client(ECHO, None) for _ in clients]
        drive(echoers, mirror)
        rounds = [(drive(clients, center), drive(echoers, mirror)) for _ in range(ROUNDS)]
        copies[64] = max(copies[64], *((peak - empty) / MODEL_BYTES for (_, peak), _ in rounds))
        ratios = [ours / bare for (ours, _), (bare, _) in rounds]
        return {
            "center_gb_per_second": statistics.median(ours for (ours, _), _ in rounds) / 1e9,
            "echo_gb_per_second": statistics.median(bare for _, (bare, _) in rounds) / 1e9,
            "share_of_echo": {"median": statistics.median(ratios), "least": min(ratios), "most": max(ratios)},
            "peak_model_copies_by_clients": copies,
            "megabytes_by_joins": _memory_over_joins(center),
        }


def _memory_over_joins(center: psutil.Process) -> dict[int, float]:
    """Each joins, takes a lease, logs a point and fetches. Half then leave, and half vanish."""
    megabytes = {}
    for number in range(1, 1001):
        client = Client(CENTER, f"visitor-{number}")
        client.ask(m.Report(client.sender, 1, 1, want=16, points=[(number, {"worker/loss": 1.0})]))
        client.ask(m.Fetch(client.sender, "center", 0))
        if number % 2:
            client.ask(m.Leave(client.sender))
        client.socket.close()
        if number in (100, 500, 1000):
            samples = [time.sleep(0.2) or center.memory_info().rss for _ in range(10)]
            megabytes[number] = min(samples) / 1e6  # between snapshots
    return megabytes


if __name__ == "__main__":
    echo()
