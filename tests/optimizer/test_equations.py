"""The optimizers against the paper's equations and the values that theory gives for them."""

import doctest
import importlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import easgd
from easgd.rules.elastic import Coupling
from support.models import flat, follow, mlp, take_steps
from support.paper import assert_follows_paper
from support.processes import run_ranks


@pytest.mark.parametrize(
    ("workers", "settings", "derived"),
    [
        (2, {"tau": 1}, {"alpha": 0.45, "beta": 0.9}),
        (3, {"tau": 4, "alpha": 0.2, "weight_decay": 0.1}, {"beta": 0.6}),
        (3, {"tau": 3, "beta": 0.6, "momentum": 0.9}, {"alpha": 0.2}),
        (2, {"tau": 5, "alpha": 0.1, "beta": 0.8, "momentum": 0.5, "weight_decay": 0.1}, {}),
    ],
)
def test_processes_follow_the_paper(workers, settings, derived):
    steps, settings = [23] * workers, {"lr": 0.05, **settings}
    assert_follows_paper(run_ranks(workers, follow, steps, settings), steps, settings | derived)


def test_a_wrapped_optimizer_follows_the_paper():
    steps, settings = [14, 14], {"lr": 0.05, "tau": 3, "weight_decay": 0.1}
    assert_follows_paper(run_ranks(2, follow, steps, settings, True), steps, settings | {"alpha": 0.45, "beta": 0.9})


def test_ranks_with_10_17_and_0_batches_end_at_one_center_with_every_partial_period():
    steps, settings = [10, 17, 0], {"lr": 0.05, "tau": 4, "alpha": 0.3, "beta": 0.9, "momentum": 0.5}
    assert_follows_paper(run_ranks(3, follow, steps, settings), steps, settings)


@given(
    steps=st.integers(0, 20),
    tau=st.integers(1, 7),
    alpha=st.floats(0.01, 0.95),
    beta=st.floats(0.01, 1.0),
    lr=st.floats(0.0, 0.2),
    momentum=st.sampled_from([0.0, 0.3, 0.9]),
    weight_decay=st.sampled_from([0.0, 0.2]),
)
def test_one_worker_follows_the_paper_for_any_settings(steps, **settings):
    assert_follows_paper([follow(0, [steps], settings)], [steps], settings)


@given(rate=st.floats(0.001, 1.9), workers=st.integers(1, 512))
def test_one_rate_gives_the_other(rate, workers):
    assert Coupling(alpha=rate).rates(workers).center_rate == pytest.approx(rate)
    assert Coupling(beta=rate).rates(workers).alpha * workers == pytest.approx(rate)


def impulse_response(rank):
    """The rule is linear, so each coordinate can follow one noise sample alone, and the squares add to the variance."""
    steps, workers = 200, 4
    x = torch.zeros(1 + workers * steps, dtype=torch.float64)
    x[0] = 1  # this coordinate gets no noise, and so is the mean
    optimizer = easgd.EASGD([x.requires_grad_()], lr=0.1, tau=1, alpha=0.225)
    moments = []
    for step in range(steps):
        x.grad = x.detach().clone()
        x.grad[1 + step * workers + rank] += 1
        optimizer.step()
        (center,) = optimizer.center()
        moments.append((float(center[0]), float(center[1:].square().sum())))
    return moments


def test_the_centers_mean_and_variance_are_those_of_theory():
    moments = run_ranks(4, impulse_response)[0]
    assert moments[9] == pytest.approx((0.4739769294, 0.0081613700), abs=1e-10)
    assert moments[-1][1] == pytest.approx(0.0104558397, abs=1e-10)


@pytest.mark.parametrize(("margin", "stable"), [(0.98, True), (1.02, False)])
def test_the_stability_bound_on_the_rate_is_tight_for_one_worker(margin, stable):
    x = torch.ones(1, dtype=torch.float64, requires_grad=True)
    optimizer = easgd.EASGD([x], lr=margin * (2 - 2 * 0.9 / (2 - 0.9)), tau=1)
    sizes = []
    for _ in range(300):
        x.grad = x.detach().clone()
        optimizer.step()
        sizes.append(abs(x.item()))
    growth = sizes[-1] / sizes[-201]  # by then only the slowest mode is left
    assert growth < 0.5 if stable else growth > 2


def train_mlp(rank, blocking):
    model = mlp()
    optimizer = easgd.ElasticOptimizer(torch.optim.AdamW(model.parameters(), 0.01), tau=4)
    for step in range(30):
        take_steps(model, optimizer, range(step, step + 1), rank)
        if blocking:
            optimizer.center()
            optimizer.state_dict()
            with optimizer.use_center():
                pass
    optimizer.finish()
    return flat([*model.parameters(), *optimizer.center()])


def both_ways(rank):
    return train_mlp(rank, blocking=False), train_mlp(rank, blocking=True)


def test_overlapping_is_bit_identical_to_waiting_for_each_exchange():
    for overlapped, blocking in run_ranks(3, both_ways):
        assert torch.equal(overlapped, blocking)


def test_the_docstring_examples_run():
    outcome = doctest.testmod(importlib.import_module(easgd.EASGD.__module__))
    assert outcome.attempted and not outcome.failed
