"""Seeded faults against the product's optimizer, sampler, client and center, on a virtual clock.

Each job has three workers that descend a noisy bowl. `invariants.py` is checked after every event.
"""

import logging
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, get_args

import torch

import easgd
from benchmarks.faults.invariants import Invariants
from benchmarks.simulator.center import FULL
from benchmarks.simulator.network import Mishap, Route
from benchmarks.simulator.scheduler import Program
from benchmarks.simulator.world import World
from easgd.protocol.messages import Frames

FAULTS = 100_000
SIZE = 16
FRAGMENTS = 2
MAX_LOSS = 0.25
"""It begins at 1."""
BUDGET = 600
STEP_SECONDS = (0.5, 0.5, 1.0)
MISHAP_CHANCE = 0.25
"""For each request."""
SECONDS_BETWEEN_FAULTS = 6.0
LONGEST_FAULT_SECONDS = 45.0
FAULTY_SECONDS = 900.0
CALM_SECONDS = 900.0
"""A job that has not ended this long after its faults have stopped counts as hanging."""
FULL_AT_THE_END_CHANCE = 0.3
"""For each job."""
MISHAPS = dict(zip(get_args(Mishap), (6, 6, 0.2, 6, 6, 6), strict=True))
KINDS = {
    "kill": 3,
    "pause": 3,
    "partition": 2,
    "slow link": 2,
    "divergence": 2,
    "center's restart": 2,
    "center's pause": 1,
    "full disk": 1,
}
RULES = [
    {"rule": "streaming"},
    {"rule": "streaming", "tau": 4, "delay": 2, "wire": "int8"},
    {"rule": "delayed", "tau": 4, "center_momentum": 0.3, "wire": "int4"},
    {"rule": "elastic", "tau": 4, "wire": "int8"},
    {"rule": "elastic", "tau": "auto"},
]


@dataclass
class Machine:
    """Its worker is started again after it is killed, or has given up after too many divergences or a full disk."""

    number: int
    route: Route
    weights: torch.Tensor = field(default_factory=lambda: torch.empty(0))
    program: Program | None = None
    fault: str | None = None


