"""The streaming rule with a center: its mirrors and shares, and real workers on links that are slow or fail."""

import signal
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import easgd
from easgd.protocol import messages as m
from easgd.protocol.mirror import Mirror
from easgd.util.memory import digest
from support import runs
from support.centers import Center, Proxy
from support.models import flat
from support.processes import wait_until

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


@pytest.fixture
def center(tmp_path):
    return Center(tmp_path / "center")


def walker(address, seed=0, **options):
    point = nn.Parameter(torch.randn(SIZE, generator=torch.Generator().manual_seed(seed)))
    point.grad = torch.randn(SIZE, generator=torch.Generator().manual_seed(9))
    options = {"rule": "streaming", "server": address} | options
    return point, easgd.ElasticOptimizer(torch.optim.SGD([point], 0.01), **options)


def step_until(optimizer, condition):
    wait_until(lambda: optimizer.step() or condition(), "the worker's exchanges", 60)


def take_periods(optimizer, count):
    until = optimizer.stats().exchanges + count
    step_until(optimizer, lambda: optimizer.stats().exchanges >= until)


@pytest.mark.parametrize("options", [{"wire": "int2"}, {"rule": "delayed", "tau": 1, "wire": "int4", "alpha": 1}])
def test_a_lone_worker_loses_nothing_to_rounding_or_to_cut_connections(center, options):
    with Proxy(center) as proxy:
        point, optimizer = walker(proxy.address, **options)
        for cuts, fault in enumerate([("Follow", 7, "reply"), ("Push", 2, "reply"), ("Push", 3, "midway")], 1):
            proxy.cut(*fault)
            step_until(optimizer, lambda cuts=cuts: proxy.cuts == cuts)
            take_periods(optimizer, 3)
        expected = walker(center.address)[0].detach() - 0.01 * optimizer.state_dict()["elastic"]["step"] * point.grad
        point.grad.zero_()
        take_periods(optimizer, 12)  # or the last update, which no other corrects, would depend on the clock
        optimizer.finish()
    torch.testing.assert_close(flat(optimizer.center()), expected, rtol=1e-4, atol=2e-3)


def test_joining_looking_and_leaving_cost_a_quarter_of_a_copy_on_a_slow_link(center):
    first, seeder = walker(center.address, wire="float32")
    seeder.step()
    seeder.finish()
    with Proxy(center, bytes_per_second=50_000) as proxy:  # an exact copy would take over 3 s
        point, optimizer = walker(proxy.address, seed=1, alpha=1.0)
        optimizer.step()
        assert proxy.bytes_down < 1.5 * SIZE
        torch.testing.assert_close(point, first, rtol=0, atol=0.05)
        take_periods(optimizer, 5)
        before = proxy.bytes_down, proxy.bytes_up
        optimizer.center()
        optimizer.finish()
        assert proxy.bytes_down - before[0] < 3 * SIZE and proxy.bytes_up - before[1] < 2 * SIZE
    center.stop()
    (exact,) = center.snapshot()["center"].values()
    torch.testing.assert_close(flat(optimizer.center()), exact, rtol=0, atol=2e-3)
    torch.testing.assert_close(exact, first.detach(), rtol=0, atol=1e-4)  # it had no gradient, and sent no rounding


def test_steps_go_on_through_an_outage_and_reach_a_center_that_has_restarted(center):
    point, optimizer = walker(center.address)
    take_periods(optimizer, 3)
    waited = optimizer.stats().wait_seconds
    center.stop(signal.SIGKILL)
    for _ in range(50):
        optimizer.step()
        time.sleep(0.01)
    assert optimizer.stats().wait_seconds - waited < 0.2
    center.start()
    take_periods(optimizer, 4)
    optimizer.finish()
    expected = walker(center.address)[0].detach() - 0.01 * optimizer.state_dict()["elastic"]["step"] * point.grad
    torch.testing.assert_close(flat(optimizer.center()), expected, rtol=1e-3, atol=0.01)


STREAMING = "easgd.rule=streaming", "easgd.tau=auto"


def test_a_job_on_a_center_outlives_a_killed_worker(tmp_path):
    center, faults = Center(tmp_path / "center", "--lost-after", 2, "--absence", 5), [[1, 15, "kill"]]
    options = {"faults": faults, "step_seconds": 0.01}
    workers = [center.train(tmp_path / "run", *STREAMING, "train.epochs=8", rank=rank, **options) for rank in range(2)]
    assert workers[0].wait() == 0, workers[0].output
    summary = runs.summary(center.folder)
    assert summary["samples"] == 8 * 240 and summary["metrics"]["test"]["accuracy"] > 0.9


def test_over_the_allreduce_a_faster_rank_trains_on_more_and_a_stopped_run_resumes(tmp_path):
    def start():
        ranks = runs.start(tmp_path / "run", *STREAMING, "train.epochs=8", step_seconds=[0.002, 0.04], faults=faults)
        return [rank.wait() for rank in ranks]

    faults = [[0, 20, "terminate"]]
    assert all(start()) and start() == [0, 0]
    fast, slow = (runs.rows_seen(tmp_path / "run", rank) for rank in range(2))
    assert len(fast) > 1.5 * len(slow) and len(fast) + len(slow) in (240, 241)
    centers = [runs.checkpoint(tmp_path / "run", path.name)["center"] for path in tmp_path.glob("run/*/*final*")]
    torch.testing.assert_close(
        *({k: v for k, v in c.items() if v.is_floating_point()} for c in centers), rtol=0, atol=0
    )
    assert runs.summary(tmp_path / "run")["metrics"]["test"]["accuracy"] > 0.9
