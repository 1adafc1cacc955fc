"""The paper's period sweep on CIFAR-10: four asynchronous workers, in simulation, each method with a tuned rate."""

import itertools
import json
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from benchmarks.simulator.cluster import Cluster, Moment
from benchmarks.simulator.in_turn import SharedCenter, simulate_server
from benchmarks.simulator.replica import Replica, configure, task_of
from easgd.util.files import write_json

TAUS = (1, 4, 16, 64)
STEP_SECONDS = (1.0, 1.02, 1.05, 1.1)  # unequal, so that the order of arrival drifts
MOMENTUM = 0.9
COLOURS = {"EASGD": "tab:blue", "EAMSGD": "tab:red", "DOWNPOUR": "tab:green", "MSGD": "black"}
FIRST_RATES = {"EASGD": 0.1, "EAMSGD": 0.02, "DOWNPOUR": 0.025, "MSGD": 0.01}
MAX_TRIALS, EVALUATIONS = 6, 4


@dataclass(frozen=True)
class Size:
    settings: tuple[str, ...]
    steps: int
    """Of each worker."""
    evaluation_rows: int | None


SIZES = {
    "small": Size(("model.image_size=16", "model.channels=[16,32]", "train.batch_size=32"), 768, 1000),
    "full": Size(("model.channels=[64,128,256]", "model.dropout=0.5", "train.batch_size=128"), 20_000, None),
}


class Downpour(Replica):
    """The paper's Algorithm 3: every tau steps, add what this worker has moved to the center, and take the center."""

    def couple(self, **connector: Any) -> None:
        self._center: SharedCenter = connector["server"]
        self._start = self.weights()
        self._center.values = self._start.clone()
        # Sums suit weights, but would take BatchNorm's variances below zero. So its statistics are averaged.
        share = [torch.full_like(t, 1.0 if t.requires_grad else 1 / len(STEP_SECONDS)) for t in self.layout.tensors]
        self._share = self.layout.flatten(share)

    def train(self, ranks: object = None) -> None:
        if self.counts.steps % self.config.easgd.tau == 0:
            self._center.values += (self.weights() - self._start) * self._share
            self._start = self._center.values.clone()
            self.layout.assign(self._start)
        super().train()


def _trial(job: tuple[str, ...], size: Size, method: str, tau: int, rate: float) -> dict[str, Any]:
    momentum = MOMENTUM if method.endswith("MSGD") else 0
    local = ["optimizer.name=eamsgd", f"optimizer.lr={rate}", f"optimizer.momentum={momentum}"]
    config = configure(job, *local, "optimizer.weight_decay=1e-4", f"easgd.tau={tau}")
    workers = 1 if method == "MSGD" else len(STEP_SECONDS)
    replicas = [
        (Downpour if method == "DOWNPOUR" else Replica)(config, task_of(job), n, workers) for n in range(workers)
    ]
    judge, curve, weights = replicas[0], [], Tensor()
    alone = (judge.train() or Moment(steps, steps, judge.weights) for steps in itertools.count(1))
    moments = alone if method == "MSGD" else simulate_server(replicas, Cluster(STEP_SECONDS))
    try:
        for moment in itertools.islice(moments, size.steps * workers):
            if moment.steps % (size.steps * workers // EVALUATIONS) == 0:
                weights = moment.weights()
                metrics = judge.evaluate(weights, rows=size.evaluation_rows)
                if not math.isfinite(metrics["loss"]):
                    raise FloatingPointError
                curve.append((moment.steps // workers, 1 - metrics["accuracy"]))
    except FloatingPointError:
        return {"rate": rate, "diverged": True, "curve": curve}
    return {"rate": rate, "diverged": False, "curve": curve, "weights": weights, "judge": judge}


def tune(job: tuple[str, ...], size: Size, method: str, tau: int) -> dict[str, Any]:
    """Doubles or halves the rate until both neighbours do worse on validation. Only the best sees the test split."""
    trials: dict[int, dict[str, Any]] = {}
    # DOWNPOUR adds up whole periods, so a longer one needs a lower rate.
    first_rate = FIRST_RATES[method] / (max(1, tau // 4) if method == "DOWNPOUR" else 1)

    def error(power: int) -> tuple[float, int]:
        return (math.inf if trials[power]["diverged"] else trials[power]["curve"][-1][1]), power

    while len(trials) < MAX_TRIALS:
        best = min(trials, key=error, default=0)
        if (power := next((near for near in (best, best + 1, best - 1) if near not in trials), None)) is None:
            break
        trials[power] = _trial(job, size, method, tau, first_rate * 2**power)
    won = trials[min(trials, key=error)]
    return {
        "rate": won["rate"],
        "test_error": None if won["diverged"] else 1 - won["judge"].evaluate(won["weights"], "test")["accuracy"],
        "curve": won["curve"],
        "validation_error_by_rate": {
            trials[power]["rate"]: "diverged" if trials[power]["diverged"] else round(error(power)[0], 4)
            for power in sorted(trials)
        },
    }


def run(data: Path, size_name: str, folder: Path) -> dict[str, Any]:
    size, kept = SIZES[size_name], folder / f"sweep-{size_name}.json"
    job = ("+experiment=cifar", f"data.train='{data}'", *size.settings)
    task_of(job)  # once, before any fork
    results = json.loads(kept.read_text()) if kept.exists() else {}
    cases = [("MSGD", 1), *itertools.product(("EASGD", "EAMSGD", "DOWNPOUR"), TAUS)]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        names = {pool.submit(tune, job, size, m, tau): f"{m}/{tau}" for m, tau in cases if f"{m}/{tau}" not in results}
        for done in as_completed(names):
            results[names[done]] = done.result()
            print(names[done], done.result(), flush=True)
            write_json(kept, results)
    figure = Figure(figsize=(13, 3.6), layout="constrained")
    for tau, axes in zip(TAUS, figure.subplots(1, len(TAUS), sharey=True), strict=True):
        for method, colour in COLOURS.items():
            if curve := results[f"{method}/{1 if method == 'MSGD' else tau}"]["curve"]:
                axes.plot(*zip(*curve, strict=True), marker=".", color=colour, label=method)
        axes.set(title=f"tau = {tau}", xlabel="steps of each worker")
    figure.axes[0].set_ylabel("the center's validation error")
    figure.axes[0].legend()
    figure.savefig(folder / "sweep.png", dpi=80)
    return {name: results[name] for name in (f"{method}/{tau}" for method, tau in cases)}
