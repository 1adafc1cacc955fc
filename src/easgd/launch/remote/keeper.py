"""Runs commands for as long as the launcher wants them, and leaves no process behind.

Standard input is the lifeline. After the request it carries heartbeats, and perhaps `stop`. It closes when the launcher
dies in any way. If the network is cut instead, it falls silent.
"""

from __future__ import annotations

import ctypes
import fcntl
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

CUT_OFF = 255
"""The exit code with which `ssh` also reports a lost connection."""
TICK_SECONDS = 0.05
CLAIM_SECONDS = 120.0
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36


def prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


class Lifeline:
    def __init__(self, patience: float | None) -> None:
        self.is_stopped = False
        self.is_cut = False
        self._patience = patience or float("inf")
        self._heard_at = time.monotonic()
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "is_cut", True))

    def listen(self) -> None:
        """For one tick."""
        if select.select([] if self.is_cut else [0], [], [], TICK_SECONDS)[0]:
            heard = os.read(0, 4096)
            self._heard_at = time.monotonic()
            self.is_stopped |= b"stop" in heard
            self.is_cut |= not heard
        self.is_cut |= time.monotonic() - self._heard_at > self._patience


@contextmanager
def claimed(folder: Path, lifeline: Lifeline) -> Iterator[None]:
    """Take a folder over. The keeper of a lost connection may still be there, and leaves when it sees a new owner."""
    folder.mkdir(parents=True, exist_ok=True)
    owner = folder / "owner"
    mark = uuid.uuid4().hex
    owner.write_text(mark)

    def watch() -> None:
        with suppress(OSError):
            while owner.read_text() == mark:
                time.sleep(1)
        lifeline.is_cut = True

    threading.Thread(target=watch, daemon=True).start()
    with (folder / "lock").open("w") as lock:
        deadline = time.monotonic() + CLAIM_SECONDS
        while not try_to_lock(lock.fileno()):
            lifeline.listen()
            if lifeline.is_stopped or lifeline.is_cut:
                sys.exit(CUT_OFF)
            if time.monotonic() > deadline:
                sys.exit(f"an earlier process of this job does not end, and still holds {lock.name}")
        yield


def try_to_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


@contextmanager
def token_file(path: Path, token: str) -> Iterator[None]:
    """A file, because scripts and their libraries often log the environment."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(token)
    os.environ.pop("EASGD_TOKEN", None)
    os.environ["EASGD_TOKEN_FILE"] = str(path)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def relay(output: int) -> None:
    """If the commands wrote to the connection themselves, its loss would fail their next print, even in mid-save."""
    while data := os.read(output, 2**16):
        with suppress(OSError):
            while data:
                data = data[os.write(1, data) :]


def start(command: dict[str, Any], request: dict[str, Any], output: int) -> subprocess.Popen[bytes]:
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", **command["environment"]}
    if paths := request["python_path"]:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        command["arguments"],
        cwd=command["directory"],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
        preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
    )


def watch_over(processes: list[subprocess.Popen[bytes]], lifeline: Lifeline) -> int:
    """Until all have succeeded, one has failed or the lifeline says so. Returns the exit code."""
    while not (lifeline.is_stopped or lifeline.is_cut):
        codes = [process.poll() for process in processes]
        if failure := next(filter(None, codes), 0):
            return 128 - failure if failure < 0 else 1 if failure == CUT_OFF else failure
        if processes and None not in codes:
            return 0
        lifeline.listen()
    return CUT_OFF


def wind_down(processes: list[subprocess.Popen[bytes]], lifeline: Lifeline, request: dict[str, Any]) -> None:
    """Ask first, so that a script can save. It gets less time once nobody is waiting for it."""
    for process in processes:
        if process.poll() is None:
            process.terminate()
    deadline = time.monotonic() + request["grace"]
    while any(process.poll() is None for process in processes) and time.monotonic() < deadline:
        lifeline.listen()
        if lifeline.is_cut:
            deadline = min(deadline, time.monotonic() + request["grace_when_cut"])
    for process in processes:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    # A descendant that left its process group became this process's child when its parent died.
    while orphans := children():
        for orphan in orphans:
            with suppress(OSError):
                os.kill(orphan, signal.SIGKILL)
            os.waitpid(orphan, 0)


def children() -> list[int]:
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            if int((path / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(path.name))
    return found


def main(request: dict[str, Any]) -> int:
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    lifeline = Lifeline(request["patience"])
    reading, writing = os.pipe()
    relaying = threading.Thread(target=relay, args=(reading,), daemon=True)
    processes: list[subprocess.Popen[bytes]] = []
    with ExitStack() as cleanup:
        if request["claim"]:
            cleanup.enter_context(claimed(Path(request["claim"]), lifeline))
        if request["token"]:
            cleanup.enter_context(token_file(Path(request["claim"], "token"), request["token"]))
        cleanup.callback(wind_down, processes, lifeline, request)
        try:
            for command in request["commands"]:
                processes.append(start(command, request, writing))
        except OSError as error:
            print(error, flush=True)
            return 127
        if not processes:
            print("easgd-reply", json.dumps({"python": sys.executable}), flush=True)
        os.close(writing)
        relaying.start()
        code = watch_over(processes, lifeline)
    while relaying.is_alive() and not lifeline.is_cut:  # the last lines are the traceback
        relaying.join(TICK_SECONDS)
        if relaying.is_alive():
            lifeline.listen()
    return code


if __name__ == "__main__":
    sys.exit(main(json.loads(sys.stdin.readline())))
