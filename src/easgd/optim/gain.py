"""Applying the streaming rule's gain to an optimizer's learning rates, unseen by the user's code."""

from collections.abc import Callable
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def can_take_gain(optimizer: Optimizer) -> bool:
    """It needs steps that are about as long as the rate whatever the gradient, as Adam, Lion, Muon and RMSprop have.

    A schedule-free optimizer would keep the highest rate that it has seen, and a wrapper may run no hooks.
    """
    return getattr(type(optimizer).step, "hooked", False) and all(
        group.keys() & {"betas", "eps"} and isinstance(group.get("lr"), Real | Tensor) and "train_mode" not in group
        for group in optimizer.param_groups
    )


def step_with_gain(optimizer: Optimizer, gain: float, closure: Callable[[], Any] | None = None) -> Any:
    """The rates are multiplied only during the update, so closures, hooks, schedulers and logs see the user's own."""
    if gain == 1:
        return optimizer.step(closure) if closure else optimizer.step()
    own_rates: list[tuple[dict[str, Any], Any]] = []

    def restore(*_: object) -> None:
        while own_rates:
            group, rate = own_rates.pop()
            group["lr"] = rate

    def multiply(*_: object) -> None:
        restore()  # the hooks run twice if a subclass calls its parent's step
        for group in optimizer.param_groups:
            own_rates.append((group, group["lr"]))
            group["lr"] = group["lr"] * gain

    def at_own_rates() -> Any:
        restore()
        loss = closure() if closure else None
        multiply()
        return loss

    with optimizer.register_step_pre_hook(multiply), optimizer.register_step_post_hook(restore) as handle:
        post_hooks: Any = handle.hooks_dict_ref()
        post_hooks.move_to_end(handle.id, last=False)
        try:
            return optimizer.step(at_own_rates) if closure else optimizer.step()
        finally:
            restore()
