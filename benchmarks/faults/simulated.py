"""Seeded faults against the center's state machine and the workers' sessions and leases, on a virtual clock.

The sockets, the threads and the optimizer are left out. Each worker descends a noisy bowl, in two fragments.
"""

import copy
import heapq
import logging
import random
from collections import Counter
from collections.abc import Generator, Iterable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from easgd.core.fragments import split_into_fragments
from easgd.exchange.base import Update
from easgd.exchange.client import transfers
from easgd.exchange.client.center_copy import CenterCopy
from easgd.exchange.client.session import Session
from easgd.exchange.client.store import LocalStore
from easgd.protocol import messages as m
from easgd.server.center import Center
from easgd.server.members import Limits

WORKERS, SIZE, TAU, STEP_SECONDS = 4, 16, 8, 0.5
FAULTS_A_JOB, SECONDS_BETWEEN_FAULTS, LONGEST_FAULT_SECONDS = 50, 12.0, 60.0
KINDS = {"kill": 3, "freeze": 3, "partition": 3, "lost replies": 2, "slow link": 3, "center kill": 1, "divergence": 2}
PLAN = m.Plan(5000, 5000, 500, "loss", False, None, {}, "")
IDENTITY = m.Identity([("x", [SIZE])], "float32")
FRAGMENTS = split_into_fragments(SIZE, 2)

Process = Generator[float, None, Any]
"""It yields the seconds that it waits."""


class _SessionEndedError(Exception):
    pass


class _Worker:
    def __init__(self, world: "_World", slot: int) -> None:
        self.world, self.slot, self.x = world, slot, torch.ones(SIZE)
        self.store = LocalStore(torch.ones(SIZE), FRAGMENTS)
        self.session, self.copy = Session(f"w{slot}", "the center"), CenterCopy(self.store)
        self.leases, self.steps, self.restarted_in = self.session.take_part_in(PLAN), 0, 0
        self.leases.lease_size = 2
        self.is_dead = False
        world.start(self, self.heartbeats())
        world.start(self, self.train())

    @property
    def has_ended(self) -> bool:
        return bool(self.leases.reply and self.leases.reply.summary)

    def ask(self, request: m.Request, payload: m.Buffer = b"", is_bulk: bool = False) -> Process:
        world, frames = self.world, m.encode(request, bytes(payload))
        while True:
            fault = world.faults.get(self.slot)
            for _ in range(15 if is_bulk and fault == "slow link" else 0):  # longer than a silent worker is allowed
                self.session.note_alive(waits_for_link=True)
                yield 1.0
            yield 0.05
            if world.center and fault != "partition":
                reply, data = m.decode_reply(world.center.handle(frames, world.now))
                if isinstance(reply, m.Refused):
                    raise RuntimeError(reply.reason)
                if fault != "lost replies" or world.chance.random() < 0.5:
                    return reply, bytes(data)
            yield 1.0

    def transfer(self, calls: Iterable[transfers.Call]) -> Process:
        for call in calls:
            reply, payload = yield from self.ask(call.request, call.payload, is_bulk=True)
            if isinstance(reply, m.Rejoin):
                raise _SessionEndedError(reply.reason)
            call.on_reply(reply, payload)
        return reply

    def heartbeats(self) -> Process:
        while not self.has_ended:
            if report := self.session.report():
                reply, _ = yield from self.ask(report)
                self.session.absorb(report, reply) if isinstance(reply, m.ReportReply) else self.session.note_ended(
                    report.sender[2]
                )
            yield 0.5

    def train(self) -> Process:
        reason = None
        while not self.has_ended:
            try:
                yield from self.join(reason)
                while not self.has_ended:
                    yield from self.work()
            except _SessionEndedError as ended:
                reason = ended.args[0]

    def join(self, reason: str | None) -> Process:
        session = self.session
        session.begin(reason)
        while not isinstance(welcome := (yield from self.ask(session.hello(IDENTITY)))[0], m.Welcome):
            yield 0.5
        session.note_welcome(welcome)
        if welcome.start == "seed":
            yield from self.transfer(self.copy.seed(session))
            session.note_member(welcome)
        for fragment in FRAGMENTS:
            yield from self.transfer(self.copy.fetch(session, fragment))
        if session.unfit_since > self.restarted_in:
            self.x, self.restarted_in = self.store.values.clone(), session.number

    def work(self) -> Process:
        session, leases = self.session, self.leases
        if owed := leases.eval_task():
            yield from self.transfer(transfers.download(session, owed[0].source, 0, center := torch.empty(SIZE)))
            leases.answer(*owed, {"loss": float(center.square().mean())})
        if taken := leases.take():
            yield STEP_SECONDS
            self.x -= 0.05 * (self.x + torch.randn(SIZE, generator=self.world.noise))
            self.world.trained.update([taken.number])
            self.steps, leases.activity = self.steps + 1, "training"
            leases.note_trained(taken, [(taken, 1)])
            session.note_step(STEP_SECONDS)
            if self.steps % TAU == 0:
                yield from self.exchange()
        elif leases.exhausted and leases.needs_exchange():
            leases.activity = "waiting"
            yield from self.exchange()
        else:
            session.note_alive()
            yield 0.25
            yield from self.transfer(
                [transfers.Call(m.Fetch(session.sender, "latest", 0))]
            )  # learns of a session's end

    def exchange(self) -> Process:
        session, leases = self.session, self.leases
        for fragment in FRAGMENTS:
            chunk = yield from self.transfer(self.copy.fetch(session, fragment))
            gap = self.x[fragment.span] - self.store.values[fragment.span]
            if not gap.isfinite().all():
                yield from self.transfer([transfers.Call(m.Diverged(session.sender, leases.spent()))])
            covered = leases.cover(session.number, fragment.index, len(FRAGMENTS))
            payload_of = partial(self.store.outgoing, Update(fragment, gap, gap.norm()))
            yield from self.transfer(
                transfers.push(session, fragment.start, len(fragment), payload_of, None, 1 / chunk.workers, 1.0, 0)
            )
            leases.confirm(session.number, fragment.index, covered)
            self.x[fragment.span] -= 0.5 * gap


