"""The speed-up over the fastest machine alone, for easgd and its peers. Run it again to go on where it stopped."""

import argparse
import json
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
from benchmarks.quality import plan, report, search
from benchmarks.quality.jobs import BASE, Job, jobs
from benchmarks.quality.simulated import simulate, train_alone
from benchmarks.quality.timed import Run
from easgd.util.errors import UsageError
from easgd.util.files import write_json
from easgd.util.tensor_files import save_tensors

TUNED = RESULTS / "tuned.json"
CORES_PER_WORKER = 0.2
"""What the arithmetic of one padded worker at full speed takes."""


@dataclass(frozen=True)
class Work:
    key: str
    cores: float
    action: Callable[[], Any]


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def work_off(queue: list[Work], path: Path, only: str, cores: float) -> None:
    """Each in a process of its own, and as many at once as the cores have room for."""

    def run(work: Work) -> None:
        result = work.action()
        print(work.key, result[0] if isinstance(result, list) else result, flush=True)
        with FileLock(REPOSITORY / "outputs" / "bench.lock"):
            write_json(path, dict(sorted((read(path) | {work.key: result}).items())))

    done, running, failures = read(path), {}, 0
    queue = [work for work in queue if re.search(only, work.key) and work.key not in done]
    while queue or running:
        while queue and (not running or sum(running.values()) + queue[0].cores <= cores):
            (child := multiprocessing.get_context("fork").Process(target=run, args=(queue[0],))).start()
            running[child] = queue.pop(0).cores
        time.sleep(0.2)
        ended = [child for child in running if not child.is_alive()]
        failures += sum(child.exitcode != 0 for child in ended)
        running = {child: used for child, used in running.items() if child not in ended}
    if failures:
        raise SystemExit(f"{failures} run(s) failed, as shown above; the same command tries them again")


def searches(all_jobs: dict[str, Job]) -> list[Work]:
    queue = {}
    for row in plan.ROWS:
        if (job := all_jobs[row.job]).lr is None:
            method = "single" if row.method in plan.EASGD else row.method
            queue[row.tuned_key] = partial(search.search, job, plan.SCENARIOS[row.scenario], method)
    return [Work(key, 1, action) for key, action in queue.items()]


def runs(all_jobs: dict[str, Job], logs: Path) -> list[Work]:
    tuned = read(TUNED)
    queue = []
    for seed in plan.SEEDS:
        for row in (row for row in plan.ROWS if seed in row.seeds):
            job = all_jobs[row.job]
            scenario = plan.SCENARIOS[row.scenario]
            settings = report.settings_of(job, row.tuned_key, tuned)
            if row.is_simulated:
                action = partial(simulate, job, scenario, row.method, settings, seed, "test")
                queue.append(Work(row.key(seed), 1, action))
            else:
                run = Run(job, scenario, row.method, settings, seed, logs / row.key(seed).replace("/", "-"))
                cores = 0.1 + CORES_PER_WORKER * sum(scenario.speeds[: settings.get("workers")])
                queue.append(Work(row.key(seed), cores, run.measure))
    for name in dict.fromkeys(row.job for row in plan.ROWS):
        job = all_jobs[name]
        settings = report.settings_of(job, f"{name}/alone", tuned)
        for length, seeds in plan.lengths_alone(name).items():
            longer = partial(simulate, replace(job, time=length * job.time), plan.SCENARIOS["uneven"], "single")
            queue += [Work(f"{name}/alone/{length:g}/{n}", 1, partial(longer, settings, n, "test")) for n in seeds]
    return queue


def prepare(all_jobs: dict[str, Job]) -> None:
    """Trains the base model if there is none. The data and the optimizers' code are loaded once, before any fork."""
    if not BASE.exists():
        base = plan.Trainee(all_jobs["base"], plan.SEARCH_SEED, all_jobs["base"].lr)
        train_alone(base, round(all_jobs["base"].time), batches=1)
        BASE.parent.mkdir(parents=True, exist_ok=True)
        save_tensors(BASE, base.model.state_dict())
    for name in ("muon", "full"):
        plan.Trainee(all_jobs[name], seed=0, lr=0.01).train(0.0)


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.quality", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds the public data sets")
    parser.add_argument("--search", action="store_true", help="instead, tune the rows that results/tuned.json lacks")
    parser.add_argument("--only", default="", metavar="PATTERN", help="runs whose JOB/MACHINES/METHOD/SEED matches")
    parser.add_argument("--cores", type=float, default=os.cpu_count(), help="that the runs may fill (default: all)")
    parser.add_argument("--dir", type=Path, default=REPOSITORY / "outputs" / "bench", help="for the runs and tables")
    arguments = parser.parse_args()
    isolate("benchmarks.quality")
    torch.set_num_threads(1)
    os.environ |= {"EASGD_TOKEN": secrets.token_urlsafe(), "TOKENIZERS_PARALLELISM": "false"}
    all_jobs = jobs(arguments.data.resolve())
    try:
        prepare(all_jobs)
    except UsageError as error:
        parser.error(f"{error}; docs/evidence.md says where the data comes from")
    if arguments.search:
        return work_off(searches(all_jobs), TUNED, arguments.only, arguments.cores)
    results = arguments.dir / "quality.json"
    work_off(runs(all_jobs, arguments.dir / "logs"), results, arguments.only, arguments.cores)
    return report.write(read(TUNED), read(results), arguments.dir)


if __name__ == "__main__":
    main()
