"""Torch's Muon for a model's hidden matrices and AdamW for its other weights, as one optimizer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from easgd.optim.local import Closure
from easgd.util.errors import UsageError


def hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """Muon's authors leave embeddings and the output layer to AdamW. The last linear layer is taken for that one."""
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    outer = {parameter for module in [*embeddings, *linears[-1:]] for parameter in module.parameters()}
    return {parameter for parameter in model.parameters() if parameter.ndim == 2} - outer


class Float32OnCpu(TorchFunctionMode):
    """Torch's Muon multiplies its matrices in bfloat16, which many CPUs emulate, at a tenth of the speed or less."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Torch's versions spell that conversion in these two ways.
        if (func is Tensor.bfloat16 or (func is Tensor.to and kwargs.get("dtype") is torch.bfloat16)) and args[
            0
        ].is_cpu:
            return args[0].to(torch.float32, copy=True)
        return func(*args, **kwargs)


class MuonWithAdamW(Optimizer):
    """Muon's updates are scaled to the size of AdamW's (Liu et al. 2025, arXiv:2502.16982), so one rate serves both."""

    def __init__(self, model: nn.Module, lr: float, betas: tuple[float, float], weight_decay: float) -> None:
        trainable, hidden = [p for p in model.parameters() if p.requires_grad], hidden_matrices(model)
        if not (matrices := [parameter for parameter in trainable if parameter in hidden]):
            raise UsageError(
                "optimizer.name=muon needs a trainable matrix that is neither an embedding nor the output layer, "
                "and this model has none; use adamw"
            )
        self._parts: list[Optimizer] = [
            torch.optim.Muon(matrices, lr, weight_decay, momentum=betas[0], adjust_lr_fn="match_rms_adamw")
        ]
        if others := [parameter for parameter in trainable if parameter not in hidden]:
            self._parts.append(torch.optim.AdamW(others, lr, betas, weight_decay=weight_decay, fused=True))
        super().__init__([part.param_groups[0] for part in self._parts], {})

    def step(self, closure: Closure | None = None) -> Any:
        loss = closure() if closure else None
        for part, group in zip(self._parts, self.param_groups, strict=True):
            part.param_groups, part.state = [group], self.state  # loading a state replaces both of these
            with Float32OnCpu():
                part.step()
        return loss
