"""`summary.json`, and the same facts for a person."""

import json
import math
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from easgd.reporting import gains
from easgd.util.files import write_json

Status = Literal["completed", "stopped_early", "interrupted", "failed"]


@dataclass
class Summary:
    status: Status
    workers: int
    steps: int
    resumed_from_step: int
    samples: int
    seconds: float
    bytes_sent: int
    best_step: int = 0
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    error: str | None = None
    work: dict[str, float] = field(default_factory=dict)
    """Each worker's part of the rows."""
    throughput_over_fastest: float | None = None
    step_length: float | None = None
    gain: float | None = None
    """See `core.step_length.Length`. All four are means over the job."""
    advice: str | None = None
    """Why the job's machines gained little, if they did."""

    @property
    def succeeded(self) -> bool:
        return self.status in ("completed", "stopped_early")

    @classmethod
    def read(cls, folder: Path) -> "Summary | None":
        """None if the folder has none that can be read."""
        try:
            summary = cls(**json.loads((folder / "summary.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return None
        for figures in summary.metrics.values():  # JSON has null for a figure that is not finite
            figures.update({name: math.nan for name, value in figures.items() if value is None})
        return summary

    def write(self, folder: Path) -> None:
        write_json(folder / "summary.json", asdict(self))

    def describe(self, folder: Path | None) -> str:
        """The closing words of a run: what happened and, if its folder is on this machine, what to run next."""
        lines = [
            f"{self.status.replace('_', ' ').capitalize()} after {self.steps:,} steps on {self.workers} worker(s): "
            f"{self.samples:,} samples in {self.seconds:.0f} s, {self.bytes_sent / 1e6:,.1f} MB sent."
        ]
        if len(self.work) > 1 and self.throughput_over_fastest:
            lines.append(f"The work: {', '.join(f'{worker} {part:.0%}' for worker, part in self.work.items())}.")
            lines.append(gains.describe(self.throughput_over_fastest, self.step_length, self.gain))
        if self.advice:
            lines.append(self.advice)
        if self.succeeded:
            metrics = {split: figures for split, figures in self.metrics.items() if figures}
            if "val" in metrics:
                lines.append(f"The exported center is from step {self.best_step:,}:")
            lines += [f"  {split:<5} {format_metrics(figures)}" for split, figures in metrics.items()]
        if folder and self.succeeded:
            lines.append(f"The model is in {folder / 'model'}. To see the curves:")
            lines.append(f"  easgd dashboard {shlex.quote(str(folder))}")
            if (folder / "model" / "labels.json").exists():
                lines.append(f"To classify more:\n  easgd predict {shlex.quote(str(folder))} FILE")
        elif folder:
            lines.append(f"Run the same command again to resume from {folder}.")
        return "\n".join(lines)


def format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in headline(metrics))


def headline(metrics: Mapping[str, float]) -> list[tuple[str, float]]:
    """A name with a slash is a detail, such as one label's recall, and is only in summary.json."""
    return [(name, value) for name, value in metrics.items() if "/" not in name]
