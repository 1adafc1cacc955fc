"""Small models and loops that the optimizer's tests share."""

import logging

import torch
from torch import nn

import easgd
from support import paper


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def backward(model, seed):
    first = next(model.parameters())
    inputs = torch.randn(16, 4, generator=torch.Generator().manual_seed(seed)).to(first.device, first.dtype)
    model.zero_grad()
    loss = (model(inputs) - inputs[:, :2]).square().mean()
    loss.backward()
    return loss


def take_steps(model, optimizer, steps, rank=0):
    """`steps` is a count or a range; the data depends on the rank and the step alone."""
    for step in range(steps) if isinstance(steps, int) else steps:
        backward(model, 1000 * rank + step)
        optimizer.step()


def flat(tensors):
    return torch.cat([tensor.detach().flatten().cpu() for tensor in tensors])


def quadratic(rank, device="cpu"):
    """The parameters and loss of `paper.problem`, as two tensors of different sizes."""
    curvature, target = (torch.tensor(values, device=device) for values in paper.problem(rank))
    parameters = [nn.Parameter(torch.tensor(part, device=device)) for part in (paper.START[:2], paper.START[2:])]
    return parameters, lambda: (curvature * (torch.cat(parameters) - target).square()).sum() / 2


def follow(rank, steps, settings, wrap_stock_sgd=False, device="cpu"):
    parameters, loss = quadratic(rank, device)
    if wrap_stock_sgd:
        local = torch.optim.SGD(parameters, settings["lr"], weight_decay=settings["weight_decay"])
        optimizer = easgd.ElasticOptimizer(local, tau=settings["tau"])
    else:
        optimizer = easgd.EASGD(parameters, **settings)
    path = []
    for _ in range(steps[rank]):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        path.append((flat(parameters), flat(optimizer.center())))
    optimizer.finish()
    return path, flat(optimizer.center())


def heard_warnings():
    """A list that receives easgd's warnings, for processes that have no `caplog`."""
    warnings = []
    logging.getLogger("easgd").addFilter(lambda record: warnings.append(record.getMessage()))
    return warnings


def poisoned(rank, bad_steps, device="cpu", settings=None):
    model, warnings = mlp().to(device), heard_warnings()
    optimizer = easgd.ElasticOptimizer(torch.optim.Adam(model.parameters(), 0.01), tau=2, **settings or {})
    error = None
    try:
        for step in range(30):
            backward(model, step)
            if rank == 1 and step in bad_steps:
                model[0].weight.grad[0, 0] = torch.nan
            optimizer.step()
        optimizer.finish()
    except easgd.DivergedError as raised:
        error = str(raised)
    state = [value for entry in optimizer.state.values() for value in entry.values()]
    return flat(optimizer.center()), flat([*model.parameters(), *state]), warnings, error
