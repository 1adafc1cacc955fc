"""A loop of the user's own on a center: other settings than the job's, Accelerate, `torch.compile` and Windows."""

import sys
import threading

import pytest
import torch
from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import DataLoader

import easgd
from easgd.cli.command import exit_code
from easgd.leasing.liveness import reporting_forward_passes
from easgd.protocol import messages as m
from easgd.server import admission
from support.centers import Center
from support.devices import local_center
from support.processes import Child


def worker(server, kind=torch.optim.AdamW, **settings):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1)
    return model, easgd.ElasticOptimizer(kind(model.parameters(), **settings), tau=2, model=model, server=server)


def test_a_worker_is_told_each_setting_in_which_its_optimizer_differs(caplog):
    with local_center() as server:
        optimizers = [worker(server, **own)[1] for own in ({"weight_decay": 0}, {"weight_decay": 0.0, "lr": 0.1})]
        for optimizer in optimizers:
            optimizer.step()
        assert not caplog.text
        optimizers.append(worker(server, weight_decay=0.1, betas=(0.9, 0.95))[1])
        optimizers[-1].step()
        for optimizer in optimizers:
            optimizer.finish()
    assert "weight_decay is 0.1 in this worker but 0 in the job" in caplog.text
    assert "betas is (0.9, 0.95) in this worker but (0.9, 0.999) in the job" in caplog.text


def test_a_job_of_an_earlier_release_admits_a_worker_and_takes_what_it_lacks_from_it():
    def identity(digest):
        return m.Identity([("w", [1])], "float32", settings={"some": "a", "all": digest}, local={"clip": digest})

    job = admission.from_snapshot({"weights": [("w", [1])], "dtype": "float32", "settings": {"some": "a"}}, "")
    assert not admission.model_difference(identity("1"), job) and not admission.warning_for(identity("1"), job)
    job = admission.completed(job, identity("1"))
    assert "all is 2" in admission.model_difference(identity("2"), job)
    assert "clip is 2" in admission.warning_for(identity("2"), job)


def under_accelerate(address, is_prepared_first):
    accelerator, (model, optimizer) = Accelerator(cpu=True), worker(address, lr=0.1)
    if is_prepared_first:
        optimizer = accelerator.prepare(optimizer)
    sampler = easgd.ElasticSampler(optimizer, 64, 8, epochs=2)
    with pytest.raises(ValueError, match="leave its DataLoader out of `prepare`"):
        next(iter(BatchSamplerShard(sampler, num_processes=2, even_batches=False)))
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, sampler.total_steps)
    loader = DataLoader(range(64), batch_sampler=sampler)
    optimizer, scheduler, loader = accelerator.prepare(optimizer, scheduler, loader)
    at_first, seen = optimizer.state_dict(), []
    while not sampler.finished:
        for rows in loader:
            sampler.advance(scheduler)
            accelerator.backward(model(torch.ones(3)).square().sum())
            optimizer.step()
            optimizer.zero_grad()
            seen += rows.tolist()
            if len(seen) == 8:
                with pytest.raises(ValueError, match="load it before the first step"):
                    optimizer.load_state_dict(at_first)
    return set(seen), scheduler.get_last_lr()[0]


@pytest.mark.parametrize("is_prepared_first", [False, True])
def test_accelerate_may_prepare_before_or_after_the_sampler_has_joined(tmp_path, is_prepared_first):
    seen, last_rate = Child(under_accelerate, Center(tmp_path).address, is_prepared_first).result()
    assert seen == set(range(64)) and last_rate < 0.02


def test_a_compiled_model_shows_life_in_each_evaluation_and_is_compiled_once():
    graphs, model = [], torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())
    forward = torch.compile(lambda x: model(x), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for _ in range(3):
        with reporting_forward_passes((reported := threading.Event()).set):
            forward(torch.ones(2))
            assert reported.wait(30)
    assert len(graphs) == 1


def test_windows_is_refused_in_one_line(monkeypatch, capsys):
    worker(None)  # torch's own imports ask for the platform too
    monkeypatch.setattr(sys, "platform", "win32")
    assert exit_code(lambda: 0) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "WSL" in line
    with pytest.raises(ValueError, match="WSL"):
        worker("127.0.0.1:1")
