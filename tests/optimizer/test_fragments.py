"""Fragments: how the weights are cut, when each part travels, and that no result depends on anything else."""

import copy
import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import easgd
from easgd.core.fragments import split_into_fragments
from easgd.core.layout import flat_slices
from easgd.rules.pacing import Pace, Period, Schedule
from support.centers import Center
from support.devices import local_center
from support.models import flat, mlp, poisoned, take_steps
from support.paper import problem
from support.processes import TESTS, run_ranks, wait_until
from support.released import CASES, trace

LR, SIZE = 0.05, 11


@given(size=st.integers(1, 10**10), count=st.integers(1, 300) | st.just("auto"))
def test_fragments_cover_the_weights_in_about_equal_parts(size, count):
    fragments = split_into_fragments(size, count)
    assert [f.start for f in fragments] + [size] == [0] + [f.stop for f in fragments]
    assert len(fragments) == min(count, size) if count != "auto" else 1 <= len(fragments) <= 16
    assert 0 < min(map(len, fragments)) >= 0.85 * max(map(len, fragments)) - 1


@given(data=st.data(), shape=st.lists(st.integers(1, 4), max_size=4))
def test_a_run_of_a_tensor_is_cut_out_in_place_whatever_its_strides(data, shape):
    tensor = torch.randn(shape).permute(data.draw(st.permutations(range(len(shape)))))
    start, stop = sorted(data.draw(st.integers(0, tensor.numel())) for _ in range(2))
    expected = tensor.flatten().clone()
    expected[start:stop] = torch.arange(stop - start)
    parts = flat_slices(tensor, start, stop)
    for part, values in zip(parts, expected[start:stop].split([part.numel() for part in parts]), strict=True):
        part.copy_(values.view(part.shape))
    assert torch.equal(tensor.flatten(), expected)