class Trial:
    """One job through its faults."""

    def __init__(self, seed: int, budget: int = BUDGET, is_calm: bool = False) -> None:
        self.inflicted = Counter[str]()
        self.world = World()
        self._clock = self.world.clock
        self._chance = random.Random(seed)
        self._noise = torch.Generator().manual_seed(seed)
        self._rule = RULES[seed % len(RULES)]
        self._budget = budget
        self._faults_until = 0.0 if is_calm else FAULTY_SECONDS
        self._center_fault: str | None = None
        self._ends_on_a_full_disk = not is_calm and random.Random(f"end {seed}").random() < FULL_AT_THE_END_CHANCE
        self._invariants = Invariants(self.world, budget, FRAGMENTS)
        self._machines = [Machine(number, Route(round_trip=0.05)) for number in range(len(STEP_SECONDS))]

    def run(self) -> dict[str, Any]:
        with self.world:
            for machine in self._machines:
                machine.route.mishap = self._mishap
                self._start(machine)
            if self._ends_on_a_full_disk:
                self._fill_the_disk_at_the_export()
            while not self._has_ended():
                assert self._clock.now() < FAULTY_SECONDS + CALM_SECONDS, f"it hangs: {self.world.center.status()}"
                self._clock.sleep(self._chance.uniform(0, 2 * SECONDS_BETWEEN_FAULTS))
                self._restart_those_that_gave_up()
                if self._is_faulty():
                    self._inflict()
            finals = [machine.weights for machine in self._machines]
            assert all(torch.equal(final, finals[0]) for final in finals), "the workers end with different models"
            summary = self.world.center.machine.job.outcome
            assert summary.status == "completed", summary
            self._invariants.check_the_end()
            loss = float(finals[0].detach().square().mean())
            assert loss < MAX_LOSS, f"the job has learnt little: its loss is {loss}"
            return {"loss": loss, "events": self._clock.events}

    def _fill_the_disk_at_the_export(self) -> None:
        center = self.world.center
        watch = center.watch

        def fill(request: Frames, answer: Callable[[], Frames]) -> Frames:
            if b'"Upload"' in request[0] and self._ends_on_a_full_disk:
                self._ends_on_a_full_disk = False
                self.inflicted["full disk at the end"] += 1
                center.disk.is_full = True
                mend = partial(setattr, center.disk, "is_full", False)
                self._clock.call_at(self._clock.now() + self._chance.uniform(1, 2 * LONGEST_FAULT_SECONDS), mend)
            return watch(request, answer)

        center.watch = fill

    def _is_faulty(self) -> bool:
        """A center whose job has ended is left alone, since a real one would have exited."""
        job = self.world.center.machine.job
        return self._clock.now() < self._faults_until and not (job and job.outcome)

    def _has_ended(self) -> bool:
        programs = [machine.program for machine in self._machines]
        return all(program.result.done() and not program.result.exception() for program in programs)

    def _start(self, machine: Machine) -> None:
        machine.program = self._clock.start(partial(self._train, machine))

    def _train(self, machine: Machine) -> None:
        weights = machine.weights = torch.ones(SIZE, requires_grad=True)
        server = self.world.connector(f"w{machine.number}", machine.route)
        optimizer = easgd.EASGD([weights], 0.1, server=server, fragments=FRAGMENTS, **self._rule)
        sampler = easgd.ElasticSampler(
            optimizer,
            None,
            1,
            steps=self._budget,
            evaluate=lambda: {"loss": float(weights.detach().square().mean())},
            evaluate_every=self._budget // 4,
        )
        while not sampler.finished:
            for rows in sampler:
                self._clock.sleep(STEP_SECONDS[machine.number])
                weights.grad = weights.detach() + 0.3 * torch.randn(SIZE, generator=self._noise)
                self._invariants.note_training(f"w{machine.number}", rows)
                optimizer.step()

    def _restart_those_that_gave_up(self) -> None:
        for machine in self._machines:
            result = machine.program.result
            if result.done() and machine.fault != "kill" and (error := result.exception()):
                if not isinstance(error, easgd.DivergedError) and FULL not in str(error):
                    raise error
                self._clock.kill(machine.program.host)
                self._start(machine)

    def _mishap(self, request: Frames) -> tuple[Mishap, float] | None:
        if self._chance.random() > MISHAP_CHANCE or not self._is_faulty():
            return None
        mishap = self._chance.choices(list(MISHAPS), list(MISHAPS.values()))[0]
        self.inflicted[mishap] += 1
        # Mostly a moment, and now and then longer than any timeout.
        return mishap, min(LONGEST_FAULT_SECONDS, self._chance.lognormvariate(-2.0 if mishap == "late" else 0.0, 1.7))

    def _inflict(self) -> None:
        kind = self._chance.choices(list(KINDS), list(KINDS.values()))[0]
        seconds = LONGEST_FAULT_SECONDS * self._chance.random() ** 3
        machine = self._chance.choice(self._machines)
        if kind.startswith(("center", "full")):
            if self._center_fault:
                return
            self._center_fault = kind
            mend = self._fail_center(kind, seconds)
            clear = partial(setattr, self, "_center_fault", None)
        else:
            if machine.fault or machine.program.result.done():
                return
            machine.fault = kind
            mend = self._fail_worker(machine, kind, seconds)
            clear = partial(setattr, machine, "fault", None)
        self.inflicted[kind] += 1
        self._clock.call_at(self._clock.now() + seconds, lambda: (mend(), clear()))

    def _fail_center(self, kind: str, seconds: float) -> Callable[[], object]:
        """Returns what ends the fault."""
        center = self.world.center
        if kind == "center's pause":
            center.host.paused_until = self._clock.now() + seconds
            return lambda: None
        if kind == "full disk":
            center.disk.is_full = True
            return partial(setattr, center.disk, "is_full", False)
        center.kill()
        if self._chance.random() < 0.3:
            center.disk.snapshot = None
        return center.start

    def _fail_worker(self, machine: Machine, kind: str, seconds: float) -> Callable[[], object]:
        route = machine.route
        if kind == "kill":
            self._clock.kill(machine.program.host)
            return partial(self._start, machine)
        if kind == "partition":
            route.is_partitioned = True
            return partial(setattr, route, "is_partitioned", False)
        if kind == "slow link":
            speed = route.up.bytes_per_second
            route.up.bytes_per_second = 200.0
            return partial(setattr, route.up, "bytes_per_second", speed)
        if kind == "pause":
            machine.program.host.paused_until = self._clock.now() + seconds
        else:
            machine.weights.detach()[-1:] = torch.nan
        return lambda: None


def run_job(seed: int, **options: Any) -> tuple[dict[str, Any], Counter[str]]:
    """A failure names the command that repeats it."""
    trial = Trial(seed, **options)
    try:
        return trial.run(), trial.inflicted
    except Exception as error:
        arguments = ", ".join([str(seed), *(f"{key}={value!r}" for key, value in options.items())])
        error.add_note(f"At {trial.world.clock.now():.3f} s. To repeat it: {__name__}.run_job({arguments})")
        raise


def run(folder: Path, faults: int = FAULTS) -> dict[str, Any]:
    """Any hang or broken invariant ends it with an error."""
    logging.getLogger("easgd").disabled = True
    torch.set_num_threads(1)
    began = time.process_time()
    inflicted = Counter[str]()
    jobs = []
    while inflicted.total() < faults:
        job, own = run_job(len(jobs))
        jobs.append(job)
        inflicted += own
    return {
        "faults": inflicted.total(),
        "faults_by_kind": dict(inflicted.most_common()),
        "jobs": len(jobs),
        "events": sum(job["events"] for job in jobs),
        "worst_loss": max(job["loss"] for job in jobs),
        "worst_calm_loss": max(run_job(seed, is_calm=True)[0]["loss"] for seed in range(2 * len(RULES))),
        "processor_seconds": round(time.process_time() - began),
    }
