"""The outer step of Streaming DiLoCo (Douillard et al. 2025, arXiv:2501.18512), for one fragment."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from benchmarks.quality.plan import Settings


class OuterStep:
    def __init__(self, parameters: Sequence[Tensor], settings: Settings) -> None:
        self.shared, self._keep = parameters_to_vector(parameters).detach(), settings["keep"] or 0.0
        rate, momentum = settings["outer"]
        self._optimizer = torch.optim.SGD([self.shared], rate, momentum, nesterov=momentum > 0)

    def gradient(self, parameters: Sequence[Tensor]) -> Tensor:
        return self.shared - parameters_to_vector(parameters).detach()

    def step(self, mean_gradient: Tensor) -> None:
        self.shared.grad = mean_gradient
        self._optimizer.step()

    def merge_into(self, parameters: Sequence[Tensor]) -> None:
        """The worker keeps that share of its own weights."""
        for parameter, shared in zip(parameters, self.shared.split([p.numel() for p in parameters]), strict=True):
            parameter.detach().lerp_(shared.view_as(parameter), 1 - self._keep)
