"""One of four workers is killed and replaced every 15 s. How many steps still count?"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.faults.padded import STEP_SECONDS, outcome, read_log, worker_arguments
from benchmarks.lab import Lab, wait_until, with_peers
from easgd.protocol.security import Address
from easgd.status import ask

WORKERS, VICTIM = 4, 3
PERIOD_SECONDS, KILLS = 15, 4
ROWS = 48_000
CENTER = "127.0.0.1:29600"
PEERS = "benchmarks.faults.peers"

Method = tuple[Callable[[], None], Callable[[], int]]
"""How to kill and replace the victim, and how to count the steps so far that are part of the model for good."""


def _replaceable(start: Callable[[int], Any]) -> Callable[[], None]:
    processes = [start(slot) for slot in range(WORKERS)]

    def replace() -> None:
        if any(process.poll() is not None for process in processes):
            raise RuntimeError("a worker ended by itself, so the figures would not be about the kills")
        processes[VICTIM].kill()
        processes[VICTIM] = start(VICTIM)

    return replace


def _kept_by_peers(lab: Lab) -> int:
    return sum(steps for slot in range(WORKERS) for _, steps in read_log(lab.folder / f"kept-{slot}"))


def start_easgd(lab: Lab) -> Method:
    lab.python("center", "easgd.center", "--listen", CENTER, "--dir", lab.folder / "center")
    replace = _replaceable(
        lambda slot: lab.python(f"w{slot}", "easgd.train", *worker_arguments(lab.folder, slot, CENTER))
    )
    return replace, lambda: int(ask(Address.parse(CENTER), None, 10)["job"]["steps"])


def start_ddp(lab: Lab) -> Method:
    flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={WORKERS}", "--max-restarts=100"]
    agent = psutil.Process(lab.python("torchrun", "torch.distributed.run", *flags, "-m", PEERS, "ddp", lab.folder).pid)
    return lambda: agent.children()[-1].kill(), lambda: _kept_by_peers(lab)


def start_torchft(lab: Lab, method: str) -> Method:
    lab.python("lighthouse", PEERS, "lighthouse", env=with_peers())
    replace = _replaceable(lambda slot: lab.python(f"w{slot}", PEERS, method, lab.folder, slot, env=with_peers()))
    return replace, lambda: _kept_by_peers(lab)


METHODS: dict[str, Callable[[Lab], Method]] = {
    "easgd": start_easgd,
    "ddp": start_ddp,
    "torchft-ddp": lambda lab: start_torchft(lab, "torchft-ddp"),
    "torchft-diloco": lambda lab: start_torchft(lab, "torchft-diloco"),
}


def measure(method: str, folder: Path) -> dict[str, float]:
    def times(slot: int) -> list[float]:
        return [at for at, _ in read_log(folder / f"steps-{slot}")]

    def survivors_rate(began: float, ended: float) -> float:
        steps = sum(began <= at < ended for slot in range(VICTIM) for at in times(slot))
        return steps / VICTIM / (ended - began)

    with Lab(folder) as lab:
        replace_victim, count_kept = METHODS[method](lab)
        wait_until(lambda: all(len(times(slot)) > 60 for slot in range(WORKERS)), f"{method} to start; see {folder}")
        calm_began = time.time()
        time.sleep(PERIOD_SECONDS)
        churn_began, kept_before = time.time(), count_kept()
        for kill in range(1, KILLS + 1):
            replace_victim()
            time.sleep(max(0.0, churn_began + kill * PERIOD_SECONDS - time.time()))
        ended, useful = time.time(), count_kept() - kept_before
    calm, churn = survivors_rate(calm_began, churn_began), survivors_rate(churn_began, ended)
    return {
        "calm_steps_per_second": calm,
        "survivors_rate_kept": churn / calm,
        "useful_steps": useful,
        "most_possible_steps": round(WORKERS * (ended - churn_began) / STEP_SECONDS),
    }


def final_quality(folder: Path, kills: int) -> dict[str, Any]:
    """An easgd job that lasts a little longer than the kills."""
    with Lab(folder) as lab:
        center = lab.python("center", "easgd.center", "--listen", CENTER, "--dir", folder / "center")
        arguments = partial(worker_arguments, folder, address=CENTER)
        replace = _replaceable(
            lambda slot: lab.python(f"w{slot}", "easgd.train", *arguments(slot), f"task.rows={ROWS}")
        )
        wait_until(lambda: read_log(folder / f"steps-{VICTIM}"), "the workers to start")
        for _ in range(kills):
            time.sleep(PERIOD_SECONDS)
            replace()
        center.wait(600)
    return outcome(folder, ROWS)


def run(folder: Path) -> dict[str, Any]:
    quality = {name: final_quality(folder / name, kills) for name, kills in (("with kills", KILLS), ("calm", 0))}
    return {method: measure(method, folder / method) for method in METHODS} | {"easgd to its end": quality}
