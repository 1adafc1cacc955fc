"""Reaching a host. One SSH connection carries all its commands, copies and tunnels, so it logs in only once."""

import asyncio
import json
import shlex
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from easgd.launch.hosts import Host
from easgd.launch.session import (
    BOOTSTRAP,
    Command,
    ConnectionLostError,
    HostError,
    Request,
    Session,
    kept,
    source_of,
)
from easgd.protocol.security import Address

LOGIN_SECONDS = 60.0
PATIENCE_SECONDS = 60.0
"""How long a host trains on without a heartbeat. SSH gives up after half of that, and then connects again."""
# The user's configuration decides everything else, such as keys, jump hosts and the checking of host keys.
OPTIONS = ["BatchMode=yes", "ClearAllForwardings=yes", "RemoteCommand=none", "RequestTTY=no", "ControlPersist=no"]
OPTIONS += ["LogLevel=INFO"]  # its messages tell a refusal from an absence
MASTER_OPTIONS = ["ControlMaster=yes", "ConnectTimeout=10", "ServerAliveInterval=5", "ServerAliveCountMax=6"]
# If the master has gone, `ssh` would make a connection of its own, which nothing watches.
CLIENT_OPTIONS = ["ControlMaster=no", "ProxyCommand=false"]
LOGIN_REFUSALS = {
    "Host key verification failed": "Log in once with ssh, and check its key.",
    "Permission denied (": "It must let you in without a prompt, with a key or through ssh-agent.",
    "Too many authentication failures": "Name its key with IdentityFile, and set IdentitiesOnly.",
    "invalid characters": "Give the name as ssh takes it.",
    "configuration options": "Correct the SSH configuration.",
}
RSYNC_FILES_VANISHED = 24
RSYNC_BEGINS = "easgd-rsync"
# A login shell may print a greeting, which rsync would take for its peer's first words.
SKIP_GREETING = f'"$@" | (while read -r line && [ "$line" != {RSYNC_BEGINS} ]; do :; done; exec cat)'


def flags(options: Sequence[str]) -> list[str]:
    return [f"-o{option}" for option in options]


def shell_command(python: str) -> str:
    """For the host's login shell, which starts in the home folder."""
    path = "./" + python.removeprefix("~/") if python.startswith("~/") else python
    return "exec " + shlex.join([path, *BOOTSTRAP])


class Connection:
    """To this machine, with no SSH. Each method is what `SshConnection` does for another."""

    def __init__(self, python: str, log: Callable[[str], None]) -> None:
        self.python = python
        self.log = log

    def run(
        self, request: Request, on_line: Callable[[str], None] | None = None
    ) -> AbstractAsyncContextManager[Session]:
        return kept([sys.executable, *BOOTSTRAP], request, on_line or self.log)

    async def ask(
        self, program: str, question: object, seconds: float, python: str | None = None, directory: str = "/"
    ) -> dict[str, Any]:
        """Run a program of `remote/`, and return its reply."""
        command = Command([python or self.python, "-c", source_of(program), json.dumps(question)], {}, directory)
        async with self.run(Request([command], grace=1.0)) as session:
            try:
                return await asyncio.wait_for(session.reply(), seconds)
            except TimeoutError:
                raise HostError(f"its {program} step took more than {seconds:,.0f} s") from None

    async def tunnel_from_host(self, port: int) -> int:
        """A loopback port on the host that leads to `port` here."""
        return port

    async def copy_to(self, source: Path, folder: str, options: Sequence[str]) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        await self._rsync([*options, f"{source}/", f"{folder}/"])

    async def _rsync(self, arguments: Sequence[str]) -> None:
        """Under a keeper too, or a long copy would outlive a launcher that is killed."""
        command = Command(["rsync", "--recursive", "--copy-links", "--times", "--perms", *arguments])
        async with kept([sys.executable, *BOOTSTRAP], Request([command], grace=1.0), self.log) as session:
            code = await session.wait()
        if code not in (0, RSYNC_FILES_VANISHED):
            kind = HostError if await self._is_up() else ConnectionLostError  # rsync's exit code does not tell
            raise kind(f"the copy failed:\n{session.last_words(5)}")

    async def _is_up(self) -> bool:
        return True


