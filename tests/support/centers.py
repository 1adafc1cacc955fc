"""A standalone center for a test, and a proxy in front of it that fails on cue."""

import signal
import socket
import threading
import time
from contextlib import suppress

import torch

from easgd import status
from easgd.protocol.security import Address, Keys
from support import runs
from support.processes import command, free_port, wait_until


class Center:
    def __init__(self, folder, *flags, env=None, start=True):
        self.folder, self._flags, self._env = folder, flags, env
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        if start:
            self.start()

    def start(self):
        arguments = ["--listen", self.address, "--dir", self.folder, "--linger", 1, *self._flags]
        self.process = command("easgd.center", *arguments, env=self._env)
        wait_until(lambda: "listening" in self.process.output or not self.process.running, "the center to listen")
        assert self.process.running, self.process.output

    def stop(self, number=signal.SIGTERM):
        self.process.signal(number)
        return self.process.wait()

    def status(self):
        return status.ask(Address.parse(self.address), Keys.find(), timeout=20)

    def worker(self, name):
        return next((worker for worker in self.status()["workers"] if worker["id"] == name), {"state": None})

    def progress(self):
        return (self.status()["job"] or {}).get("progress", 0)

    def snapshot(self):
        def load():
            with suppress(FileNotFoundError):  # a running center renames one snapshot before the next takes its name
                return torch.load(self.folder / "snapshots" / "last.pt", weights_only=True)

        return wait_until(load, "a snapshot")

    def train(self, folder, *overrides, rank=0, env=None, **toy):
        """A worker of the toy job. `rank` only names its log of rows, and picks its faults."""
        environment = {"TOY_RANK": str(rank), **runs.toy_environment(folder, **toy), **(env or {})}
        settings = ["exchange=server", f"exchange.address={self.address}", f"run.dir={folder}", *overrides]
        return command("easgd.train", *runs.TOY, *settings, env=environment)


class Proxy:
    """Forwards to a center. `cut(kind, nth, phase)` breaks the connection at the nth request of that kind from now:

    before     the request never arrives
    midway     half of what was read with it arrives
    reply      it arrives, and its reply does not
    silently   the same, but the connection stays open, so only a timeout tells
    """

    def __init__(self, center, delay=0.0, bytes_per_second=None):
        """`bytes_per_second` is shared by all connections and both directions."""
        self._rate, self._turn, self._free_at = bytes_per_second, threading.Lock(), 0.0
        self._delay, self.bytes_up, self.bytes_down = delay, 0, 0
        self._target = ("127.0.0.1", center.port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.cuts, self.is_partitioned, self.on_cut = 0, False, lambda: None
        self._fault, self._sockets = None, []
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self, kind, nth, phase):
        self._fault = [f'"{kind}"'.encode(), nth, phase]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _hang_up(self._listener, *self._sockets)

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                try:
                    far = socket.create_connection(self._target)
                except OSError:
                    near.close()
                    continue
                self._sockets += [near, far]
                state = {"phase": None}
                for forward in (self._forward_requests, self._forward_replies):
                    threading.Thread(target=forward, args=(near, far, state), daemon=True).start()

    def _receive(self, end):
        data = end.recv(1500 if self._rate else 1 << 16)
        if self._rate:
            with self._turn:
                due = self._free_at = max(self._free_at, time.monotonic() - 0.05) + len(data) / self._rate
            time.sleep(max(0.0, due - time.monotonic()))
        return data

    def _forward_requests(self, near, far, state):
        with suppress(OSError):
            while data := self._receive(near):
                if self._fault:
                    self._fault[1] -= data.count(self._fault[0])
                    if self._fault[1] <= 0:
                        state["phase"], self._fault = self._fault[2], None
                        self.cuts += 1
                        self.on_cut()
                        if state["phase"] in ("before", "midway"):
                            far.sendall(data[: len(data) // 2 if state["phase"] == "midway" else 0])
                            break
                if not self.is_partitioned:
                    self.bytes_up += len(data)
                    far.sendall(data)
        _hang_up(near, far)

    def _forward_replies(self, near, far, state):
        with suppress(OSError):
            while (data := self._receive(far)) and state["phase"] != "reply":
                if not (state["phase"] or self.is_partitioned):
                    self.bytes_down += len(data)
                    time.sleep(self._delay)
                    near.sendall(data)
        _hang_up(near, far)


def _hang_up(*sockets):
    for end in sockets:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
        end.close()
