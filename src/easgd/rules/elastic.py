"""The rule of Zhang, Choromanska and LeCun 2015 (arXiv:1412.6651), and the moves that the other rules share with it.

Worker i holds x_i, the center is c, and there are p workers. Each right-hand side is read before the step:

    when tau divides t:   x_i -= alpha (x_i - c)        c += (beta / p) sum_i (x_i - c)
    every step:           v_i = momentum v_i - lr g(x_i + momentum v_i)        x_i += v_i

What travels is the gap x_i - c. Each side applies its own rate as it adds, which saves a pass over memory.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real

import torch
from torch import Tensor

from easgd.util.errors import UsageError

DEFAULT_BETA = 0.9
# How many of float32's last bits each 16-bit type lacks.
DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}


@dataclass(frozen=True)
class Rates:
    """How far one exchange moves a worker to the center (alpha), and the center to their mean (beta)."""

    alpha: float
    beta: float
    workers: int

    @property
    def center_rate(self) -> float:
        """The weight of one worker's gap in the center's move. It equals alpha when they are symmetric."""
        return self.beta / self.workers


@dataclass(frozen=True)
class Coupling:
    """The rates as the user gave them. The one left out follows the worker count."""

    alpha: float | None = None
    beta: float | None = None

    def __post_init__(self) -> None:
        for name, rate in (("alpha", self.alpha), ("beta", self.beta)):
            if rate is not None and not (isinstance(rate, Real) and 0 < rate < 2):
                raise UsageError(
                    f"{name}={rate!r} must be a number above 0 and below 2; leave it unset for the default"
                )

    def describe(self) -> dict[str, str]:
        """What all workers of one center must share."""
        return {"rule": "elastic"}

    def rates(self, workers: int) -> Rates:
        if self.alpha is None:
            beta = DEFAULT_BETA if self.beta is None else self.beta
            return Rates(beta / workers, beta, workers)
        return Rates(self.alpha, self.alpha * workers if self.beta is None else self.beta, workers)

    def synchronous_rates(self, workers: int) -> Rates:
        """The rates for an exchange among all workers at once, which diverges unless alpha + beta < 2."""
        rates = self.rates(workers)
        if rates.alpha + rates.beta < 2:
            return rates
        if self.beta is None:
            fix = f"set alpha below {2 / (workers + 1):.3g}, or leave it unset"
        elif self.alpha is None:
            fix = f"set beta below {2 * workers / (workers + 1):.3g}, or leave it unset"
        else:
            fix = "lower one of them"
        raise UsageError(
            f"alpha={rates.alpha:g} with beta={rates.beta:g} is unstable on {workers} worker(s), "
            f"since alpha + beta must stay below 2: {fix}"
        )

    def asynchronous_rates(self, workers: int) -> Rates:
        """The rates against a center one round old, which can diverge once beta exceeds 1."""
        rates = self.rates(workers)
        if rates.beta <= 1 or math.isclose(rates.beta, 1):
            return rates
        symmetric = self.alpha is None or self.beta is None
        return replace(rates, alpha=1 / workers if symmetric else rates.alpha, beta=1.0)


def take_gaps_(weights: list[Tensor], centers: list[Tensor], gaps: list[Tensor]) -> None:
    """gap = x - c"""
    if gaps[0].is_cpu:  # bound by passes over memory, where a GPU is bound by kernel launches
        for gap, weight, center in zip(gaps, weights, centers, strict=True):
            torch.sub(weight, center, out=gap)
    else:
        torch._foreach_copy_(gaps, weights)
        torch._foreach_sub_(gaps, centers)


def pull_worker_(weights: Sequence[Tensor], gaps: Sequence[Tensor], alpha: float, period: int) -> None:
    """x -= alpha (x - c). `period` counts the periods so far."""
    for dtype in DROPPED_BITS:
        if narrow := [(weight, gap) for weight, gap in zip(weights, gaps, strict=True) if weight.dtype == dtype]:
            _pull_with_dither_([weight for weight, _ in narrow], [gap for _, gap in narrow], alpha, period)
    if exact := [(weight, gap) for weight, gap in zip(weights, gaps, strict=True) if weight.dtype not in DROPPED_BITS]:
        torch._foreach_add_([weight for weight, _ in exact], [gap for _, gap in exact], alpha=-alpha)


def _pull_with_dither_(weights: list[Tensor], gaps: list[Tensor], alpha: float, period: int) -> None:
    """Rounding to the nearest would lose every pull below half a 16-bit weight's last place, while the center moves on.

    So each value rounds up in the share of periods that its remainder calls for. The thresholds step by the golden
    ratio, which spreads them more evenly than chance would, and repeats exactly after a resume.
    """
    # All tensors at once, since on a GPU each of these operations is a kernel launch.
    sizes = [weight.numel() for weight in weights]
    exact = torch.cat([weight.flatten() for weight in weights]).float()
    exact.add_(torch.cat([gap.flatten() for gap in gaps]), alpha=-alpha)
    levels = 1 << DROPPED_BITS[weights[0].dtype]
    stride = int(levels * 0.6180339887) | 1
    count = torch.arange(max(sizes), dtype=torch.int32, device=exact.device)
    places = torch.cat([count[:size] for size in sizes])
    thresholds = places.bitwise_and_(255).mul_(37).add_(period % 2**14).mul_(stride).bitwise_and_(levels - 1)
    rounded = thresholds.add_(exact.view(torch.int32)).bitwise_and_(-levels).view(torch.float32)
    parts = torch.where(exact.isfinite(), rounded, exact).split(sizes)
    torch._foreach_copy_(weights, [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)])


def move_center_(center: Tensor, gaps: Tensor, center_rate: float) -> None:
    """c += (beta / p) gaps, where `gaps` is one worker's x - c or the sum over several."""
    center.add_(gaps, alpha=center_rate)


def momentum_step_(
    points: list[Tensor],
    grads: list[Tensor],
    leads: list[Tensor],
    *,
    lr: float,
    momentum: float,
    weight_decay: float,
) -> None:
    """One local step, with the parameters at the look-ahead point y = x + u, where the lead u is momentum v.

    Substituting gives x' = y - lr g and u' = momentum (u - lr g). Storing u instead of v keeps x = y - u
    exact when a schedule changes the momentum. With no `leads` this is plain SGD. Gradients may be sparse.
    """

    def descend_(targets: list[Tensor]) -> None:
        if weight_decay:
            torch._foreach_add_(targets, points, alpha=-lr * weight_decay)
        torch._foreach_add_(targets, grads, alpha=-lr)

    if leads:
        descend_(leads)
        torch._foreach_mul_(leads, momentum)
    descend_(points)
    if leads:
        torch._foreach_add_(points, leads)
