"""A worker's own step between exchanges: the paper's momentum SGD, and driving any other optimizer."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Real
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from easgd.core import sharding
from easgd.core.codec import DEVICE_TILE
from easgd.optim.gain import step_with_gain
from easgd.optim.gradients import gradient_values
from easgd.rules.elastic import momentum_step_
from easgd.util.errors import UsageError

Closure = Callable[[], Any]

# The learning rate may suit each worker's batch size. The others choose an implementation, or count steps.
_EACH_WORKERS_OWN = ("lr", "foreach", "fused", "capturable", "differentiable", "step", "k", "d", "train_mode")


class LookaheadSGD(Optimizer):
    """Nesterov momentum as the paper writes it. The parameters are ahead of x by the state `lead`."""

    _step_supports_amp_scaling = True

    def __init__(self, params: ParamsT, lr: float, momentum: float = 0.0, weight_decay: float = 0.0) -> None:
        if not lr >= 0:
            raise UsageError(f"lr={lr!r} must not be negative")
        if not 0 <= momentum < 1:
            raise UsageError(f"momentum={momentum!r} must be at least 0 and below 1")
        if not weight_decay >= 0:
            raise UsageError(f"weight_decay={weight_decay!r} must not be negative")
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Stock SGD's buffer is a sum of gradients, where ours is a distance.
        for group in self.param_groups:
            for parameter in group["params"]:
                if (buffer := self.state.get(parameter, {}).pop("momentum_buffer", None)) is not None:
                    self.state[parameter]["lead"] = -group["lr"] * group["momentum"] * buffer.to_dense()

    def lead(self, parameter: Tensor) -> Tensor | None:
        lead: Tensor | None = self.state.get(parameter, {}).get("lead")
        return lead

    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        found_inf: Any = getattr(self, "found_inf", None)
        for group in self.param_groups:
            points = [parameter for parameter in group["params"] if parameter.grad is not None]
            if not points:
                continue
            _unscale_(points, getattr(self, "grad_scale", None))
            leads = []
            # A schedule may take the momentum to zero, and the last lead must still be paid back.
            if group["momentum"] or any(self.lead(point) is not None for point in points):
                for point in points:
                    if self.lead(point) is None:
                        self.state[point]["lead"] = torch.zeros_like(point)
                    leads.append(self.state[point]["lead"])
            if found_inf is None:
                _descend_(group, points, leads)
                continue
            # A step that `GradScaler` wants skipped is undone on the device: asking first would wait for it.
            for batch in _batches(points):
                undo = [(shard, shard.clone()) for shard in map(sharding.local, points[batch] + leads[batch])]
                _descend_(group, points[batch], leads[batch])
                while undo:
                    tensor, before = undo.pop()
                    torch.where(found_inf.to(tensor.device) != 0, before, tensor, out=tensor)
        return loss


def _descend_(group: dict[str, Any], points: list[Tensor], leads: list[Tensor]) -> None:
    grads: list[Any] = [point.grad for point in points]
    if sharding.is_sharded(points[0]):
        points, grads, leads = (list(map(sharding.local, tensors)) for tensors in (points, grads, leads))
    momentum_step_(
        points, grads, leads, lr=float(group["lr"]), momentum=group["momentum"], weight_decay=group["weight_decay"]
    )


def _batches(tensors: list[Tensor]) -> Iterator[slice]:
    """Runs of tensors that are small together, so that copies of one run cost little memory."""
    start = size = 0
    for index, tensor in enumerate(tensors):
        if size and size + tensor.numel() > DEVICE_TILE:
            yield slice(start, index)
            start = index
            size = 0
        size += tensor.numel()
    yield slice(start, None)


def _unscale_(parameters: Iterable[Tensor], grad_scale: Tensor | None) -> None:
    if grad_scale is not None and (values := gradient_values(parameters)):
        torch._foreach_div_(values, grad_scale.to(values[0].device))


def _rate(value: Any) -> float:
    """One where there is none, or where reading it would wait for a device."""
    return float(value) if isinstance(value, Real) or (isinstance(value, Tensor) and value.is_cpu) else 1.0


def _settings_of(optimizer: Optimizer) -> dict[str, str]:
    """Each hyperparameter, with its distinct values if the parameter groups differ in it."""
    settings = {"the optimizer": type(optimizer).__name__}
    for key in optimizer.defaults:
        if key not in _EACH_WORKERS_OWN:
            values = {_as_text(group.get(key)) for group in optimizer.param_groups}
            settings[f"the optimizer's {key}"] = " and ".join(sorted(values))[:200]
    return settings


def _as_text(value: Any) -> str:
    """The same for 0 and 0.0, for a list and a tuple, and for two objects of a class."""
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_as_text, value))})"
    if isinstance(value, bool | str | None):
        return repr(value)
    return f"{float(value):g}" if isinstance(value, Real) else type(value).__name__


def _starts_without_state(kind: Callable[..., Optimizer]) -> bool:
    """Then its next step builds the state anew, with the constants in it, such as an 8-bit optimizer's code books."""
    try:
        return not kind([torch.zeros(1, 1, requires_grad=True)], lr=1e-3).state
    except Exception:  # it needs other arguments
        return False


