"""One worker cannot ruin the center, and a healthy run is never taken for one that would."""

import itertools
import signal

import pytest
import torch
from torch import nn

import easgd
from support.centers import Center
from support.devices import local_center
from support.models import flat, heard_warnings, mlp, take_steps
from support.processes import run_ranks, wait_until
from support.simulation import Simulation

SETTINGS = [{}, {"fragments": 4, "wire": "int8"}, {"rule": "delayed"}, {"rule": "delayed", "fragments": 4, "delay": 1}]


class Bowl:
    """A worker on a noisy bowl around `target`."""

    def __init__(self, lr=0.05, tau=4, **settings):
        self.x, self.target, self.noise = nn.Parameter(torch.ones(600)), 0.0, 0.1
        self.optimizer = easgd.EASGD([self.x], lr, tau, **settings)

    def step(self, steps=1, spike=0.0, lr=None):
        self.optimizer.param_groups[0]["lr"] = lr or self.optimizer.param_groups[0]["lr"]
        for _ in range(steps):
            self.x.grad = self.x.detach() - self.target + (self.noise + spike) * torch.randn(600)
            self.optimizer.step()
        return self

    def error(self):
        return float((self.optimizer.center()[0] - self.target).square().mean())


def one_bad_batch(rank):
    torch.manual_seed(rank)
    results, warnings = [], heard_warnings()
    for settings, at in zip(SETTINGS, (13, 150, 150, 13), strict=True):
        bowl = Bowl(**settings).step(at).step(spike=1e5 * rank)
        worst = max(bowl.step().error() for _ in range(30))
        bowl.optimizer.finish()
        named = [warning.split(" made an update")[0] for warning in warnings]
        results.append((worst, named))
        warnings.clear()
    return results


def test_a_huge_update_is_dropped_from_an_allreduce_and_its_worker_named_once():
    for results in run_ranks(2, one_bad_batch):
        assert all(worst < 1 and named == ["rank 1"] for worst, named in results), results


@pytest.mark.parametrize("settings", SETTINGS)
def test_a_huge_update_is_kept_from_a_server_even_when_it_is_a_newcomers_first(settings, caplog):
    with local_center() as server:
        veteran = Bowl(server=server, **settings).step(100).step(spike=1e4).step(20)
        assert caplog.text.count("far beyond the recent ones: its update was dropped") == 1
        newcomer = Bowl(server=server, **settings).step().step(spike=1e6).step(20)
        veteran.optimizer.finish(), newcomer.optimizer.finish()
    assert newcomer.error() < 0.01 and caplog.text.count("far beyond the recent ones: its update was dropped") == 2


def healthy_life(bowl):
    bowl.step(20, lr=1e-9)
    for step in range(1, 41):  # a steep warm-up
        bowl.step(lr=1e-4 * (step / 40) ** 3)
    bowl.step(50).step(6, lr=0.2).step(60, lr=1e-4)  # a rate that is raised for a moment
    bowl.step(100, lr=0.2)
    bowl.noise = 0.0  # it converges, until its gaps are nothing
    bowl.step(200)
    bowl.target = 1.0  # new data
    bowl.step(50).optimizer.finish()
    return bowl.error()


def healthy_ranks(rank):
    torch.manual_seed(rank)
    warnings = heard_warnings()
    return [healthy_life(Bowl(**settings)) for settings in (SETTINGS[0], SETTINGS[3])], warnings


def test_warm_up_a_raised_rate_and_new_data_are_no_outliers(caplog):
    for errors, warnings in run_ranks(2, healthy_ranks):
        assert max(errors) < 0.01 and not warnings
    for settings in SETTINGS[1:3]:
        with local_center() as server:
            assert healthy_life(Bowl(server=server, **settings)) < 0.01
    assert "dropped" not in caplog.text


@pytest.mark.parametrize("rule", ["elastic", "delayed"])
def test_a_slow_worker_and_one_back_from_an_outage_are_no_outliers(tmp_path, caplog, rule):
    center = Center(tmp_path)
    slow, fast = (Bowl(1e-3, server=center.address, rule=rule, worker_id=name).step(40) for name in ("slow", "fast"))
    fast.target = slow.target = 30.0
    fast.step(400, lr=0.05), slow.step(12)  # the center has gone far while one stood still
    center.stop()
    fast.target = 60.0
    fast.step(500)
    center.start()
    wait_until(lambda: fast.step() and "fast has joined it again" in caplog.text, "the worker to notice")
    fast.step(300).optimizer.finish()
    assert "dropped" not in caplog.text and fast.error() < 1


