"""The kernels that one rank of an island launches for a period's exchanges, counted on the tests' stand-in for CUDA."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

import easgd
from benchmarks.lab import REPOSITORY
from benchmarks.overhead.cost import center_server

TAU = 16
WIDTH = 48
"""A fragment of up to 2**25 weights is one tile, so the count follows the number of tensors, and not their sizes."""
CASES: dict[str, dict[str, Any]] = {
    "server, 2 ranks, int2": {"ranks": 2},
    "server, 4 ranks, int2": {"ranks": 4},
    "server, 4 ranks, int8": {"ranks": 4, "wire": "int8"},
    "server, 4 ranks, int2, offload": {"ranks": 4, "offload": True},
    "server, 4 ranks, int2, bfloat16 weights": {"ranks": 4, "dtype": "bfloat16"},
    "NCCL all-reduce of two islands, 2 ranks, int2": {"ranks": 2, "islands": 2},
}


def gpt2_shapes(width: int) -> list[tuple[int, ...]]:
    """At a width of 768, they are GPT-2's 148 tensors and 124M weights."""
    layers = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block = [*layers, *((columns,) for _, columns in layers), *[(width,)] * 4]
    return [(50257 * width // 768, width), (1024, width), *block * 12, (width,), (width,)]


def count(
    ranks: int,
    server: str | None,
    wire: str = "int2",
    offload: bool = False,
    dtype: str = "float32",
    width: int = WIDTH,
) -> dict[str, float]:
    """Every rank of the job calls it. The steps have no gradient, so all that is counted is the exchange's."""
    sys.path.append(str(REPOSITORY / "tests"))
    from support.pretend import pretend_gpu

    island = dist.new_subgroups(ranks)[0]
    with pretend_gpu("with gloo") as gpu:
        place = {"dtype": getattr(torch, dtype), "device": gpu.device}
        weights = [torch.ones(shape, **place).requires_grad_() for shape in gpt2_shapes(width)]
        optimizer = easgd.EASGD(
            weights, 0.1, TAU, rule="streaming", wire=wire, island=island, server=server, offload=offload
        )
        for step in range(2 * TAU + 2):
            if step == TAU + 2:  # by now every fragment is pulled as well as sent
                gpu.launches.clear()
            optimizer.step()
        launches = gpu.launches.total()
        optimizer.finish()
    if faults := [fault for fault in gpu.faults if "replicas.py" not in fault]:  # that check waits on purpose
        raise RuntimeError(f"the stand-in found faults: {faults}")
    return {"launches_a_period": launches}


def _rank(rank: int, folder: Path, size: int, settings: dict[str, Any]) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    (folder / f"rank-{rank}.json").write_text(json.dumps(count(**settings)))
    dist.barrier()


def measure(folder: Path, ranks: int, islands: int = 1, **settings: Any) -> dict[str, float]:
    """Of the rank that launches the most. A single island exchanges with a server."""
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much of torch, which the ranks then inherit
    with center_server() if islands == 1 else nullcontext() as server:
        arguments = folder, ranks * islands, settings | {"ranks": ranks, "server": server}
        torch.multiprocessing.start_processes(_rank, arguments, ranks * islands, start_method="fork")
    figures = [json.loads(path.read_text()) for path in folder.glob("rank-*.json")]
    return max(figures, key=lambda found: found["launches_a_period"])
