"""Keeping the job's center running, here or on the host that `--center` names."""

import asyncio
import socket
import sys
from contextlib import suppress
from itertools import count

from easgd.launch.folder import RESULTS, JobFolder
from easgd.launch.hosts import Host
from easgd.launch.preparation import Cargo, Site, check, furnish
from easgd.launch.session import CUT_OFF, Command, ConnectionLostError, HostError, Request
from easgd.launch.ssh import Connection, SshConnection, connect
from easgd.launch.supervision import ALL_AWAY_SECONDS, KILLED, Course, State
from easgd.launch.view import Log, View
from easgd.protocol.security import Address
from easgd.util.clock import SYSTEM_CLOCK

LINGER_SECONDS = 2.0
"""Long enough for the launcher's next look at the status."""
CURVES_SECONDS = 15.0
SNAPSHOT_EVERY_CURVES = 40
"""A snapshot is fetched every ten minutes, in case the center's host vanishes for good."""


def only(names: tuple[str, ...]) -> list[str]:
    """As rsync's options."""
    return [*(f"--include=/{name}{inside}" for name in names for inside in ("", "/**")), "--exclude=*"]


class Center:
    def __init__(self, host: Host, folder: JobFolder, cargo: Cargo, view: View) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = Address("127.0.0.1", probe.getsockname()[1])
        """Where this machine reaches it, wherever it runs."""
        self.direct_addresses: list[Address] = []
        """Where other hosts may reach it without passing through this machine."""
        self.is_placed = asyncio.Event()
        self.is_answering = asyncio.Event()
        self.host = host
        self.course = Course()
        self.log = Log(folder.path / "logs" / "center.host.log")
        self._folder = folder
        self._cargo = cargo
        self._view = view
        self._site: Site | None = None

    async def run(self) -> None:
        """Until the job has ended. Cancelling it stops the center, which saves a snapshot."""
        if (other := self._folder.record.center_on) not in (None, self.host.name):
            self._view.say(
                f"Warning: the center was last on {other}. It resumes from the last snapshot that came here."
            )
        while True:
            try:
                async with connect(self.host, self.log) as connection:
                    code = await (self._there(connection) if isinstance(connection, SshConnection) else self._here())
                if code == 0 and self._folder.is_finished():
                    return
                pause = self.course.exit(code or KILLED + 15, SYSTEM_CLOCK.now())  # it exits with 0 on SIGTERM
                if pause is None or 0 < code <= KILLED:
                    raise HostError(self.log.latest.removeprefix("easgd: error: "))
            except ConnectionLostError as error:
                if (task := asyncio.current_task()) and task.cancelling():  # it was the last fetch that failed
                    raise HostError(f"its newest files are still on {self.host.name}: {error}") from None
                pause = self.course.lose_connection(SYSTEM_CLOCK.now(), str(error))
                if not self.course.was_reached or SYSTEM_CLOCK.now() - self.course.since > ALL_AWAY_SECONDS:
                    raise HostError(f"{self.host.name} is out of reach: {error}") from None
            self._view.say(f"The center is {self.course.state}: {self.course.detail}")
            await asyncio.sleep(pause)

    async def _here(self) -> int:
        self._note_center_on(None)
        request = self._request(sys.executable, self.address, str(self._folder.path), str(self._folder.private))
        return await self._serve(Connection(sys.executable, self.log), request)

    async def _there(self, connection: SshConnection) -> int:
        if self._site is None:  # workers know its port, so that must outlast a restart
            site = await check(connection, self.host, self._cargo, for_center=True)
            self._view.say(f"The center's host, {self.host.name}: {site.describe()}")
            await furnish(connection, site, self._cargo, self._enter, with_project=False)
            self._site = site
        machine = self._site.machine
        listen = Address(machine.address, machine.port)
        remote = f"{machine.folder}/results"
        is_newer_there = self._folder.record.center_on == self.host.name
        await connection.copy_to(
            self._folder.path, remote, ["--ignore-existing" if is_newer_there else "--delete", *only(RESULTS)]
        )
        self._note_center_on(self.host.name)
        await connection.tunnel_to_host(self.address.port, listen)
        self.direct_addresses = list(dict.fromkeys([Address(await connection.host_name(), listen.port), listen]))
        request = self._request(self._site.python, listen, remote, machine.folder)
        request.python_path = self._site.python_path[:1]
        fetching = asyncio.create_task(self._keep_fetching(connection, remote))
        try:
            return await self._serve(connection, request)
        finally:
            fetching.cancel()
            await asyncio.wait([fetching])
            await connection.copy_from(remote, self._folder.path, only(RESULTS))
            self._note_center_on(None)

    async def _serve(self, connection: Connection, request: Request) -> int:
        self.course.start(SYSTEM_CLOCK.now())
        self.is_placed.set()
        async with connection.run(request, self._note_line) as session:
            code = await session.wait()
        if code == CUT_OFF:
            raise ConnectionLostError("the connection was lost")
        return code

    def _request(self, python: str, listen: Address, folder: str, private: str) -> Request:
        flags = ["--listen", str(listen), "--dir", folder, "--linger", str(LINGER_SECONDS)]
        flags += ["--job-id", self._folder.record.job]
        command = Command([python, "-P", "-m", "easgd.center", *flags])
        return Request([command], claim=f"{private}/center", token=self._folder.token)

    async def _keep_fetching(self, connection: SshConnection, remote: str) -> None:
        for turn in count(1):
            await asyncio.sleep(CURVES_SECONDS)
            names = ("tensorboard",) if turn % SNAPSHOT_EVERY_CURVES else ("tensorboard", "snapshots")
            with suppress(HostError, ConnectionLostError):  # the log has the cause, and the last fetch decides
                await connection.copy_from(remote, self._folder.path, only(names))

    def _enter(self, state: State) -> None:
        self.course.enter(state, SYSTEM_CLOCK.now())

    def _note_center_on(self, name: str | None) -> None:
        self._folder.record.center_on = name
        self._folder.save()

    def _note_line(self, line: str) -> None:
        self.log(line)
        if line.startswith("Warning: "):
            self._view.say(f"center: {line}")