@pytest.mark.parametrize("settings", SETTINGS[1:3])
def test_a_worker_that_blows_up_while_the_center_is_away_is_dropped_on_its_return(tmp_path, caplog, settings):
    center = Center(tmp_path)
    bowl = Bowl(server=center.address, **settings).step(200)
    center.stop()
    bowl.step(20).step(spike=2000)
    center.start()
    wait_until(lambda: bowl.step(lr=1e-6) and "has restarted" in caplog.text, "the worker to notice")
    bowl.step(12).optimizer.finish()
    assert "its update was dropped" in caplog.text and bowl.error() < 0.1


@pytest.mark.parametrize("wire", [None, "int8"])
def test_a_center_that_went_back_to_an_old_snapshot_makes_no_outlier(tmp_path, caplog, wire):
    center = Center(tmp_path, "--snapshot-every", 3600)
    bowl = Bowl(server=center.address, wire=wire).step()
    wait_until((tmp_path / "snapshots" / "last.pt").exists, "the first snapshot")
    for bowl.target in range(1, 200):  # far from there, by small steps
        bowl.step(4)
    center.stop(signal.SIGKILL)
    center.start()
    wait_until(lambda: bowl.step(lr=1e-6) and "has restarted" in caplog.text, "the worker to notice")
    # The center swings about the midpoint and settles. A worker skips exchanges until both its connections are back.
    exchanges = bowl.optimizer.stats().exchanges
    wait_until(lambda: bowl.step(4).optimizer.stats().exchanges >= exchanges + 4, "four more exchanges")
    bowl.optimizer.finish()
    assert "dropped" not in caplog.text and bowl.optimizer.center()[0].mean() > 50


def test_a_jump_that_a_lone_worker_keeps_making_is_let_through_and_repeated_blowups_end_the_run(caplog):
    bowl = Bowl().step(100)
    bowl.target = 200.0
    assert bowl.step(300).error() < 1 and 1 <= caplog.text.count("dropped") <= 2
    bowl = Bowl().step(100)
    with pytest.raises(easgd.DivergedError, match="far beyond the recent ones, again after 3 resets"):
        bowl.step(100, spike=1e9)
    assert bowl.error() < 0.01


@pytest.mark.parametrize("settings", [{}, {"rule": "delayed", "fragments": 4, "wire": "int8"}, {"rule": "streaming"}])
@pytest.mark.parametrize(("first", "second"), [(1.0, 2.0), (0.0, -10.0), (500.0, 5000.0)])
def test_a_newcomer_to_a_converged_job_follows_new_data(settings, first, second, caplog):
    with Simulation() as world:
        for name, targets in ("veteran", [first]), ("newcomer", [first, second]):
            bowl = Bowl(0.2, server=world.connector(name), **settings)
            bowl.noise = 1e-6
            for bowl.target, _ in itertools.product(targets, range(80)):
                world.clock.sleep(0.1)
                bowl.step()
            bowl.optimizer.finish()
    assert "dropped" not in caplog.text and bowl.error() < 1e-3 * second**2


def test_a_worker_that_diverges_gradually_is_stopped_before_it_takes_the_center_far():
    with Simulation() as world:
        good, bad = (Bowl(server=world.connector(name)).step(40) for name in ("good", "bad"))
        with pytest.raises(easgd.DivergedError, match="ruinous beside the weights"):
            for _ in range(2000):
                good.step(), bad.step(lr=2.6)  # each step multiplies its weights by -1.6
                assert world.center.weights().square().mean().sqrt() < 1000
        assert good.step(400).error() < 0.01


def test_a_center_that_is_ruined_all_the_same_is_reported_once(caplog):
    Bowl(outlier_ratio=None).step(20).step(spike=1e6).step(20)
    assert caplog.text.count("The center is probably ruined") == 1


@pytest.mark.parametrize("outlier_ratio", [30, None])
@pytest.mark.parametrize("settings", [*SETTINGS, {"rule": "streaming"}])
def test_giving_a_restarted_center_back_what_it_lost_is_no_ruin(settings, outlier_ratio, caplog):
    with Simulation(snapshot_seconds=1e9) as world:  # its one snapshot has the first weights
        bowl = Bowl(0.2, server=world.connector("a"), outlier_ratio=outlier_ratio, **settings).step()

        def follow(targets):
            for bowl.target in targets:
                world.clock.sleep(0.2)
                bowl.step()

        follow([1] * 10 + [*range(1, 500, 4)] + [500] * 60)
        world.center.kill()
        world.center.start()
        assert world.center.weights().max() < 2
        follow([500] * 150)
        assert bowl.error() < 1 and "ruined" not in caplog.text
        if outlier_ratio is None:
            bowl.step(spike=1e5)
            follow([500] * 20)
            assert "The center is probably ruined" in caplog.text


