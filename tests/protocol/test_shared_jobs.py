"""A job's rows are shared among workers that come, go and fail. On the virtual clock, the counts are exact."""

import msgspec
import pytest
import torch

import easgd
from benchmarks.faults import simulated
from benchmarks.simulator.network import Route
from easgd.exchange.client.leases import LeaseQueue
from easgd.server.weights import Weights
from support.simulation import FaultyRoute, Simulation, times_trained

RULES = pytest.mark.parametrize("rule", [{"tau": 4}, {"rule": "streaming", "tau": None}], ids=["paper", "streaming"])


def assert_done(world, *learners, steps=120):
    assert (world.summary.status, world.summary.samples) == ("completed", steps)
    assert all(torch.equal(learner.weights, world.center.weights()) for learner in learners)
    assert world.center.weights().abs().max() < 0.3


@RULES
@pytest.mark.parametrize("speeds", [(1, 1, 1), (1, 2), (1, 4)])
def test_with_no_fault_every_row_is_trained_on_once_and_the_faster_worker_does_more(world, rule, speeds):
    learners = [world.learner(f"w{n}", step_seconds=0.4 / speed, **rule) for n, speed in enumerate(speeds)]
    assert_done(world, *(learner.wait() for learner in learners))
    assert times_trained(*learners) == {1: 120}
    for learner, speed in zip(learners, speeds, strict=True):
        assert len(learner.rows) == pytest.approx(120 * speed / sum(speeds), abs=4)


@RULES
def test_only_what_a_killed_worker_had_not_delivered_is_trained_on_again(world, rule):
    doomed, survivor = world.learner("doomed", **rule), world.learner("survivor", **rule)
    world.until(lambda: len(doomed.rows) >= 30)
    doomed.kill()
    world.clock.sleep(1)
    held = world.center.machine.job.ledger.held_by("doomed")
    undelivered = sum(lease.start <= row < lease.stop for lease in held for row in doomed.rows)
    assert_done(world, survivor.wait())
    assert times_trained(doomed, survivor) == {1: 120 - undelivered, 2: undelivered} and undelivered <= 15


def test_the_late_hello_of_a_killed_worker_does_not_shut_its_successor_out(world):
    (route := FaultyRoute()).cut("Hello", 1, "late", delay=5)
    first = world.learner("w", route=route)
    world.clock.sleep(1)
    first.kill()
    assert_done(world, world.learner("w").wait())


def test_a_late_worker_takes_the_jobs_budget_and_settings(world, caplog):
    first = world.learner("first", job={"settings": {"lr": 1}})
    world.clock.sleep(3)
    late = world.learner("late", steps=5, job={"settings": {"lr": 2}})
    assert_done(world, first.wait(), late.wait())
    assert times_trained(first, late) == {1: 120} and late.sampler.settings["lr"] == 1
    assert "lr=2 is ignored: the job's is 1" in caplog.text


def test_a_job_goes_on_past_a_paused_worker_which_then_starts_from_the_center(world, caplog):
    paused, steady = (world.learner(name, steps=600) for name in ("paused", "steady"))
    world.clock.sleep(2)
    paused.program.host.paused_until = 40
    assert_done(world, steady.wait(), paused.wait(), steps=600)
    assert "paused is lost" in caplog.text and "paused restarts from the center" in caplog.text
    assert len({*paused.rows, *steady.rows}) == 600


@RULES
def test_a_worker_whose_every_step_outlasts_the_absence_limit_is_reset_only_once(rule):
    with Simulation(absence=3) as world:
        slow = world.learner("slow", steps=1000, step_seconds=5, **rule)
        fast = world.learner("fast", steps=1000, step_seconds=0.5, **rule)
        world.until(lambda: len(slow.rows) == 12)
        seen = world.worker("slow")
        assert seen["resets"] == 1 and seen["exchanges"] >= 2
        assert set(slow.rows[2:]).isdisjoint(fast.rows), "it keeps its rows"
        slow.program.host.paused_until = world.clock.now() + 20
        world.until(lambda: world.worker("slow")["resets"] == 2, seconds=30)


def test_one_long_first_step_does_not_excuse_stale_weights():
    with Simulation(absence=3) as world:
        world.learner("compiling", step_seconds=2, faults={1: lambda _: world.clock.sleep(6)})
        world.learner("other", step_seconds=0.5)
        world.clock.sleep(15)
        assert world.worker("compiling")["resets"] == 1


