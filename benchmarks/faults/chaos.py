"""A job on four hosts, through seeded faults. It must end with every sample trained on, at a calm run's loss."""

import importlib
import multiprocessing
import os
import random
import secrets
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from benchmarks.faults.padded import outcome, read_log, worker_arguments
from benchmarks.lab import HUB, Host, Lab, wait_until
from easgd.util.files import write_text

WORKERS, FAULTS, ROWS = 4, 150, 112_000
KINDS = {"kill": 3, "freeze": 3, "partition": 3, "slow link": 3, "center kill": 1, "divergence": 1}
SECONDS_BETWEEN_FAULTS = 1.2
# Shorter than the defaults, so that faults of a few seconds land on both sides of each.
CENTER_FLAGS = ["--lost-after", "2", "--absence", "4", "--snapshot-every", "1"]
LONGEST_FAULT_SECONDS = 6.0
ADDRESS = f"{HUB}:29600"


def _run_module(module: str, arguments: list[str], host: Host | None, log: Path, token: str) -> None:
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if host:
        host.enter()
    os.environ["EASGD_TOKEN"], sys.argv = token, [module, *arguments]
    sys.exit(importlib.import_module(module).main())


class Cluster:
    """Processes are forked from one that has imported torch, or two cores could not replace them this fast."""

    def __init__(self, lab: Lab) -> None:
        self._lab, self._token = lab, secrets.token_urlsafe()
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["torch._dynamo", "easgd.train", "easgd.center"])
        self._hosts = [lab.host() for _ in range(WORKERS)]
        self.center = self._start_center()
        self.workers = [self._start_worker(slot) for slot in range(WORKERS)]

    def inflict(self, fault: str, slot: int, chance: random.Random) -> Callable[[], None]:
        """Returns what ends the fault."""
        if fault == "partition":
            self._hosts[slot].plug(False)
            return lambda: self._hosts[slot].plug(True)
        if fault == "slow link":
            self._hosts[slot].shape(*[chance.uniform(0.2, 2)] * 2)
            return lambda: self._hosts[slot].shape(None, None)
        if fault == "divergence":
            write_text(self._lab.folder / f"steps-{slot}.poison", chance.choice(["nan", "1e4"]))
            return lambda: None
        process = self.center if fault == "center kill" else self.workers[slot]
        if not process.is_alive() or process.pid is None:
            raise RuntimeError(f"{process.name} ended by itself, with code {process.exitcode}; see {self._lab.folder}")
        pid = process.pid
        if fault == "freeze":
            os.kill(pid, signal.SIGSTOP)
            return lambda: os.kill(pid, signal.SIGCONT)
        process.kill()
        process.join(10)
        if fault == "kill":
            return lambda: self.workers.__setitem__(slot, self._start_worker(slot))
        return lambda: setattr(self, "center", self._start_center())

    def _start_center(self) -> BaseProcess:
        folder = str(self._lab.folder / "center")
        return self._start("center", "easgd.center", ["--listen", ADDRESS, "--dir", folder, *CENTER_FLAGS], None)

    def _start_worker(self, slot: int) -> BaseProcess:
        arguments = worker_arguments(self._lab.folder, slot, ADDRESS, f"task.rows={ROWS}", "checkpoint.every_steps=100")
        return self._start(f"w{slot}", "easgd.train", arguments, self._hosts[slot])

    def _start(self, name: str, module: str, arguments: list[str], host: Host | None) -> BaseProcess:
        log = self._lab.folder / f"{name}.log"
        process = self._context.Process(target=_run_module, name=name, args=(module, arguments, host, log, self._token))
        process.start()
        self._lab.adopt(process.pid or 0)
        return process


def run(folder: Path) -> dict[str, Any]:
    return run_with(FAULTS, folder / "faults") | {"calm": run_with(0, folder / "calm")}


def run_with(faults: int, folder: Path) -> dict[str, Any]:
    chance, inflicted = random.Random(0), Counter[str]()
    with Lab(folder) as lab:
        cluster = Cluster(lab)
        wait_until(lambda: all(read_log(folder / f"steps-{slot}") for slot in range(WORKERS)), "the workers to start")
        began = next_fault = time.monotonic()
        cures: dict[int | str, tuple[float, Callable[[], None]]] = {}  # faults overlap, one for each victim
        while inflicted.total() < faults or cures:
            time.sleep(0.05)
            for victim in [victim for victim, (due, _) in cures.items() if due <= time.monotonic()]:
                cures.pop(victim)[1]()
            if inflicted.total() < faults and time.monotonic() >= next_fault:
                fault = chance.choices(list(KINDS), list(KINDS.values()))[0]
                slot, seconds = chance.randrange(WORKERS), chance.uniform(0, LONGEST_FAULT_SECONDS)
                if (victim := "center" if fault == "center kill" else slot) not in cures:
                    cures[victim] = time.monotonic() + seconds, cluster.inflict(fault, slot, chance)
                    inflicted[fault] += 1
                    next_fault += SECONDS_BETWEEN_FAULTS
        processes = [*cluster.workers, cluster.center]
        wait_until(lambda: not any(process.is_alive() for process in processes), "the job to end", 600)
        seconds = time.monotonic() - began
    codes = [process.exitcode for process in processes]
    return {"faults": dict(inflicted), "seconds": seconds, "exit_codes": codes, **outcome(folder, ROWS)}
