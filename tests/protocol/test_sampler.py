"""`ElasticSampler` in a plain loop."""

from collections import Counter, deque
from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load
from torch.utils.data import DataLoader, TensorDataset

import easgd
from easgd.leasing.cutter import Cutter
from easgd.protocol import messages as m

ROWS = 203


def parts(server):
    torch.manual_seed(0)
    inputs, model = torch.randn(ROWS, 3), torch.nn.Linear(3, 1)
    data = TensorDataset(torch.arange(ROWS), inputs, inputs.sum(1, keepdim=True))
    local = torch.optim.SGD(model.parameters(), lr=0.1)
    return data, model, easgd.ElasticOptimizer(local, rule="streaming", model=model, server=server)


def loop(world, name, batch_size, accumulate=1, loaders=0, breaks_at=None):
    data, model, optimizer = parts(world.connector(name))

    def evaluate():
        model.eval()
        return {"loss": (model(data.tensors[1]) - data.tensors[2]).square().mean().item()}

    sampler = easgd.ElasticSampler(optimizer, ROWS, batch_size, epochs=3, accumulate=accumulate, evaluate=evaluate)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, sampler.total_steps)
    loader = DataLoader(
        data, batch_sampler=sampler, num_workers=loaders, multiprocessing_context=loaders * "fork" or None
    )
    seen, rates = [], []
    while not sampler.finished:
        for number, (rows, inputs, targets) in enumerate(loader, 1):
            assert model.training
            (loss := (model(inputs) - targets).square().mean() / accumulate).backward()
            seen += rows.tolist()
            if number % accumulate == 0:
                sampler.advance(scheduler)
                optimizer.step()
                optimizer.zero_grad()
                sampler.report(loss=loss)
                rates.append(scheduler.get_last_lr()[0])
                world.clock.sleep(0.03)
                if len(rates) == breaks_at:
                    break
    return seen, rates, model.state_dict()


def test_loops_that_fetch_ahead_share_the_rows_and_one_schedule(world):
    first = world.clock.start(lambda: loop(world, "first", 4, 1, 1, 5))
    world.clock.sleep(0.2)
    second = world.clock.start(lambda: loop(world, "second", 3, 2))
    (rows, rates, weights), (other_rows, other_rates, other_weights) = map(world.clock.result, (first, second))
    seen = Counter(rows + other_rows)
    assert other_rows and seen == dict.fromkeys(range(ROWS), 3)
    assert rates[0] == 0.1 and rates == sorted(rates, reverse=True) and max(rates[-1], other_rates[-1]) < 0.03
    for other in (other_weights, load(bytes(world.center.disk.export["model.safetensors"]))):
        torch.testing.assert_close(dict(weights), dict(other), rtol=0, atol=0)
    assert world.summary.samples == 3 * ROWS and world.summary.metrics["val"]["loss"] < 1e-2
    assert any("worker/loss" in point for _, point in world.center.disk.curves["worker-first"])


def test_a_loop_that_steps_less_often_than_it_said_gets_an_error(world):
    _, _, optimizer = parts(world.connector("w"))
    sampler = easgd.ElasticSampler(optimizer, ROWS, 50, epochs=1)
    assert sorted(row for batch in sampler for row in batch) == list(range(ROWS))
    with pytest.raises(ValueError, match="expects an optimizer step after every 1 batch"):
        list(sampler)
    optimizer.finish()


def test_a_larger_budget_raises_the_rate_of_a_loop_that_fetches_ahead(world):
    model, rates = torch.nn.Linear(2, 1), []
    local = torch.optim.SGD(model.parameters(), lr=1.0)
    optimizer = easgd.ElasticOptimizer(local, tau=4, model=model, server=world.connector("w"))
    sampler = easgd.ElasticSampler(optimizer, 100, 1, epochs=1)
    scheduler = torch.optim.lr_scheduler.PolynomialLR(optimizer, sampler.total_steps)
    while not sampler.finished:
        batches = iter(sampler)
        ahead = deque(islice(batches, 2))
        while ahead:
            ahead.popleft(), ahead.extend(islice(batches, 1))
            sampler.advance(scheduler)
            optimizer.step()
            rates.append(local.param_groups[0]["lr"])
            if len(rates) == 80:
                world.center.answer(m.encode(m.Order("1", "set", {"train.epochs": "10"})))
    assert rates[79] < 0.25 and rates[200] == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize(
    ("server", "options", "cause"),
    [
        (None, {"epochs": 1}, "needs an optimizer with server"),
        ("127.0.0.1:1", {}, "either epochs or steps"),
        ("127.0.0.1:1", {"epochs": 1, "accumulate": 0}, "accumulate"),
    ],
)
def test_bad_arguments_are_refused_before_joining(server, options, cause):
    with pytest.raises(ValueError, match=cause):
        easgd.ElasticSampler(parts(server)[2], ROWS, 4, **options)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=12), st.integers(1, 9), st.integers(1, 3))
def test_cutting_keeps_every_row_and_completes_a_batch_with_its_last(sizes, batch_size, accumulate):
    cutter, batches = Cutter(batch_size, accumulate), torch.arange(sum(sizes)).split(sizes)
    for number, rows in enumerate(batches, 1):
        cutter.add(number, rows)
    taken, completed = [], []
    while cutter.rows:
        cut = cutter.cut(job_batch_size=6)
        assert len(cut.batches) <= accumulate and max(map(len, cut.batches)) <= batch_size
        taken, completed = taken + torch.cat(cut.batches).tolist(), completed + cut.completed
        assert completed == [(n, len(rows)) for n, rows in enumerate(batches, 1) if rows[-1] < len(taken)]
    assert taken == list(range(sum(sizes)))
