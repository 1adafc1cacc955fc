"""The speed-ups, their tables and the plot, from the raw runs."""

import statistics
from itertools import pairwise
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.quality import plan
from benchmarks.quality.ablations import ABLATIONS, WHOLE
from benchmarks.quality.jobs import Job, jobs
from benchmarks.quality.plan import METHODS, SCENARIOS, STEP_SECONDS, Row, Settings

Runs = dict[str, dict[str, Any]]
Curve = dict[float, float]
"""One machine's final loss by the length of its run."""

JOBS = jobs(Path())


def settings_of(job: Job, tuned_key: str, tuned: dict[str, Any]) -> Settings:
    return {"lr": job.lr} if job.lr else tuned[tuned_key][0]["settings"]


def length_to_reach(loss: float, curve: Curve) -> float:
    """Between two runs, the loss is taken to be linear in the logarithm of the length. So it is beyond the ends."""
    spans = list(pairwise(sorted(curve)))
    short, long = next((span for span in spans if curve[span[1]] <= loss), spans[-1])
    if curve[long] >= curve[short]:
        raise ValueError(f"one machine gets no better between the lengths {short:g} and {long:g}")
    return short * (long / short) ** ((curve[short] - loss) / (curve[short] - curve[long]))


def curve_of(runs: Runs, job: str) -> Curve:
    """Empty unless all of its runs are there."""
    found = {
        length: [runs.get(f"{job}/alone/{length:g}/{seed}") for seed in seeds]
        for length, seeds in plan.lengths_alone(job).items()
    }
    if not all(map(all, found.values())):
        return {}
    return {length: statistics.fmean(run["loss"] for run in found[length]) for length in sorted(found)}


def runs_of(runs: Runs, row: Row) -> list[dict[str, Any]]:
    return [runs[row.key(seed)] for seed in row.seeds if row.key(seed) in runs]


def _mean(found: list[dict[str, Any]], figure: str) -> float:
    return statistics.fmean(run[figure] for run in found)


def _table(titles: list[str], rows: list[list[str]]) -> list[str]:
    return [f"| {' | '.join(cells)} |" for cells in (titles, ["---"] * len(titles), *rows)] + [""]


def _speedup(loss: float, curve: Curve) -> str:
    is_measured = min(curve.values()) <= loss <= max(curve.values())
    return f"**{length_to_reach(loss, curve):.2f}**" + ("" if is_measured else ", extrapolated")


def _rows(tuned: dict[str, Any], runs: Runs, rows: list[Row]) -> list[str]:
    lines = []
    for row in rows:
        if (found := runs_of(runs, row)) and (curve := curve_of(runs, row.job)):
            job = JOBS[row.job]
            scenario = SCENARIOS[row.scenario]
            loss = _mean(found, "loss")
            cells = [job.title, scenario.title, METHODS[row.method], f"{sum(scenario.speeds):g}"]
            cells.append(_speedup(loss, curve))
            cells.append(", ".join(f"{length_to_reach(run['loss'], curve):.2f}" for run in found))
            cells.append(f"{loss:.3f}")
            for figure, digits in (("gain", 2), ("seconds", 0), ("period", 0)):
                cells.append(f"{_mean(found, figure):.{digits}f}" if figure in found[0] else "")
            cells.append(", ".join(f"{key}: {value}" for key, value in settings_of(job, row.tuned_key, tuned).items()))
            lines.append(cells)
    titles = ["Job", "Speeds", "Method", "Ideal", "Speed-up", "By seed", "Test loss", "Gain", "Seconds", "Period"]
    return _table([*titles, "Settings"], lines)


def _estimates(runs: Runs) -> list[str]:
    errors = []
    for row in (*plan.TIMED, *plan.SIMULATED):
        if (found := runs_of(runs, row)) and "gain" in found[0] and (curve := curve_of(runs, row.job)):
            errors.append(abs(_mean(found, "gain") / length_to_reach(_mean(found, "loss"), curve) - 1))
    close = sum(error <= 0.25 for error in errors)
    return [
        f"The mean gain is within 25% of the speed-up in {close} of the {len(errors)} rows above that have one.",
        "",
    ]


def _ablations(runs: Runs) -> list[str]:
    lines = []
    for name, ablation in ABLATIONS.items():
        for job, scenario in ablation.rows:
            found = [runs_of(runs, Row(job, scenario, method)) for method in (WHOLE, name)]
            if all(found) and (curve := curve_of(runs, job)):
                speedups = [_speedup(run["loss"], curve) for run, *_ in found]
                lines.append([ablation.title, JOBS[job].title, SCENARIOS[scenario].title, *speedups])
    return _table(["Part", "Job", "Speeds", "Speed-up with it", "Without it"], lines)


def _curves(runs: Runs) -> list[str]:
    rows = []
    for name in dict.fromkeys(row.job for row in plan.ROWS):
        job = JOBS[name]
        points = (f"{length * job.time:,.0f}: {loss:.3f}" for length, loss in curve_of(runs, name).items())
        rows.append([job.title, f"{job.time:,.0f}", "; ".join(points)])
    return _table(["Job", "Its steps", "Test loss after a run of so many steps"], rows)


def _plot(runs: Runs, path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for name, axes in zip(plan.FINE_TUNES, figure.subplots(1, 2), strict=True):
        seconds = JOBS[name].time * STEP_SECONDS
        curve = {length: loss for length, loss in curve_of(runs, name).items() if length <= 4}
        alone = "The fastest machine alone: a whole run of each length"
        axes.plot([length * seconds for length in curve], list(curve.values()), "o-", color="dimgray", label=alone)
        if curve and (found := runs_of(runs, Row(name, "uneven"))):
            losses = [
                statistics.fmean(moment)
                for moment in zip(*([*run["losses"], run["loss"]] for run in found), strict=True)
            ]
            times = [seconds * number / len(losses) for number in range(1, len(losses) + 1)]
            axes.plot(times, losses, "o-", color="tab:blue", markevery=[-1], label="easgd: speeds 1, 1, 1/2 and 1/4")
            speedup = length_to_reach(losses[-1], curve)
            axes.annotate("", (seconds, losses[-1]), (speedup * seconds, losses[-1]), arrowprops={"arrowstyle": "->"})
            axes.annotate(f"{speedup:.1f} times sooner", (seconds, losses[-1]), (4, -14), textcoords="offset points")
        axes.set(title=JOBS[name].title, xlabel="Seconds", ylabel="Test loss", xlim=(0, None))
        axes.legend(fontsize=8, frameon=False)
    figure.savefig(path, dpi=100)


def write(tuned: dict[str, Any], runs: Runs, folder: Path) -> None:
    lines = ["# The speed-up over the fastest machine alone", ""]
    lines += ["Generated by `make bench` from `quality.json`. `docs/evidence.md` has the method.", ""]
    lines += ["![](quality.png)", ""]
    lines += ["## With real processes", "", *_rows(tuned, runs, plan.TIMED)]
    lines += ["## In simulation", "", *_rows(tuned, runs, plan.SIMULATED), *_estimates(runs)]
    lines += ["## Other methods", "", *_rows(tuned, runs, plan.COMPARED)]
    lines += ["## What each part of the rule buys, in simulation", "", *_ablations(runs)]
    lines += ["## One machine", "", *_curves(runs)]
    (folder / "quality.md").write_text("\n".join(lines), "utf-8")
    _plot(runs, folder / "quality.png")