class LocalStep:
    """Drives the wrapped optimizer, and makes up for what stock optimizers lack."""

    settings: Mapping[str, str] = MappingProxyType({})
    """What workers compare, and warn of if it differs."""
    gain = 1.0
    """The streaming rule's, by which each step multiplies the learning rates."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.settings = _settings_of(optimizer)
        self._builds_state_lazily = not optimizer.state

    def parameters(self) -> Iterator[Tensor]:
        for group in self.optimizer.param_groups:
            yield from group["params"]

    def leads(self, tensors: list[Tensor]) -> list[Tensor | None]:
        """How far each tensor sits ahead of the rule's x."""
        if isinstance(self.optimizer, LookaheadSGD):
            return [self.optimizer.lead(tensor) for tensor in tensors]
        return [None] * len(tensors)

    @property
    def is_evaluating(self) -> bool:
        """A schedule-free optimizer's `eval()` has put other weights in the model."""
        return self.optimizer.param_groups[0].get("train_mode") is False

    def has_rate(self) -> bool:
        """False if every learning rate is zero."""
        return any(_rate(group.get("lr")) for group in self.optimizer.param_groups)

    def forget(self) -> None:
        """Drop the momentum and gradients of weights that have just been replaced."""
        self.optimizer.zero_grad()
        if self._builds_state_lazily or _starts_without_state(type(self.optimizer)):
            self.optimizer.state.clear()
            return
        for state in self.optimizer.state.values():
            for value in state.values():
                if isinstance(value, Tensor):
                    value.zero_()

    def __call__(self, closure: Closure | None, grad_scale: Tensor | None, found_inf: Tensor | None) -> Any:
        """Step once. `grad_scale` and `found_inf` are what a `GradScaler` left for this step, if any."""
        if found_inf is None:
            return self._step(closure)
        if getattr(self.optimizer, "_step_supports_amp_scaling", False):
            vars(self.optimizer).update(grad_scale=grad_scale, found_inf=found_inf)
            try:
                return self._step(closure)
            finally:
                del vars(self.optimizer)["grad_scale"], vars(self.optimizer)["found_inf"]
        if found_inf.item():
            return None
        _unscale_(self.parameters(), grad_scale)
        return self._step(closure)

    def _step(self, closure: Closure | None) -> Any:
        sparse: dict[Tensor, Tensor] = {}

        def densify() -> None:
            for group in self.optimizer.param_groups:
                if not self._takes_sparse_gradients(group):
                    for parameter in group["params"]:
                        if parameter.grad is not None and parameter.grad.is_sparse:
                            sparse[parameter] = parameter.grad
                            parameter.grad = parameter.grad.to_dense()

        def dense_closure() -> Any:
            loss = closure() if closure else None
            densify()
            return loss

        try:
            if closure:
                return step_with_gain(self.optimizer, self.gain, dense_closure)
            densify()
            return step_with_gain(self.optimizer, self.gain)
        finally:
            for parameter, gradient in sparse.items():
                parameter.grad = gradient

    def _takes_sparse_gradients(self, group: dict[str, Any]) -> bool:
        if isinstance(self.optimizer, LookaheadSGD | torch.optim.SparseAdam):
            return True
        # With momentum, stock SGD keeps a sparse buffer that grows without end; with the others it raises.
        return isinstance(self.optimizer, torch.optim.SGD | torch.optim.Adagrad) and not any(
            group.get(option) for option in ("momentum", "weight_decay", "fused")
        )
