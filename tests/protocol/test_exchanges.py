"""A user's own loop on a center, with the real client and center on the virtual clock."""

import gc
from typing import get_args

import pytest
import torch

import easgd
from benchmarks.simulator.network import Mishap, Route
from easgd import status
from easgd.exchange.fragment_state import FragmentState
from easgd.protocol import messages as m
from support.models import backward, flat, follow, mlp, take_steps
from support.paper import assert_follows_paper
from support.simulation import FaultyRoute, Simulation


def test_one_worker_follows_the_paper(world):
    settings = {"lr": 0.05, "tau": 3, "alpha": 0.3, "beta": 0.8, "momentum": 0.9}
    assert_follows_paper([follow(0, [20], settings | {"server": world.connector("w")})], [20], settings)


@pytest.mark.parametrize("mishap", get_args(Mishap))
@pytest.mark.parametrize("wire", [None, "int8"])
def test_each_exchange_takes_effect_once_whatever_befalls_any_message(monkeypatch, wire, mishap):
    monkeypatch.setattr(m, "CHUNK_VALUES", 256)
    route, size = FaultyRoute(round_trip=0.02), 2 * 256 + 7
    with Simulation(absence=600) as world:
        route.cut("Seed", 2, mishap)
        walker = world.walker("a", size, route, step_seconds=1.0, wire=wire).walk(1, by=0.0)
        other = world.walker("b", size).walk(1, by=0.0)
        for kind, nth in [("Push", 1), ("Push", 2), ("Push", 3), ("Fetch", 1), ("Fetch", 3), ("Report", 1)]:
            route.cut(kind, nth, mishap)
            walker.walk(4), other.walk(2), walker.walk(12)
        other.optimizer.finish()
        route.cut("Leave", 1, mishap)
        walker.optimizer.finish()
        world.clock.sleep(5)
        assert route.cuts == 8
        total = world.center.weights() + walker.x + other.x
        torch.testing.assert_close(total, walker.walked + other.walked, rtol=0, atol=1e-9)
        exchanges = walker.optimizer.stats().exchanges + other.optimizer.stats().exchanges
        assert world.center.status()["exchanges"] == exchanges and not world.center.status()["live_workers"]


@pytest.mark.parametrize("mishap", get_args(Mishap))
def test_a_join_outlasts_whatever_befalls_its_first_message(world, mishap):
    (route := FaultyRoute()).cut("Hello", 1, mishap)
    assert world.walker(route=route, start=3.0).walk(50, by=0.0).center().tolist() == [3.0] * 5
    assert route.cuts == 1 and world.center.status()["live_workers"] == 1


@pytest.mark.parametrize(("wire", "ratio"), [("bf16", 2), ("int8", 4)])
def test_an_encoding_cuts_the_bytes_in_both_directions_and_keeps_small_progress(wire, ratio):
    def run(wire):
        with Simulation() as world:
            walker = world.walker("w", 25_600, route := Route(), step_seconds=0.01, start=1.0, wire=wire, lr=1e-5)
            torch.manual_seed(0)
            walker.walk(400).optimizer.finish()
        return walker.center() - 1, route.up.carried, route.down.carried

    (exact, exact_up, exact_down), (encoded, up, down) = run(None), run(wire)
    assert (encoded - exact).norm() < 0.02 * exact.norm()
    assert exact_up / 2 / up > 0.9 * ratio and exact_down / 2 / down > 0.85 * ratio  # float64 is twice float32


def test_auto_chooses_a_tau_that_hides_this_workers_transfer(world):
    optimizer = (walker := world.walker(route=Route(round_trip=0.1), step_seconds=0.01, tau="auto")).optimizer
    before = walker.walk(200).optimizer.stats()
    after = walker.walk(200).optimizer.stats()
    assert 10 <= optimizer.stats().tau <= 23 and after.wait_seconds == before.wait_seconds