class _World:
    def __init__(self, seed: int) -> None:
        self.now, self.chance, self.noise = 0.0, random.Random(seed), torch.Generator().manual_seed(seed)
        self.faults: dict[int | str, str] = {}
        self.trained, self.inflicted = Counter[int](), Counter[str]()
        self._queue: list[tuple[float, int, _Worker | None, Process]] = []
        self._order, self._snapshot = count(), None
        self._records = mock.Mock(conclude=lambda ticket, summary: lambda: summary)
        self.center: Center | None = Center(Limits(), self._records, self.now, lambda: self.now)
        self.workers: list[_Worker] = []

    def start(self, worker: _Worker | None, process: Process, after: float = 0.0) -> None:
        heapq.heappush(self._queue, (self.now + after, next(self._order), worker, process))

    def run(self, faults: int) -> dict[str, Any]:
        self.workers = [_Worker(self, slot) for slot in range(WORKERS)]
        self.start(None, self._keep_house())
        self.start(None, self._inflict(faults))
        while self.faults or not self._has_ended():
            self.now, _, worker, process = heapq.heappop(self._queue)
            if self.now > 20 * PLAN.budget * STEP_SECONDS:
                raise TimeoutError("the job hangs")
            if worker and self.faults.get(worker.slot) == "freeze":
                self.start(worker, process, 1.0)
            elif not (worker and worker.is_dead) and (seconds := next(process, None)) is not None:
                self.start(worker, process, seconds)
        summary = self.center.job.outcome
        return {
            "status": summary.status,
            "batches_that_the_center_counts": self.center.job.ledger.totals.batches,
            "batches_never_trained_on": PLAN.budget - len(self.trained),
            "test_loss": summary.metrics["test"]["loss"],
        }

    def _has_ended(self) -> bool:
        return bool(self.center and self.center.job and self.center.job.outcome)

    def _keep_house(self) -> Process:
        for second in count(1):
            yield 1.0
            if self.center:
                self.center.keep_watch(self.now)
                if second % 15 == 0:
                    self._snapshot = copy.deepcopy(self.center.state_dict(self.now)) or self._snapshot

    def _inflict(self, faults: int) -> Process:
        while self.inflicted.total() < faults:
            yield self.chance.uniform(0, 2 * SECONDS_BETWEEN_FAULTS)
            kind, slot = self.chance.choices(list(KINDS), list(KINDS.values()))[0], self.chance.randrange(WORKERS)
            if self._has_ended():
                return
            if (victim := "center" if kind == "center kill" else slot) not in self.faults:
                self.inflicted[kind] += 1
                self.start(None, self._fault(kind, victim, slot))

    def _fault(self, kind: str, victim: int | str, slot: int) -> Process:
        self.faults[victim] = kind
        if kind == "center kill":
            self.center = None
        self.workers[slot].is_dead |= kind == "kill"
        if kind == "divergence":
            self.workers[slot].x[-1] = torch.nan
        yield self.chance.uniform(0, LONGEST_FAULT_SECONDS)
        if kind == "kill":
            self.workers[slot] = _Worker(self, slot)
        if kind == "center kill":
            self.center = Center(Limits(), self._records, self.now, lambda: self.now)
            if self._snapshot and self.chance.random() < 0.7:  # otherwise its disk is lost too
                self.center.load_state_dict(copy.deepcopy(self._snapshot), self.now)
        del self.faults[victim]


def run_job(seed: int, faults: int = FAULTS_A_JOB) -> tuple[dict[str, Any], Counter[str]]:
    world = _World(seed)
    with mock.patch("time.time", lambda: world.now), mock.patch.object(logging.getLogger("easgd"), "disabled", True):
        return world.run(faults), world.inflicted


def run(folder: Path) -> dict[str, Any]:
    jobs, faults = zip(*(run_job(seed) for seed in range(20)), strict=True)
    return {
        "faults": dict(sum(faults, Counter())),
        "jobs": dict(Counter(job["status"] for job in jobs)),
        "jobs_off_budget": sum(job["batches_that_the_center_counts"] != PLAN.budget for job in jobs),
        "batches_never_trained_on": sum(job["batches_never_trained_on"] for job in jobs),
        "worst_test_loss": max(job["test_loss"] for job in jobs),
        "worst_calm_test_loss": max(run_job(seed, faults=0)[0]["test_loss"] for seed in range(20)),
    }
