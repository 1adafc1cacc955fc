"""Making a host ready: checking it, copying the files, and building its environment."""

import asyncio
import hashlib
import os
import socket
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from easgd.launch.hosts import Host
from easgd.launch.project import REQUIREMENTS, SET_ASIDE_BYTES
from easgd.launch.session import HostError
from easgd.launch.ssh import Connection
from easgd.launch.supervision import State

CHECK_SECONDS = 120.0
BUILD_SECONDS = 3 * 3600.0
CENTER_PORT = 29600
LOW_DISK_BYTES = 10e9


@dataclass(frozen=True)
class Cargo:
    """What every host gets."""

    job: str
    stage: Path
    size: int
    requirements: str


class Machine(msgspec.Struct):
    """The reply of `remote/machine.py`."""

    folder: str
    earlier_jobs: list[str]
    free_bytes: int
    python_version: str
    environment: str | None = None
    installer: str | None = None
    """Only if the environment is yet to be built."""
    round_trip: float | None = None
    bytes_per_second: float = 0.0
    address: str = ""
    port: int = 0


class Libraries(msgspec.Struct):
    """The reply of `remote/libraries.py`."""

    torch_version: str
    gpu_names: list[str]
    devices: list[str]
    has_driver: bool


@dataclass
class Site:
    """A host that has passed its checks."""

    machine: Machine
    python: str
    libraries: Libraries | None
    """None until its environment is built."""

    @property
    def project(self) -> str:
        return f"{self.machine.folder}/project"

    @property
    def python_path(self) -> list[str]:
        """The project is not installed, so its packages are found in its folder."""
        return [f"{self.machine.folder}/lib", self.project, f"{self.project}/src"]

    def describe(self) -> str:
        machine = self.machine
        facts = [f"Python {machine.python_version}"]
        if libraries := self.libraries:
            gpus = [f"{count} x {name}" for name, count in Counter(libraries.gpu_names).items()]
            none = "an NVIDIA driver but NO GPU THAT THIS TORCH CAN USE" if libraries.has_driver else "no GPU"
            facts += [f"torch {libraries.torch_version}", *(gpus or [none])]
        else:
            facts.append(f"torch is yet to be installed with {Path(machine.installer or '').name}")
        facts.append(f"{'only ' * (machine.free_bytes < LOW_DISK_BYTES)}{machine.free_bytes / 1e9:,.1f} GB free")
        if machine.round_trip is not None:
            facts.append(f"{8e-6 * machine.bytes_per_second:,.0f} Mbit/s, {1000 * machine.round_trip:.0f} ms")
        return ", ".join(facts)


async def check(connection: Connection, host: Host, cargo: Cargo, *, for_center: bool = False) -> Site:
    """It changes nothing on the host."""
    builds = host.needs_environment
    # Hosts may share a disk, so the name of each is part of its folder's.
    project = _digest(f"{socket.gethostname()}\n{Path.cwd()}")
    with closing(await asyncio.start_server(_acknowledge_blocks, "127.0.0.1", 0)) as server:
        question = {
            "project": f"{host.label}-{project}",
            "job": cargo.job,
            "bytes": cargo.size,
            "environment": builds and _digest(cargo.requirements),
            "link_port": not host.is_local and await connection.tunnel_from_host(server.sockets[0].getsockname()[1]),
            "center_port": for_center and CENTER_PORT,
        }
        machine = msgspec.convert(await connection.ask("machine", question, CHECK_SECONDS), Machine)
    site = Site(machine, f"{machine.environment}/bin/python" if builds else connection.python, None)
    if not machine.installer:
        site.libraries = await _libraries(connection, site)
    return site


async def furnish(
    connection: Connection, site: Site, cargo: Cargo, enter: Callable[[State], None], *, with_project: bool = True
) -> None:
    """Each job has a folder of its own, so that no script resumes from another job's checkpoint."""
    enter(State.COPYING)
    machine = site.machine
    # Files that a recent job had are hard links to its copies, and cross the link only where they differ.
    options = [f"--link-dest=../{job}" for job in machine.earlier_jobs]
    options += [] if with_project or machine.installer else ["--exclude=/project/*"]
    large = [f"--min-size={SET_ASIDE_BYTES + 1}", "--partial-dir=.partial"]
    small = [f"--max-size={SET_ASIDE_BYTES}", "--checksum"]  # a sweep's settings files may agree in size and time
    for selection in (large, small):
        await connection.copy_to(cargo.stage, machine.folder, [*options, *selection])
    if site.libraries is None:
        enter(State.INSTALLING)
        question = {
            "environment": machine.environment,
            "installer": machine.installer,
            "requirements": REQUIREMENTS,
        }
        try:
            await connection.ask("environment", question, BUILD_SECONDS, directory=site.project)
        except HostError as error:
            raise HostError(f"its environment could not be built:\n{error}") from None
        site.libraries = await _libraries(connection, site)
    twins = [twin_of(site.project, index) for index in range(1, len(site.libraries.devices) * with_project)]
    await connection.ask("arrange", {"folder": machine.folder, "twins": twins}, BUILD_SECONDS)


def twin_of(project: str, gpu: int) -> str:
    """Where the worker of that GPU runs."""
    return f"{project}_gpu{gpu}" if gpu else project


async def _libraries(connection: Connection, site: Site) -> Libraries:
    return msgspec.convert(await connection.ask("libraries", None, CHECK_SECONDS, site.python), Libraries)


async def _acknowledge_blocks(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """The other end of a host's test of its link."""
    with closing(writer), suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
        while (size := int.from_bytes(await reader.readexactly(4))) <= 2**24:
            await reader.readexactly(size)
            writer.write(b".")


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]