def test_workers_that_start_before_the_center_conserve_the_sum(world, caplog):
    def walk(name, step_seconds):
        walker = world.walker(name, step_seconds=step_seconds).walk(1, by=0.0)
        world.until(lambda: world.center.status()["exchanges"] >= 3)
        walker.walk(100).optimizer.finish()
        return walker.walked - walker.x.detach()

    world.center.kill()
    programs = [world.clock.start(lambda n=n: walk(f"w{n}", 0.01 * n)) for n in (1, 2, 3)]
    world.clock.sleep(5)
    assert caplog.text.count("Cannot reach") == 3
    world.center.start()
    given_to_center = sum(map(world.clock.result, programs))
    torch.testing.assert_close(world.center.weights(), given_to_center, rtol=0, atol=1e-9)


def test_a_later_worker_starts_from_the_center_and_alpha_follows_the_live_count(world):
    first = world.walker("a").walk(9, by=1.0)
    now = first.center()
    second = world.walker("b", start=-50.0).walk(1, by=0.0)
    assert torch.equal(second.x, now) and now[0] > 1
    assert first.walk(4).optimizer.stats().alpha == 0.45
    second.optimizer.finish()
    assert first.walk(4).optimizer.stats().alpha == 0.9


def test_a_fixed_alpha_is_capped_as_workers_join_with_one_warning(world, caplog):
    walkers = [world.walker(name, alpha=0.5).walk(1) for name in "ab"]
    assert walkers[0].walk(4).optimizer.stats().alpha == 0.5 and "capped" not in caplog.text
    walkers.append(world.walker("c").walk(1))
    assert walkers[0].walk(8).optimizer.stats().alpha == 1 / 3 and caplog.text.count("capped") == 1


def test_a_worker_stuck_half_way_through_a_transfer_delays_no_other(world, monkeypatch):
    monkeypatch.setattr(m, "CHUNK_VALUES", 256)
    stuck = world.walker("stuck", 768, route := FaultyRoute()).walk(2)
    route.cut("Push", 2, "silent loss")
    route.on_cut = lambda: setattr(route, "is_partitioned", True)
    stuck.walk(2)
    other = world.walker("other", 768).walk(20).optimizer.stats()
    assert route.cuts == 1 and (other.exchanges, other.wait_seconds) == (10, 0)
    before = stuck.walk(4).optimizer.stats()
    assert stuck.walk(20).optimizer.stats().wait_seconds == before.wait_seconds < 3.5


def test_a_worker_that_was_away_restarts_from_the_center(world):
    away, busy = world.walker("away").walk(2, by=0.0), world.walker("busy", step_seconds=1.0)
    reached = busy.walk(40, by=1.0).center()[0]
    assert world.worker("away")["state"] == "lost"
    away.walk(4, by=0.0).optimizer.finish()
    assert away.center()[0] == reached == away.x[0] and reached > 10


@pytest.mark.parametrize("snapshot", ["kept", "gone"])
def test_workers_train_through_a_center_crash_and_then_carry_it_forward(world, caplog, snapshot):
    walker = world.walker().walk(41, by=1.0).walk(150, by=0.0)  # its recent updates are tiny, the next is not
    world.center.kill()
    before = walker.x[0].item()
    assert walker.walk(100, by=1.0).x[0] > before + 95
    if snapshot == "gone":
        world.center.disk.snapshot = None
    world.center.start()
    walker.walk(60, by=0.0).optimizer.finish()
    assert walker.center()[0] > before + 45  # half of the progress, since the two met in the middle
    assert "has restarted" in caplog.text and ("This is no new job" in caplog.text) == (snapshot == "gone")


def test_under_the_delayed_rule_a_restarted_center_does_not_pull_its_worker_back(world, caplog):
    walker = world.walker(alpha=1.0, rule="delayed").walk(10, by=0.0).walk(100, by=1.0)
    assert world.center.disk.snapshot["center"]["flat"][0] == 0
    world.center.kill()
    walker.walk(4, by=0.0)
    world.center.start()
    walker.walk(20, by=0.0).optimizer.finish()
    assert walker.center()[0] == pytest.approx(100) and "has restarted" in caplog.text


