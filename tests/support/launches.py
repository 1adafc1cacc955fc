"""`easgd launch` as a user runs it, against SSH servers that the test starts."""

import json
import shutil
import sys
from contextlib import suppress

import psutil

from benchmarks.sshd import Servers
from easgd import status
from easgd.cli.launched import running_center
from easgd.util.errors import ExchangeError
from support.processes import TESTS, Program, free_port, is_alive, kill, wait_until


class Rig:
    def __init__(self, folder):
        self.servers = Servers(folder / "ssh")
        self.project = folder / "my project"
        self.project.mkdir()
        shutil.copy(TESTS / "launch" / "tiny.py", self.project)
        self.job = self.project / "outputs" / "a $job"
        self.environment = {"XDG_CACHE_HOME": str(folder / "cache"), "PYTHONPATH": ""}
        self.prefix = []
        self._seen = set()

    def host(self, name, **options):
        self.servers.define(name, free_port(), **options)
        self.servers.start(name)

    def easgd(self, *arguments):
        return Program(*self.prefix, sys.executable, "-m", "easgd", *arguments, cwd=self.project, env=self.environment)

    def launch(self, hosts, *command, options=(), python=sys.executable):
        options = ["--dir", self.job, "--ssh-config", self.servers.config, *options]
        return self.easgd("launch", "--hosts", hosts, *options, *["--python", python] * bool(python), "--", *command)

    def status(self):
        with suppress(ExchangeError):
            return (center := running_center(self.job)) and status.ask(*center, 1.0)
        return None

    def wait_for(self, launcher, words, times=1):
        wait_until(lambda: launcher.output.count(words) >= times or not is_alive(launcher.process), words)
        assert launcher.output.count(words) >= times, launcher.output

    def steps(self):
        return (wait_until(self.status, "the center to answer")["job"] or {}).get("steps", 0)

    def wait_for_progress(self, steps=1):
        """Until the center has counted that many more steps than it has now."""
        enough = self.steps() + steps
        return wait_until(lambda: (now := self.steps()) >= enough and now, "progress")

    def log(self, host):
        path = self.job / "logs" / f"{host}.log"
        return path.read_text() if path.exists() else ""

    def wait_for_log(self, host, words, times=1):
        wait_until(lambda: self.log(host).count(words) >= times, f"{words!r} in the log of {host}")

    def script_on(self, host):
        return psutil.Process(int(self.log(host).rpartition(" pid ")[2].split()[0]))

    def summary(self):
        return json.loads((self.job / "summary.json").read_text())

    def processes(self, launcher, *hosts):
        """All of the launch's, here and on those hosts."""
        found = [*launcher.process.children(recursive=True), *(p for h in hosts for p in self.servers.processes(h))]
        self._seen.update(found)
        return found

    def running(self, module, launcher, *hosts):
        """Those of them that have that word in their command line."""
        found = []
        for process in self.processes(launcher, *hosts):
            with suppress(psutil.NoSuchProcess):  # such as a copy that has just ended
                found += [process] * (module in process.cmdline())
        return found

    def close(self):
        self.servers.close()
        for process in self._seen:
            kill(process)


def wait_until_gone(processes, seconds=60):
    assert processes
    wait_until(lambda: not any(map(is_alive, processes)), "all processes to end", seconds)
