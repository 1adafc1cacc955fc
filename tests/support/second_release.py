"""Runs whose results, as the second release gave them, are in `fixtures/second-release/results.pt`."""

import random

import torch
from torch import nn

import easgd
from easgd.protocol import messages as m
from support.models import flat
from support.world import World

RULES = {
    "paper": {"rule": "elastic"},
    "delayed": {"rule": "delayed", "delay": 2, "center_momentum": 0.5},
    "streaming": {"rule": "streaming", "delay": 2, "center_momentum": 0.5},
}
CASES = {
    f"{name}, {wire}": rule | {"tau": 4, "wire": wire, "fragments": 2}
    for name, rule in RULES.items()
    for wire in ("float32", "int8", "int4", "int2")
}


def build(settings):
    model = nn.ParameterList([torch.ones(size) for size in (5, 295)])
    return model, easgd.EASGD(model.parameters(), 0.125, model=model, **settings)


def descend(model, optimizer, steps, rank=0):
    """Towards zero, with noise that depends on the rank and the step alone."""
    for step in steps:
        chance = random.Random(1000 * rank + step)
        for weight in model:
            weight.grad = weight.detach() + torch.tensor([chance.random() - 0.5 for _ in range(len(weight))])
        optimizer.step()


def result(settings, rank=0):
    """Every seventh value of the weights and of the center, after 80 steps and a last exchange."""
    model, optimizer = build(settings)
    descend(model, optimizer, range(80), rank)
    optimizer.finish()
    return flat([*model, *optimizer.center()])[::7].clone()


def results_of_a_rank(rank):
    return {name: result(settings, rank) for name, settings in CASES.items()}


def center_of_uneven_workers():
    """The streaming rule's merge at a center. A slow worker joins late, and the first one dies."""
    world, chance = World(), random.Random(0)
    speeds = {"a": 20, "b": 10, "c": 5}
    peers, centers = {name: world.join(name) for name in "ab"}, []
    for world.now in range(1, 25):
        if world.now == 6:
            peers["c"] = world.join("c")
        if world.now == 16:
            del peers["a"]
        for name, peer in peers.items():
            steps = speeds[name] * world.now
            peer.report(steps=steps, steps_per_second=speeds[name])
            work = m.Work(speeds[name], 1.0, 0.5, steps, 0.0)
            for offset in (0, 2):
                push = m.Push(peer.sender, peer.sequence, offset, 1.0, 0, 1.0, size=2, work=work)
                peer.sequence += 1
                assert world.ask(push, [chance.random(), chance.random()]) == m.Ok()
        centers.append(peers["b"].fetch("latest"))
    return torch.tensor(centers)
