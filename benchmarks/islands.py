"""What an island of four saves on its link and in memory, and a job of unlike islands that loses a rank."""

import argparse
import json
import os
import secrets
import shutil
import sys
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import easgd
from benchmarks.lab import HUB, REPOSITORY, Host, Lab, isolate, keep_figures, wait_until
from benchmarks.overhead.cost import status_bytes
from easgd import status
from easgd.protocol.security import Address, Keys

MODULE, CENTER, PATIENCE = "benchmarks.islands", f"{HUB}:29600", 900
RANKS, LAYERS, MEGABITS = 4, 8, 100
KINDS = (None, "ddp", "fsdp2")
SETTINGS = {"rule": "delayed", "tau": 8, "delay": 2, "wire": "int8", "fragments": 16}
SMALL_GPT = [
    "+experiment=gpt",
    "easgd.rule=streaming",
    "easgd.center_momentum=auto",
    "model.width=64",
    "model.layers=2",
    "model.context=64",
]


def rank(folder: str, kind: str | None, width: int, steps: int, has_server: bool) -> None:
    """The steps have no gradient, so that all memory beyond the model's is the exchange's."""
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model: nn.Module = nn.Sequential(*(nn.Linear(width, width) for _ in range(LAYERS)))
    model_bytes, group = sum(weight.nbytes for weight in model.parameters()), None
    if kind:
        group = dist.new_subgroups(RANKS)[0]
    if kind == "ddp":
        model = DistributedDataParallel(model, process_group=group)
    elif kind == "fsdp2":
        fully_shard(model, mesh=dist.DeviceMesh.from_group(group, "cpu"))
    local = torch.optim.SGD(model.parameters())
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = status_bytes("VmRSS")
    optimizer = easgd.ElasticOptimizer(local, model=model, server=CENTER if has_server else None, **SETTINGS)
    for _ in range(steps):
        optimizer.step()
    peaks = {"training": status_bytes("VmHWM")}
    optimizer.finish()
    peaks["with_finish"] = status_bytes("VmHWM")
    copies = {phase: round((peak - before) / model_bytes, 3) for phase, peak in peaks.items()}
    Path(folder, f"rank-{dist.get_rank()}.json").write_text(json.dumps(copies))
    dist.destroy_process_group()


def link_bytes(host: Host) -> int:
    """In both directions, with all headers, as the kernel counts them."""
    line = next(line for line in Path(f"/proc/{host.holder}/net/dev").read_text().splitlines() if "eth0:" in line)
    counts = line.partition(":")[2].split()
    return int(counts[0]) + int(counts[8])


