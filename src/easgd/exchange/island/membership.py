"""Which ranks a model says belong together, and the kinds of parallelism that are refused."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from easgd.core import sharding
from easgd.core.layout import other_tensors
from easgd.util.errors import UsageError

SUPPORTED = "an island works with DDP, or with FSDP2's fully_shard and its default placement"


class Claim(NamedTuple):
    """What one rank takes for its island."""

    members: list[int] | None = None
    """None for a plain worker."""
    has_nccl: bool = False
    problem: str | None = None


def unwrapped(model: nn.Module | None) -> nn.Module | None:
    """Without its DDP wrapper, so that its tensors have the names that they have on a plain worker."""
    wrapper = _ddp_wrapper(model)
    return model if wrapper is None else wrapper.module


def claim_of(model: nn.Module | None, parameters: Mapping[str, Tensor], island: Any) -> Claim:
    """A problem is returned and not raised, since the other ranks must hear of it."""
    try:
        wrapper = _ddp_wrapper(model)
        mesh = _mesh_of(model, parameters)
        if wrapper is not None and mesh is not None:
            raise UsageError(f"the model has DTensors inside DistributedDataParallel; {SUPPORTED}")
        own = _claim_for(mesh if wrapper is None else wrapper.process_group)
        given = _claim_for(island)
        if own.members and given.members and own.members != given.members:
            kind = "FSDP2 shards it over" if wrapper is None else "DistributedDataParallel spans"
            raise UsageError(f"island has the ranks {given.members}, but the model's {kind} {own.members}")
    except UsageError as error:
        return Claim(problem=str(error))
    return own if own.members else given


def _claim_for(group: Any) -> Claim:
    if group is None:
        return Claim()
    if isinstance(group, dist.DeviceMesh):
        members = group.mesh.flatten().tolist()
        group = group.get_coordinate() and group.get_group(group.ndim - 1)
    elif isinstance(group, dist.ProcessGroup):
        members = dist.get_process_group_ranks(group)
    elif group == dist.GroupMember.NON_GROUP_MEMBER:
        members = []
    else:
        raise UsageError(f"island={group!r} must be a process group or a DeviceMesh, or None")
    if dist.get_rank() not in members:
        raise UsageError(f"rank {dist.get_rank()} is not a member of the island that it was given")
    return Claim(sorted(members), "nccl" in dist.get_backend_config(group))


def _ddp_wrapper(model: nn.Module | None) -> DistributedDataParallel | None:
    model = getattr(model, "_orig_mod", model)
    return model if isinstance(model, DistributedDataParallel) else None


def _mesh_of(model: nn.Module | None, parameters: Mapping[str, Tensor]) -> Any:
    if model is not None and any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        raise UsageError(f"the model is wrapped in FullyShardedDataParallel, the first FSDP; {SUPPORTED}")
    tensors: dict[str, Any] = {**parameters, **dict(other_tensors(unwrapped(model), parameters.values()))}
    if not (sharded := {name: tensor for name, tensor in tensors.items() if sharding.is_sharded(tensor)}):
        return None
    first, mesh = next((name, tensor.device_mesh) for name, tensor in sharded.items())
    if model is None:
        raise UsageError(f"'{first}' is a DTensor, so the optimizer needs model=, to tell FSDP2 when weights change")
    for name, tensor in sharded.items():
        *replicas, shard = tensor.placements
        is_by_rows = type(shard).__name__ == "Shard" and shard.dim == 0
        if not (is_by_rows and all(placement.is_replicate() for placement in replicas)):
            raise UsageError(
                f"'{name}' is a DTensor with the placements {tensor.placements}, as tensor parallelism makes them; "
                + SUPPORTED
            )
        if tensor.device_mesh != mesh:
            raise UsageError(f"'{name}' and '{first}' are DTensors on different meshes; {SUPPORTED}")
    for name, tensor in parameters.items():
        if tensor.requires_grad and name not in sharded:
            raise UsageError(
                f"'{first}' is a DTensor but '{name}' is not, so nothing keeps it the same on all ranks. Tensor "
                "parallelism is not supported; under FSDP2, call fully_shard on the whole model before building "
                "the optimizer"
            )
    return mesh