@RULES
@pytest.mark.parametrize("snapshot", ["kept", "gone"])
def test_a_job_outlives_its_centers_crash(rule, snapshot, caplog):
    with Simulation(snapshot_seconds=1) as world:
        learners = [world.learner(name, steps=200, **rule) for name in "ab"]
        world.until(lambda: world.progress > 0.4)
        world.center.kill()
        steps = len(learners[0].rows)
        world.clock.sleep(8)
        assert len(learners[0].rows) >= steps + 60, "it trains on past its lease, after at most 2 s of patience"
        if snapshot == "gone":
            world.center.disk.snapshot = None
        world.center.start()
        assert_done(world, *(learner.wait() for learner in learners), steps=200)
        assert world.summary.resumed_from_step > 50 and "has restarted" in caplog.text
        assert {row for learner in learners for row in learner.rows} == set(range(200))


def test_the_end_of_a_job_does_not_wait_for_a_far_slower_worker(world):
    slow = world.learner("slow", step_seconds=25)
    world.until(lambda: slow.rows)
    fast = world.learner("fast").wait()
    assert_done(world, fast)
    assert len(fast.rows) == 120 and world.clock.now() < 15


def test_a_row_that_was_followed_by_a_nan_is_not_handed_out_again(world, caplog):
    learner = world.learner("w", faults={30: lambda own: own.weights.grad.fill_(torch.nan)})
    assert_done(world, learner.wait())
    assert "not finite" in caplog.text and learner.rows.count(learner.rows[29]) == 1


def test_a_period_longer_than_the_job_still_ends_it(world):
    learner = world.learner("w", tau=1000).wait()
    assert world.summary.samples == 120 and times_trained(learner) == {1: 120}


def test_a_job_on_a_slow_link_ends_on_exactly_its_budget_with_nobody_lost(caplog):
    with Simulation(lost_after=3, absence=3) as world:
        options = {"steps": 12, "size": 64_000, "wire": "int8", "fragments": 2}
        learners = [world.learner(name, route=Route(20_000), **options) for name in "ab"]
        assert times_trained(*(learner.wait() for learner in learners)) == {1: 12}
        assert world.summary.status == "completed" and "is lost" not in caplog.text


def test_a_job_whose_only_worker_is_stuck_says_so_and_ends_with_an_error():
    with Simulation(stall=40) as world:
        world.learner("w", step_seconds=600)
        world.until(lambda: world.center.machine.job and world.summary, seconds=45)
        assert "no worker has trained, evaluated or transferred anything for 40 s" in world.summary.error
        assert "w is training, and has been stuck" in world.summary.error
        world.center.stop()
        world.center.start()
        assert_done(world, world.learner("another").wait())


def test_past_the_outage_limit_a_worker_that_waits_for_data_gives_up(world):
    learner = world.learner("w", steps=10_000, timeout=20)
    world.clock.sleep(3)
    world.center.kill()
    with pytest.raises(easgd.ExchangeError, match="out of reach"):
        learner.wait()
    assert world.clock.now() < 24


@pytest.mark.parametrize("seed", range(len(simulated.RULES)))
def test_a_job_keeps_every_invariant_through_mixed_faults(seed):
    job, faults = simulated.run_job(seed, budget=150)
    assert job["loss"] < 0.05 and faults.total() > 50


def test_a_seed_repeats_a_job_exactly():
    assert simulated.run_job(7, budget=40) == simulated.run_job(7, budget=40)


PUSH, COMPOSE = Weights.push, LeaseQueue.compose


def applying_retries(weights, member, everyone, request, *rest):
    member.inflow.next_sequence = request.sequence
    return PUSH(weights, member, everyone, request, *rest)


def doubling(weights, member, everyone, request, *rest):
    return PUSH(weights, member, everyone, msgspec.structs.replace(request, rate=2 * request.rate), *rest)


def reporting_early(leases):
    leases._confirmed = leases._reported + len(leases._trained)
    return COMPOSE(leases)


@pytest.mark.parametrize(
    ("owner", "method", "fault", "message"),
    [
        (Weights, "push", applying_retries, "applied twice"),
        (Weights, "push", doubling, "not applied once"),
        (LeaseQueue, "compose", reporting_early, "before their update came"),
    ],
)
def test_a_planted_fault_breaks_an_invariant_and_the_seed_is_named(monkeypatch, owner, method, fault, message):
    monkeypatch.setattr(owner, method, fault)
    with pytest.raises(AssertionError, match=rf"(?s){message}.*run_job\(3, budget=40\)"):
        simulated.run_job(3, budget=40)
