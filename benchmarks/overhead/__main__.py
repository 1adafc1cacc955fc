"""`make bench-overhead` on the CPU, and `make bench-gpu`. Every case runs in fresh processes."""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.lab import Lab, isolate, keep_figures
from benchmarks.overhead import cost, fragment, launches, lstm_rate, transformer_rate

MODULE = "benchmarks.overhead"
MILLIONS = 250
WHOLE = {"paper, int8, one fragment": {"wire": "int8"}}
OFFLOADED = {name: case | {"offload": True} for name, case in cost.CASES.items() if "int8" in name}
SHIPPED = {"rule": "delayed", "wire": "int8", "fragments": 16}


def run_case(folder: str, kind: str, exchange: str, device_type: str, small: bool, settings: dict[str, Any]) -> None:
    device, millions = torch.device(device_type), 4 if small else MILLIONS
    with ExitStack() as stack:
        if exchange == "server":
            settings["server"] = stack.enter_context(cost.center_server())
        elif exchange == "gloo":
            dist.init_process_group("gloo")
        elif exchange == "alone":  # NCCL refuses two ranks on one GPU
            dist.init_process_group(
                "nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
            )
        if kind == "lstm":
            figures = lstm_rate.step_rate(dist.get_rank())
        elif kind == "fragment":
            figures = fragment.compare()
        elif kind == "stand-in":
            figures = cost.on_the_stand_in(millions, settings)
        elif kind == "launches":
            figures = launches.measure(Path(folder), **settings)
        elif kind == "transformer":
            shape = transformer_rate.TINY if small else transformer_rate.FULL_SIZE
            figures = transformer_rate.measure(shape, device, settings)
        else:
            periods = 7 if device.type == "cpu" and not small else 2
            figures = cost.measure(millions, device, settings, periods, pause=0.01 if small else 0.25)
    if not dist.is_initialized() or dist.get_rank() == 0:
        (Path(folder) / "figures.json").write_text(json.dumps(figures))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def in_processes(kind: str, exchange: str, device: str, small: bool, settings: dict[str, Any]) -> Any:
    """Over Gloo, two ranks on hosts of their own. Otherwise one. None if it fails, which must not cost the others."""
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab:
        command = [
            sys.executable,
            "-m",
            MODULE,
            "--case",
            json.dumps([folder, kind, exchange, device, small, settings]),
        ]
        if exchange == "gloo":
            hosts = [lab.host(lstm_rate.LINK_MEGABITS if kind == "lstm" else None) for _ in range(2)]
            job = {
                "MASTER_ADDR": hosts[0].address,
                "MASTER_PORT": "29500",
                "WORLD_SIZE": "2",
                "GLOO_SOCKET_IFNAME": "eth0",
            }
            ranks = [
                lab.start("case", *host.prefix, *command, env=job | {"RANK": str(n)}) for n, host in enumerate(hosts)
            ]
        else:
            ranks = [lab.start("case", *command)]
        if any(rank.wait(900) for rank in ranks):
            print((lab.folder / "case.log").read_text()[-4000:], file=sys.stderr)
            return None
        return json.loads((lab.folder / "figures.json").read_text())


def main() -> None:
    # Each part's kind of measurement, its exchange and its cases.
    on_cpu = {
        "server": ("cost", "server", cost.CASES | WHOLE),
        "allreduce": ("cost", "gloo", cost.CASES | WHOLE),
        "stand_in": ("stand-in", "", OFFLOADED),
        "island_launches": ("launches", "", launches.CASES),
        "small_fragment": ("fragment", "", {"streaming, int2": {}}),
        "step_rate": ("lstm", "gloo", {"lstm": {}}),
    }
    on_gpu = {
        "transformer_allreduce": (
            "transformer",
            "alone",
            {"resident": SHIPPED, "offload": SHIPPED | {"offload": True}},
        ),
        "transformer_server": ("transformer", "server", {"resident": SHIPPED}),
        "server_with_offload": ("cost", "server", OFFLOADED),
        "allreduce": ("cost", "alone", {name: case for name, case in cost.CASES.items() if "paper" in name}),
    }
    parser = argparse.ArgumentParser(MODULE, description=__doc__)
    parser.add_argument("--cuda", action="store_true", help="run the GPU's parts instead")
    parser.add_argument("--only", nargs="+", choices=on_cpu | on_gpu, help="these parts; the others' figures are kept")
    parser.add_argument("--rehearse", action="store_true", help="tiny models on the CPU, and no figures kept")
    parser.add_argument("--case", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.case:
        return run_case(*arguments.case)
    device = "cuda" if arguments.cuda and not arguments.rehearse else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("no GPU is visible")
    if not arguments.cuda:
        isolate(MODULE)
    has_failed = False
    for part, (kind, exchange, cases) in (on_gpu if arguments.cuda else on_cpu).items():
        if part in (arguments.only or [part]):
            figures = {
                name: in_processes(kind, exchange, device, arguments.rehearse, case) for name, case in cases.items()
            }
            has_failed |= None in figures.values()
            if arguments.rehearse:
                print(part, json.dumps(figures, indent=2))
            elif arguments.cuda:
                keep_figures("gpu", {"card": torch.cuda.get_device_name(), "torch": torch.__version__, part: figures})
            else:
                keep_figures("overhead", {part: figures})
    return sys.exit("A case failed; its log is above." if has_failed else 0)


if __name__ == "__main__":
    main()
