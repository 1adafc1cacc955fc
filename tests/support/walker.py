"""A center's worker whose every move is known."""

import torch
from torch import nn

import easgd


class Walker:
    """One vector that each step moves by a known amount, so that the conserved sum is known too."""

    def __init__(self, server, size=5, start=0.0, before_step=lambda: None, **options):
        self.x = nn.Parameter(torch.full((size,), start, dtype=torch.float64))
        self.optimizer = easgd.EASGD([self.x], **{"lr": 1.0, "tau": 2, "server": server, "timeout": 30, **options})
        self.walked = torch.zeros_like(self.x)
        self._before_step = before_step

    def walk(self, steps, by=None):
        for _ in range(steps):
            self._before_step()
            self.x.grad = torch.randn_like(self.x) if by is None else torch.full_like(self.x, -by)
            self.walked -= self.x.grad
            self.optimizer.step()
        return self

    def center(self):
        return self.optimizer.center()[0]
