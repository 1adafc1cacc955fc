"""The streaming rule's adaptive step, with real workers and a real center on the virtual clock."""

import inspect
import logging
import math
import random
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR

import easgd
from benchmarks.simulator.world import World
from easgd import status
from easgd.protocol import messages as m
from easgd.rules import choose_coupling
from easgd.rules.shares import Team, shares_by_drift
from easgd.rules.step_length import MAX_GAIN, Gauge
from easgd.rules.streaming import Updates
from support import second_release as release
from support import world as messages

STEP = 0.125


def train(world, name, model, before_step, steps, lr=1e-3, kind=torch.optim.SGD, **options):
    options = {"rule": "streaming", "tau": 8, "delay": 1, "wire": "float32", "fragments": 1} | options
    local = kind(model.parameters(), lr)
    optimizer = easgd.ElasticOptimizer(local, model=model, server=world.connector(name), **options)
    for step in range(steps):
        world.clock.sleep(STEP)
        before_step(model, step)
        optimizer.step()
    return optimizer


def together(world, *programs):
    started = [world.clock.start(partial(program, world, f"w{number}")) for number, program in enumerate(programs)]
    while not all(program.result.done() for program in started):
        world.clock.sleep(STEP)
    return [program.result.result() for program in started]


def slope(model, step):
    for weight in model.parameters():
        weight.grad = -torch.ones_like(weight)


def walker(before_step=slope, steps=96, start=10.0, **options):
    model = nn.ParameterList([torch.full((256,), start)])
    return partial(train, model=model, before_step=before_step, steps=steps, **options)


def travelled(world):
    """In steps of one worker."""
    return 1000 * (float(world.center.weights()[0]) - 10)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize(
    ("workers", "momentum", "times"), [(1, None, (0.9, 1)), (3, None, (3, 5)), (3, "auto", (0.9, 1))]
)
def test_steady_updates_add_up_unless_a_momentum_is_given(workers, momentum, times, kind):
    with World() as world:
        together(world, *(walker(steps=160, center_momentum=momentum, kind=kind) for _ in range(workers)))
        assert times[0] < travelled(world) / 160 <= times[1] + 0.01
        text = status.render(world.center.status())
    assert ("3.00 times the fastest worker's, which is the ideal speed-up." in text) == (workers == 3)
    assert ("The gain is 3.0" in text) == (workers == 3 and not momentum)


def noting_rates(kind, rates):
    """A kind of optimizer that adds the rate of each of its steps to `rates`, as a multiple of the user's."""

    class Noting(kind):
        def step(self, closure=None):
            loss = closure() if closure else None
            rates.append(float(self.param_groups[0]["lr"] / self.defaults["lr"]))
            torch.no_grad()(inspect.unwrap(kind.step))(self)  # without running the hooks again
            return loss

    return Noting


@pytest.mark.parametrize(
    ("kind", "lr", "workers", "most"),
    [
        (torch.optim.AdamW, 1e-3, 1, 1),
        (torch.optim.AdamW, 1e-3, 2, 2),
        (torch.optim.AdamW, torch.tensor(1e-3), 2, 2),
        (torch.optim.RMSprop, 1e-3, 6, MAX_GAIN),
        (torch.optim.SGD, 1e-3, 2, 1),
    ],
)
def test_only_bounded_steps_get_the_gain_and_the_user_never_sees_another_rate(kind, lr, workers, most):
    rates = []
    with World() as world:
        optimizers = together(world, *(walker(lr=lr, kind=noting_rates(kind, rates)) for _ in range(workers)))
    assert min(rates) == 1 and max(rates) == pytest.approx(most, rel=0.01)
    assert all(optimizer.param_groups[0]["lr"] is lr for optimizer in optimizers)


