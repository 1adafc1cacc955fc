"""The delayed rule: a worker is pulled towards the new center, some steps after it has sent its weights.

Its exchange follows the local step. With s_i the weights x_i of worker i at that moment, and c the center:

    m = center_momentum m + mean_i (s_i - c)        c += beta (mean_i (s_i - c) + center_momentum m)
    `delay` steps later:   x_i -= alpha (s_i - c)

The center only adds what it is sent, as in `elastic.py`. Each worker adds the momentum before it sends.
"""

from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from easgd.rules.elastic import Coupling, Rates
from easgd.util.errors import UsageError

DEFAULT_ALPHA = 0.5


@dataclass(frozen=True)
class DelayedCoupling(Coupling):
    """Its rates do not depend on the worker count. A `delay` of None is tau."""

    delay: int | None = None
    center_momentum: float = 0.0

    def __post_init__(self) -> None:
        for name, rate in (("alpha", self.alpha), ("beta", self.beta)):
            if rate is not None and not (isinstance(rate, Real) and 0 < rate <= 1):
                raise UsageError(f"{name}={rate!r} must be above 0 and at most 1 under the delayed rule")
        if not (isinstance(self.center_momentum, Real) and 0 <= self.center_momentum < 1):
            raise UsageError(f"center_momentum={self.center_momentum!r} must be at least 0 and below 1")

    def describe(self) -> dict[str, str]:
        return {"rule": "delayed", "center_momentum": f"{self.center_momentum:g}"}

    def rates(self, workers: int) -> Rates:
        return Rates(self.alpha or DEFAULT_ALPHA, self.beta or 1.0, workers)

    synchronous_rates = asynchronous_rates = rates


def add_center_momentum_(gap: Tensor, center: Tensor, trail: Tensor, momentum: float, beta: float) -> Tensor:
    """Makes `gap` what a worker sends so that a center which only adds takes a Nesterov step. Returns the addition.

    That step is beta ((1 + momentum) mean gap + momentum^2 m). Every worker can tell the velocity m from the center's
    own moves, so none is lost with a worker: beta m = (c - trail) / (1 + momentum), where `trail` is the last center
    less momentum beta m as it was then.
    """
    velocity = (center - trail).div_((1 + momentum) * beta)
    torch.sub(center, velocity, alpha=momentum * beta, out=trail)
    addition = velocity.mul_(momentum**2).add_(gap, alpha=momentum)
    gap.add_(addition)
    return addition
