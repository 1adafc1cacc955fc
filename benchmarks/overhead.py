"""`make bench-overhead`: what an exchange costs in step rate, training-thread time and memory."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

import easgd
from benchmarks.lab import REPOSITORY, Lab, isolate, keep_figures
from easgd.cli.settings import load
from easgd.training.worker import Worker

MODULE = "benchmarks.overhead"
LINK_MEGABITS, TAU = 100, 16
WIRES = (None, "bf16", "int8")
# Many short rounds, each beside a silent one, because a shared machine's speed drifts within seconds.
ROUNDS, ROUND_STEPS = 31, 2 * TAU
TENSOR_VALUES = 1_000_000


def step_rate(rank: int) -> dict[str, Any]:
    """The LSTM job's own step, in rounds that take turns with ones that never exchange."""

    def build(*overrides: str) -> Worker:
        config, build_task = load(["+experiment=lstm", "easgd.rule=elastic", *overrides])
        worker = Worker(config, build_task(), torch.device("cpu"), f"worker-{rank}")
        worker.couple()
        return worker

    def seconds(worker: Worker) -> float:
        dist.barrier()
        began = time.perf_counter()
        for step in range(ROUND_STEPS):
            worker.step([2 * step + rank], progress=0.5)
        slowest = torch.tensor(time.perf_counter() - began)
        worker.optimizer.center()  # so that no transfer runs into the next round
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return float(slowest)

    silent = build("easgd.tau=1000000000", "easgd.wire=null")
    workers = {wire: build(f"easgd.tau={TAU}", f"easgd.wire={wire or 'null'}") for wire in WIRES}
    seconds(silent)
    rounds = [{wire: (seconds(silent), seconds(worker)) for wire, worker in workers.items()} for _ in range(ROUNDS)]
    silent_seconds = statistics.median(alone for pairs in rounds for alone, _ in pairs.values())
    figures: dict[str, Any] = {"silent_ms_per_step": 1e3 * silent_seconds / ROUND_STEPS}
    for wire, worker in workers.items():
        stats, rates = worker.optimizer.stats(), [pairs[wire][0] / pairs[wire][1] for pairs in rounds]
        figures[wire or "float32"] = {
            "rate_quartiles": statistics.quantiles(rates),
            "megabytes_per_exchange": stats.bytes_sent / stats.exchanges / 1e6,
        }
    return figures


def exchange_cost(millions: int, wire: Any, device: torch.device) -> dict[str, float]:
    """Steps with no gradient, so that each is an exchange and nothing else, beside plain copies of the model."""

    def timed(action: Callable[[], object]) -> float:
        if dist.is_initialized():
            dist.barrier()  # the ranks compete for memory bandwidth in the copy as they do in the exchange
        began = time.perf_counter()
        action()
        if device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return time.perf_counter() - began

    def memory() -> int:
        return torch.cuda.memory_allocated() if device.type == "cuda" else int(psutil.Process().memory_info().rss)

    torch.manual_seed(0)
    weights = [torch.randn(TENSOR_VALUES, device=device, requires_grad=True) for _ in range(millions)]
    sources = [weight.detach() for weight in weights]
    targets = [source.clone() for source in sources]
    torch.optim.SGD(weights)  # the first optimizer imports much of torch
    before, ratios, copies = memory(), [], []
    optimizer = easgd.EASGD(weights, lr=0.1, tau=1, wire=wire)
    for _ in range(2 + 7):
        copies.append(timed(lambda: torch._foreach_copy_(targets, sources)))
        ratios.append(timed(optimizer.step) / copies[-1])
        optimizer._flat_center()  # waits for the transfer, without the copy that `center()` makes
    return {
        "copy_ms": 1e3 * statistics.median(copies[2:]),
        "exchange_in_copies": statistics.median(ratios[2:]),
        "extra_memory_in_copies": (memory() - before) / (4 * TENSOR_VALUES * millions),
    }


def on_two_hosts(folder: Path, megabits: int | None, *arguments: object) -> Any:
    with Lab(folder) as lab:
        hosts = [lab.host(megabits) for _ in range(2)]
        job = {"MASTER_ADDR": hosts[0].address, "MASTER_PORT": "29500", "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "eth0"}
        command = [sys.executable, "-m", MODULE, "--rank-of", json.dumps([str(folder), *arguments])]
        ranks = [
            lab.start(f"rank-{n}", *host.prefix, *command, env=job | {"RANK": str(n)}) for n, host in enumerate(hosts)
        ]
        if any(rank.wait(900) for rank in ranks):
            raise RuntimeError(f"a rank failed; see {folder}")
    return json.loads((folder / "figures.json").read_text())


def run_rank(folder: str, *arguments: Any) -> None:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    figures = exchange_cost(arguments[0], arguments[1], torch.device("cpu")) if arguments else step_rate(rank)
    if rank == 0:
        (Path(folder) / "figures.json").write_text(json.dumps(figures))
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(MODULE, description=__doc__)
    parser.add_argument("--cuda", action="store_true", help="time one worker's exchange on a GPU instead")
    parser.add_argument("--rank-of", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    cases = {f"{size}M {wire or 'float32'}": (size, wire) for size in (25, 250) for wire in WIRES}
    if arguments.rank_of:
        run_rank(*arguments.rank_of)
    elif arguments.cuda:
        costs = {name: exchange_cost(*case, torch.device("cuda")) for name, case in cases.items()}
        keep_figures("overhead", {torch.cuda.get_device_name(): costs})
    else:
        isolate(MODULE)
        folder = REPOSITORY / "outputs" / "bench-overhead"
        keep_figures("overhead", {"step_rate": on_two_hosts(folder, LINK_MEGABITS)})
        keep_figures("overhead", {"cpu": {name: on_two_hosts(folder, None, *case) for name, case in cases.items()}})


if __name__ == "__main__":
    main()