@given(count=st.integers(1, 20), taus=st.lists(st.integers(1, 40), min_size=3, max_size=6))
def test_fragments_go_in_turn_and_evenly_spread_while_an_automatic_tau_changes(count, taus):
    pace = Pace()
    schedule, steps = Schedule(Period("auto"), pace, count, 0), []
    for step in range(sum(taus) + 1):
        for index in schedule.due(step):
            assert index == len(steps) % count
            pace.tau = pace.tau if index else taus[len(steps) // count % len(taus)]
            schedule.advance(step, lambda: None)
            steps.append(step)
    starts = [0, *itertools.accumulate(taus)]
    assert steps[::count] == starts
    # What is due at a period's first step is chosen before its tau is known, so some go with that step or one late.
    spread = [start + index * tau // count for start, tau in zip(starts, taus, strict=False) for index in range(count)]
    assert all(step - due in (0, 1) or step in starts for step, due in zip(steps, spread, strict=False))


def equations(workers, steps, tau, fragments, rule="elastic", delay=None, center_momentum=0.0):
    """Each value follows the rule on its own, with its period shifted by its fragment's offset."""
    fragment = np.searchsorted([SIZE * k // fragments for k in range(1, fragments)], range(SIZE), side="right")
    offsets, center, velocity = fragment * tau // fragments, np.linspace(-1, 1, SIZE), np.zeros(SIZE)
    curvatures, targets = map(np.array, zip(*(problem(rank, SIZE) for rank in range(workers)), strict=True))
    x, pulls = np.tile(center, (workers, 1)), np.zeros((steps + tau + 1, workers, SIZE))
    for step in range(steps):
        descent = LR * curvatures * (x - targets)
        if rule == "elastic":
            gaps = (x - center) * (step % tau == offsets)
            x, center = x - descent - 0.9 / workers * gaps, center + 0.9 * gaps.mean(axis=0)
            continue
        x, due = x - descent - pulls[step], (step + 1) % tau == offsets
        gap = x.mean(axis=0) - center
        velocity = np.where(due, center_momentum * velocity + gap, velocity)
        center = center + due * (gap + center_momentum * velocity)
        if delay == 0:
            x = x - 0.5 * due * (x - center)
        else:
            pulls[step + (delay or tau)] += 0.5 * due * (x - center)
    return x, center


def descend(rank, steps, settings):
    curvature, target = map(torch.tensor, problem(rank, SIZE))
    start = torch.linspace(-1, 1, SIZE, dtype=torch.float64)
    # A matrix that is not contiguous, so that a cut falls inside one of its rows.
    parameters = [nn.Parameter(start[:8].view(2, 4).T.contiguous().T), nn.Parameter(start[8:].clone())]
    optimizer = easgd.EASGD(parameters, LR, **settings)
    for _ in range(steps):
        optimizer.zero_grad()
        (curvature * (torch.cat([p.flatten() for p in parameters]) - target).square() / 2).sum().backward()
        optimizer.step()
    result = flat(parameters), flat(optimizer.center())
    optimizer.finish()
    return result


def assert_follows_equations(results, steps, settings):
    x, center = equations(len(results), steps, **settings)
    np.testing.assert_allclose([own for own, _ in results], x, rtol=0, atol=1e-9)
    np.testing.assert_allclose([seen for _, seen in results], [center] * len(results), rtol=0, atol=1e-9)


SETTINGS = [
    {"tau": 4, "fragments": 4},
    {"tau": 2, "fragments": 5},
    {"tau": 6, "fragments": 3, "rule": "delayed"},
    {"tau": 5, "fragments": 4, "rule": "delayed", "delay": 2, "center_momentum": 0.5},
    {"tau": 3, "fragments": 7, "rule": "delayed", "delay": 0, "center_momentum": 0.3},
]


def descend_with_each(rank):
    return [descend(rank, 23, settings) for settings in SETTINGS]


def test_processes_follow_the_equations():
    for settings, *results in zip(SETTINGS, *run_ranks(3, descend_with_each), strict=True):
        assert_follows_equations(results, 23, settings)


@pytest.mark.parametrize("settings", SETTINGS)
def test_a_servers_worker_follows_the_equations(settings):
    with local_center() as server:
        assert_follows_equations([descend(0, 23, settings | {"server": server})], 23, settings)


@given(steps=st.integers(0, 20), tau=st.integers(1, 7), fragments=st.integers(1, SIZE), delay=st.integers(-2, 7))
def test_one_worker_follows_the_equations_for_any_settings(steps, delay, **settings):
    if delay > -2:
        settings |= {
            "rule": "delayed",
            "delay": None if delay < 0 else min(delay, settings["tau"]),
            "center_momentum": 0.4,
        }
    assert_follows_equations([descend(0, steps, settings)], steps, settings)


def trace_all(rank):
    return {name: trace(rank, settings) for name, settings in CASES.items()}


def test_one_fragment_gives_the_first_releases_results_bit_for_bit():
    expected = json.loads((TESTS / "fixtures" / "format-1" / "results.json").read_text())
    assert run_ranks(4, trace_all)[0] == expected["allreduce"]
    for name, settings in CASES.items():
        with local_center() as server:
            assert trace(0, settings | {"server": server}) == expected["server"][name]


RESUMED = [
    {"wire": "int8"},
    {"wire": "bf16", "rule": "delayed"},
    {"rule": "delayed", "delay": 2, "center_momentum": 0.5},
]


def build(**settings):
    model = mlp()
    return model, easgd.EASGD(model.parameters(), 0.05, 4, momentum=0.5, model=model, **settings)


def steps_with_a_nan(model, optimizer, steps, rank):
    for step in steps:
        if (step, rank) == (8, 1):
            model[2].bias.detach().fill_(torch.nan)
        take_steps(model, optimizer, range(step, step + 1), rank)


def resumed_at_every_step(rank):
    results = []
    for settings in RESUMED:
        whole, unbroken = build(fragments=3, **settings)
        steps_with_a_nan(whole, unbroken, range(20), rank)
        model, optimizer = build(fragments=3, **settings)
        for step in range(20):
            steps_with_a_nan(model, optimizer, [step], rank)
            saved = copy.deepcopy(model.state_dict()), optimizer.state_dict()
            model.load_state_dict(saved[0]), optimizer.load_state_dict(saved[1])
        results.append(
            (flat([*whole.parameters(), *unbroken.center()]), flat([*model.parameters(), *optimizer.center()]))
        )
    return results


def test_a_resume_at_any_step_is_exact_even_while_a_worker_is_being_reset():
    for results in run_ranks(2, resumed_at_every_step):
        assert all(torch.equal(whole, resumed) for whole, resumed in results)


def under_other_counts(rank):
    results = []
    for settings, (before, after) in zip(RESUMED, [(1, 4), (4, 1), (3, 7)], strict=True):
        model, optimizer = build(fragments=before, **settings)
        take_steps(model, optimizer, 10, rank)
        (twin, resumed), saved = build(fragments=after, **settings), flat(optimizer.center())
        twin.load_state_dict(model.state_dict()), resumed.load_state_dict(optimizer.state_dict())
        assert torch.equal(flat(resumed.center()), saved)
        for pair in (model, optimizer), (twin, resumed):
            take_steps(*pair, range(10, 40), rank)
            pair[1].finish()
        results.append((saved, flat(optimizer.center()), flat(resumed.center())))
    return results


def test_a_state_loads_under_another_count_and_goes_on_the_same_way():
    for saved, unbroken, resumed in run_ranks(2, under_other_counts)[0]:
        assert (resumed - unbroken).norm() < 0.15 * (unbroken - saved).norm()


def test_a_pull_that_was_owed_is_made_once_under_another_count():
    def owed(fragments):
        x = torch.zeros(12, requires_grad=True)
        return x, easgd.EASGD([x], 1.0, 100, 1.0, beta=0.5, rule="delayed", delay=5, fragments=fragments)

    (x, optimizer), (twin, resumed) = owed(1), owed(3)
    for _ in range(100):
        x.grad = -torch.ones(12)
        optimizer.step()
    twin.detach().copy_(x.detach()), resumed.load_state_dict(optimizer.state_dict())
    for _ in range(10):
        resumed.step()
    assert twin.tolist() == [50.0] * 12


def walk(rank, settings, steps):
    """Known moves, so the conserved sum is known too."""
    torch.manual_seed(rank)
    x = torch.zeros(3000, dtype=torch.float64, requires_grad=True)
    optimizer, walked = easgd.EASGD([x], lr=1.0, **settings), torch.zeros(3000)
    for _ in range(steps):
        x.grad = torch.randn_like(x)
        walked = walked - x.grad
        optimizer.step()
    optimizer.finish()
    return optimizer.center()[0], walked - x.detach()


def walk_unevenly(rank):
    return [walk(rank, {"tau": tau, "fragments": 5}, (10, 17, 0)[rank]) for tau in (4, 2 + 3 * rank)]


def test_ranks_with_other_step_counts_or_periods_end_at_one_center_that_has_lost_nothing():
    for results in zip(*run_ranks(3, walk_unevenly), strict=True):
        centers, given_up = zip(*results, strict=True)
        assert all(torch.equal(center, centers[0]) for center in centers)
        torch.testing.assert_close(centers[0], sum(given_up), rtol=0, atol=1e-9)


def test_workers_of_one_center_may_differ_in_fragments_and_encoding(tmp_path):
    center, workers = Center(tmp_path), []
    for fragments, wire in [(1, "int8"), (4, "int8"), (4, "int8"), (7, "bf16"), (3, None)]:
        x = torch.zeros(3000, dtype=torch.float64, requires_grad=True)
        workers.append((x, easgd.EASGD([x], 1.0, 3, server=center.address, fragments=fragments, wire=wire)))
        workers[-1][1].step()
    walked = 0
    for _, (x, optimizer) in itertools.product(range(60), workers):
        x.grad = torch.randn_like(x)
        walked = walked - x.grad
        optimizer.step()
    for _, optimizer in workers:
        optimizer.finish()
    torch.testing.assert_close(optimizer.center()[0] + sum(x for x, _ in workers), walked, rtol=0, atol=1e-9)


@pytest.mark.parametrize("rule", ["elastic", "delayed"])
def test_a_worker_that_turns_nan_is_reset_once_however_many_fragments_it_had_in_flight(rule):
    for center, own, warnings, error in run_ranks(2, poisoned, [5], "cpu", {"fragments": 8, "rule": rule}):
        assert center.isfinite().all() and own.isfinite().all() and error is None
        assert ["rank 1" in warning for warning in warnings if "non-finite" in warning] == [True]


def ahead_of_a_sleeper(rank, marker):
    model = mlp()
    optimizer = easgd.EASGD(model.parameters(), 0.1, 8, fragments=4)
    take_steps(model, optimizer, 8)
    if rank == 1:
        wait_until(marker.exists, "rank 0 to have all four fragments in flight")
    take_steps(model, optimizer, 8)
    marker.touch()
    optimizer.finish()
    return optimizer.stats().exchanges


def test_several_fragments_are_in_flight_at_once(tmp_path):
    assert run_ranks(2, ahead_of_a_sleeper, tmp_path / "ahead") == [3, 3]


def mismatched(rank):
    with pytest.raises(ValueError, match="fragments is 2 in rank 0 but 3 in rank 1"):
        easgd.EASGD(mlp().parameters(), 0.1, 2, fragments=2 + rank)


def test_ranks_with_different_counts_are_refused():
    assert run_ranks(2, mismatched) == [None, None]


@pytest.mark.parametrize("setting", [{"fragments": 0}, {"fragments": 2.5}, {"fragments": "many"}, {"offload": "yes"}])
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match="{}={!r} must be".format(*next(iter(setting.items())))):
        easgd.EASGD(mlp().parameters(), 0.1, 2, **setting)
