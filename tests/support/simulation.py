"""Workers for the simulator's `World`, and faults on cue."""

from collections import Counter
from functools import partial

import torch

import easgd
from benchmarks.simulator.network import Route
from benchmarks.simulator.world import World
from support.walker import Walker


class Simulation(World):
    def walker(self, name="w", size=5, route=None, step_seconds=0.1, **options):
        pause = partial(self.clock.sleep, step_seconds)
        return Walker(self.connector(name, route), size, before_step=pause, **options)

    def learner(self, name, **options):
        return Learner(self, name, **options)

    def until(self, condition, seconds=600):
        """Let time pass. The condition may take steps."""
        deadline = self.clock.now() + seconds
        while not condition():
            assert self.clock.now() < deadline, "it never happened"
            self.clock.sleep(0.1)

    def worker(self, name):
        return next(worker for worker in self.center.status()["workers"] if worker["id"] == name)

    @property
    def summary(self):
        return self.center.machine.job.outcome

    @property
    def progress(self):
        return (self.center.status()["job"] or {}).get("progress", 0)


class FaultyRoute(Route):
    """`cut(kind, nth, mishap)` befalls the nth request of that kind from now."""

    def __init__(self, **options):
        super().__init__(**options)
        self.cuts, self.on_cut, self._fault = 0, lambda: None, None
        self.mishap = self._mishap

    def cut(self, kind, nth, mishap, delay=3.0):
        self._fault = [f'"{kind}"'.encode(), nth, (mishap, delay)]

    def _mishap(self, request):
        if self._fault and self._fault[0] in request[0]:
            self._fault[1] -= 1
            if not self._fault[1]:
                mishap, self._fault, self.cuts = self._fault[2], None, self.cuts + 1
                self.on_cut()
                return mishap
        return None


class Learner:
    """A worker of a job of one row a step, on a machine of its own. `faults` are actions by step."""

    def __init__(self, world, name, steps=120, step_seconds=0.1, route=None, size=4, faults=(), job=(), **options):
        self.rows, self.weights = [], torch.ones(size, requires_grad=True)
        self._world, self._step_seconds, self._faults = world, step_seconds, dict(faults)
        self.optimizer = easgd.EASGD([self.weights], 0.1, **{"tau": 4, **options}, server=world.connector(name, route))
        self.program = world.clock.start(partial(self._train, steps, dict(job)))

    def _train(self, steps, job):
        self.sampler = easgd.ElasticSampler(self.optimizer, None, 1, steps=steps, **job)
        while not self.sampler.finished:
            for rows in self.sampler:
                self.rows += rows
                self._world.clock.sleep(self._step_seconds)
                self.weights.grad = self.weights.detach().clone()
                self._faults.get(len(self.rows), lambda _: None)(self)
                self.optimizer.step()

    def kill(self):
        self._world.clock.kill(self.program.host)

    def wait(self):
        self._world.clock.result(self.program)
        return self


def times_trained(*learners):
    """For each number of times that rows were trained on, how many rows were."""
    return dict(Counter(Counter(row for learner in learners for row in learner.rows).values()))