def test_a_full_disk_is_reported_and_the_center_is_saved_once_there_is_room(world):
    walker, disk = world.walker().walk(10, by=1.0), world.center.disk
    saved, disk.is_full = disk.snapshot, True
    walker.walk(200, by=1.0).optimizer.finish()
    assert disk.snapshot is saved and "No space" in world.center.status()["snapshot_error"]
    disk.is_full = False
    world.clock.sleep(16)
    assert torch.equal(disk.snapshot["center"]["flat"], walker.center()) and not world.center.status()["snapshot_error"]


@pytest.mark.parametrize(("fault", "seconds"), [("killed", 20), ("paused", 30)])
def test_past_the_outage_limit_a_step_fails_and_the_state_can_be_saved(world, fault, seconds):
    walker = world.walker(timeout=20).walk(9, by=1.0)
    began = world.clock.now()
    world.center.kill() if fault == "killed" else setattr(world.center.host, "paused_until", 1e6)
    with pytest.raises(easgd.ExchangeError, match="the center has been out of reach for 20 s"):
        walker.walk(1000)
    assert world.clock.now() - began == pytest.approx(seconds, abs=1.5)
    assert walker.optimizer.state_dict()["elastic"]["center"]["parameter 0"][0] > 1


def test_the_first_step_has_a_deadline(world):
    world.center.kill()
    with pytest.raises(easgd.ExchangeError, match="nothing accepts connections"):
        world.walker(timeout=5).walk(1)
    assert world.clock.now() == pytest.approx(5, abs=0.5)


def test_a_worker_that_turns_nan_is_reset_and_repeats_end_only_that_worker(world, caplog):
    model = mlp()
    optimizer = easgd.ElasticOptimizer(torch.optim.Adam(model.parameters()), tau=2, server=world.connector("w"))

    def poison_and_go_on():
        backward(model, 0)
        model[0].weight.grad.fill_(torch.nan)
        optimizer.step()
        take_steps(model, optimizer, 6)
        momentum = optimizer.state[model[0].weight]["exp_avg"]
        assert flat([*model.parameters(), *optimizer.center(), momentum]).isfinite().all()

    poison_and_go_on()
    assert "w restarts from the center: its update was not finite" in caplog.text
    with pytest.raises(easgd.DivergedError, match="w turned non-finite again"):
        for _ in range(3):
            poison_and_go_on()
    other = mlp()
    take_steps(other, easgd.EASGD(other.parameters(), 0.1, 2, server=world.connector("other")), 3)
    assert flat(other.parameters()).isfinite().all()


def test_another_model_is_refused_by_name(world):
    world.walker("a").walk(1)
    with pytest.raises(easgd.ExchangeError, match=r"has shape \(6,\) in this worker but \(5,\) in the job"):
        world.walker("b", 6).walk(1)


def test_a_dropped_optimizer_leaves(world):
    walker = world.walker().walk(3)
    assert world.worker("w")["state"] == "training"
    del walker
    gc.collect()
    world.clock.sleep(0.1)
    assert world.worker("w")["state"] == "left"


def test_the_status_has_each_workers_state_rate_staleness_and_distance(world):
    slow, fast = (world.walker(name).walk(2, by=1.0) for name in ("slow", "fast"))
    fast.walk(5, by=1.0).center(), slow.walk(1, by=1.0).center()
    fast.optimizer.finish()
    world.clock.sleep(1)
    assert (world.worker("slow")["state"], world.worker("fast")["state"]) == ("training", "left")
    assert world.worker("slow")["staleness"] == 4 and world.worker("slow")["distance"] == pytest.approx(2 * 5**0.5)
    assert world.worker("slow")["steps_per_second"] == pytest.approx(10)
    assert all(word in status.render(world.center.status()) for word in ("steps/s", "staleness", "distance", "slow"))


def test_a_fragment_cannot_be_sent_twice_without_being_collected():
    state = FragmentState()
    state.note("collect"), state.note("send")
    with pytest.raises(RuntimeError, match="cannot send while it is IN_FLIGHT"):
        state.note("send")