def run_workers(folder: Path, kind: str | None, has_server: bool, width: int, steps: int) -> dict[str, Any]:
    """One worker and a center, or two workers of an all-reduce, each on a host of its own."""
    with Lab(folder) as lab:
        if has_server:
            lab.python("center", "easgd.center", "--listen", CENTER, "--dir", folder / "center", "--absence", 1e9)
            wait_until(lambda: "listening" in (folder / "center.log").read_text(), "the center")
        hosts, size = (
            [lab.host(MEGABITS if width < 1000 else None) for _ in range(2 - has_server)],
            RANKS if kind else 1,
        )
        job = {"MASTER_ADDR": hosts[0].address, "MASTER_PORT": "29500", "WORLD_SIZE": str(size * len(hosts))}
        job |= {"GLOO_SOCKET_IFNAME": "eth0", "MALLOC_MMAP_THRESHOLD_": "65536"}  # freed memory is given back
        command = sys.executable, "-m", MODULE, "--rank", json.dumps([str(folder), kind, width, steps, has_server])
        ranks = [
            lab.start("ranks", *hosts[number // size].prefix, *command, env=job | {"RANK": str(number)})
            for number in range(size * len(hosts))
        ]
        if any(process.wait(PATIENCE) for process in ranks):
            raise SystemExit(f"a rank failed; see {folder}")
        peaks = [json.loads(path.read_bytes()) for path in folder.glob("rank-*.json")]
        return {"bytes": link_bytes(hosts[-1])} | {phase: max(own[phase] for own in peaks) for phase in peaks[0]}


def against_one_worker(folder: Path, exchanges: list[str], figures: list[str], width: int, steps: int) -> Any:
    results = {}
    for exchange in exchanges:
        runs = [run_workers(folder / f"{exchange}-{kind}", kind, exchange == "server", width, steps) for kind in KINDS]
        results[exchange] = {
            kind or "single": {name: [run[name], round(run[name] / runs[0][name], 3)] for name in figures}
            for kind, run in zip(KINDS, runs, strict=True)
        }
    return results


def mixed_job(folder: Path, text: Path, seed: int, kills: bool) -> dict[str, Any]:
    """An FSDP2 island, a DDP island and a single worker. A rank of the first dies when a third of the job is done."""
    with Lab(folder) as lab:
        center = lab.python("center", "easgd.center", "--listen", CENTER, "--dir", folder / "center")
        job = ["-m", "easgd.train", *SMALL_GPT, f"data.train={text}", f"seed={seed}", f"run.dir={folder}"]
        job += ["exchange=server", f"exchange.address={CENTER}", "train.epochs=6", "eval.every_epochs=2"]
        workers = []
        for kind in reversed(KINDS):
            launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--max-restarts=1"]
            launcher += ["--nproc-per-node=2"]
            own = [f"easgd.island={kind or 'null'}", f"exchange.worker_id={kind or 'single'}"]
            command = [*lab.host(MEGABITS).prefix, sys.executable, *(launcher if kind else []), *job, *own]
            workers.append(lab.start(kind or "single", *command))
        wait_until(lambda: "fsdp2 " in (folder / "center.log").read_text(), "the first island")

        def progress() -> float:
            return float((status.ask(Address.parse(CENTER), Keys.find(), 30)["job"] or {}).get("progress", 0))

        if kills:
            wait_until(lambda: progress() > 1 / 3, "a third of the job", PATIENCE)
            psutil.Process(workers[0].pid).children()[-1].kill()
        if any(process.wait(PATIENCE) for process in (*workers, center)):
            raise SystemExit(f"the job failed; see {folder}")
    summary = json.loads((folder / "center" / "summary.json").read_bytes())
    joins = (folder / "center.log").read_text()
    figures = {key: summary[key] for key in ("status", "workers", "samples")}
    joined = sum(joins.count(f"fsdp2 {how}") for how in ("seeds", "joined", "is back"))
    return figures | {"fsdp2_joins": joined, "test_loss": round(summary["metrics"]["test"]["loss"], 4)}


def main() -> None:
    folder = REPOSITORY / "outputs" / "islands"
    parts = {
        "link": lambda: against_one_worker(folder / "link", ["server", "allreduce"], ["bytes"], 512, 160),
        "memory": lambda: against_one_worker(folder / "memory", ["server"], ["training", "with_finish"], 4096, 24),
        "mixed": lambda: {
            f"seed {seed}, {name}": mixed_job(folder / "mixed" / f"{name}-{seed}", text, seed, name == "killed")
            for seed in (1, 2)
            for name in ("calm", "killed")
        },
    }
    parser = argparse.ArgumentParser(MODULE, description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"), help="holds the public data sets")
    parser.add_argument("--only", nargs="+", choices=parts, help="these parts; the others' figures are kept")
    parser.add_argument("--rank", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank:
        return rank(*arguments.rank)
    text = arguments.data.resolve() / "tinyshakespeare" / "input.txt"
    os.environ.setdefault("EASGD_TOKEN", secrets.token_urlsafe())
    isolate(MODULE)
    for part in arguments.only or parts:
        shutil.rmtree(folder / part, ignore_errors=True)
        keep_figures("islands", {part: parts[part]()})
    return None


if __name__ == "__main__":
    main()
