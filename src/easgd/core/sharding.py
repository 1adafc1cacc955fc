"""Weights that FSDP2 has sharded. Each is a DTensor, of which a rank holds some consecutive rows.

For an ordinary tensor, the shard is the whole.
"""

import sys
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Key = TypeVar("Key")


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements")  # importing DTensor would add a second to every start


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, detached, in the same memory."""
    if not is_sharded(tensor):
        return tensor.detach()
    with torch.no_grad():
        shard: Tensor = _any(tensor).to_local()
    return shard.detach()


def rows_held(tensor: Tensor) -> slice:
    """Of a sharded tensor. As with `torch.chunk`, the last ranks may get fewer rows, or none."""
    mesh = _any(tensor).device_mesh
    each = -(-tensor.shape[0] // mesh.shape[-1])
    first = min(tensor.shape[0], each * mesh.get_coordinate()[-1])
    return slice(first, min(tensor.shape[0], first + each))


def is_cut_alike(tensor: Tensor, other: Tensor) -> bool:
    return is_sharded(other) and rows_held(tensor) == rows_held(other)


def is_first_replica(tensor: Tensor) -> bool:
    """Under hybrid sharding, several ranks hold each shard."""
    return not any(_any(tensor).device_mesh.get_coordinate()[:-1])


def empty_like(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Contiguous, and sharded if `tensor` is."""
    if is_sharded(tensor):
        return torch.empty_like(tensor.detach(), dtype=dtype, device=device)
    return torch.empty(tensor.shape, dtype=dtype, device=device)


def sharded_like(values: Tensor, like: Tensor) -> Tensor:
    """A whole tensor, which every rank has, cut as `like` is. Any other tensor stays as it is."""
    if not is_sharded(like) or is_sharded(values) or values.shape != like.shape:
        return values
    result = empty_like(like, values.dtype, like.device)
    local(result).copy_(values[rows_held(like)])
    return result


def whole(tensor: Tensor) -> Tensor:
    """A collective, if the tensor is sharded."""
    if not is_sharded(tensor):
        return tensor.detach()
    full: Tensor = _any(tensor.detach().to(_any(tensor).device_mesh.device_type)).full_tensor()
    return full


def on_host(tensors: Mapping[Key, Tensor], is_kept: bool) -> dict[Key, Tensor]:
    """Whole, on the rank that keeps them, and nothing on the others. Only one at a time is whole on the device."""
    wholes = ((name, whole(tensor)) for name, tensor in tensors.items())
    return {name: tensor.cpu() for name, tensor in wholes if is_kept}


def is_fsdp_module(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def reshard(model: nn.Module | None) -> None:
    """After a forward pass with no backward one, FSDP2 keeps whole copies, and would use them in the next."""
    for module in filter(is_fsdp_module, model.modules() if model is not None else ()):
        _any(module).reshard()


def _any(value: object) -> Any:
    return value