@pytest.mark.parametrize("rule", ["elastic", "delayed"])
def test_workers_that_finish_one_after_another_leave_their_average(rule):
    with local_center() as server:
        bowls = [Bowl(server=server, rule=rule).step() for _ in range(8)]
        for _, bowl in itertools.product(range(150), bowls):
            bowl.step()
        before = bowls[0].error()
        for bowl in bowls:
            bowl.step(5 * (bowl is bowls[-1])).optimizer.finish()  # the last goes on for a period
    assert bowls[-1].error() < 2 * before


@pytest.mark.parametrize("rule", ["elastic", "delayed"])
def test_a_straggler_that_finishes_late_hardly_moves_the_center(rule):
    with local_center() as server:
        late, busy = (Bowl(server=server, rule=rule, tau=8).step(2) for _ in range(2))
        busy.step(600).optimizer.finish()
        late.step().optimizer.finish()
    assert late.error() < 0.002  # it was 1 at the start, where the straggler still is


def load_older_weights(rank, server=None):
    model, warnings = mlp(), heard_warnings()
    optimizer = easgd.EASGD(model.parameters(), 0.05, 4, rule="delayed", fragments=2, server=server)
    take_steps(model, optimizer, 40)
    before = flat(optimizer.center())
    for parameter, older in zip(model.parameters(), mlp().parameters(), strict=True):
        parameter.data = older.data
    optimizer.finish()
    assert torch.equal(flat(optimizer.center()), before) and torch.equal(
        flat(model.parameters()), flat(mlp().parameters())
    )
    return sum("Other weights were loaded" in warning for warning in warnings)


def test_weights_loaded_just_before_finish_do_not_reach_the_center(tmp_path):
    assert run_ranks(2, load_older_weights) == [1, 1]
    assert run_ranks(1, load_older_weights, Center(tmp_path).address) == [1]


@pytest.mark.parametrize("steps", [80, 81])
def test_nor_do_they_when_the_last_step_held_a_large_pull(steps, caplog):
    with local_center() as server:
        bowls = [Bowl(0.01, 40, server=server, rule="delayed") for _ in range(2)]
        bowls[0].target, bowls[1].target = -5.0, 5.0
        older = bowls[0].step(steps - 20).x.detach().clone()
        bowls[1].step(steps), bowls[0].step(20)
        bowls[0].x.detach().copy_(older)
        bowls[0].optimizer.finish()
    assert "Other weights were loaded" in caplog.text


def test_a_projection_that_undoes_every_step_is_no_replacement_nor_are_weights_frozen_at_the_end():
    x = nn.Parameter(torch.zeros(1))
    optimizer = easgd.EASGD([x], 1.0, 100)
    for _ in range(9):
        x.grad = -torch.ones(1)
        optimizer.step()
        x.detach().clamp_(max=1)
    x.requires_grad_(False)
    optimizer.finish()
    assert optimizer.center()[0].item() == pytest.approx(0.9)


def test_a_blowup_in_the_first_period_is_dropped_too(caplog):
    assert Bowl().step().step(spike=1e8).step(200).error() < 0.01 and "dropped" in caplog.text


@pytest.mark.parametrize(("scale", "is_dropped"), [(30, False), (1e5, True)])
def test_a_running_variance_may_swing_but_not_explode(scale, is_dropped, caplog):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))
    optimizer = easgd.EASGD(model.parameters(), 1e-3, 4, model=model)
    for step in range(80):
        optimizer.zero_grad()
        model(1e3 * torch.randn(64, 4) * (scale if step == 61 else 1)).square().mean().backward()
        optimizer.step()
    assert ("dropped" in caplog.text, "ruined" in caplog.text) == (is_dropped, False)


def test_weights_that_are_clamped_after_every_step_reach_the_center():
    x = nn.Parameter(torch.zeros(2))
    optimizer = easgd.EASGD([x], 1.0, 100, rule="delayed")
    for _ in range(9):
        x.grad = -torch.ones(2)
        optimizer.step()
        x.detach()[0].clamp_(max=3)
    optimizer.finish()
    assert optimizer.center()[0].tolist() == [3, 9]
