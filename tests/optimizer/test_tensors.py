"""Sparse, tied, frozen and low-precision weights, and buffers."""

import copy

import pytest
import torch
from torch import nn

import easgd
from support.models import flat, heard_warnings, mlp, take_steps
from support.processes import run_ranks


@pytest.mark.parametrize("clip", [None, 0.5])
@pytest.mark.parametrize(
    "build",
    [
        lambda ps: easgd.EASGD(ps, 0.1, 3),
        lambda ps: easgd.EASGD(ps, 0.1, 3, momentum=0.9, weight_decay=0.1),
        lambda ps: easgd.ElasticOptimizer(torch.optim.SGD(ps, 0.1, momentum=0.9), tau=3),
        lambda ps: easgd.ElasticOptimizer(torch.optim.SGD(ps, 0.1, weight_decay=0.1), tau=3),
        lambda ps: easgd.ElasticOptimizer(torch.optim.AdamW(ps, 0.1, fused=True), tau=3),
    ],
    ids=["easgd", "eamsgd", "momentum", "decay", "adamw"],
)
def test_a_sparse_embedding_matches_the_dense_run_with_bounded_state(build, clip):
    def train(sparse):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(20, 3, sparse=sparse), nn.Linear(3, 1)).double()
        optimizer = build(model.parameters())
        for _ in range(25):
            optimizer.zero_grad()
            model(torch.randint(20, (8,))).square().mean().backward()
            if clip:
                (easgd.clip_grad_norm_ if sparse else nn.utils.clip_grad_norm_)(model.parameters(), clip)
            optimizer.step()
            assert model[0].weight.grad.is_sparse == sparse
        assert not any(value.is_sparse for state in optimizer.state.values() for value in state.values())
        return flat([*model.parameters(), *optimizer.center()])

    torch.testing.assert_close(train(sparse=True), train(sparse=False), rtol=0, atol=1e-9)


def tied_and_frozen(rank):
    model = nn.Sequential(nn.Linear(100, 100, bias=False), *(nn.Linear(10, 10, bias=False) for _ in range(2)))
    model[0].requires_grad_(False)
    model[2].weight = model[1].weight
    nn.init.zeros_(model[1].weight)
    parameters = [model[0].weight, model[1].weight]
    optimizer = easgd.EASGD(parameters, lr=1.0, tau=1, alpha=0.25, model=model)
    for gradient in (-1.0, 0.0):
        model[1].weight.grad = torch.full((10, 10), gradient)
        optimizer.step()
    return model[2].weight, optimizer.center(), optimizer.stats(), optimizer.state_dict()["elastic"]["center"]


def test_tied_weights_travel_once_and_frozen_ones_never():
    (weight, center, stats, saved), (_, other_center, _, _) = run_ranks(2, tied_and_frozen)
    assert (weight == 0.75).all() and (center[1] == 0.5).all()
    assert 2 * 400 <= stats.bytes_sent < 2 * 440
    assert list(saved) == ["1.weight"]
    assert torch.equal(center[0], other_center[0])


def test_weights_may_be_unfrozen_or_added_before_the_first_step_and_are_refused_after():
    model = mlp().requires_grad_(False)
    model[0].weight.requires_grad_()
    optimizer = easgd.EASGD(model[0].parameters(), 0.1, 1, model=model)
    model[2].requires_grad_()
    optimizer.add_param_group({"params": model[2].parameters()})
    take_steps(model, optimizer, 2)
    assert list(optimizer.state_dict()["elastic"]["center"]) == ["0.weight", "2.weight", "2.bias"]
    model[0].bias.requires_grad_()
    with pytest.raises(ValueError, match=r"'0\.bias' was unfrozen"):
        take_steps(model, optimizer, 1)
    with pytest.raises(ValueError, match="after the first step"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})


def normalised():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
    model.register_buffer("positions", torch.arange(4).expand(2, 4), persistent=False)
    model.register_buffer("graph", torch.eye(3).to_sparse(), persistent=False)
    model.register_buffer("flag", torch.tensor(False))
    model.register_buffer("count", torch.tensor(0))
    return model


def train_normalised(rank):
    model = normalised()
    model.flag.fill_(bool(rank)), model.count.fill_(7 + rank)
    warnings = heard_warnings()
    optimizer = easgd.EASGD(model.parameters(), 0.01, 2, model=model)
    for _ in range(150):
        optimizer.zero_grad()
        (model(5 + 3 * torch.randn(256, 4)) - torch.randn(256, 4)).mul(torch.randn(256, 4)).mean().backward()
        optimizer.step()
    optimizer.finish()
    assert sum("'flag' (and 1 more) differs" in warning for warning in warnings) == rank
    with optimizer.use_center(), torch.no_grad():
        standardised = (model.eval()(5 + 3 * torch.randn(20000, 4)) - model[1].bias) / model[1].weight
        return standardised, copy.deepcopy(model.state_dict())


def test_the_center_has_batch_norm_statistics_that_suit_it_and_other_buffers_stay():
    results = run_ranks(2, train_normalised)
    for rank, (standardised, state) in enumerate(results):
        assert standardised.mean(0).abs().max() < 0.1 and (standardised.std(0) - 1).abs().max() < 0.1
        assert (state["flag"], state["count"], state["1.num_batches_tracked"]) == (bool(rank), 7 + rank, 150)
        assert state["mask"].tolist() == [0.0, -torch.inf]
        assert torch.equal(state["1.running_var"], results[0][1]["1.running_var"])


def test_an_exception_inside_use_center_restores_weights_and_buffers():
    model = normalised()
    optimizer = easgd.EASGD(model.parameters(), 0.1, 2, momentum=0.9, model=model)
    for _ in range(5):
        model(torch.randn(8, 4)).sin().sum().backward()
        optimizer.step()
    own = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="inside use_center"), optimizer.use_center():
        assert not torch.equal(model[0].weight, own["0.weight"])
        model(torch.randn(8, 4))
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), own, rtol=0, atol=0)


def test_the_center_of_bfloat16_weights_moves_by_less_than_they_could_and_stays_float32():
    weight = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    optimizer = easgd.EASGD([weight], lr=1.0, tau=1, alpha=0.01)
    for gradient in (-0.0625, 0.0):
        weight.grad = torch.full_like(weight, gradient)
        optimizer.step()
    resumed = easgd.EASGD([weight], lr=1.0, tau=1, alpha=0.01)
    resumed.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(resumed.center()[0], torch.full((3,), 1.000625), rtol=0, atol=1e-7)


def test_complex_weights_are_refused_by_name():
    with pytest.raises(ValueError, match=r"'weight' is torch\.complex64"):
        easgd.EASGD(nn.Linear(2, 2, dtype=torch.cfloat).named_parameters(), 0.1, 1)
