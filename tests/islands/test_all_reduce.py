"""Islands over the all-reduce, against plain workers with twice the batch."""

import logging
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from support import islands
from support.processes import run_ranks
from support.shared import once

SETTINGS = {
    "the paper's": {"tau": 3},
    "EAMSGD in fragments": {"local": "eamsgd", "tau": 4, "fragments": 3},
    "bf16": {"local": "adamw", "tau": 3, "wire": "bf16"},
    "delayed": {
        "local": "eamsgd",
        "rule": "delayed",
        "tau": 4,
        "center_momentum": 0.5,
        "fragments": 2,
        "offload": True,
    },
    "int8": {"rule": "delayed", "tau": 4, "delay": 1, "wire": "int8"},
    # An adaptive step is chosen for each rank's shard, and so depends on the size of an island.
    "int4": {"rule": "streaming", "tau": 4, "delay": 2, "wire": "int4", "fragments": 2, "center_momentum": 0.5},
    "int2, with empty stripes": {"rule": "delayed", "tau": 9, "wire": "int2", "fragments": 9},
}


def centers(rank, kinds, size, names):
    group, found = islands.own_group(size), {}
    worker, part = divmod(rank, size)
    for name in names:
        model = islands.wrap(islands.network(seed=worker), kinds[worker], group)
        optimizer = islands.build(model, **SETTINGS[name])
        islands.train(model, optimizer, range(10), worker, part, size)
        midway = islands.flat(optimizer.center())
        with torch.no_grad():
            islands.loss_of(model, 9, 9)  # after which FSDP2 keeps the weights that it has gathered
        with mock.patch.object(logging.Logger, "warning") as warning, optimizer.use_center(), torch.no_grad():
            loss = islands.loss_of(model, 9, 9)
        warning.assert_not_called()
        islands.train(model, optimizer, range(10, 13 + 3 * worker), worker, part, size)
        optimizer.finish()
        found[name] = midway, loss, islands.flat(optimizer.center()), islands.flat(model.parameters())
    return found


@pytest.fixture(scope="module")
def plain():
    return once("plain workers", lambda: run_ranks(2, centers, (None, None), 1, list(SETTINGS)))


@pytest.mark.parametrize(
    ("kinds", "names"),
    [
        pytest.param(("fsdp2", "ddp"), list(SETTINGS), marks=pytest.mark.e2e),
        (("ddp", "ddp"), ["int4"]),
        (("fsdp2", "fsdp2"), ["int8"]),
    ],
)
def test_two_islands_reach_the_center_of_two_plain_workers_under_every_rule_and_encoding(plain, kinds, names):
    ranks = run_ranks(4, centers, kinds, 2, names)
    for name in names:
        for rank, found in enumerate(ranks):
            for ours, theirs in zip(found[name], plain[rank // 2][name], strict=True):
                # A difference in the last bit can tip a value to an encoding's next level.
                assert (ours - theirs).norm() <= (2e-3 if "wire" in SETTINGS[name] else 1e-5) * theirs.norm(), name
            assert torch.equal(found[name][2], ranks[0][name][2]), name
            assert torch.equal(found[name][3], ranks[rank ^ 1][name][3]), name


def streaming(rank):
    worker, part = divmod(rank, 2)
    network = islands.network(width=600)
    network[1] = nn.Sequential(norm := nn.BatchNorm1d(600), nn.ReLU())
    model = islands.wrap(network, ("ddp", "fsdp2")[worker], islands.own_group(2))
    optimizer = islands.build(model, rule="streaming")
    optimizer.param_groups[0]["lr"] = 0.002

    @torch.no_grad()
    def held_out_loss():
        return islands.loss_of(model, 9, 9, rows=20 * islands.ROWS)

    untrained = held_out_loss()
    for step in range(120 if worker else 60):
        islands.train(model, optimizer, [step], worker, part, 2)
        time.sleep(0.01 * (rank == 1))
    optimizer.synchronize()
    stats = optimizer.stats()
    optimizer.finish()
    weights = islands.flat(model.parameters())
    with optimizer.use_center():
        center = islands.flat([*model.parameters(), norm.running_mean])
        return stats, weights, center, held_out_loss() / untrained


def test_streaming_islands_of_unlike_speed_choose_alike_within_and_end_with_one_center():
    stats, weights, centers, losses = zip(*run_ranks(4, streaming), strict=True)
    for one, other in ((0, 1), (2, 3)):
        assert (stats[one].exchanges, stats[one].tau) == (stats[other].exchanges, stats[other].tau)
        assert torch.equal(weights[one], weights[other])
    assert all(torch.equal(center, centers[0]) for center in centers)
    assert stats[0].workers == 2 and stats[0].exchanges > 2 and losses[0] < 0.8


def diverging(rank, kind):
    worker, part = divmod(rank, 2)
    model = islands.wrap(islands.network(), kind, islands.own_group(2))
    optimizer = islands.build(model, rule="delayed", tau=2, fragments=2)
    islands.train(model, optimizer, range(9), worker, part, 2)
    if rank == 1:
        next(model.parameters()).data.fill_(torch.nan)
    islands.train(model, optimizer, range(9, 16), worker, part, 2)
    optimizer.finish()
    steps = {int(state["step"]) for state in optimizer.state.values()}
    return islands.flat(optimizer.center()), islands.flat(model.parameters()), steps


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_one_rank_that_diverges_resets_its_whole_island_and_no_other(kind):
    centers, weights, steps = zip(*run_ranks(4, diverging, kind), strict=True)
    assert centers[0].isfinite().all() and torch.equal(weights[0], weights[1])
    assert steps[0] == steps[1] and max(steps[0]) < 7 and steps[2] == steps[3] == {16}


def on_a_mesh(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("across", "within"))
    model = islands.wrap(islands.network(seed=rank // 2), "fsdp2", mesh["within"])
    optimizer = islands.build(model, process_group=mesh["across"].get_group(), **SETTINGS["the paper's"])
    islands.train(model, optimizer, range(10), *divmod(rank, 2), 2)
    center = islands.flat(optimizer.center())
    optimizer.finish()
    dist.barrier()
    return center


def test_the_process_group_may_be_the_meshs_other_dimension(plain):
    torch.testing.assert_close(run_ranks(4, on_a_mesh), [plain[0]["the paper's"][0]] * 4)
