"""Islands on NCCL, which needs a GPU for each rank. With a single one, an island has one rank."""

import pytest
import torch

from support import islands, runs
from support.centers import Center
from support.processes import run_ranks

pytestmark = pytest.mark.gpu

GPUS = torch.cuda.device_count()
SETTINGS = {"rule": "delayed", "tau": 4, "delay": 2, "wire": "int8", "fragments": 3}


def center_of(rank, kind, size, device, options):
    if device == "cuda":
        torch.cuda.set_device(rank)
    model = islands.wrap(islands.network(), kind, islands.own_group(size), device)
    optimizer = islands.build(model, **SETTINGS, **options)
    islands.train(model, optimizer, range(14), *divmod(rank, size), size)
    optimizer.finish()
    return islands.flat(optimizer.center())


def assert_near(centers, expected):
    assert all((center - expected).norm() < 5e-3 * expected.norm() for center in centers)


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_an_island_on_a_center_reaches_what_a_plain_worker_on_the_cpu_does(tmp_path, kind, offload):
    size, (ours, theirs) = min(GPUS, 2), ({"server": Center(tmp_path / name).address} for name in "ab")
    centers = run_ranks(size, center_of, kind, size, "cuda", ours | {"offload": offload}, backend="nccl")
    assert_near(centers, run_ranks(1, center_of, None, 1, "cpu", theirs)[0])


@pytest.mark.skipif(GPUS < 4, reason="needs four GPUs")
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_two_islands_of_an_all_reduce_reach_what_two_plain_workers_do(kind):
    centers = run_ranks(4, center_of, kind, 2, "cuda", {}, backend="nccl")
    assert_near(centers, run_ranks(2, center_of, None, 1, "cpu", {})[0])


@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_the_trainer_makes_a_node_one_worker(tmp_path, kind):
    runs.train(tmp_path / "run", "backend=cuda", "exchange=server", f"easgd.island={kind}", nodes=[2])
    summary = runs.summary(tmp_path / "run")
    assert summary["workers"] == 1 and summary["metrics"]["test"]["accuracy"] > 0.8
