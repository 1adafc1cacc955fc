"""One timed run: real processes on hosts of their own, with steps padded to a fixed time.

The clock starts when all have joined. easgd's model is whatever its center holds when the time is up.
"""

import logging
import math
import multiprocessing
import os
import shutil
import statistics
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.quality import contenders
from benchmarks.quality.jobs import Job
from benchmarks.quality.plan import GLANCES, STEP_SECONDS, Scenario, Settings, Trainee, easgd_worker
from benchmarks.quality.rounds import plan_rounds
from benchmarks.quality.router import TunnelHost, route
from easgd.core.step_length import Length
from easgd.protocol.security import Address, Keys
from easgd.server.members import Limits
from easgd.server.service import Service
from easgd.server.zmq_front import ZmqFront
from easgd.util.tensor_files import save_tensors

CENTER_PORT = 29600
MOMENTS = 5
"""So often the center's loss is measured."""
PATIENCE = 6
"""A run that lasts this many times its budget has hung."""
_FORK = multiprocessing.get_context("fork")


class Padding:
    """Makes a step's own arithmetic last `seconds`. Whatever a method does to exchange comes on top."""

    def __init__(self, worker: Trainee, seconds: float) -> None:
        self._worker, self._seconds, self._debt = worker, seconds, 0.0
        worker.local.register_step_post_hook(self._sleep)

    def train(self, progress: float) -> None:
        self._ends_at = time.monotonic() + self._seconds - self._debt
        self._worker.train(progress)

    def _sleep(self, *_: object) -> None:
        time.sleep(max(0.0, self._ends_at - time.monotonic()))
        self._debt = time.monotonic() - self._ends_at  # what a busy core adds to one step comes off the next


