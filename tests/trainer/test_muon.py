"""`optimizer.name=muon`."""

import copy

import pytest
import torch
from torch import nn

import easgd
from easgd.training.muon import Float32OnCpu, MuonWithAdamW
from easgd.util.errors import UsageError
from support.models import flat


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 9))


def take_step(model, *optimizers):
    model.zero_grad()
    nn.functional.cross_entropy(model(torch.arange(9)), torch.arange(9).roll(1)).backward()
    for optimizer in optimizers:
        optimizer.step()


def test_it_equals_torchs_two_optimizers_through_a_reload_and_a_changing_rate():
    ours, theirs, state = network(), network(), None
    others = [parameter for parameter in theirs.parameters() if parameter is not theirs[1].weight]
    muon = torch.optim.Muon([theirs[1].weight], weight_decay=0.2, momentum=0.8, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(others, betas=(0.8, 0.9), weight_decay=0.2, fused=True)
    for step in range(4):
        optimizer = easgd.ElasticOptimizer(MuonWithAdamW(ours, 1.0, (0.8, 0.9), 0.2), tau=100, model=ours)
        if state:
            optimizer.load_state_dict(state)
        for group in [*optimizer.param_groups, *muon.param_groups, *adamw.param_groups]:
            group["lr"] = 0.1 / (1 + step)
        take_step(ours, optimizer)
        with Float32OnCpu():
            take_step(theirs, muon, adamw)
        state = copy.deepcopy(optimizer.state_dict())
    assert flat(ours.parameters()).equal(flat(theirs.parameters()))


def test_on_a_cpu_its_update_is_torchs_own_with_more_digits():
    weights = [torch.zeros(8, 8, requires_grad=True) for _ in range(2)]
    weights[0].grad = weights[1].grad = torch.randn(8, 8)
    torch.optim.Muon(weights[:1], lr=1.0).step()
    with Float32OnCpu():
        torch.optim.Muon(weights[1:], lr=1.0).step()
    assert [weight.equal(weight.bfloat16().float()) for weight in weights] == [True, False]
    torch.testing.assert_close(*weights, rtol=0, atol=0.05)


def test_a_model_with_no_hidden_matrix_is_refused():
    with pytest.raises(UsageError, match="this model has none; use adamw"):
        MuonWithAdamW(nn.Linear(3, 3), 0.1, (0.9, 0.9), 0.0)
