"""The streaming rule with a center: its mirrors, and workers on virtual links that are slow or fail."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import easgd
from benchmarks.simulator.network import Route
from easgd.protocol import messages as m
from easgd.protocol.mirror import Mirror
from easgd.util.memory import digest
from support.models import flat
from support.simulation import FaultyRoute

SIZE = 40_000


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(["int2", "int4", "int8", "float32", None]), st.integers(0, 3)), min_size=1))
def test_a_copy_equals_its_mirror_through_lost_replies_and_late_requests_and_reaches_the_center(requests):
    generator, mirror, sent = torch.Generator().manual_seed(0), Mirror(), []
    center, copy = torch.zeros(700), torch.zeros(700)

    def follow(wire, fault=0):
        request = m.Follow(("w", "i", 1), 0, 700, len(sent), wire, None if sent else digest(copy))
        if fault == 1:  # its first reply is lost
            mirror.answer(request, center)
        if fault == 2 and sent:  # one from a connection that was given up
            mirror.answer(sent[-1], center)
        mirror.answer(request, center).apply_(copy)
        sent.append(request)
        assert torch.equal(copy, mirror.values)

    for wire, fault in requests:
        center += torch.randn(700, generator=generator)
        follow(wire, fault)
    for _ in range(20):
        follow("int2")
    torch.testing.assert_close(copy, center, rtol=0, atol=1e-4)


class Streamer:
    def __init__(self, world, name, route=None, seed=0, **options):
        self.point = nn.Parameter(torch.randn(SIZE, generator=torch.Generator().manual_seed(seed)))
        self.point.grad = torch.randn(SIZE, generator=torch.Generator().manual_seed(9))
        self.expected, self._clock = self.point.detach().clone(), world.clock
        options = {"rule": "streaming", "server": world.connector(name, route)} | options
        self.optimizer = easgd.ElasticOptimizer(torch.optim.SGD([self.point], 0.01), **options)

    def step(self, count=1):
        for _ in range(count):
            self._clock.sleep(0.1)
            self.optimizer.step()
            if self.point.grad is not None:  # taking the center's weights drops it
                self.expected -= 0.01 * self.point.grad

    def take_periods(self, count):
        until = self.optimizer.stats().exchanges + count
        while self.optimizer.stats().exchanges < until:
            self.step()


@pytest.mark.parametrize("options", [{"wire": "int2"}, {"rule": "delayed", "tau": 1, "wire": "int4", "alpha": 1}])
def test_a_lone_worker_loses_nothing_to_rounding_or_to_cut_connections(world, options):
    worker = Streamer(world, "w", route := FaultyRoute(round_trip=0.02), **options)
    for fault in [("Follow", 7, "lost reply"), ("Push", 2, "lost reply"), ("Push", 3, "reordered")]:
        route.cut(*fault)
        worker.take_periods(8)
    worker.point.grad.zero_()
    worker.take_periods(12)
    worker.optimizer.finish()
    assert route.cuts == 3
    torch.testing.assert_close(flat(worker.optimizer.center()), worker.expected, rtol=1e-4, atol=2e-3)


def test_a_fragment_takes_one_request_and_one_reply_with_short_headers(world):
    (worker := Streamer(world, "w", Route(round_trip=0.02), wire="int2")).take_periods(2)
    seen = []

    def watch(request, answer):
        reply = answer()
        seen.append((type(m.decode_request(request)[0]), len(request[0]) + len(reply[0])))
        return reply

    world.center.watch = watch
    worker.take_periods(3)
    assert {kind for kind, _ in seen} - {m.Report} == {m.Push}
    assert max(size for kind, size in seen if kind is m.Push) < 240


def test_joining_looking_and_leaving_cost_a_quarter_of_a_copy_on_a_slow_link(world):
    (first := Streamer(world, "first", wire="float32")).step()
    first.optimizer.finish()
    late = Streamer(world, "late", route := Route(50_000), seed=1, alpha=1.0)  # an exact copy would take over 3 s
    late.step()
    assert route.down.carried < 1.5 * SIZE
    torch.testing.assert_close(late.point, first.point, rtol=0, atol=0.05)
    late.take_periods(5)
    down, up = route.down.carried, route.up.carried
    late.optimizer.center()
    late.optimizer.finish()
    assert route.down.carried - down < 3 * SIZE and route.up.carried - up < 2 * SIZE
    exact = world.center.weights()
    torch.testing.assert_close(flat(late.optimizer.center()), exact, rtol=0, atol=2e-3)
    torch.testing.assert_close(exact, first.point.detach(), rtol=0, atol=1e-4)  # no gradient, and no rounding sent


def test_steps_go_on_through_an_outage_and_reach_a_center_that_has_restarted(world):
    (worker := Streamer(world, "w")).take_periods(3)
    waited = worker.optimizer.stats().wait_seconds
    world.center.kill()
    worker.step(50)
    assert worker.optimizer.stats().wait_seconds == waited
    world.center.start()
    worker.take_periods(4)
    worker.optimizer.finish()
    torch.testing.assert_close(flat(worker.optimizer.center()), worker.expected, rtol=1e-3, atol=0.01)