@dataclass
class Run:
    job: Job
    scenario: Scenario
    method: str
    settings: Settings
    seed: int
    folder: Path

    def measure(self) -> dict[str, float]:
        """Call it in a process of its own, which it leaves in another network."""
        scenario, judge = self.scenario, Trainee(self.job, self.seed, self.settings["lr"])
        self._seconds, self._speeds = self.job.time * STEP_SECONDS, scenario.speeds[: self.settings.get("workers")]
        workers, has_center = len(self._speeds), self.method in ("ours", "paper")
        rate = scenario.bytes_per_second(judge.layout.size)
        rates = [rate] * workers + [None] * has_center
        self._hosts = [TunnelHost(number, rate) for number, rate in enumerate(rates if rate else rates[:1])]
        self._hosts *= len(rates) // len(self._hosts)  # a free link is one host's loopback
        if scenario.shares_center_link:
            self._hosts[-1] = self._hosts[0]
        self._began, self._steps = _FORK.RawValue("d"), _FORK.RawArray("q", workers)
        self._ready, self._children = _FORK.Barrier(workers + 1, timeout=120), []
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        try:
            self._start("router", 0, route, self._hosts, scenario.round_trip * STEP_SECONDS, lambda: self._began.value)
            if has_center:
                self._start("center", workers, self._serve)
            train = self._train_by_the_clock if has_center or self.method == "allreduce" else self._train_in_rounds
            running = [self._start(f"worker-{rank}", rank, train, rank, 0) for rank in range(workers)]
            self._ready.wait()
            self._began.value = time.monotonic()
            for kill in range(1, scenario.kills + 1):
                self._sleep_until(kill / (scenario.kills + 1))
                running[rank := (kill - 1) % workers].kill()
                running[rank] = self._start(f"worker-{rank}-{kill}", rank, train, rank, kill)
            result = self._await_result(running)
        finally:
            for child in self._children:
                child.kill()
        figures = {"seconds": round(result["seconds"], 1)} | ({"steps": sum(self._steps)} if any(self._steps) else {})
        figures |= {name: round(result[name], 2) for name in ("period", "gain") if name in result}
        if result.get("earlier"):
            figures["losses"] = [judge.judge([center], "test")["loss"] for center in result["earlier"]]
        return {"loss": judge.judge(result["candidates"], "test")["loss"]} | figures

    def _start(self, name: str, host: int, action: Callable[..., None], *arguments: Any) -> Any:
        def run() -> None:
            log = os.open(self.folder / f"{name}.log", os.O_WRONLY | os.O_CREAT)
            os.dup2(log, 1), os.dup2(log, 2)
            logging.basicConfig(level=logging.INFO)
            self._hosts[host].enter()
            os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
            try:
                action(*arguments)
                time.sleep(PATIENCE * self._seconds)  # the others may still need this one's sockets
            except BaseException:
                traceback.print_exc()
            os._exit(1)

        self._children.append(child := _FORK.Process(target=run))
        child.start()
        return child

    def _await_result(self, workers: list[Any]) -> dict[str, Any]:
        while not (self.folder / "result.pt").exists():
            if self._progress() > PATIENCE or not all(worker.is_alive() for worker in workers):
                raise ChildProcessError(f"a process of {self.method} failed or hung; see {self.folder}")
            time.sleep(0.1)
        return torch.load(self.folder / "result.pt")

    def _progress(self) -> float:
        return (time.monotonic() - self._began.value) / self._seconds if self._began.value else -math.inf

    def _sleep_until(self, progress: float) -> None:
        while self._progress() < progress:
            time.sleep(0.002)

    def _hand_over(self, candidates: list[Tensor], **more: Any) -> None:
        result = {"candidates": candidates, "seconds": self._progress() * self._seconds}
        save_tensors(self.folder / "result.pt", result | more)

    def _serve(self) -> None:
        service = Service(self.folder / "center", Limits())
        front = ZmqFront(Address.parse(f"{self._hosts[-1].address}:{CENTER_PORT}"), Keys.find())
        threading.Thread(target=front.serve, args=(service, lambda: False), daemon=True).start()
        center = service._center
        copies, gains, periods = [], [], []
        self._sleep_until(0)
        for glance in range(1, GLANCES + 1):
            time.sleep(max(0.0, (glance / GLANCES - self._progress()) * self._seconds))
            if glance % (GLANCES // MOMENTS) == 0:
                copies.append(center.weights.values.clone())
            gains.append((center.weights.arrivals.length or Length()).gain or 1.0)
            periods.append(
                min(member.history.period or math.inf for member in list(center.members) if not member.ended)
            )
        figures = {"gain": statistics.fmean(gains), "period": statistics.median(periods) / STEP_SECONDS}
        is_plotted = self.scenario.name == "uneven" and self.job.lr and self.method == "ours"
        self._hand_over(copies[-1:], earlier=copies[:-1] if is_plotted else [], **figures)

    def _train_by_the_clock(self, rank: int, life: int) -> None:
        worker = easgd_worker(self.job, self.scenario, self.method, self.settings, self.seed, rank)
        worker.next_batch += self._steps[rank] * len(self._speeds)
        padding = Padding(worker, seconds := STEP_SECONDS / self._speeds[rank])
        if self.method == "allreduce":
            contenders.join_group(rank, [host.address for host in self._hosts])
            worker.couple()
        else:
            worker.couple(server=f"{self._hosts[-1].address}:{CENTER_PORT}", worker_id=f"worker-{rank}-{life}")
        worker.controls.join()
        if not life:
            self._ready.wait()
            self._sleep_until(0)
        while (progress := self._progress()) + seconds / self._seconds < 1:
            padding.train(progress + seconds / self._seconds / 2)
            self._steps[rank] += 1
        print(worker.optimizer.stats(), flush=True)
        if self.method == "allreduce" and rank == 0:
            self._hand_over([worker.layout.flatten(worker.optimizer.center())])
        time.sleep(PATIENCE * self._seconds)  # collecting the optimizer would end its last transfers

    def _train_in_rounds(self, rank: int, _: int) -> None:
        worker = Trainee(self.job, self.seed, self.settings["lr"], rank, len(self._speeds))
        rounds = plan_rounds(self.method, self.settings, self.scenario, self.job.time, worker.layout.tensors)
        steps, seconds = rounds.steps[rank], STEP_SECONDS / self._speeds[rank]
        padding = None if self.method == "ddp" else Padding(worker, seconds)
        contender = contenders.start(self.method, worker, self.settings, rounds, rank, [h.address for h in self._hosts])
        self._ready.wait()
        self._sleep_until(0)
        for number in range(rounds.count):
            for step in range(steps) if padding else ():
                padding.train((number + (step + 0.5) / steps) / rounds.count)
                contender.after_step(number, step + 1)
            if not padding:  # DDP exchanges inside its backward pass, so its padding comes first
                time.sleep(steps * seconds)
                worker.train((number + 0.5) / rounds.count, steps)
        if rank == 0:
            self._hand_over(contender.candidates())
        time.sleep(PATIENCE * self._seconds)
