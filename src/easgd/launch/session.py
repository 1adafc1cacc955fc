"""The launcher's end of a keeper: starting commands under one, reading their output, and holding the lifeline.

Only the interpreter's path passes through a host's shell. Everything else, the token included, is JSON on the keeper's
standard input, so it needs no quoting and shows in no command line of `ssh`.
"""

import asyncio
import json
import re
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any

from easgd.launch.remote.keeper import CUT_OFF

BOOTSTRAP = ["-I", "-c", "import json, sys; exec(json.loads(sys.stdin.readline()))", "easgd-keeper"]
"""The interpreter's arguments. The last one only names the process for whoever lists them."""
HEARTBEAT_SECONDS = 2.0
REPLY = "easgd-reply "
TAIL_LINES = 60
LONGEST_LINE = 2**16


class HostError(Exception):
    """A host cannot take part, and trying again would not help."""


class ConnectionLostError(Exception):
    """A host is out of reach for now."""


@dataclass
class Command:
    arguments: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    directory: str | None = None


@dataclass
class Request:
    commands: list[Command]
    """With none, the keeper only holds its connection open."""
    python_path: list[str] = field(default_factory=list)
    claim: str | None = None
    """A folder that only one keeper at a time may use."""
    token: str | None = field(default=None, repr=False)
    patience: float | None = None
    """Seconds without a heartbeat after which the keeper takes the launcher for lost."""
    grace: float = 60.0
    """Seconds from SIGTERM to SIGKILL."""
    grace_when_cut: float = 8.0


@cache
def source_of(program: str) -> str:
    return files("easgd.launch.remote").joinpath(f"{program}.py").read_text("utf-8")


class Session:
    def __init__(self, process: asyncio.subprocess.Process, on_line: Callable[[str], None]) -> None:
        self.tail: deque[str] = deque(maxlen=TAIL_LINES)
        self._process = process
        self._on_line = on_line
        self._reply: asyncio.Future[dict[str, Any]] = asyncio.get_running_loop().create_future()
        self._reading = asyncio.create_task(self._read())

    async def wait(self) -> int:
        """The exit code, which is CUT_OFF if the connection or the keeper itself was lost."""
        await asyncio.shield(self._reading)
        code = await self._process.wait()
        return CUT_OFF if code < 0 else code

    async def reply(self) -> dict[str, Any]:
        either: list[asyncio.Future[Any]] = [self._reply, self._reading]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self._reply.done():
            return self._reply.result()
        code = await self.wait()
        kind = ConnectionLostError if code == CUT_OFF else HostError
        raise kind(self.last_words() or ("the connection was lost" if code == CUT_OFF else f"exit code {code}"))

    def last_words(self, lines: int = 3) -> str:
        return "\n".join(list(self.tail)[-lines:])

    def send(self, line: str) -> None:
        assert self._process.stdin
        if not self._process.stdin.is_closing():
            self._process.stdin.write(line.encode() + b"\n")

    async def _read(self) -> None:
        assert self._process.stdout
        rest = b""
        while data := await self._process.stdout.read(LONGEST_LINE):
            *lines, rest = re.split(rb"[\r\n]", rest + data)  # a progress bar ends its lines with \r
            if len(rest) > LONGEST_LINE:
                lines.append(rest)
                rest = b""
            for line in lines:
                self._note(line)
        self._note(rest)

    def _note(self, data: bytes) -> None:
        line = data.decode(errors="replace").rstrip()
        if REPLY in line and not self._reply.done():
            with suppress(ValueError):  # a shell's start-up file may have printed something before it
                return self._reply.set_result(json.loads(line.partition(REPLY)[2]))
        if line:
            self.tail.append(line)
            self._on_line(line)
        return None


@asynccontextmanager
async def kept(keeper: Sequence[str], request: Request, on_line: Callable[[str], None]) -> AsyncIterator[Session]:
    """Run `request` under the keeper that the command line `keeper` starts. Leaving the block stops its commands."""
    pipe = asyncio.subprocess.PIPE
    # In a session of its own, it does not get the terminal's Ctrl-C, and the launcher can stop things in order.
    process = await asyncio.create_subprocess_exec(
        *keeper, stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.STDOUT, start_new_session=True
    )
    session = Session(process, on_line)
    session.send(json.dumps(source_of("keeper")))
    session.send(json.dumps(asdict(request)))
    heartbeat = asyncio.create_task(_repeat(session, ""))
    try:
        yield session
    finally:
        try:
            heartbeat.cancel()
            heartbeat = asyncio.create_task(_repeat(session, "stop"))  # a keeper that is starting may miss the first
            with suppress(TimeoutError):
                await asyncio.wait_for(session.wait(), request.grace + 2)
        finally:
            heartbeat.cancel()
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    process.terminate()
            # A keeper may end between two heartbeats. Python 3.11.2 prints the broken pipe, unless it is awaited.
            if process.stdin and process.stdin.is_closing():
                with suppress(BrokenPipeError):
                    await process.stdin.wait_closed()


async def _repeat(session: Session, line: str) -> None:
    while True:
        session.send(line)
        await asyncio.sleep(HEARTBEAT_SECONDS)