class SshConnection(Connection):
    def __init__(self, host: Host, socket: Path, log: Callable[[str], None]) -> None:
        super().__init__(host.python or "python3", log)
        self._host = host
        self._socket = socket
        self._shell_command = shell_command(self.python)
        self._shared = ["ssh", "-F", "/dev/null", "-S", str(socket), *flags(CLIENT_OPTIONS)]

    def ssh(self, options: Sequence[str]) -> list[str]:
        configuration = ["-F", self._host.ssh_config] if self._host.ssh_config else []
        return ["ssh", *configuration, "-S", str(self._socket), *options, *flags(OPTIONS), "--", self._host.name]

    def run(
        self, request: Request, on_line: Callable[[str], None] | None = None
    ) -> AbstractAsyncContextManager[Session]:
        keeper = [*self.ssh(flags(CLIENT_OPTIONS)), self._shell_command]
        return kept(keeper, replace(request, patience=PATIENCE_SECONDS), on_line or self.log)

    @asynccontextmanager
    async def master(self) -> AsyncIterator[None]:
        """It runs a keeper with no commands, so that it too ends with the launcher."""
        keeper = [*self.ssh(flags(MASTER_OPTIONS)), self._shell_command]
        async with kept(keeper, Request([], patience=PATIENCE_SECONDS, grace=0.0), self.log) as session:
            try:
                self.python = (await asyncio.wait_for(session.reply(), LOGIN_SECONDS))["python"]
            except TimeoutError:
                raise ConnectionLostError(f"the login took more than {LOGIN_SECONDS:g} s") from None
            except HostError as error:
                raise HostError(f"{self.python} does not run there, or is too old: {error}") from None
            except ConnectionLostError as error:
                if advice := next((advice for words, advice in LOGIN_REFUSALS.items() if words in str(error)), None):
                    raise HostError(f"{str(error).rstrip('.')}. {advice}") from None
                raise
            yield

    async def tunnel_from_host(self, port: int) -> int:
        # The host chooses the port, since a connection that was cut may hold the last one for a long time.
        return int(await self._forward("-R", f"127.0.0.1:0:127.0.0.1:{port}"))

    async def tunnel_to_host(self, port: int, address: Address) -> None:
        await self._forward("-L", f"127.0.0.1:{port}:{address}")

    async def host_name(self) -> str:
        """The name or address that `ssh` dials."""
        _, settings = await _output_of(self.ssh(["-G"]))
        return next(line.split(" ", 1)[1] for line in settings.splitlines() if line.startswith("hostname "))

    async def copy_to(self, source: Path, folder: str, options: Sequence[str]) -> None:
        await self._rsync([*self._rsync_in(folder), *options, f"{source}/", "host:./"])

    async def copy_from(self, folder: str, target: Path, options: Sequence[str]) -> None:
        await self._rsync([*self._rsync_in(folder), *options, "host:./", f"{target}/"])

    def _rsync_in(self, folder: str) -> list[str]:
        """Versions of rsync differ in how they quote paths and read host names, so it is given neither."""
        quoted = shlex.quote(folder)
        remote = f"mkdir -p {quoted} && cd {quoted} && echo && echo {RSYNC_BEGINS} && rsync"
        shell = shlex.join(["sh", "-c", SKIP_GREETING, "sh", *self._shared])
        return ["--compress", "--timeout=120", "--blocking-io", f"--rsh={shell}", f"--rsync-path={remote}"]

    async def _is_up(self) -> bool:
        code, _ = await _output_of([*self._shared, "host", "true"])
        return code == 0

    async def _forward(self, direction: str, specification: str) -> str:
        code, output = await _output_of([*self._shared, "-O", "forward", direction, specification, "host"])
        if code and "forwarding request failed" in output:
            raise HostError("its sshd refuses a tunnel; it needs AllowTcpForwarding, and a key that may forward ports")
        if code:
            raise ConnectionLostError(output)
        return output


async def _output_of(command: Sequence[str]) -> tuple[int, str]:
    process = await asyncio.create_subprocess_exec(
        *command,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        start_new_session=True,
    )
    output, _ = await process.communicate()  # it ends with the master at the latest
    return await process.wait(), output.decode(errors="replace").strip()


@asynccontextmanager
async def connect(host: Host, log: Callable[[str], None]) -> AsyncIterator[Connection]:
    if host.is_local:
        yield Connection(host.local_python(), log)
        return
    with tempfile.TemporaryDirectory(prefix="easgd-", dir="/tmp") as folder:  # a socket's path must be short
        connection = SshConnection(host, Path(folder, "ssh"), log)
        async with connection.master():
            yield connection
