"""A small model whose shards are uneven, trained by islands of any kind and by plain workers."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import easgd
from easgd.core.sharding import whole

ROWS = 12
"""In one worker's step, however many ranks it has."""


def network(width=37, seed=0):
    """No count of rows divides by two or four, and the last layer has fewer rows than an island has ranks."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 43), nn.Tanh(), nn.Linear(43, 1))


def own_group(size):
    """Consecutive ranks. Every rank must call it."""
    return dist.new_subgroups(size)[0]


def wrap(model, kind, group, device="cpu"):
    if kind == "ddp":
        return DistributedDataParallel(model.to(device), process_group=group)
    if kind == "fsdp2":
        mesh = group if isinstance(group, dist.DeviceMesh) else dist.DeviceMesh.from_group(group, device)
        fully_shard(model[2], mesh=mesh)
        return fully_shard(model, mesh=mesh)
    return model.to(device)


def build(model, local="fused", **options):
    """`local` is eamsgd, adamw, or fused for the same in one operator, which is far quicker on sharded weights."""
    options = {"timeout": 60, "model": model} | options
    if local == "eamsgd":
        return easgd.EASGD(model.parameters(), lr=0.002, momentum=0.9, **options)
    return easgd.ElasticOptimizer(torch.optim.AdamW(model.parameters(), lr=0.01, fused=local == "fused"), **options)


def loss_of(model, worker, step, part=0, parts=1, rows=ROWS):
    inputs = torch.randn(rows, 5, generator=torch.Generator().manual_seed(1000 * worker + step)).chunk(parts)[part]
    inputs = inputs.to(next(model.parameters()).device)
    return (model(inputs) - inputs[:, :2].prod(dim=1, keepdim=True)).square().mean()


def train(model, optimizer, steps, worker, part=0, parts=1):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, worker, step, part, parts).backward()
        optimizer.step()


def flat(tensors):
    return torch.cat([whole(tensor).flatten().cpu() for tensor in tensors])


def rows_trained(*ranks):
    """From each rank's batches. Where a step has too few, a rank repeats another's, and that counts once."""
    return [row for step in zip(*ranks, strict=True) for batch in set(map(tuple, step)) for row in batch]
