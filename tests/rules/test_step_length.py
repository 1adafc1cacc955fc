"""The streaming rule's adaptive step, with real workers and a real center on the virtual clock."""

import logging
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import easgd
from benchmarks.simulator.world import World
from easgd import status
from easgd.protocol import messages as m
from easgd.rules import choose_coupling
from easgd.rules.step_length import MAX_GAIN, Gauge
from easgd.rules.streaming import Part, lengthened, merge_round
from support import second_release as release
from support import world as messages

STEP = 0.125


def train(world, name, model, before_step, steps, lr=1e-3, **options):
    options = {"rule": "streaming", "tau": 8, "delay": 1, "wire": "float32", "fragments": 1} | options
    local = torch.optim.SGD(model.parameters(), lr)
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


@pytest.mark.parametrize(
    ("workers", "momentum", "times"), [(1, None, (0.9, 1)), (3, None, (3, 5)), (3, "auto", (0.9, 1))]
)
def test_steady_updates_add_up_unless_a_momentum_is_given(workers, momentum, times):
    with World() as world:
        together(world, *(walker(steps=160, center_momentum=momentum) for _ in range(workers)))
        assert times[0] < travelled(world) / 160 <= times[1] + 0.01
        text = status.render(world.center.status())
    assert ("3.00 times the fastest machine's, which is the ideal speed-up. The center's step is" in text) == (
        workers == 3
    )


def test_updates_that_swing_get_no_addition_and_the_user_is_told(caplog):
    def swing(model, step):
        model[0].grad = torch.full((256,), (-1.0) ** (step // 16))

    with World() as world, caplog.at_level(logging.WARNING):
        optimizer, _ = together(world, walker(swing, 240), walker(swing, 240))
        assert optimizer.stats().step_length == 1 and abs(travelled(world)) <= 32
        assert "so more machines add little" in status.render(world.center.status())
    assert caplog.text.count("so more machines add little") == 2


def test_weights_that_drift_fast_get_little_addition():
    def end(start, momentum=None):
        with World() as world:
            together(world, *(walker(start=start, steps=48, center_momentum=momentum) for _ in range(3)))
            return float(world.center.weights()[0])

    assert 0 < end(0.0) - end(0.0, momentum=0) < (end(10.0) - end(10.0, momentum=0)) / 10


@pytest.mark.parametrize(("delay", "momentum", "alpha"), [(30, None, 1), (45, None, 0.5), (30, "auto", 0.5)])
def test_a_late_pull_is_whole_under_an_adaptive_step_if_the_period_has_steps_left(delay, momentum, alpha):
    with World() as world:
        (optimizer,) = together(world, walker(steps=140, tau=45, delay=delay, center_momentum=momentum))
        assert optimizer.stats().alpha == alpha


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
def test_it_converges_at_every_curvature_even_while_the_gain_is_at_its_most(speeds):
    work, values = 12.0 * torch.tensor(speeds), torch.ones(64)
    curvature, average, zeros = torch.logspace(-3, 0, 64), torch.zeros(64), torch.zeros(len(speeds))
    gauge = Gauge(torch.zeros(Gauge.size_for(1)))
    for _ in range(150):
        merge = merge_round(work, zeros, zeros, zeros + 1, None)
        merge = lengthened(merge, work, zeros + 1, torch.ones(len(speeds), 1), gauge, drift=1e6)
        values += merge.move([values * ((1 - curvature) ** steps - 1) for steps in work], Part(values, average, 64), 1)
    assert gauge.gain() == MAX_GAIN and values.abs().max() < 0.02


def test_a_long_round_with_little_progress_gets_no_more_addition_than_its_size_bears_out():
    values, average, zeros = torch.full((64,), 1e6), torch.zeros(64), torch.zeros(4)
    gauge = Gauge(torch.zeros(Gauge.size_for(1)))
    for steps, progress in [*[(20, 20)] * 40, (2000, 300)]:
        merge = merge_round(zeros + steps, zeros, zeros + 1000, zeros + 1, None)
        merge = lengthened(merge, zeros + steps, zeros + 1, torch.ones(4, 1), gauge, drift=1.0)
        move = merge.move([torch.full((64,), float(progress))] * 4, Part(values, average, 64), 1)
    assert float(move[0]) / 300 == pytest.approx(1 + MAX_GAIN * 3)