@pytest.mark.parametrize("hook", ["pre", "post"])
@pytest.mark.parametrize(
    "schedule", [partial(ExponentialLR, gamma=0.999), partial(LambdaLR, lr_lambda=(0.999).__pow__)]
)
def test_a_closure_sees_the_users_rate_and_a_schedule_in_a_hook_keeps_its_course(hook, schedule):
    def program(world, name):
        weight = nn.Parameter(torch.full((256,), 10.0))
        local = noting_rates(torch.optim.Adam, rates)([weight], 1e-3)
        scheduler = schedule(local)
        getattr(local, f"register_step_{hook}_hook")(lambda *_: scheduler.step())
        optimizer = easgd.ElasticOptimizer(local, server=world.connector(name), rule="streaming", tau=8, delay=1)
        seen = []

        def closure():
            seen.append(local.param_groups[0]["lr"])
            weight.grad = -torch.ones(256)

        for _ in range(96):
            world.clock.sleep(STEP)
            optimizer.step(closure)
        return seen

    rates = []
    with World() as world:
        seen, _ = together(world, program, program)
    assert max(rates) > 1.8 and seen == pytest.approx([1e-3 * 0.999 ** (step + (hook == "pre")) for step in range(96)])


def test_a_worker_that_has_diverged_keeps_the_users_rate():
    def break_once(model, step):
        slope(model, step)
        if step == 80:
            model[0].grad.fill_(math.nan)

    rates = []
    with World() as world:
        unlucky = walker(break_once, 200, kind=noting_rates(torch.optim.Adam, rates))
        together(world, unlucky, walker(steps=200, kind=torch.optim.Adam))
    assert rates[79] > 1.9 and set(rates[110:]) == {1}


@pytest.mark.parametrize("lost", ["the center", "the other worker"])
def test_a_worker_that_is_left_alone_goes_back_to_its_own_rate(lost):
    def lose(model, step):
        slope(model, step)
        if step == 80 and lost == "the center":
            world.center.kill()

    rates = []
    with World() as world:
        options = {"tau": None, "delay": None}
        other = walker(steps=80, kind=torch.optim.Adam, **options)
        together(world, walker(lose, 160, kind=noting_rates(torch.optim.Adam, rates), **options), other)
    assert rates[79] > 1.9 and set(rates[120:]) == {1}


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_a_rate_at_the_edge_of_stability_does_no_worse_than_on_one_machine(kind):
    """The flat directions make the updates agree, while the steepest would blow up under a longer step of SGD's."""
    curvature = torch.logspace(-3, 0, 256)

    def bowl(model, step):
        model[0].grad = curvature * (model[0].detach() - 100)

    def loss(workers):
        with World() as world:
            lr = 1.9 if kind is torch.optim.SGD else 0.002
            together(world, *(walker(bowl, 240, start=101.0, lr=lr, kind=kind) for _ in range(workers)))
            return float(curvature.dot((world.center.weights() - 100).square()))

    assert loss(4) < loss(1)


