"""Held-out loss at equal time, for easgd and its peers. Run it again to go on where it stopped."""

import argparse
import json
import math
import multiprocessing
import os
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from benchmarks.lab import REPOSITORY, RESULTS, isolate
from benchmarks.quality import plan, report, search, transfer
from benchmarks.quality.simulated import simulate
from benchmarks.quality.timed import Run
from easgd.util.errors import UsageError
from easgd.util.files import write_json

TUNED = RESULTS / "tuned.json"
CORES_PER_WORKER = 0.22
"""What the arithmetic of one padded worker at full speed takes."""


@dataclass(frozen=True)
class Work:
    """Its result goes into the file under each of `keys`."""

    keys: list[str]
    cores: float
    action: Callable[[], Any]


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def work_off(queue: list[Work], path: Path, only: str) -> None:
    """Each in a process of its own, and as many at once as the cores have room for."""

    def run(work: Work) -> None:
        result = work.action()
        print(work.keys[0], result[0] if isinstance(result, list) else result, flush=True)
        with FileLock(REPOSITORY / "outputs" / "bench.lock"):
            write_json(path, dict(sorted((read(path) | dict.fromkeys(work.keys, result)).items())))

    done, running, failures = read(path), {}, 0
    queue = [work for work in queue if any(re.search(only, key) and key not in done for key in work.keys)]
    while queue or running:
        while queue and (not running or sum(running.values()) + queue[0].cores <= os.cpu_count()):
            (child := multiprocessing.get_context("fork").Process(target=run, args=(queue[0],))).start()
            running[child] = queue.pop(0).cores
        time.sleep(0.2)
        ended = [child for child in running if not child.is_alive()]
        failures += sum(child.exitcode != 0 for child in ended)
        running = {child: cores for child, cores in running.items() if child not in ended}
    if failures:
        raise SystemExit(f"{failures} run(s) failed, as shown above; the same command tries them again")


def searches(job: plan.Job) -> list[Work]:
    rows = [(scenario, method) for scenario in plan.SCENARIOS.values() for method in plan.methods(scenario)]
    keys = {plan.tuned_key(scenario, method) for scenario, method in rows}
    pairs = ((key, *key.split("/")) for key in sorted(keys))
    return [Work([key], 1, partial(search.search, job, plan.SCENARIOS[name], method)) for key, name, method in pairs]


def runs(job: plan.Job, folder: Path) -> list[Work]:
    """Rows with the same machines and settings share a run. Those that follow the clock have the cores alone."""
    tuned, queue = read(TUNED), {}
    for seed in plan.SEEDS:
        for scenario in plan.SCENARIOS.values():
            for method, factor in plan.rows(scenario):
                settings, key = tuned[plan.tuned_key(scenario, method)][0]["settings"], f"{scenario.name}/{method}"
                key, timed = f"{key}/{factor:g}/{seed}", replace(job, time=factor * job.time)
                speeds = scenario.speeds[: 1 if method == "single" else settings.get("workers")]
                if method in ("single", "limit"):  # they have no link, and so need no clock
                    same, cores = speeds, 1.0
                    action = partial(simulate, timed, scenario, method, settings, seed, "test")
                else:
                    action = Run(timed, scenario, method, settings, seed, folder / key.replace("/", "-")).measure
                    same, cores = (speeds, scenario.steps_per_copy), 0.1 + CORES_PER_WORKER * sum(speeds)
                if method in plan.EASGD:
                    same, cores = scenario.name, math.inf
                identity = repr((method, same, settings, factor, seed))
                queue.setdefault(identity, Work([], cores, action)).keys.append(key)
    return sorted(queue.values(), key=lambda work: work.cores == math.inf)


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.quality", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds the public data sets")
    parser.add_argument("--search", action="store_true", help="instead, tune the rows that results/tuned.json lacks")
    parser.add_argument("--transfer", action="store_true", help="instead, simulate the defaults on other work")
    parser.add_argument("--only", default="", metavar="PATTERN", help="rows whose SCENARIO/METHOD/TIME/SEED matches")
    parser.add_argument("--dir", type=Path, default=REPOSITORY / "outputs" / "bench", help="for the runs and tables")
    arguments = parser.parse_args()
    isolate("benchmarks.quality")
    torch.set_num_threads(1)
    os.environ |= {"EASGD_TOKEN": secrets.token_urlsafe(), "TOKENIZERS_PARALLELISM": "false"}
    job, folder = plan.gpt(data := arguments.data.resolve()), arguments.dir
    try:
        plan.Trainee(job, seed=0, lr=0.01).train(0.0)  # loads the data and the optimizer's code once, before any fork
    except UsageError as error:
        parser.error(f"{error}; docs/experiments.md says where the data comes from")
    if arguments.search:
        return work_off(searches(job), TUNED, arguments.only)
    if arguments.transfer:
        queue = [Work([key], 1, action) for key, action in transfer.runs(data).items()]
        work_off(queue, folder / "transfer.json", arguments.only)
    else:
        work_off(runs(job, REPOSITORY / "outputs" / "bench" / "logs"), folder / "quality.json", arguments.only)
    return report.write(read(TUNED), read(folder / "quality.json"), read(folder / "transfer.json"), folder)


if __name__ == "__main__":
    main()
