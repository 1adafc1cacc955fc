"""Runs whose results, as the first release gave them, are in `fixtures/format-1/results.json`.

Their rates are powers of two. A product with one is exact, so a CPU's fused multiply-add changes no bit.
"""

import hashlib
import random

import torch

import easgd

RULES = {
    "paper": {"alpha": 0.25},
    "eamsgd": {"alpha": 0.25, "momentum": 0.5},
    "delayed": {"rule": "delayed", "beta": 0.5},
    "delayed with momentum": {"rule": "delayed", "beta": 0.5, "delay": 2, "center_momentum": 0.5},
}
CASES = {f"{name}, {wire}": rule | {"wire": wire} for name, rule in RULES.items() for wire in (None, "bf16", "int8")}


def trace(rank, settings):
    """A digest of the weights and the center after 40 steps and a last exchange."""
    chance = random.Random(rank)
    weights = [torch.ones(size, requires_grad=True) for size in (5, 900)]
    optimizer = easgd.EASGD(weights, 0.125, 2, **settings)
    for _ in range(40):
        for weight in weights:
            weight.grad = weight.detach() + torch.tensor([chance.random() - 0.5 for _ in range(len(weight))])
        optimizer.step()
    optimizer.finish()
    return hashlib.sha256(repr([tensor.tolist() for tensor in [*weights, *optimizer.center()]]).encode()).hexdigest()[
        :16
    ]
