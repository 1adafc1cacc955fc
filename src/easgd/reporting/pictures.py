"""Figures for TensorBoard and for files. They use no pyplot, so they need no display and keep no global state."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

MAX_NAMED_CLASSES, MAX_COUNTED_CLASSES = 80, 25
CONTOUR_POINTS = 30


def confusion_figure(confusion: Tensor, names: Sequence[str]) -> Figure:
    """From counts (true, predicted). Colour is the share of the true class, so that small classes show too."""
    classes = len(names)
    side = min(14.0, 5 + classes / 5)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    shares = confusion / confusion.sum(dim=1, keepdim=True).clamp(min=1)
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, shrink=0.6, label="share of the true class")
    axes.set(xlabel="predicted", ylabel="true")
    if classes <= MAX_NAMED_CLASSES:
        labels = [_legible(name, index) for index, name in enumerate(names)]
        style: dict[str, Any] = {"fontsize": 9 if classes <= MAX_COUNTED_CLASSES else 6, "parse_math": False}
        axes.set_xticks(range(classes), labels, rotation=60, ha="right", rotation_mode="anchor", **style)
        axes.set_yticks(range(classes), labels, **style)
    if classes <= MAX_COUNTED_CLASSES:
        for true, predicted in confusion.nonzero().tolist():
            colour = "white" if shares[true, predicted] > 0.5 else "black"
            count = f"{confusion[true, predicted]:.0f}"
            axes.text(predicted, true, count, ha="center", va="center", color=colour, fontsize=7)
    return figure


def _legible(name: str, index: int) -> str:
    """Matplotlib's font has Latin, Greek and Cyrillic letters. Other labels show as their place in labels.json."""
    if not name.isprintable() or max(name, default="") >= "\u0500":
        return f"label {index}"
    return name if len(name) <= 32 else f"{name[:14]}…{name[-17:]}"


def paths_figure(workers: Sequence[Tensor], center: Tensor, loss: Callable[[Tensor], float]) -> Figure:
    """Paths (points, 2) over the contours of `loss`."""
    points = torch.cat([*workers, center])
    points = points[points.isfinite().all(dim=1)]
    low, high = points.amin(dim=0), points.amax(dim=0)
    margin = 0.1 * (high - low) + 1e-3
    xs, ys = (
        torch.linspace(start, end, CONTOUR_POINTS) for start, end in zip(low - margin, high + margin, strict=True)
    )
    heights = torch.tensor([[loss(torch.stack([x, y])) for x in xs] for y in ys])
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    # The root spaces a bowl's contours evenly.
    axes.contour(xs, ys, (heights - heights.min()).sqrt(), levels=12, colors="0.82", linewidths=0.8)
    for number, path in enumerate(workers):
        axes.plot(*path.T, linewidth=0.8, alpha=0.75, label=f"worker {number}" if number < 8 else None)
    axes.plot(*center.T, color="black", linewidth=2, marker="o", markersize=3, label="center")
    axes.annotate("start", (float(center[0, 0]), float(center[0, 1])), (5, 7), textcoords="offset points")
    axes.set(xlabel="first weight", ylabel="second weight")
    axes.legend()
    return figure
