"""The equations of Zhang, Choromanska and LeCun 2015 (arXiv:1412.6651), as pure tensor functions.

Worker i holds x_i, the center is c, and there are p workers. Each right-hand side is read before the step:

    when tau divides t:   x_i -= alpha (x_i - c)        c += (beta / p) sum_i (x_i - c)
    every step:           v_i = momentum v_i - lr g(x_i + momentum v_i)        x_i += v_i

The delayed rule differs in its exchange, which follows the local step. With s_i the worker's x_i at that moment:

    m = center_momentum m + mean_i (s_i - c)        c += beta (mean_i (s_i - c) + center_momentum m)
    `delay` steps later:   x_i -= alpha (s_i - c)

`streaming_rule.py` has what the streaming rule adds to that.

What travels is the gap x_i - c. Each side applies its own rate as it adds, which saves a pass over memory.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Literal

import torch
from torch import Tensor

from easgd.util.errors import UsageError

Rule = Literal["elastic", "delayed", "streaming"]
Momentum = float | Literal["auto"]
DEFAULT_BETA = 0.9
DEFAULT_DELAYED_ALPHA = 0.5
EXPLOSION = 1e4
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
        return Rates(self.alpha or DEFAULT_DELAYED_ALPHA, self.beta or 1.0, workers)

    synchronous_rates = asynchronous_rates = rates


@dataclass(frozen=True)
class StreamingCoupling(DelayedCoupling):
    """A `delay` of None pulls when the fragment is back."""

    momentum: float | None = None
    """The user's `center_momentum`. None follows the workers' shares. The center adds it, and not the workers."""

    def __post_init__(self) -> None:
        Coupling.__post_init__(self)
        if self.alpha is not None and self.alpha > 1:
            raise UsageError(f"alpha={self.alpha!r} must be above 0 and at most 1 under the streaming rule")
        if self.momentum is not None and not (isinstance(self.momentum, Real) and 0 <= self.momentum <= 2):
            raise UsageError(f"center_momentum={self.momentum!r} must be from 0 to 2, or 'auto'")

    def describe(self) -> dict[str, str]:
        return {"rule": "streaming", "center_momentum": "auto" if self.momentum is None else f"{self.momentum:g}"}

    def rates(self, workers: int) -> Rates:
        return Rates(self.alpha or 1.0, self.beta or 1.0, workers)

    synchronous_rates = asynchronous_rates = rates


def choose_coupling(
    rule: str,
    tau: int | str,
    alpha: float | None,
    beta: float | None,
    delay: int | None,
    center_momentum: Momentum | None,
) -> Coupling:
    if center_momentum == "auto" and rule != "streaming":
        raise UsageError("center_momentum='auto' is for the streaming rule; choose that rule, or give a number")
    momentum = None if center_momentum == "auto" else center_momentum
    if rule == "elastic":
        if delay is not None or center_momentum:
            setting = f"delay={delay!r}" if delay is not None else f"center_momentum={center_momentum!r}"
            raise UsageError(f"{setting} is for the delayed rule; choose that rule, or leave this unset")
        return Coupling(alpha, beta)
    if rule not in ("delayed", "streaming"):
        raise UsageError(f"rule={rule!r} must be 'elastic' (the paper's), 'delayed' or 'streaming'")
    if delay is not None and (isinstance(tau, str) or not (isinstance(delay, Integral) and 0 <= delay <= tau)):
        raise UsageError(f"delay={delay!r} must be from 0 to a fixed tau, which is {tau!r}; unset, it follows tau")
    if rule == "streaming":
        return StreamingCoupling(alpha, beta, delay, momentum=momentum)
    return DelayedCoupling(alpha, beta, delay, momentum or 0.0)


def take_gaps_(weights: list[Tensor], centers: list[Tensor], gaps: list[Tensor]) -> None:
    """gap = x - c"""
    if gaps[0].is_cpu:  # bound by passes over memory, where a GPU is bound by kernel launches
        for gap, weight, center in zip(gaps, weights, centers, strict=True):
            torch.sub(weight, center, out=gap)
    else:
        torch._foreach_copy_(gaps, weights)
        torch._foreach_sub_(gaps, centers)


def buffer_squares(gap: Tensor, center: Tensor, has_settled: bool) -> Tensor:
    """What buffers add to a gap's squared norm: nothing, unless they are not finite or have exploded.

    A running variance follows the square of the inputs, so in a healthy run it can swing far more than any weight does.
    At first it may also be far from its starting value.
    """
    has_exploded = (gap.abs().sum() > EXPLOSION * (center.abs().sum() + len(center))) & has_settled
    return gap.dot(gap) * has_exploded


def screen_gap_(gap: Tensor, squares: list[Tensor], limit: float) -> Tensor:
    """A gap's norm, from its tiles' sums of squares.

    If that is not finite the gap is zeroed, and so moves nothing. So is one above `limit`, whose norm is negated.
    """
    distance = torch.stack(squares).sum().sqrt()
    is_finite = distance.isfinite()
    is_outlier = (distance > min(limit, torch.finfo(distance.dtype).max)) & is_finite
    is_dropped = is_outlier | ~is_finite
    # Branching on a device's value would wait for the device; on the CPU it saves a pass.
    if not gap.is_cpu or is_dropped:
        gap.masked_fill_(is_dropped, 0)
    return torch.where(is_outlier, -distance, distance)


def pull_worker_(weights: Sequence[Tensor], gaps: Sequence[Tensor], alpha: float, period: int) -> None:
    """x -= alpha (x - c). `period` counts the periods so far."""
    for weight, gap in zip(weights, gaps, strict=True):
        if weight.dtype in DROPPED_BITS:
            _round_with_dither_(weight, weight.float().add_(gap, alpha=-alpha), period)
    if exact := [(weight, gap) for weight, gap in zip(weights, gaps, strict=True) if weight.dtype not in DROPPED_BITS]:
        torch._foreach_add_([weight for weight, _ in exact], [gap for _, gap in exact], alpha=-alpha)


def _round_with_dither_(weight: Tensor, exact: Tensor, period: int) -> None:
    """Rounding to the nearest would lose every pull below half a 16-bit weight's last place, while the center moves on.

    So each value rounds up in the share of periods that its remainder calls for. The thresholds step by the golden
    ratio, which spreads them more evenly than chance would, and repeats exactly after a resume.
    """
    levels = 1 << DROPPED_BITS[weight.dtype]
    stride = int(levels * 0.6180339887) | 1
    places = torch.arange(weight.numel(), dtype=torch.int32, device=weight.device).view(weight.shape)
    thresholds = places.bitwise_and_(255).mul_(37).add_(period % 2**14).mul_(stride).bitwise_and_(levels - 1)
    rounded = thresholds.add_(exact.view(torch.int32)).bitwise_and_(-levels).view(torch.float32)
    weight.copy_(torch.where(exact.isfinite(), rounded, exact))


def move_center_(center: Tensor, gaps: Tensor, center_rate: float) -> None:
    """c += (beta / p) gaps, where `gaps` is one worker's x - c or the sum over several."""
    center.add_(gaps, alpha=center_rate)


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
