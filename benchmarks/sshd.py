"""Real SSH servers with keys of their own, for the launcher's tests and benchmark."""

import getpass
import os
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.lab import wait_until

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")


class Servers:
    """Each has a home folder of its own. `config` is the client's side, for `--ssh-config`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = folder / "config"
        self._commands: dict[str, list[str]] = {}
        self._running: dict[str, psutil.Popen] = {}
        folder.mkdir(parents=True)
        for key in ("host_key", "user_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True, timeout=30)
        (folder / "known_hosts").write_text(f"known {(folder / 'host_key.pub').read_text()}")
        self.config.write_text("")
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)  # as root, sshd does not start without it

    def home(self, name: str) -> Path:
        """Its name is awkward on purpose."""
        return self.folder / f"{name}'s $home"

    def define(
        self,
        name: str,
        port: int,
        address: str = "127.0.0.1",
        *,
        prefix: Sequence[str] = (),
        settings: Sequence[str] = (),
        is_known: bool = True,
        environment: str = "",
    ) -> None:
        """`prefix` comes before sshd's command line, and `settings` and `environment` go into its configuration."""
        assert SSHD, "install OpenSSH's server"
        self.home(name).mkdir(exist_ok=True)
        server = [
            *settings,
            f"ListenAddress {address}:{port}",
            f"HostKey {self.folder / 'host_key'}",
            f"AuthorizedKeysFile {self.folder / 'user_key.pub'}",
            f'SetEnv "HOME={self.home(name)}" OMP_NUM_THREADS=1 {environment}',
            "PasswordAuthentication no",
            "StrictModes no",
            "PidFile none",
        ]
        (self.folder / f"{name}.conf").write_text("\n".join(server) + "\n")
        self._commands[name] = [*prefix, SSHD, "-D", "-e", "-f", str(self.folder / f"{name}.conf")]
        client = [
            f"Host {name}",
            f"HostName {address}",
            f"Port {port}",
            f"User {getpass.getuser()}",
            f"HostKeyAlias {'known' if is_known else 'unknown'}",
            f"IdentityFile {self.folder / 'user_key'}",
            f"UserKnownHostsFile {self.folder / 'known_hosts'}",
            "IdentitiesOnly yes",
            "IdentityAgent none",
            "KexAlgorithms curve25519-sha256",  # the default costs a tenth of a second for each login
        ]
        with self.config.open("a") as file:
            file.write("\n".join(client) + "\n")

    def start(self, name: str) -> None:
        log = self.folder / f"{name}.log"
        with log.open("w") as output:
            self._running[name] = psutil.Popen(self._commands[name], stdout=output, stderr=output)
        wait_until(lambda: "listening" in log.read_text() or self._running[name].poll() is not None, "sshd", 30)
        assert self._running[name].poll() is None, log.read_text()

    def processes(self, name: str) -> list[psutil.Process]:
        """All that its logins are running."""
        return self._running[name].children(recursive=True)

    def cut(self, name: str) -> None:
        """End its connections, and nothing that they started."""
        for login in self._running[name].children():
            with suppress(psutil.NoSuchProcess):
                for process in [*login.children(), login]:
                    if process.name().startswith("sshd"):
                        process.kill()

    def kill(self, name: str) -> None:
        """As a power cut would."""
        server = self._running.pop(name)
        for process in [server, *server.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait(30)

    def close(self) -> None:
        for name in list(self._running):
            self.kill(name)
