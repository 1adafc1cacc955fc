"""Real processes for tests. Most are forked from a server that has imported torch, which saves seconds each."""

import functools
import gc
import importlib
import multiprocessing.forkserver
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from unittest import mock

import psutil
import torch
import torch.distributed as dist

from support.forks import Fork

TESTS = Path(__file__).parents[1]
DEADLINE = int(os.environ.get("EASGD_TEST_DEADLINE", 500))
"""It ends a test that hangs, and says nothing of speed."""

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["support.preload"])
started = []
constants = {}
"""By dotted name, the values that each `Child` gives to constants of the product. A fixture of this name sets them."""


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="easgd-tests-")


def scratch_folder():
    return Path(tempfile.mkdtemp(dir=_scratch().name))


@functools.cache
def start_server():
    """Starts the process from which each `Child` is forked. It imports `support.preload` first."""
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, PYTHONPATH=path):
        multiprocessing.forkserver.ensure_running()


def fork_server():
    """The same at no cost, from a process that has imported `support.preload` and has run no test yet."""
    with mock.patch("multiprocessing.util.spawnv_passfds", lambda _, args, kept: Fork(args, pass_fds=kept).pid):
        start_server()


def free_port():
    """Below the ports that the system hands out, any of which another test's connection may take before it is used.

    This process keeps the UDP port of that number, so that no other test is given it while it is not listened on.
    """
    for port in random.SystemRandom().sample(range(10_000, 29_000), 100):
        with socket.socket() as probe, socket.socket(type=socket.SOCK_DGRAM) as claim, suppress(OSError):
            claim.bind(("127.0.0.1", port))
            probe.bind(("127.0.0.1", port))
            claim.detach()
            return port
    raise OSError("no free port")


def is_connected(driver):
    """In place of `is_responsive`, which also reads the clock."""
    client = driver.client
    return not (client.failure or client.transfers.channel.is_down or client.heartbeats.channel.is_down)


def kill(process):
    with suppress(psutil.NoSuchProcess):
        process.kill()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, what, seconds=DEADLINE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return result


def _child(environment, constants, folder, function, args):
    gc.freeze()  # or each collection would walk all of torch's objects, and copy their pages
    os.environ.clear()
    os.environ.update(environment)
    log = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    torch.set_num_threads(1)
    for name, value in constants.items():
        mock.patch(name, value).start()
    torch.save(function(*args), folder / "result")


class Child:
    """`function(*args)` in a process of its own."""

    def __init__(self, function, *args, env=None):
        start_server()
        self._path = scratch_folder()
        (self._path / "output").touch()
        environment = {**os.environ, **(env or {})}
        self._process = context.Process(target=_child, args=(environment, constants, self._path, function, args))
        self._process.start()
        with suppress(psutil.NoSuchProcess):
            self.process = psutil.Process(self.pid)
            started.append(self.process)

    @property
    def pid(self):
        return self._process.pid

    @property
    def output(self):
        return (self._path / "output").read_text()

    @property
    def running(self):
        return self._process.is_alive()

    def signal(self, number=signal.SIGKILL):
        if self.running:
            os.kill(self.pid, number)

    def wait(self, seconds=DEADLINE):
        self._process.join(seconds)
        assert not self.running, f"still running after {seconds} s:\n{self.output}"
        return self._process.exitcode

    def result(self):
        assert self.wait() == 0, self.output
        return torch.load(self._path / "result", weights_only=False)


def _rank(rank, size, store, backend, function, args):
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=DEADLINE), size, rank)
    result = function(rank, *args)
    dist.destroy_process_group()
    return result


def start_ranks(size, function, *args, backend="gloo"):
    store = scratch_folder() / "store"
    return [Child(_rank, rank, size, store, backend, function, args) for rank in range(size)]


def run_ranks(size, function, *args, backend="gloo"):
    """What `function(rank, *args)` returns on each rank of a new process group."""
    return [child.result() for child in start_ranks(size, function, *args, backend=backend)]


def _share_settings():
    from easgd.cli import upgrade
    from support.settings import quick_load

    upgrade.load = quick_load


def _command(module, arguments):
    _share_settings()
    sys.argv = [module, *arguments]
    sys.exit(importlib.import_module(module).main())


def command(module, *arguments, env=None):
    """Like `python -m module arguments`."""
    return Child(_command, module, [str(argument) for argument in arguments], env=env)


class Program:
    """A program started from scratch, for tests of the launcher and of the installed package."""

    def __init__(self, *arguments, env=None, cwd=None):
        self._log = scratch_folder() / "output"
        with self._log.open("w") as log:
            environment = {**os.environ, "PYTHONPATH": str(TESTS), **(env or {})}
            self._popen = subprocess.Popen(list(map(str, arguments)), env=environment, cwd=cwd, stdout=log, stderr=log)
        self.process = psutil.Process(self._popen.pid)
        started.append(self.process)

    @property
    def output(self):
        return self._log.read_text()

    def wait(self, seconds=DEADLINE):
        try:
            return self._popen.wait(seconds)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {seconds} s:\n{self.output}") from None


def fork_torchruns_workers():
    from torch.distributed.elastic.multiprocessing.subprocess_handler import subprocess_handler
    from torch.distributed.elastic.rendezvous import dynamic_rendezvous

    subprocess_handler.Popen = Fork
    dynamic_rendezvous.get_method_name = str  # it names events by inspecting the stack, which takes seconds in all
    _share_settings()


def _torchrun(folder, arguments):
    fork_torchruns_workers()
    os.chdir(folder)
    _command("torch.distributed.run", arguments)


def torchrun(*arguments, env=None, cwd="."):
    """The real launcher, except that it forks its workers. For one that starts them from scratch, use `Program`."""
    return Child(_torchrun, cwd, [str(argument) for argument in arguments], env=env)
