"""How the center merges updates and how a worker is pulled, when they exchange, and which updates are refused.

Nothing here has a socket, a thread or a clock. The center, the all-reduce and the simulator all call this code.
"""

from numbers import Integral
from typing import Literal

from easgd.rules.delayed import DelayedCoupling
from easgd.rules.elastic import Coupling
from easgd.rules.streaming import StreamingCoupling
from easgd.util.errors import UsageError

Rule = Literal["elastic", "delayed", "streaming"]
Momentum = float | Literal["adaptive", "auto"]


def choose_coupling(
    rule: str,
    tau: int | str,
    alpha: float | None,
    beta: float | None,
    delay: int | None,
    center_momentum: Momentum | None,
) -> Coupling:
    momentum = None if center_momentum == "auto" or center_momentum == "adaptive" else center_momentum
    if center_momentum in ("auto", "adaptive") and rule != "streaming":
        setting = f"center_momentum={center_momentum!r}"
        raise UsageError(f"{setting} is for the streaming rule; choose that rule, or give a number")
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
        return StreamingCoupling(
            alpha, beta, delay, momentum=momentum, is_adaptive=center_momentum in (None, "adaptive")
        )
    return DelayedCoupling(alpha, beta, delay, momentum or 0.0)
