"""The streaming rule: its flow control, and real ranks over the all-reduce."""

import logging
import random
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import easgd
from easgd.rules.pacing import MAX_RESTING_PERIOD, OVERHEAD, FlowControl, Throttle, Transit
from easgd.rules.shares import lead_steps_for, shares_by_age
from easgd.rules.streaming import Merge
from support.models import flat, heard_warnings, mlp, poisoned, take_steps
from support.processes import run_ranks, start_ranks
from support.toy import die

BITS = {"int2": 2, "int4": 4, "int8": 8, "float32": 32}


def drive(flow, steps_per_fragment, latency, steps=3000, start=0, stall=lambda: 0.0):
    """A link that takes that long for a fragment in 2 bits. Returns its share of busy time, and the mean delay.

    A step lasts a second. `stall` gives what a busy processor adds to a fragment's time."""
    in_flight, free_at, busy, delays = [], 0.0, 0.0, []
    for step in range(start, start + steps):
        while in_flight and in_flight[0][1] <= step:
            sent_at, back_at = in_flight.pop(0)
            flow.note_back(sent_at, step, Transit(back_at - sent_at), 1.0)
            delays.append(step - sent_at)
        while flow.has_room(len(in_flight)):
            busy += (seconds := steps_per_fragment * BITS[flow.wire] / 2)
            free_at = max(free_at, step) + seconds
            in_flight.append((step, free_at + seconds + latency + stall()))
    return busy / steps, sum(delays) / len(delays)


@pytest.mark.parametrize(("seconds", "latency"), [(1.3, 1), (5, 1), (0.6, 3), (20, 0)])
def test_a_slow_link_is_kept_busy_with_a_short_queue(seconds, latency):
    busy, delay = drive(flow := FlowControl(16, None), seconds, latency)
    assert busy > 0.85 and delay < 3 * seconds + latency + 1 and flow.wire == "int2"


def test_the_link_is_busy_within_a_few_round_trips():
    busy, _ = drive(FlowControl(9, None), 1.1, 1, steps=40)
    assert busy > 0.85


def test_stalls_now_and_then_do_not_shrink_the_window():
    chance, flow = random.Random(0), FlowControl(5, None)
    drive(flow, 2.2, 1, steps=50)
    for start in range(50, 3000, 50):
        drive(flow, 2.2, 1, steps=50, start=start, stall=lambda: chance.choice([0, 0, 0, 0, 0, 3]))
        assert flow.window == 3


def test_the_encoding_follows_a_link_that_changes():
    flow = FlowControl(8, None)
    drive(flow, 0.001, 0)
    assert (flow.wire, flow.window) == ("float32", 5)
    drive(flow, 2, 0, start=3000)
    assert flow.wire == "int2" and flow.window <= 3


def test_a_model_of_few_fragments_keeps_the_encoding_that_makes_its_period_shortest():
    _, delay = drive(flow := FlowControl(3, None), 4, 1)
    assert (flow.wire, flow.window) == ("int2", 2) and delay < 10


@pytest.mark.parametrize(("cost", "expected"), [(0.1, OVERHEAD / 0.1), (50, 8 / MAX_RESTING_PERIOD)])
def test_the_arithmetic_takes_a_small_share_of_the_time_up_to_a_longest_period(cost, expected):
    throttle, sent = Throttle(8, 0.0), 0
    for _ in range(2000):
        throttle.note_step(1.0)
        while throttle.allows(sent * cost):
            throttle.note_sent()
            sent += 1
    assert sent / 2000 == pytest.approx(expected, rel=0.2)


def walker(size=3000, **options):
    """Each step moves it by its gradient, which the test sets."""
    point = nn.Parameter(torch.zeros(size))
    return point, easgd.ElasticOptimizer(torch.optim.SGD([point], 1.0), rule="streaming", **options)


def direction(rank, size=3000):
    return torch.randn(size, generator=torch.Generator().manual_seed(rank))


def walk_in_each_encoding(rank):
    centers = {}
    for wire in ("int2", "int4", "auto"):
        point, optimizer = walker(wire=wire, tau=4, delay=1, fragments=3, center_momentum=0)
        for _ in range(40):
            point.grad = -direction(rank)
            optimizer.step()
        optimizer.finish()
        centers[wire] = flat(optimizer.center()), optimizer.stats()
    return centers


