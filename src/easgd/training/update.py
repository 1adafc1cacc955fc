"""What shapes one update: the local optimizer, the learning-rate schedule, clipping and noise."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from easgd.optim.gradients import clip_grad_norm_, gradient_norm, gradient_values
from easgd.optim.local import LookaheadSGD
from easgd.training.config import GradientConfig, OptimizerConfig, ScheduleConfig
from easgd.training.muon import MuonWithAdamW


def local_optimizer(config: OptimizerConfig, model: nn.Module) -> Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    betas = (config.momentum, config.beta2)
    if config.name == "muon":
        return MuonWithAdamW(model, config.lr, betas, config.weight_decay)
    if config.name == "adamw":
        return torch.optim.AdamW(parameters, config.lr, betas, weight_decay=config.weight_decay, fused=True)
    if config.name == "sgd":
        return torch.optim.SGD(parameters, config.lr, config.momentum, weight_decay=config.weight_decay)
    return LookaheadSGD(parameters, config.lr, config.momentum, config.weight_decay)


def rate_factor(config: ScheduleConfig, progress: float) -> float:
    """The share of the peak rate once `progress`, from 0 to 1, of the job's data has been handed out."""
    if progress < config.warmup:
        return progress / config.warmup
    decayed = min(1.0, (progress - config.warmup) / (1 - config.warmup))
    shape = {"constant": 1.0, "linear": 1 - decayed, "cosine": (1 + math.cos(math.pi * decayed)) / 2}[config.name]
    return config.floor + (1 - config.floor) * shape


class GradientShaper:
    """Clips the gradients, then adds noise. It keeps its state on the device, and never waits for it."""

    def __init__(self, config: GradientConfig, parameters: list[Tensor]) -> None:
        self._config, self._parameters = config, parameters
        self._previous_norm = torch.tensor(math.inf, device=parameters[0].device)

    @torch.no_grad()
    def __call__(self, step: int, generator: torch.Generator | None = None) -> Tensor:
        """Returns the norm before clipping. The noise is drawn with `generator`."""
        config = self._config
        if config.clip == "none":
            norm = gradient_norm(self._parameters)
        else:
            norm = clip_grad_norm_(self._parameters, config.max_norm if config.clip == "fixed" else self._previous_norm)
        # An overflowed step is skipped or undone, and says nothing about the next one.
        self._previous_norm = torch.where(norm.isfinite(), norm, self._previous_norm)
        if config.noise:
            values = gradient_values(self._parameters)
            deviation = config.noise / (1 + step) ** config.noise_decay
            torch._foreach_add_(
                values, [torch.empty_like(value).normal_(generator=generator) for value in values], alpha=deviation
            )
        return norm

    def state_dict(self) -> dict[str, Any]:
        return {"previous_norm": self._previous_norm}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._previous_norm = state["previous_norm"].to(self._previous_norm.device)
