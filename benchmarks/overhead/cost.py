"""One worker's extra memory, and the time that the exchange takes from its steps, in plain copies of the weights."""

import itertools
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import easgd
from benchmarks.lab import REPOSITORY, Lab, wait_until

TENSOR_VALUES = 1_000_000
TAU = 16
RULES = {"paper": {}, "delayed": {"rule": "delayed", "delay": 2}}
CASES = {
    f"{rule}, {wire or 'float32'}": RULES[rule] | {"wire": wire, "fragments": 16}
    for rule, wire in itertools.product(RULES, (None, "bf16", "int8"))
}


@contextmanager
def center_server() -> Iterator[str]:
    """A standalone center on loopback. It takes no snapshots, which would compete for the cores."""
    with tempfile.TemporaryDirectory() as name, Lab(Path(name)) as lab:
        flags = ["--listen", "127.0.0.1:0", "--snapshot-every", 1e9, "--absence", 1e9]
        lab.python("center", "easgd.center", "--dir", lab.folder / "center", *flags)
        log = lab.folder / "center.log"
        yield wait_until(lambda: re.search(r"listening on (\S+)", log.read_text()), "the center")[1]


def status_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(
    millions: int, device: torch.device, settings: dict[str, Any], periods: int, pause: float
) -> dict[str, float]:
    """The steps have no gradient, so each is its share of the exchange and nothing else. After each comes a `pause`,
    which stands for the forward and backward passes. Memory is the peak, from joining to leaving."""

    def timed(action: Callable[[], object]) -> float:
        if dist.is_initialized():
            dist.barrier()  # the ranks compete for memory bandwidth in the copy as they do in the exchange
        began = time.perf_counter()
        action()
        if device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return time.perf_counter() - began

    torch.manual_seed(0)
    weights = [torch.randn(TENSOR_VALUES, device=device, requires_grad=True) for _ in range(millions)]
    sources = [weight.detach() for weight in weights]
    targets = [source.clone() for source in sources]
    torch.optim.SGD(weights)  # the first optimizer imports much of torch
    host_before, device_before = status_bytes("VmRSS"), torch.cuda.memory_allocated() if device.type == "cuda" else 0
    optimizer, rounds = easgd.EASGD(weights, lr=0.1, tau=TAU, **settings), []
    for _ in range(2 + periods):
        copy = statistics.median(timed(lambda: torch._foreach_copy_(targets, sources)) for _ in range(3))
        steps = [(timed(optimizer.step), time.sleep(pause))[0] for _ in range(TAU)]
        rounds.append((copy, sum(steps) / copy, max(steps) / copy))
    optimizer.finish()
    copies, totals, longest = zip(*rounds[2:], strict=True)
    model_bytes = 4 * TENSOR_VALUES * millions
    figures = {
        "copy_ms": 1e3 * statistics.median(copies),
        "time_a_period": statistics.median(totals),
        "longest_step": statistics.median(longest),
        "longest_step_of_all": max(longest),
        "host_memory": (status_bytes("VmHWM") - host_before) / model_bytes,
    }
    if device.type == "cuda":
        figures["device_memory"] = (torch.cuda.max_memory_allocated() - device_before) / model_bytes
    return figures


def on_the_stand_in(millions: int, settings: dict[str, Any]) -> dict[str, float]:
    """The peak of the device's bytes, as the tests' pretend GPU counts them, with an evaluation and a checkpoint."""
    sys.path.append(str(REPOSITORY / "tests"))
    from support.pretend import pretend_gpu

    with center_server() as server, pretend_gpu() as gpu:
        weights = [torch.ones(TENSOR_VALUES, device=gpu.device, requires_grad=True) for _ in range(millions)]
        before = gpu.peak_bytes = gpu.bytes
        optimizer = easgd.EASGD(weights, lr=0.1, tau=TAU, server=server, **settings)
        for _ in range(2 * TAU):
            optimizer.step()
        with optimizer.use_center():
            optimizer.state_dict()
        optimizer.finish()
    if gpu.faults:
        raise RuntimeError(f"the stand-in found faults: {list(gpu.faults)}")
    return {"device_memory": (gpu.peak_bytes - before) / (4 * TENSOR_VALUES * millions)}
