"""`ElasticSampler` in a plain loop."""

import time
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.utils.data import DataLoader, TensorDataset

import easgd
from easgd.leasing.cutter import Cutter
from support import runs
from support.centers import Center
from support.processes import Child, wait_until

ROWS = 203


def parts(address, **options):
    torch.manual_seed(0)
    inputs, model = torch.randn(ROWS, 3), torch.nn.Linear(3, 1)
    data = TensorDataset(torch.arange(ROWS), inputs, inputs.sum(1, keepdim=True))
    local = torch.optim.SGD(model.parameters(), lr=0.1)
    return data, model, easgd.ElasticOptimizer(local, rule="streaming", model=model, server=address, **options)


def loop(address, name, batch_size, accumulate=1, loaders=0, breaks_at=None):
    # On a busy machine the rule would choose two bits and long periods, whose errors outlast so short a job.
    data, model, optimizer = parts(address, worker_id=name, tau=4, wire="float32")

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
                time.sleep(0.03)
                if len(rates) == breaks_at:
                    break
    return seen, rates, model.state_dict()


def test_loops_that_fetch_ahead_share_the_rows_and_one_schedule(tmp_path):
    center = Center(tmp_path / "center")
    first = Child(loop, center.address, "first", 4, 1, 1, 5)
    wait_until(lambda: center.status()["job"] or not first.running, "the job")
    second = Child(loop, center.address, "second", 3, 2)
    (rows, rates, weights), (other_rows, other_rates, other_weights) = first.result(), second.result()
    seen = Counter(rows + other_rows)
    assert other_rows and len(seen) == ROWS and min(seen.values()) == 3 and seen.total() < 3.9 * ROWS
    assert rates[0] == 0.1 and rates == sorted(rates, reverse=True) and max(rates[-1], other_rates[-1]) < 0.03
    for other in (other_weights, load_file(center.folder / "model" / "model.safetensors")):
        torch.testing.assert_close(dict(weights), dict(other), rtol=0, atol=0)
    summary = runs.summary(center.folder)
    assert summary["samples"] == 3 * ROWS and summary["metrics"]["val"]["loss"] < 1e-2
    assert runs.curves(center.folder, "worker-first")["worker/loss"]


def test_a_loop_that_steps_less_often_than_it_said_gets_an_error(tmp_path):
    _, _, optimizer = parts(Center(tmp_path / "center").address)
    sampler = easgd.ElasticSampler(optimizer, ROWS, 50, epochs=1)
    assert sorted(row for batch in sampler for row in batch) == list(range(ROWS))
    with pytest.raises(ValueError, match="expects an optimizer step after every 1 batch"):
        list(sampler)
    optimizer.finish()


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
