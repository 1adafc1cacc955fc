"""The rule on the loss x^2 / 2, beside what theory gives for it."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks.simulator.cluster import Cluster
from benchmarks.simulator.in_turn import simulate_server
from benchmarks.simulator.lockstep import simulate_allreduce
from easgd.core.layout import Layout
from easgd.optim.controls import Controls
from easgd.optim.local import LookaheadSGD
from easgd.training.worker import TrainerOptimizer

WORKERS, RATE, ALPHA, STEPS, RUNS = 4, 0.1, 0.225, 60, 200_000
ROBIN_WORKERS, ROBIN_ROUNDS = (1, 3, 8), 100


class Bowl:
    """Its coordinates do not interact, so each is a run of its own."""

    def __init__(self, rates: torch.Tensor, noise: float, seed: int, **coupling: float) -> None:
        self._x = torch.ones_like(rates, requires_grad=True)
        self._rates, self._noise, self._coupling = rates, noise, coupling
        self._generator = torch.Generator().manual_seed(seed)
        self.layout = Layout({"x": self._x}, None)

    def couple(self, **connector: Any) -> None:
        self.optimizer = TrainerOptimizer(
            LookaheadSGD([self._x], lr=1.0), self.layout, tau=1, outlier_ratio=None, **self._coupling, **connector
        )
        Controls(self.optimizer).join()

    def train(self) -> None:
        noise = torch.randn(self._x.shape, dtype=self._x.dtype, generator=self._generator)
        self._x.grad = self._rates * (self._x.detach() + self._noise * noise)
        self.optimizer.step()


def exact_moments() -> np.ndarray:
    """The center's mean and variance after each step, from the linear recursion on (workers' mean, center)."""
    beta = WORKERS * ALPHA
    step = np.array([[1 - RATE - ALPHA, ALPHA], [beta, 1 - beta]])
    mean, covariance, moments = np.ones(2), np.zeros((2, 2)), []
    for _ in range(STEPS):
        mean, covariance = step @ mean, step @ covariance @ step.T + np.diag([RATE**2 / WORKERS, 0])
        moments.append((mean[1], covariance[1, 1]))
    return np.array(moments)


def measured_moments() -> np.ndarray:
    bowls = [Bowl(torch.full((RUNS,), RATE, dtype=torch.float64), 1.0, seed, alpha=ALPHA) for seed in range(WORKERS)]
    moments = itertools.islice(simulate_allreduce(bowls, Cluster([1.0] * WORKERS)), STEPS)
    return np.array([(float(moment.weights().mean()), float(moment.weights().var())) for moment in moments])


def round_robin_is_stable(workers: int, alpha: float, rates: torch.Tensor) -> np.ndarray:
    """Equal speeds make the workers take turns. A run is stable if its last quarter is smaller than the one before."""
    bowls = [Bowl(rates, 0.0, 0, alpha=alpha) for _ in range(workers)]
    moments = simulate_server(bowls, Cluster([1.0] * workers), capped=False)
    sizes = torch.stack([moment.weights().abs() for moment in itertools.islice(moments, ROBIN_ROUNDS * workers)])
    *_, earlier, later = (quarter.amax(dim=0) for quarter in sizes.chunk(4))
    return (later < earlier).numpy()


def run(folder: Path) -> dict[str, Any]:
    exact, measured = exact_moments(), measured_moments()
    figure = Figure(figsize=(13, 3.8), layout="constrained")
    *panels, region = figure.subplots(1, 3)
    for column, (axes, name) in enumerate(zip(panels, ("mean", "variance"), strict=True)):
        axes.plot(range(1, STEPS + 1), exact[:, column], color="black", label="exact")
        axes.plot(range(1, STEPS + 1), measured[:, column], ".", color="tab:red", label=f"{RUNS:,} runs")
        axes.set(title=f"The center's {name}", xlabel="step")
        axes.legend()

    # The center refuses a rate above 1, and the bound never passes it.
    rates, alphas = torch.arange(0.05, 2.3, 0.1, dtype=torch.float64), np.arange(0.02, 1.0, 0.04)
    stable = {p: np.array([round_robin_is_stable(p, float(a), rates) for a in alphas]) for p in ROBIN_WORKERS}
    rate_grid, alpha_grid = np.meshgrid(rates.numpy(), alphas)
    predicted = (rate_grid <= 2) & (alpha_grid <= (4 - 2 * rate_grid) / (4 - rate_grid))
    for flags, style in (
        (stable[3], {"c": "tab:blue", "label": "decays"}),
        (~stable[3], {"c": "0.8", "label": "grows"}),
    ):
        region.scatter(rate_grid[flags], alpha_grid[flags], s=12, **style)
    edge = np.linspace(0, 2, 100)
    region.plot(edge, (4 - 2 * edge) / (4 - edge), color="black", label="the paper's bound")
    region.set(title="Round-robin stability, 3 workers", xlabel="learning rate", ylabel="alpha")
    region.legend(loc="upper right")
    figure.savefig(folder / "theory.png", dpi=80)
    return {
        "mean_and_variance": {
            step: {"exact": list(exact[step - 1]), "runs": list(measured[step - 1])} for step in (10, STEPS)
        },
        "stability_points": predicted.size,
        "points_against_the_bound_by_workers": {p: int((flags != predicted).sum()) for p, flags in stable.items()},
    }
