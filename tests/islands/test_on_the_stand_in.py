"""Islands on the stand-in for CUDA, with NCCL."""

import torch

from benchmarks.overhead import launches
from support import islands
from support.pretend import pretend_gpu
from support.processes import run_ranks

SETTINGS = {"rule": "delayed", "tau": 4, "delay": 2, "wire": "int2", "fragments": 2}


def center_on(device, rank):
    """The ranks of an island take the same steps, as under DDP."""
    model = islands.network(width=600).to(device)
    optimizer = islands.build(model, "eamsgd", island=islands.own_group(2), **SETTINGS)
    islands.train(model, optimizer, range(9), rank // 2)
    optimizer.finish()
    return islands.flat(optimizer.center())


def on_both(rank):
    expected = center_on("cpu", rank)
    with pretend_gpu("with gloo") as gpu:
        center = center_on(gpu.device, rank)
    faults = [fault for fault in gpu.faults if "waits" not in fault]
    return faults, torch.equal(center, expected), launches.count(2, None, width=16)["launches_a_period"]


def test_large_tiles_give_the_cpus_center_bit_for_bit_in_few_launches():
    for faults, is_the_same, count in run_ranks(4, on_both):
        assert not faults and is_the_same and 500 < count < 2000
