"""Tables and plots from the timed runs."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.quality.plan import PEERS, SCENARIOS, SEEDS, Job, Scenario, key, methods
from easgd.util.files import write_text

METHODS = {
    "single": ("One worker", "black"),
    "ddp": ("DDP", "tab:purple"),
    "postlocal": ("PostLocalSGD", "tab:green"),
    "diloco": ("DiLoCo", "tab:brown"),
    "postlocal-fast": ("PostLocalSGD without the 2 slow workers", "tab:olive"),
    "paper": ("easgd, elastic rule", "tab:blue"),
    "delayed-float32": ("easgd, delayed rule", "tab:orange"),
    "delayed": ("easgd, delayed rule", "tab:red"),
}
TITLES = {
    "slow": "2 workers, 100 Mbit/s",
    "loopback": "2 workers, loopback",
    "mixed": "8 uneven, 100 Mbit/s (emulated)",
}
AXES = (("seconds", 1), ("steps of all workers", 1), ("megabytes sent", 1e6))


@dataclass
class Row:
    method: str
    encoding: str
    runs: list[dict[str, Any]]
    """Quickest first. Each has its `crossing`, which is infinite if it missed the target."""

    @property
    def name(self) -> str:
        return METHODS[self.method][0] + f", {self.encoding}" * (self.method != "single")

    @property
    def median(self) -> dict[str, Any]:
        return self.runs[len(self.runs) // 2]

    @property
    def seconds(self) -> float:
        return self.median["crossing"][0]

    def cells(self) -> list[str]:
        (_, steps, sent, _), quickest, slowest = self.median["crossing"], _time(self.runs[0]), _time(self.runs[-1])
        chosen = self.median["settings"].items()
        settings = ", ".join(f"{name} {value}" for name, value in chosen if name != "wire" and value)
        costs = [f"{cost:,.0f}" if math.isfinite(cost) else "" for cost in (steps, sent / 1e6)]
        spread = f" ({quickest} to {slowest})" * (quickest != slowest)
        return [
            self.name,
            settings,
            _time(self.median) + spread,
            *costs,
            f"{1e3 * self.median['median_step_seconds'][0]:.0f}",
        ]


def _time(run: dict[str, Any]) -> str:
    return f"{run['crossing'][0]:.1f}" if run["crossing"][0] < math.inf else f"over {run['limit']:.0f}"


def rows_of(job: Job, scenario: Scenario, tuned: dict[str, Any], runs: dict[str, Any]) -> dict[str, Row]:
    """Those methods that have a run of every seed under their present settings."""
    rows, target = {}, tuned[job.name]["target"]
    for method in methods(scenario):
        terms = {"settings": tuned.get(key(job, scenario, method), [{}])[0].get("settings"), "target": target}
        own = [dict(runs.get(f"{key(job, scenario, method)}/{seed}", {})) for seed in SEEDS]
        if all(terms.items() <= run.items() for run in own):
            for run in own:
                run["curve"] = [[math.nan if value is None else value for value in point] for point in run["curve"]]
                run["crossing"] = job.crossing(run["curve"], target) or [math.inf] * 4
            encoding = "fp16" if method == "ddp" and scenario.megabits else terms["settings"].get("wire") or "float32"
            rows[method] = Row(method, encoding, sorted(own, key=lambda run: run["crossing"]))
    return rows


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows]) + "\n"


def verdict(title: str, job: Job, rows: dict[str, Row], peers: list[str]) -> list[str]:
    peer, ours = min((rows[method] for method in peers), key=lambda row: row.seconds), rows["delayed"]
    ratio = f"{peer.seconds / ours.seconds:.2f}" if max(peer.seconds, ours.seconds) < math.inf else ""
    times = (
        f"{_time(peer.median)} ({peer.name})",
        _time(rows["paper"].median),
        f"{_time(ours.median)} ({ours.encoding})",
    )
    return [title, job.name, *times, ratio]


def draw(axes: Axes, job: Job, target: float, rows: dict[str, Row], figure: int) -> None:
    """Each method's median seed, against one of the curve's figures."""
    label, unit = AXES[figure]
    for method, row in rows.items():
        curve = row.median["curve"]
        colour = METHODS["delayed-float32" if method == "delayed" and row.encoding == "float32" else method][1]
        name = "DDP, fp16 on shaped links" if method == "ddp" else row.name
        style = {"color": colour, "linewidth": 2.2 if method.startswith("delayed") else 1.2, "label": name}
        if figure < 2 or method != "single":
            axes.plot([point[figure] / unit for point in curve], [point[-1] for point in curve], **style)
    axes.axhline(target, color="grey", linestyle=":", label="target")
    axes.set(xlabel=label, ylabel=f"{job.name}: validation {job.metric}", xscale="log" if figure == 2 else "linear")
    axes.set_ylim((target - 0.3, target + 0.04) if job.metric == "accuracy" else (target - 0.03, target + 0.3))


def add_legend(figure: Figure) -> None:
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4)


def write(jobs: list[Job], tuned: dict[str, Any], runs: dict[str, Any], folder: Path) -> None:
    headline, sections = [], []
    overview = Figure(figsize=(13, 7), layout="constrained")
    for job, overview_row in zip(jobs, overview.subplots(len(jobs), len(SCENARIOS)), strict=True):
        target, details = tuned[job.name]["target"], Figure(figsize=(13, 10), layout="constrained")
        for scenario, panel, panels in zip(SCENARIOS.values(), overview_row, details.subplots(3, 3), strict=True):
            if not (rows := rows_of(job, scenario, tuned, runs)):
                continue
            title = TITLES[scenario.name]
            for figure, axes in [(0, panel), *enumerate(panels)]:
                draw(axes, job, target, rows, figure)
                axes.set_title(title)
            header = ["Method", "Settings", "Seconds: median (range)", "Steps", "MB sent", "Median step, ms"]
            heading = f"## {job.name} to {job.metric} {target}: {title}\n\n"
            sections.append(heading + table(header, [row.cells() for row in rows.values()]))
            if set(rows) == set(methods(scenario)):
                headline.append(verdict(title, job, rows, list(PEERS)))
                if "postlocal-fast" in rows:
                    headline.append(
                        verdict("The same, if a peer may drop workers", job, rows, [*PEERS, "postlocal-fast"])
                    )
        add_legend(details)
        details.savefig(folder / f"quality-{job.name}.png", dpi=80)
    add_legend(overview)
    overview.savefig(folder / "quality.png", dpi=80)
    header = ["Workers", "Job", "Best peer, s", "Elastic rule, float32, s", "Delayed rule, s", "Delayed: times sooner"]
    summary = table(header, sorted(headline))
    plots = "".join(f"![Quality against time, steps and bytes](quality-{job.name}.png)\n" for job in jobs)
    write_text(
        folder / "quality.md", "\n".join(["# Time to quality\n\nWritten by `make bench`.\n", summary, *sections, plots])
    )
    print(f"{summary}\nAll rows and the plots are in {folder / 'quality.md'}")