def test_nothing_is_lost_to_rounding_and_the_bits_are_packed():
    results = run_ranks(3, walk_in_each_encoding)
    for wire, (center, _) in results[0].items():
        assert all(torch.equal(center, other[wire][0]) for other in results)
        torch.testing.assert_close(center, 40 * sum(map(direction, range(3))) / 3, rtol=0, atol=0.15)
    assert results[0]["int2"][1].bytes_sent < 0.7 * results[0]["int4"][1].bytes_sent < 13 * 3000


def walk_together(rank, kind):
    model = nn.BatchNorm1d(300)
    options = {"tau": 6, "delay": 1, "wire": "int8", "fragments": 1, "model": model}
    optimizer = easgd.ElasticOptimizer(kind(model.parameters(), 1e-4), rule="streaming", **options)
    for _ in range(120):
        model.weight.grad = -torch.ones(300)
        model.running_mean += 1e-4
        optimizer.step()
    optimizer.finish()
    with optimizer.use_center():
        return (model.weight.detach() - 1) / 0.012, model.running_mean / 0.012, optimizer.stats()


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_steady_updates_of_the_parameters_add_up_and_those_of_the_statistics_do_not(kind):
    weights, statistics, stats = run_ranks(2, walk_together, kind)[0]
    assert 2 < weights.min() <= weights.max() < 3 and stats.step_length > 1.5 and 1.5 < stats.gain <= 2
    torch.testing.assert_close(statistics, torch.ones(300), rtol=0, atol=0.01)


def train_with_all_fixed(rank, momentum):
    def run(pause, resume_at=None):
        def build():
            options = {"tau": 6, "delay": 2, "wire": "int2", "fragments": 3, "center_momentum": momentum}
            options["model"] = model = mlp()
            return model, easgd.ElasticOptimizer(torch.optim.Adam(model.parameters()), rule="streaming", **options)

        model, optimizer = build()
        for step in range(60):
            if step == resume_at:
                weights, state = model.state_dict(), optimizer.state_dict()
                model, optimizer = build()
                model.load_state_dict(weights), optimizer.load_state_dict(state)
            time.sleep(pause * rank)
            take_steps(model, optimizer, [step], rank)
        assert momentum or optimizer.stats().gain > 1.5
        optimizer.finish()
        return flat(optimizer.center())

    return run(0), run(0.01), run(0, resume_at=13), run(0, resume_at=43)


@pytest.mark.parametrize("momentum", [0.5, None])
def test_with_everything_fixed_it_repeats_bit_for_bit_also_through_a_resume(momentum):
    for first, *others in run_ranks(3, train_with_all_fixed, momentum):
        assert all(torch.equal(first, other) for other in others)


def test_one_long_period_is_not_repeated_by_the_short_ones_after_it():
    average, total = torch.zeros(1), 0.0
    for steps, move in [(200, 1.0)] + [(1, 0.0)] * 300:
        merge = Merge.by_age(torch.ones(4), torch.zeros(4), torch.tensor(steps), torch.tensor(1000), None)
        total += float(merge.move([torch.tensor([move])] * 4, average, 1, 1.0))
    assert 1 < total < 1.35


def test_over_a_long_period_the_center_first_follows_the_fastest_worker():
    def shares(periods, age, work=(0.5, 0.95, 1.0), step_seconds=0.1):
        leads = [lead_steps_for(period, step_seconds) for period in periods]
        return shares_by_age(torch.tensor(work), torch.tensor(leads), torch.tensor(age)).tolist()

    by_work, slow = pytest.approx([0.5 / 2.45, 0.95 / 2.45, 1 / 2.45]), [100, 200, 200]
    assert shares(slow, 1000)[1] > 0.95 and sum(shares(slow, 3000)) == pytest.approx(1)
    assert shares(slow, 5000) == shares([5, 10, 10], 0) == shares([100, 200, 10], 0) == by_work
    assert shares(slow, 0, step_seconds=0.001) == by_work and shares(slow, 0, work=(0.0, 0.0, 0.0)) == [0, 0, 0]


def meet_after_each_epoch(rank):
    """The slow rank's epoch outlasts the timeout, and so would a fast rank's wait in a plain barrier."""
    point, optimizer = walker(wire="float32", alpha=1.0, center_momentum=0, fragments=3, timeout=5)
    centers = []
    for steps in (60, 0, 3, 1):
        for _ in range(steps):
            point.grad = -direction(0)
            time.sleep(0.1 * rank)
            optimizer.step()
        optimizer.synchronize()
        dist.barrier()
        centers.append(flat(optimizer.center()))
    optimizer.finish()
    return torch.stack(centers)


