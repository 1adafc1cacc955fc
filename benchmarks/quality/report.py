"""The tables and the plot, from the raw runs."""

import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.quality.plan import EASGD, INSTALLABLE, LONGER, METHODS, SCENARIOS, SEEDS, Scenario, rows, tuned_key

Runs = dict[str, dict[str, float]]


def runs_of(runs: Runs, scenario: Scenario, method: str, factor: float = 1.0) -> list[dict[str, float]]:
    """Empty unless all seeds are there."""
    name = scenario.name if method in EASGD else scenario.peers_from or scenario.name
    found = [runs.get(f"{name}/{method}/{factor:g}/{seed}") for seed in SEEDS]
    return found if all(found) else []


def loss_of(runs: Runs, scenario: Scenario, method: str, factor: float = 1.0) -> float | None:
    found = runs_of(runs, scenario, method, factor)
    return statistics.fmean(run["loss"] for run in found) if found else None


def share(single: float, limit: float, loss: float) -> float:
    return (single - loss) / (single - limit)


def _headline(runs: Runs) -> list[str]:
    def best_peer(scenario: Scenario, factor: float) -> str:
        losses = [(loss, method) for method in INSTALLABLE if (loss := loss_of(runs, scenario, method, factor))]
        return f"{min(losses)[0]:.3f} ({METHODS[min(losses)[1]]})" if len(losses) > 1 else ""

    lines = [
        f"| Scenario | One worker | Limit | **easgd** | Share of the gain | Best installable peer | In {LONGER} times "
        "the time | Streaming DiLoCo |",
        "|---" * 8 + "|",
    ]
    for scenario in SCENARIOS.values():
        single, limit, ours = (loss_of(runs, scenario, method) for method in ("single", "limit", "ours"))
        diloco = loss_of(runs, scenario, "streaming-diloco")
        if single and limit and ours:
            cells = [f"{single:.3f}", f"{limit:.3f}", f"**{ours:.3f}**", f"{share(single, limit, ours):.0%}"]
            cells += [best_peer(scenario, 1.0), best_peer(scenario, LONGER), f"{diloco:.3f}" if diloco else ""]
            lines.append(f"| {scenario.title} | {' | '.join(cells)} |")
    return lines


def _details(tuned: dict[str, Any], runs: Runs, scenario: Scenario) -> list[str]:
    lines = [
        f"## {scenario.title}",
        "",
        "| Method | Time | Loss | By seed | Share | Seconds | Settings | Trials |",
    ]
    lines.append("|---" * 8 + "|")
    single, limit = loss_of(runs, scenario, "single"), loss_of(runs, scenario, "limit")
    for method, factor in rows(scenario) if single and limit else ():
        if loss := loss_of(runs, scenario, method, factor):
            found, trials = runs_of(runs, scenario, method, factor), tuned[tuned_key(scenario, method)]
            seconds = statistics.fmean(run.get("seconds", 0) for run in found)
            cells = [METHODS[method], f"{factor:g}", f"{loss:.3f}", ", ".join(f"{run['loss']:.3f}" for run in found)]
            cells += [f"{share(single, limit, loss):.0%}", f"{seconds:,.0f}" if seconds else ""]
            cells.append(", ".join(f"{key}: {value}" for key, value in trials[0]["settings"].items()))
            lines.append(f"| {' | '.join(cells)} | {0 if method in EASGD else len(trials)} |")
    return [*lines, ""]


def _transfer(runs: Runs) -> list[str]:
    lines = ["## Other work, in simulation", "", "| Work | One worker | Limit | easgd | Share | Period in steps |"]
    lines.append("|---" * 6 + "|")
    for name in dict.fromkeys(key.partition(" | ")[0] for key in runs):
        if all(found := [runs.get(f"{name} | {method}") for method in ("single", "limit", "ours")]):
            cells = [
                f"{run['loss']:.3f}" + (f" ({run['accuracy']:.1%} right)" if "accuracy" in run else "") for run in found
            ]
            gain = share(*(run["loss"] for run in found))
            lines.append(f"| {name} | {' | '.join(cells)} | {gain:.0%} | {found[-1]['period']} |")
    return lines


def _plot(runs: Runs, path: Path) -> None:
    figure, methods = Figure(figsize=(10, 3.8), layout="constrained"), list(METHODS)[::-1]
    for name, axes in zip(("uneven", "equal", "eight"), figure.subplots(1, 3, sharey=True), strict=True):
        scenario = SCENARIOS[name]
        if not (single := loss_of(runs, scenario, "single")) or not (limit := loss_of(runs, scenario, "limit")):
            continue
        left, right = limit - 0.02, single + 0.12
        for place, method in enumerate(methods):
            losses = [run["loss"] for run in runs_of(runs, scenario, method)]
            colour = "tab:blue" if method in EASGD else "dimgray"
            if losses and (mean := statistics.fmean(losses)) > right:
                axes.text(right, place, f"{mean:.2f} →", ha="right", va="center", color=colour, fontsize=8)
            elif losses:
                axes.plot(losses, [place] * len(losses), "|", color=colour)
                axes.plot(mean, place, "o", color=colour)
        axes.axvline(single, color="lightgray", zorder=0)
        axes.set(title=scenario.title.replace(", ", ",\n"), xlim=(left, right))
        axes.title.set_fontsize(10)
        axes.set_yticks(range(len(methods)), [METHODS[method] for method in methods], fontsize=9)
    figure.supxlabel("Test loss at equal time; lower is better. Dots are means, and ticks are seeds.", fontsize=10)
    figure.savefig(path, dpi=100)


def write(tuned: dict[str, Any], runs: Runs, transfer: Runs, folder: Path) -> None:
    lines = ["# Test loss at equal time", "", "Generated by `make bench` from `quality.json` and `transfer.json`."]
    lines += ["`docs/benchmark.md` has the method.", "", *_headline(runs), "", "![](quality.png)", ""]
    for scenario in SCENARIOS.values():
        lines += _details(tuned, runs, scenario)
    (folder / "quality.md").write_text("\n".join([*lines, *_transfer(transfer), ""]), "utf-8")
    _plot(runs, folder / "quality.png")
