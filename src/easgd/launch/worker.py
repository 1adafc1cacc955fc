"""Keeping the script running on one host, through lost connections and crashes."""

import asyncio
import shlex
from dataclasses import dataclass

from easgd.launch.center import Center
from easgd.launch.folder import JobFolder
from easgd.launch.hosts import Host
from easgd.launch.preparation import Cargo, Site, check, furnish, twin_of
from easgd.launch.session import CUT_OFF, Command, ConnectionLostError, HostError, Request
from easgd.launch.ssh import Connection, connect
from easgd.launch.supervision import Course, State
from easgd.launch.view import Log, View
from easgd.protocol.security import Address
from easgd.util.clock import SYSTEM_CLOCK
from easgd.util.environment import SERVER, WORKER_ID

DIAL_SECONDS = 3


@dataclass(frozen=True)
class Script:
    arguments: list[str]
    """What follows `python`."""
    as_islands: bool = False

    def commands(self, python: str, project: str, label: str, devices: list[str], server: Address) -> list[Command]:
        """Each GPU gets a worker that sees only that GPU and has its own folder, which any script can use as it is."""
        environment = {SERVER: str(server), WORKER_ID: label}
        if len(devices) < 2:
            return [Command([python, *self.arguments], environment, project)]
        if self.as_islands:
            is_module = self.arguments[0] == "-m"
            torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            torchrun += [f"--nproc-per-node={len(devices)}", *["--module"] * is_module, "--"]
            return [Command([python, *torchrun, *self.arguments[is_module:]], environment, project)]
        return [
            Command(
                [python, *self.arguments],
                environment | {WORKER_ID: f"{label}_gpu{index}", "CUDA_VISIBLE_DEVICES": device},
                twin_of(project, index),
            )
            for index, device in enumerate(devices)
        ]


class Worker:
    def __init__(self, host: Host, script: Script, center: Center, folder: JobFolder, cargo: Cargo, view: View) -> None:
        self.host = host
        self.course = Course()
        self.log = Log(folder.path / "logs" / f"{host.label}.log")
        self.ids: list[str] = []
        """Its workers' names at the center."""
        self.folder: str | None = None
        """Where its script runs, once that has started."""
        self.last_failure: str | None = None
        """The end of its script's output, if that has failed and has not joined the job again."""
        self._script = script
        self._center = center
        self._token = folder.token
        self._cargo = cargo
        self._view = view

    async def run(self) -> None:
        """Until the script has ended or the host has failed. Cancelling it stops the script."""
        while True:
            try:
                async with connect(self.host, self.log) as connection:
                    return await self._keep_running(connection, await self._prepare(connection))
            except HostError as error:
                self.course.enter(State.FAILED, SYSTEM_CLOCK.now(), str(error))
                return self._report()
            except ConnectionLostError as error:
                is_news = self.course.state != State.AWAY
                pause = self.course.lose_connection(SYSTEM_CLOCK.now(), str(error))
                if is_news:
                    self._report(" (it will be tried again)")
            await asyncio.sleep(pause)

    async def _prepare(self, connection: Connection) -> Site:
        self._enter(State.CHECKING)
        site = await check(connection, self.host, self._cargo)
        self._say(site.describe())
        was_built = site.libraries is not None
        await furnish(connection, site, self._cargo, self._enter)
        if not was_built:
            self._say(site.describe())
        return site

    async def _keep_running(self, connection: Connection, site: Site) -> None:
        assert site.libraries
        server = await self._way_to_center(connection, site)
        commands = self._script.commands(site.python, site.project, self.host.label, site.libraries.devices, server)
        self.ids = [command.environment[WORKER_ID] for command in commands]
        self.folder = site.project
        while True:
            self.log(f"easgd launch: in {site.project}, starting {shlex.join(commands[0].arguments)}")
            self.course.start(SYSTEM_CLOCK.now())
            async with connection.run(self._request(site, commands)) as session:
                code = await session.wait()
            if code == CUT_OFF:
                raise ConnectionLostError("the connection was lost")
            pause = self.course.exit(code, SYSTEM_CLOCK.now())
            if code == 0:
                self.last_failure = None
                return
            self.last_failure = "\n".join(session.tail)
            self._report(f". Its last line: {session.last_words(1)}" * bool(session.tail))
            if pause is None:
                return
            await asyncio.sleep(pause)

    async def _way_to_center(self, connection: Connection, site: Site) -> Address:
        """Straight to a center on another host if that answers to the token, and otherwise through this machine."""
        await self._center.is_placed.wait()
        if self._center.direct_addresses and not self.host.is_local:
            await self._center.is_answering.wait()
            for address in self._center.direct_addresses:
                status = Command([site.python, "-Pm", "easgd.status", str(address), f"--timeout={DIAL_SECONDS}"])
                async with connection.run(self._request(site, [status])) as session:
                    if await session.wait() == 0:
                        return address
            self._say(f"it cannot reach {self._center.direct_addresses[0]}, so its traffic passes through this machine")
        return Address("127.0.0.1", await connection.tunnel_from_host(self._center.address.port))

    def _request(self, site: Site, commands: list[Command]) -> Request:
        return Request(commands, site.python_path, f"{site.machine.folder}/worker", self._token)

    def _enter(self, state: State) -> None:
        self.course.enter(state, SYSTEM_CLOCK.now())
        if state == State.INSTALLING:
            self._say("building its environment, which later launches will reuse")

    def _report(self, more: str = "") -> None:
        self._say(f"{self.course.state}: {self.course.detail}{more}")

    def _say(self, text: str) -> None:
        self._view.say(f"{self.host.label}: {text}")
