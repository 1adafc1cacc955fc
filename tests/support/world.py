"""A center's state machine with a clock that the test moves, and workers that are only their messages."""

from concurrent.futures import Future

import torch

from easgd.protocol import messages as m
from easgd.server.center import Center
from easgd.server.members import Limits
from easgd.util.memory import bytes_of, tensor_of

IDENTITY = m.Identity([("weight", [4])], "float32", data="blobs")
PLAN = m.Plan(
    budget=40, per_epoch=20, evaluate_every=20, metric="loss", maximize=False, patience=None, settings={}, config=""
)


class Notebook:
    """Records that keep what they are given."""

    def __init__(self):
        self.points, self.files = [], {}

    def begin(self, plan, resumed_at):
        self.resumed_at = resumed_at

    def note_change(self, plan, at, changes, reopens):
        self.changes = changes

    def add_points(self, *point):
        self.points.append(point)

    def publish(self, files, summary):
        self.files, written = dict(files), Future()
        written.set_result(None)
        return written


class World:
    def __init__(self, plan=None, **limits):
        self.now, self.plan, self.records = 0.0, plan, Notebook()
        self.center = Center(Limits(**limits), self.records, self.now, lambda: self.now)

    def ask(self, request, values=None):
        payload = b"" if values is None else bytes(bytes_of(torch.tensor(values, dtype=torch.float32)))
        reply, self.payload = m.decode_reply(self.center.handle(m.encode(request, payload), self.now))
        return reply

    def join(self, name, identity=IDENTITY, **fields):
        return Peer(self, name, identity, **fields)

    def restart(self, downtime, snapshot=True):
        state = self.center.state_dict(self.now)
        self.now += downtime
        self.center = Center(self.center.limits, self.records, self.now, lambda: self.now)
        if snapshot:
            self.center.load_state_dict(state, self.now)


class Peer:
    def __init__(self, world, name, identity, instance="first", session=1, resume_info=None, seed=(0, 0, 0, 0)):
        self.world, self.sender, self.sequence, self.reports = world, (name, instance, session), 0, 0
        self.welcome = world.ask(m.Hello(*self.sender, identity, world.plan, resume_info))
        if seed and getattr(self.welcome, "start", None) == "seed":
            world.ask(m.Seed(self.sender, 0), seed)

    def push(self, gap=(1, 1, 1, 1)):
        self.sequence += 1
        return self.world.ask(m.Push(self.sender, self.sequence - 1, 0, 0.5, 0, 1.0), gap)

    def fetch(self, source="center"):
        self.chunk = self.world.ask(m.Fetch(self.sender, source, 0))
        return tensor_of(self.world.payload, torch.float32).tolist()

    def report(self, pulse=None, **fields):
        self.reports += 1
        return self.world.ask(m.Report(self.sender, self.reports, self.reports if pulse is None else pulse, **fields))