def test_unlike_ranks_go_on_exchanging_until_all_have_come_and_then_hold_one_center():
    fast, slow = run_ranks(2, meet_after_each_epoch)
    assert torch.equal(fast, slow)
    torch.testing.assert_close(fast[3] - fast[2], direction(0), rtol=0, atol=0.05)


def save_at_the_same_step(rank):
    point, optimizer = walker(wire="float32")
    point.grad = -direction(0)
    optimizer.step()
    state = optimizer.state_dict()
    if rank:  # as if it had come to that step ten exchanges later
        state["elastic"]["health"]["exchanges"] += 10
        state["elastic"]["center"] = {name: value + 100 for name, value in state["elastic"]["center"].items()}
        point.detach().add_(100)
    optimizer.load_state_dict(state)
    optimizer.finish()
    return flat(optimizer.center())


def test_states_of_one_step_but_of_different_times_resume_from_the_newest_center():
    assert all(center.min() > 90 for center in run_ranks(2, save_at_the_same_step))


def train_while_the_other_stands_still(rank):
    model, messages = mlp(), heard_warnings()
    logging.getLogger("easgd").setLevel(logging.INFO)
    optimizer = easgd.ElasticOptimizer(torch.optim.Adam(model.parameters(), 0.01), rule="streaming", model=model)
    take_steps(model, optimizer, 1, rank)
    if rank == 0:  # none of this may wait for the other rank, which is in the barrier
        take_steps(model, optimizer, 200, rank)
        optimizer.center()
    state = optimizer.state_dict()
    dist.barrier()
    optimizer.load_state_dict(state)
    for step in range(10**6):
        take_steps(model, optimizer, [step], rank)
        if any(message.startswith("Streaming") for message in messages):
            break
    if rank == 1:
        model.load_state_dict({name: value + 100 for name, value in model.state_dict().items()})
    optimizer.finish()
    return flat(optimizer.center()), messages


def test_no_step_waits_for_another_rank_and_the_choices_are_logged():
    (center, messages), (other, warnings) = run_ranks(2, train_while_the_other_stands_still)
    assert torch.equal(center, other) and center.abs().max() < 10
    assert any("sends nothing" in message for message in warnings)
    assert any("a period of" in message and "pulls on arrival" in message for message in messages)


def test_a_rank_that_turns_nan_is_reset_and_the_center_stays_finite():
    (center, *_), (other, state, warnings, error) = run_ranks(2, poisoned, [7], "cpu", {"rule": "streaming"})
    assert torch.equal(center, other) and center.isfinite().all() and state.isfinite().all() and error is None
    assert any("rank 1 turned non-finite" in warning for warning in warnings)


def step_for_ever(rank):
    model = mlp()
    optimizer = easgd.ElasticOptimizer(torch.optim.SGD(model.parameters(), 0.01), rule="streaming", model=model)
    take_steps(model, optimizer, 5)
    if rank:
        die()
    take_steps(model, optimizer, 10**9)


def test_a_dead_rank_is_an_error_although_no_step_waits():
    survivor, _ = start_ranks(2, step_for_ever)
    assert survivor.wait() != 0 and "lost contact with another rank" in survivor.output


def test_alone_it_is_the_local_optimizer():
    model, plain = mlp(), mlp()
    optimizer = easgd.ElasticOptimizer(torch.optim.Adam(model.parameters(), 0.01), rule="streaming", model=model)
    take_steps(model, optimizer, 60), take_steps(plain, torch.optim.Adam(plain.parameters(), 0.01), 60)
    optimizer.finish()
    torch.testing.assert_close(flat(optimizer.center()), flat(plain.parameters()))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rule": "delayed"}, "needs tau"),
        ({"rule": "delayed", "tau": 4, "wire": "auto"}, "is for the streaming rule"),
        ({"rule": "streaming", "delay": 2}, "a fixed tau"),
        ({"rule": "delayed", "tau": 4, "center_momentum": "auto"}, "is for the streaming rule"),
    ],
)
def test_a_setting_that_cannot_work_is_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        easgd.ElasticOptimizer(torch.optim.SGD(mlp().parameters(), 0.1), **options)
