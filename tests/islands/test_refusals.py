"""Every rank gets an error that names the cause, and none hangs."""

import pytest
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import easgd
from support import islands
from support.processes import free_port, run_ranks


def refused(rank):
    pairs, network, messages = islands.own_group(2), islands.network, {}
    three, mesh = dist.new_group([0, 1, 2]), init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))["b"]

    def attempt(name, model, steps=0, **options):
        with pytest.raises(ValueError) as caught:
            islands.train(model, islands.build(model, **{"tau": 2} | options), range(steps), rank)
        messages[name] = str(caught.value)

    attempt("nothing to exchange", islands.wrap(network(), "ddp", None))
    attempt("is in none", network(), island=pairs if rank else None)
    attempt("disagree about their islands", network(), island=three if rank == 0 else pairs)
    attempt("islands of one size", network(), island=three if rank < 3 else None)
    attempt("DistributedDataParallel spans", islands.wrap(network(), "ddp", None), island=pairs)
    attempt("must be a process group", network(), island=pairs if rank else 2)
    attempt("tau is 2 in rank", network(), island=pairs, tau=2 + rank % 2)
    attempt("their weights differ", network(), island=pairs, steps=8)
    plan, layers = {"0": ColwiseParallel(), "1": RowwiseParallel()}, nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    attempt("tensor parallelism", parallelize_module(layers, mesh, plan) if rank < 2 else layers)
    with pytest.raises(ValueError, match="needs model="):
        easgd.EASGD(islands.wrap(network(), "fsdp2", mesh).parameters(), lr=0.1, tau=2)

    optimizer = islands.build(model := islands.wrap(network(), "ddp", pairs), tau=2)
    islands.train(model, optimizer, range(3), rank // 2)
    with pytest.raises(ValueError, match=r"must go in step.* in state_dict\(\), which every rank"):
        optimizer.finish() if rank % 2 else optimizer.state_dict()
    optimizer.finish()
    return messages


def test_ranks_that_disagree_and_other_parallelism_are_refused_on_every_rank():
    for messages in run_ranks(4, refused):
        assert [(cause, message) for cause, message in messages.items() if cause not in message] == []


def with_a_server(rank, port):
    groups, model = [dist.new_group([0, 1]), dist.group.WORLD], islands.network()
    with pytest.raises(ValueError, match="disagree about their islands"):
        islands.build(model, tau=2, server=f"127.0.0.1:{port}", island=groups[rank > 0])
    dist.barrier()
    if rank == 0:
        with pytest.raises(easgd.ExchangeError, match=r"rank\(s\) \[1\] did not come"):
            islands.build(model, tau=2, server=f"127.0.0.1:{port}", island=groups[0], timeout=1)


def test_so_they_are_with_a_server_and_a_rank_that_never_comes_is_named(constants):
    constants["easgd.exchange.island.formation.DISPUTE_SECONDS"] = 0.0
    run_ranks(3, with_a_server, free_port())
