"""A private network of hosts made of Linux namespaces, and the processes that run on them."""

import ctypes
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil

from easgd.util.files import write_json

T = TypeVar("T")
REPOSITORY = Path(__file__).resolve().parents[1]
RESULTS = REPOSITORY / "benchmarks" / "results"
HUB = "10.77.0.1"
"""The address of the benchmark's own namespace, as hosts see it."""
_INSIDE = "EASGD_BENCHMARK_IS_ISOLATED"


def isolate(module: str, as_root: bool = False) -> None:
    """Start this program again in a network namespace of its own. Nothing that it binds or dials is then reachable
    from outside, it needs no root, and the kernel clears everything away when it ends. sshd does need the real
    root, which `as_root` keeps."""
    if _INSIDE not in os.environ:
        os.environ[_INSIDE] = "1"
        user = [] if as_root else ["--map-root-user"]
        os.execvp("unshare", ["unshare", "--net", *user, sys.executable, "-m", module, *sys.argv[1:]])
    shell("ip link set lo up")
    shell("ip link add hub type bridge")
    shell(f"ip address add {HUB}/24 dev hub")
    shell("ip link set hub up")
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")


def shell(command: str) -> None:
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    subprocess.run(command.split(), check=True, timeout=30, env={**os.environ, "PATH": path})


def wait_until(condition: Callable[[], T], what: str, seconds: float = 180) -> T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds:g} s for {what}")
        time.sleep(0.1)
    return result


@dataclass(frozen=True)
class Host:
    """A namespace, kept alive by the process `holder`, with one link to the hub."""

    number: int
    holder: int

    @property
    def address(self) -> str:
        return f"10.77.0.{self.number + 2}"

    @property
    def prefix(self) -> list[str]:
        return ["nsenter", f"--net=/proc/{self.holder}/ns/net"]

    def enter(self) -> None:
        with Path(f"/proc/{self.holder}/ns/net").open() as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), "cannot enter the host's namespace")

    def shape(self, down: float | None, up: float | None) -> None:
        """Megabits a second towards this host and from it. None lifts the limit."""
        for prefix, device, megabits in (("", f"v{self.holder}", down), (" ".join(self.prefix), "eth0", up)):
            burst = 128 if (megabits or 0) >= 100 else 16  # kilobytes that pass at once, unshaped
            shaping = f"tbf rate {int(1000 * megabits)}kbit burst {burst}kb latency 100ms" if megabits else "pfifo"
            shell(f"{prefix} tc qdisc replace dev {device} root {shaping}")

    def plug(self, connected: bool) -> None:
        """Unplugged, its packets vanish, and neither side is told."""
        shell(f"ip link set v{self.holder} {'master hub' if connected else 'nomaster'}")


class Lab:
    """Ends every process that it started."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._processes: list[psutil.Process] = []
        self._hosts: list[Host] = []

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        return self

    def __exit__(self, *_: object) -> None:
        # A namespace outlives its processes while a socket lingers, and would answer for the next lab's address.
        for host in self._hosts:
            shell(f"ip link delete v{host.holder}")
        for process in reversed(self._processes):
            with suppress(psutil.NoSuchProcess):
                for member in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()

    def adopt(self, pid: int) -> psutil.Process:
        self._processes.append(psutil.Process(pid))
        return self._processes[-1]

    def start(self, name: str, *command: object, env: Mapping[str, str] | None = None) -> subprocess.Popen[bytes]:
        with (self.folder / f"{name}.log").open("ab") as log:
            process = subprocess.Popen(
                list(map(str, command)), env={**os.environ, **(env or {})}, cwd=REPOSITORY, stdout=log, stderr=log
            )
        self.adopt(process.pid)
        return process

    def python(
        self, name: str, module: str, *arguments: object, env: Mapping[str, str] | None = None
    ) -> subprocess.Popen[bytes]:
        return self.start(name, sys.executable, "-m", module, *arguments, env=env)

    def host(self, megabits: int | None = None) -> Host:
        """With `megabits`, its link carries that many a second in each direction."""
        holder = self.start("hosts", "unshare", "--net", "sleep", "infinity").pid
        own = Path("/proc/self/ns/net").readlink()
        wait_until(lambda: Path(f"/proc/{holder}/ns/net").readlink() != own, "a namespace")
        host = Host(len(self._hosts), holder)
        shell(f"ip link add v{holder} type veth peer name eth0 netns {holder}")
        self._hosts.append(host)
        shell(f"ip link set v{holder} master hub up")
        for command in (f"address add {host.address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            shell(f"{' '.join(host.prefix)} ip {command}")
        if megabits:
            host.shape(megabits, megabits)
        return host


def with_peers() -> dict[str, str]:
    """The environment in which torchft imports."""
    return {"PYTHONPATH": os.pathsep.join([str(Path(sys.prefix) / "peers"), os.environ.get("PYTHONPATH", "")])}


def keep_figures(benchmark: str, figures: dict[str, Any]) -> None:
    """Print them, and put them beside the others in benchmarks/results/<benchmark>.json."""
    path = RESULTS / f"{benchmark}.json"
    print(json.dumps(figures, indent=2), flush=True)
    write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | figures)
