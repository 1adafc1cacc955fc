"""Runs one script on two hosts, through `easgd launch` and by hand, and compares the two within this run.

The hosts are network namespaces with real SSH servers, so it needs root.
"""

import argparse
import json
import os
import secrets
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.lab import HUB, Lab, isolate, keep_figures, wait_until
from benchmarks.launch import script
from benchmarks.sshd import Servers

NAMES = ("a", "b")
DATA_BYTES = 20 * 10**6
START_MEGABITS = 100
TRAINING_MEGABITS = 4
STEPS = 1600
SEEDS = (1, 2)
LENGTHS_ALONE = (400, 800, 1600, 3200)
TIMEOUT = 120


class Bench:
    def __init__(self, lab: Lab, servers: Servers) -> None:
        self._lab = lab
        self._servers = servers
        self.hosts = [lab.host(START_MEGABITS) for _ in NAMES]
        for name, host in zip(NAMES, self.hosts, strict=True):
            servers.define(name, 22, host.address, prefix=host.prefix)
            servers.start(name)
        self._project = lab.folder / "project"
        self._project.mkdir()
        shutil.copy(script.__file__, self._project)
        (self._project / "data").write_bytes(os.urandom(DATA_BYTES))

    def launched(self, steps: int, seed: int) -> dict[str, float]:
        folder = Path(tempfile.mkdtemp(dir=self._lab.folder))
        options = ["--hosts", ",".join(NAMES), "--dir", folder / "job", "--ssh-config", self._servers.config]
        command = [sys.executable, "-m", "easgd", "launch", *options, "--python", sys.executable, "--", "script.py"]
        started = time.time()
        arguments = list(map(str, [*command, folder, len(NAMES), steps, seed]))
        subprocess.run(arguments, cwd=self._project, check=True, timeout=TIMEOUT, stdout=subprocess.DEVNULL)
        return figures_in(folder, started)

    def by_hand(self, steps: int, seed: int, workers: int) -> dict[str, float]:
        """The center is listening before the clock starts, and the workers dial it directly, with a token."""
        folder = Path(tempfile.mkdtemp(dir=self._lab.folder))
        environment = {"EASGD_TOKEN": secrets.token_urlsafe(), "EASGD_SERVER": f"{HUB}:29600"}
        flags = ["--listen", environment["EASGD_SERVER"], "--dir", folder / "job", "--linger", 0.5]
        center = self._lab.python(folder.name, "easgd.center", *flags, env=environment)
        wait_until(lambda: "listening" in (self._lab.folder / f"{folder.name}.log").read_text(), "the center")
        command = [sys.executable, self._project / "script.py", folder, workers, steps, seed]
        started = time.time()
        scripts = [self._lab.start("scripts", *host.prefix, *command, env=environment) for host in self.hosts[:workers]]
        if any(process.wait(TIMEOUT) for process in [*scripts, center]):
            raise RuntimeError((self._lab.folder / "scripts.log").read_text())
        return figures_in(folder, started)


def figures_in(folder: Path, started: float) -> dict[str, float]:
    results = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    return {
        "start_seconds": max(result.get("first_step", 0) for result in results) - started,
        "job_seconds": max(result["ended"] for result in results) - min(result["began"] for result in results),
        "loss": results[0]["loss"],
    }


def start_up(bench: Bench) -> dict[str, Any]:
    """Seconds until every host has taken a step. Each launch is a new job, as in a sweep."""
    first = bench.launched(100, 0)["start_seconds"]
    own = bench.by_hand(20, 0, workers=1)["start_seconds"]
    second = bench.launched(100, 0)["start_seconds"]
    seconds = {"script_alone": own, "first_launch": first, "second_launch": second, "added": second - own}
    figures = {name: round(value, 1) for name, value in seconds.items()}
    return {"megabits": START_MEGABITS, "project_bytes": DATA_BYTES, "seconds": figures, "target_added": 10}


def speed_up(run: dict[str, float], losses_alone: list[float]) -> float:
    """The time that one worker needs for the same loss, over the job's."""
    if not losses_alone[-1] <= run["loss"] <= losses_alone[0]:
        raise RuntimeError(f"the loss {run['loss']} lies outside those of the runs alone, {losses_alone}")
    steps = np.exp(np.interp(-np.log(run["loss"]), -np.log(losses_alone), np.log(LENGTHS_ALONE)))
    return float(steps * script.STEP_SECONDS / run["job_seconds"])


def tunnel(bench: Bench) -> dict[str, Any]:
    for host in bench.hosts:
        host.shape(TRAINING_MEGABITS, TRAINING_MEGABITS)
    runs = []
    for seed in SEEDS:
        alone = [script.loss_alone(steps, seed) for steps in LENGTHS_ALONE]
        for link, run in (("direct", bench.by_hand(STEPS, seed, len(NAMES))), ("tunnel", bench.launched(STEPS, seed))):
            figures = {"seconds": round(run["job_seconds"], 2), "loss": round(run["loss"], 6)}
            runs.append({"link": link, "seed": seed, **figures, "speed_up": round(speed_up(run, alone), 3)})
    direct, tunnelled = (
        statistics.mean(run["speed_up"] for run in runs if run["link"] == link) for link in ("direct", "tunnel")
    )
    kept = round(tunnelled / direct, 3)
    return {"megabits": TRAINING_MEGABITS, "steps": STEPS, "runs": runs, "kept": kept, "target_kept": 0.9}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    isolate("benchmarks.launch", as_root=True)
    load = os.getloadavg()[0]
    with tempfile.TemporaryDirectory() as name, Lab(Path(name)) as lab, closing(Servers(lab.folder / "ssh")) as servers:
        bench = Bench(lab, servers)
        figures = {"start_up": start_up(bench), "tunnel": tunnel(bench)}
    machine = {"cores": os.cpu_count(), "load_before": round(load, 1), "load_after": round(os.getloadavg()[0], 1)}
    keep_figures("launch", {"machine": machine, **figures})


if __name__ == "__main__":
    main()
