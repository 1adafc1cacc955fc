"""Clipping, noise, schedules and accumulation."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from easgd.training.config import GradientConfig, ScheduleConfig
from easgd.training.update import GradientShaper, rate_factor
from easgd.training.worker import Worker
from easgd.util.errors import UsageError
from support.models import flat
from support.runs import TOY
from support.settings import quick_load
from support.toy import Tally, Toy


def shaped_norms(config, norms):
    weight, after, state = nn.Parameter(torch.zeros(4)), [], None
    for step, norm in enumerate(norms):
        shaper = GradientShaper(config, [weight])  # a new one each step, as after a resume
        if state:
            shaper.load_state_dict(state)
        weight.grad = torch.full((4,), norm / 2)
        assert shaper(step) == pytest.approx(norm)
        after.append(weight.grad.norm().item())
        state = shaper.state_dict()
    return after


def test_clipping_by_the_previous_norm_uses_it_as_it_was_before_clipping():
    after = shaped_norms(GradientConfig("previous", 1.0, 0.0, 0.0), [5.0, 2.0, 8.0, 6.0, math.inf, 9.0])
    assert after == pytest.approx([5, 2, 2, 6, math.nan, 6], rel=1e-5, nan_ok=True)


def test_clipping_by_a_fixed_norm():
    assert shaped_norms(GradientConfig("fixed", 3.0, 0.0, 0.0), [5.0, 2.0]) == pytest.approx([3, 2], rel=1e-5)


def test_noise_has_the_set_deviation_and_decays():
    weight = nn.Parameter(torch.zeros(100_000))
    weight.grad = torch.zeros_like(weight)
    GradientShaper(GradientConfig("none", 1.0, 0.6, 0.5), [weight])(step=8)
    assert weight.grad.std().item() == pytest.approx(0.2, rel=0.02)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("constant", [0.5, 1, 1, 1]), ("linear", [0.5, 1, 0.775, 0.1]), ("cosine", [0.5, 1, 0.8682, 0.1])],
)
def test_schedules(name, expected):
    factors = [rate_factor(ScheduleConfig(name, warmup=0.2, floor=0.1), at) for at in (0.1, 0.2, 0.4, 1.0)]
    assert factors == pytest.approx(expected, abs=1e-4)


class Linear(Toy):
    def build_model(self):
        return nn.Linear(4, 3)


def toy_worker(*overrides):
    config, _ = quick_load(["+experiment=toy", "gradient.noise=0", "optimizer.name=sgd", *overrides], TOY[1])
    worker = Worker(config, Linear({}, rows=13), torch.device("cpu"), "worker-0")
    worker.couple()
    return worker


def test_accumulating_uneven_batches_equals_one_large_batch():
    accumulating, whole = toy_worker("train.batch_size=8"), toy_worker("train.batch_size=13")
    torch.testing.assert_close(accumulating.step([0, 1], 0.0), whole.step([0], 0.0))
    torch.testing.assert_close(flat(accumulating.model.parameters()), flat(whole.model.parameters()))


@pytest.mark.parametrize("name", ["model", "center"])
def test_state_cannot_take_a_name_that_is_in_use(name):
    with pytest.raises(UsageError, match=f"'{name}'"):
        toy_worker().states.register(name, Tally())


def test_state_that_could_not_be_loaded_is_refused_at_once_and_numpy_scalars_become_numbers():
    worker, tally = toy_worker(), Tally()
    tally.batches = np.float64(3)
    worker.states.register("numpy", tally)
    assert type(worker.state_dict()["numpy"]["batches"]) is float
    tally.batches = object()
    with pytest.raises(UsageError, match="'odd' holds a"):
        worker.states.register("odd", tally)
