"""Gradient operations that accept the sparse gradients of `Embedding(sparse=True)`."""

from collections.abc import Iterable

import torch
from torch import Tensor

from easgd.core import sharding


def gradient_values(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Dense tensors that alias the gradients: a sparse one is coalesced, and stands as its values.

    Under FSDP2 they are this rank's shards.
    """
    values = []
    for parameter in parameters:
        if parameter.grad is None:
            continue
        if parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
            values.append(parameter.grad.values())
        else:
            values.append(sharding.local(parameter.grad))
    return values


def gradient_norm(parameters: Iterable[Tensor]) -> Tensor:
    """The joint 2-norm. Under FSDP2 it is a collective."""
    parameters = list(parameters)
    sharded = [p.grad for p in parameters if p.grad is not None and sharding.is_sharded(p.grad)]
    return sharding.whole(torch.nn.utils.get_total_norm(sharded or gradient_values(parameters)))


@torch.no_grad()
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float | Tensor) -> Tensor:
    """Scale the gradients so that their joint 2-norm is at most `max_norm`, and return the norm before.

    Unlike `torch.nn.utils.clip_grad_norm_` it takes sparse gradients, and a limit that lives on the device.
    """
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    values = gradient_values(parameters)
    norm = gradient_norm(parameters)
    if values:
        torch._foreach_mul_(values, (max_norm / (norm + 1e-6)).clamp(max=1.0))
    return norm
