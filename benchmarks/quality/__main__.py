"""Times every method with its tuned settings, and draws the results. Run it again to go on where it stopped."""

import argparse
import json
import multiprocessing
import os
import secrets
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch

from benchmarks.lab import REPOSITORY, RESULTS, isolate
from benchmarks.quality import plan, report, search, timed
from easgd.util.errors import UsageError
from easgd.util.files import write_json

TUNED = RESULTS / "tuned.json"


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def tune(jobs: list[plan.Job], rows: list[tuple[plan.Job, plan.Scenario, str]]) -> None:
    """Fills in what tuned.json lacks."""
    tuned = read(TUNED)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        alone = plan.SCENARIOS["loopback"]
        targets = {pool.submit(search.fix_target, job, alone): job.name for job in jobs if job.name not in tuned}
        tuned |= {name: done.result() for done, name in targets.items()}
        write_json(TUNED, tuned)
        missing = [row for row in rows if plan.key(*row) not in tuned]
        searches = {pool.submit(search.search, *row, tuned[row[0].name]): plan.key(*row) for row in missing}
        for done in as_completed(searches):
            print(searches[done], done.result()[0], flush=True)
            write_json(TUNED, read(TUNED) | {searches[done]: done.result()})


def replay(rows: list[tuple[plan.Job, plan.Scenario, str]], folder: Path) -> None:
    """Seeds are the outer loop, so that a machine's drift falls on all methods alike."""
    tuned, runs = read(TUNED), read(folder / "runs.json")
    if missing := [plan.key(*row) for row in rows if plan.key(*row) not in tuned]:
        raise SystemExit(f"{missing[0]} has no tuned settings; run this with --search first")
    if runs:
        print(f"Keeping the finished runs in {folder}. Delete it to time everything afresh.")
    for seed in plan.SEEDS:
        for job, scenario, method in rows:
            name, basis = f"{plan.key(job, scenario, method)}/{seed}", tuned[job.name]
            best = tuned[plan.key(job, scenario, method)][0]
            terms = {"settings": best["settings"], "target": basis["target"]}
            if terms.items() <= runs.get(name, {}).items():
                continue
            limit = 1.5 * plan.PATIENCE * tuned[plan.key(job, scenario, "single")][0]["seconds"]
            expected = min(limit, best["seconds"] or limit)
            arguments = job, scenario.for_method(method), method, best["settings"], seed, expected, folder / "logs"
            runs[name] = terms | {"limit": limit} | timed.measure_with_retries(arguments, basis["target"], limit)
            write_json(folder / "runs.json", runs)
            crossing = job.crossing(runs[name]["curve"], basis["target"])
            print(name, f"{crossing[0]:.2f} s" if crossing else f"not within {limit:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.quality", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds banking77/train.csv, tinyshakespeare/input.txt")
    parser.add_argument("--search", action="store_true", help="tune the rows that results/tuned.json lacks, instead")
    parser.add_argument("--only", default="", metavar="TEXT", help="rows whose JOB/SCENARIO/METHOD contains this")
    parser.add_argument(
        "--dir", type=Path, default=REPOSITORY / "outputs" / "bench", help="for the runs and the report"
    )
    arguments = parser.parse_args()
    isolate("benchmarks.quality")
    torch.set_num_threads(1)
    os.environ |= {"EASGD_TOKEN": secrets.token_urlsafe(), "TOKENIZERS_PARALLELISM": "false"}
    jobs = list(plan.jobs(arguments.data.resolve()).values())
    rows = [
        (job, scenario, method)
        for job in jobs
        for scenario in plan.SCENARIOS.values()
        for method in plan.methods(scenario)
    ]
    rows = [row for row in rows if arguments.only in plan.key(*row)]
    try:
        for job in jobs:  # once, before any fork
            plan.build_replica(job, plan.SCENARIOS["loopback"], "single", {"lr": 0.01}, seed=0, rank=0)
    except UsageError as error:
        parser.error(f"{error}; docs/experiments.md says where the data comes from")
    if arguments.search:
        tune(jobs, rows)
    else:
        replay(rows, arguments.dir)
        report.write(jobs, read(TUNED), read(arguments.dir / "runs.json"), arguments.dir)


if __name__ == "__main__":
    main()