def test_updates_that_swing_get_no_addition_and_the_user_is_told(caplog):
    def swing(model, step):
        model[0].grad = torch.full((256,), (-1.0) ** (step // 16))

    with World() as world, caplog.at_level(logging.WARNING):
        optimizer, _ = together(world, walker(swing, 240), walker(swing, 240))
        assert optimizer.stats().gain == optimizer.stats().step_length == 1 and abs(travelled(world)) <= 32
        assert "so more machines may add little" in status.render(world.center.status())
    assert caplog.text.count("so more machines may add little") == 2


def test_weights_that_drift_fast_get_little_addition():
    def end(start, momentum=None):
        with World() as world:
            together(world, *(walker(start=start, steps=48, center_momentum=momentum) for _ in range(3)))
            return float(world.center.weights()[0])

    assert 0 < end(0.0) - end(0.0, momentum=0) < (end(10.0) - end(10.0, momentum=0)) / 10


@pytest.mark.parametrize(("start", "follows_one"), [(0.01, True), (10.0, False)])
def test_over_a_long_period_the_center_follows_one_worker_only_if_the_weights_drift_far(start, follows_one):
    def aside(sign, model, step):
        model[0].grad = -torch.tensor([1.0, sign]).repeat(128)

    with World() as world:
        together(world, *(walker(partial(aside, sign), 200, start, tau=60) for sign in (1, -1)))
        along, across = (world.center.weights()[:2] - start).tolist()
    assert across > 0.75 * along if follows_one else abs(across) < 0.25 * along


def test_the_leader_keeps_the_lead_in_short_last_rounds_and_when_an_equal_joins():
    def push(peer, steps, gap):
        peer.report(steps=100 * world.now, steps_per_second=100)
        peer.sequence += 1
        work = m.Work(steps, 1.0, None, 100 * world.now, period=100)
        world.ask(m.Push(peer.sender, peer.sequence - 1, 0, 1.0, 0, 1.0, work=work), gap)
        return world.center.members.get(peer.sender[0]).history.share

    world = messages.World()
    rule = choose_coupling("streaming", "auto", None, None, None, None).describe()
    identity = m.Identity([("weight", [4])], "float32", rule=rule)
    peers = [world.join("b", identity, seed=(0.1,) * 4), world.join("c", identity)]
    for world.now in range(1, 14):
        if world.now == 4:
            peers.append(world.join("a", identity))
        shares = [push(peer, 2 if world.now > 11 else 100, (world.now**2,) * 4) for peer in peers]
        assert world.now in (1, 12) or shares[0] > 0.7  # at 12 it has done less than those before it


def test_a_short_last_round_of_an_all_reduce_keeps_its_leader():
    gauge, ones = Gauge(torch.zeros(Gauge.size_for(1))), torch.ones(2)
    for steps in (100, 100, 2):
        updates = Updates(steps * ones, 0 * ones, 0 * ones, ones, takes_gain=ones, periods=100 * ones)
        assert updates.merge_adaptively(gauge, torch.ones(2, 1), torch.ones(1), 1.0).shares[0] > 0.9


@pytest.mark.parametrize("seed", range(20))
def test_shares_add_up_and_only_the_leader_gets_more_than_its_work(seed):
    draw = random.Random(seed)
    count = draw.randint(1, 8)
    work = torch.tensor([1.0] + [draw.choice([0, 0.1, 0.5, 1]) for _ in range(count - 1)])
    periods = torch.tensor([draw.choice([1.0, 12.0, 50.0, 1000.0]) for _ in range(count)])
    drift = torch.tensor(draw.choice([0.0, 1e-4, 1e-2, float("inf")]))
    shares, throughput = shares_by_drift(Team(work, periods, torch.ones(count)), drift)
    favoured = shares > work / work.sum() + 1e-6
    assert float(shares.sum()) == pytest.approx(1) and shares.min() >= 0 and 1 <= throughput <= work.sum() + 1e-5
    assert favoured.sum() <= (periods.max() > 12) and (work[favoured] == 1).all()


def test_the_leader_is_a_fast_worker_with_a_good_link():
    team = Team(torch.tensor([1.0, 0.25, 0.9]), torch.tensor([200.0, 3, 10]), torch.ones(3))
    shares, throughput = shares_by_drift(team, torch.tensor(1.0))
    assert shares.tolist() == pytest.approx([0, 0.25 / 2.15, 1.9 / 2.15], abs=1e-3)
    assert float(throughput) == pytest.approx(1.15 / 0.9, abs=1e-3)


@pytest.mark.parametrize("momentum", [None, 1.0])
def test_statistics_are_averaged_and_never_extrapolated(momentum):
    def settle(model, step):
        slope(model, step)
        model.running_var.lerp_(torch.tensor(0.001), 0.05)
        least.append(float(world.center.weights()[-1]) if step else 1)

    least = []
    with World() as world:
        options = {"before_step": settle, "steps": 200, "center_momentum": momentum}
        together(world, *(partial(train, model=nn.BatchNorm1d(64), **options) for _ in range(2)))
        assert world.center.weights()[0] > 1.3
    assert 0.0009 < min(least) < 0.002


def test_a_worker_back_from_a_short_pause_does_not_set_the_center_back():
    def watch(model, step):
        slope(model, step)
        trace.append(travelled(world) if step else 0)

    def pause(model, step):
        slope(model, step)
        world.clock.sleep(200 * STEP * (step == 40))

    trace, options = [], {"delay": 8, "alpha": 0.5, "center_momentum": 0}
    with World() as world:
        together(world, walker(watch, 300, **options), walker(pause, 100, **options))
    assert trace[-1] > 250 and max(max(trace[: index + 1]) - value for index, value in enumerate(trace)) < 10


def push_work(peer, second, gap):
    peer.sequence += 1
    work = m.Work(10, 1.0, None, 10 * second)
    return peer.world.ask(m.Push(peer.sender, peer.sequence - 1, 0, 1.0, 0, 1.0, work=work), gap)


def test_an_island_with_no_sampler_weighs_as_its_ranks():
    world = messages.World()
    island, plain = world.join("island"), world.join("plain")
    for world.now in range(1, 5):
        for peer, ranks in ((island, 2), (plain, 1)):
            peer.report(steps=10 * world.now, steps_per_second=10, ranks=ranks)
        push_work(island, world.now, (1, 0, 0, 0)), push_work(plain, world.now, (0, 1, 0, 0))
    assert island.fetch("latest")[:2] == pytest.approx([4 * 2 / 3, 4 / 3])
    assert [worker["share"] for worker in world.center.describe(world.now)["workers"]] == pytest.approx([2 / 3, 1 / 3])


@pytest.mark.parametrize(("began_with", "is_lengthened"), [("auto", False), (None, True)])
def test_a_job_keeps_its_kind_of_step_through_a_restart_whoever_joins(began_with, is_lengthened):
    def identity(momentum):
        rule = choose_coupling("streaming", "auto", None, None, None, momentum).describe()
        return m.Identity([("weight", [4])], "float32", rule=rule)

    world = messages.World()
    world.join("first", identity(began_with), seed=(1000,) * 4)
    world.restart(1)
    peers = [world.join("a", identity(None)), world.join("b", identity("auto"))]
    for world.now in range(2, 12):
        for peer in peers:
            peer.report(steps=10 * world.now, steps_per_second=10)
            push_work(peer, world.now, (1,) * 4)
    assert (peers[0].fetch("latest")[0] > 1010.001) == is_lengthened


def test_a_state_of_the_second_release_keeps_its_momentum_also_when_saved_again():
    state = torch.load(Path(__file__).parents[1] / "fixtures/second-release/optimizer.pt", weights_only=True)
    for saved, is_adaptive in ((state["optimizer"], False), (None, True)):
        for _ in range(2):
            model, optimizer = release.build(release.CASES["streaming, int8"] | {"center_momentum": None})
            if saved:
                optimizer.load_state_dict(saved)
            release.descend(model, optimizer, [0])
            assert optimizer._running.context.streaming_coupling.is_adaptive == is_adaptive
            saved = optimizer.state_dict()


@pytest.mark.parametrize("speeds", [(1, 1), (1, 0.25, 0.25, 0.25, 0.25), (1,) * 16])
@pytest.mark.parametrize("period", [4.0, 12.0, 100.0])
def test_the_momentum_converges_at_every_curvature_even_while_the_gain_is_at_its_most(speeds, period):
    work, values = period * torch.tensor(speeds), torch.ones(64)
    curvature, average, zeros = torch.logspace(-3, 0, 64), torch.zeros(64), torch.zeros(len(speeds))
    gauge = Gauge(torch.zeros(Gauge.size_for(1)))
    for _ in range(round(2400 / period) + 100):
        updates = Updates(work, zeros, zeros, zeros + 1, takes_gain=zeros, periods=work)
        merge = updates.merge_adaptively(gauge, torch.ones(len(speeds), 1), torch.tensor([1e6]), 1.0)
        values += merge.move([values * ((1 - curvature) ** steps - 1) for steps in work], average, 64, 1)
    assert float(gauge.gain) == pytest.approx(min(MAX_GAIN, sum(speeds))) and values.abs().max() < 0.02


def test_a_long_round_after_a_stall_gets_next_to_no_addition():
    average, zeros = torch.zeros(64), torch.zeros(4)
    gauge = Gauge(torch.zeros(Gauge.size_for(1)))
    for steps, progress in [*[(20, 20)] * 40, (2000, 300)]:
        updates = Updates(zeros + steps, zeros, zeros, zeros + 1, takes_gain=zeros, periods=zeros + steps)
        merge = updates.merge_adaptively(gauge, torch.ones(4, 1), torch.tensor([1e6]), 1.0)
        move = merge.move([torch.full((64,), float(progress))] * 4, average, 64, 1)
    assert float(move[0]) == pytest.approx(300)
