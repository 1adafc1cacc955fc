"""A small real model whose steps sleep to a fixed length, so that two cores can stand in for many devices."""

import json
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from easgd.tasks import Split, Task

STEP_SECONDS = 0.05
TAU = 8  # as the experiments ship it


class Padded(Task):
    """Each training batch adds a line to `log`: the time, and its rows. A file beside it makes this worker diverge."""

    def __init__(self, rows: int, log: str, width: int = 256) -> None:
        self._width, self._poison = width, Path(f"{log}.poison")
        generator = torch.Generator().manual_seed(0)
        self._inputs = torch.randn(rows + 256 + 4096, 32, generator=generator)
        self._labels = (self._inputs @ torch.randn(32, 10, generator=generator)).argmax(dim=1)
        self._sizes = {"train": rows, "val": 256, "test": 4096}
        self._starts = {"train": 0, "val": rows, "test": rows + 256}
        self._log = Path(log).open("a", buffering=1)  # noqa: SIM115

    def build_model(self) -> nn.Module:
        width = self._width
        return nn.Sequential(nn.Linear(32, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))

    def size(self, split: Split) -> int:
        return self._sizes[split]

    def batch(self, split: Split, rows: Tensor) -> Tensor:
        return rows + self._starts[split]

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        began = time.monotonic()
        if model.training and self._poison.exists():
            torch._foreach_mul_(
                [parameter.detach() for parameter in model.parameters()], float(self._poison.read_text())
            )
            self._poison.unlink()
        loss = nn.functional.cross_entropy(model(self._inputs[batch]), self._labels[batch])
        if model.training:
            time.sleep(max(0.0, began + STEP_SECONDS - time.monotonic()))
            self._log.write(json.dumps([time.time(), batch.tolist()]) + "\n")
        return loss

    def fingerprint(self) -> str:
        return str(self._sizes)


def read_log(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def outcome(folder: Path, rows: int) -> dict[str, Any]:
    """Of a job that has ended, from its center's folder and its workers' logs."""
    summary = json.loads((folder / "center" / "summary.json").read_text())
    seen = Counter(row for path in folder.glob("steps-?") for _, batch in read_log(path) for row in batch)
    log = (folder / "center" / "logs" / "center.log").read_text()
    return {
        "status": summary["status"],
        "samples": rows,
        "samples_that_the_center_counts": summary["samples"],
        "samples_never_trained_on": rows - len(seen),
        "passes_over_the_data": seen.total() / rows,
        "workers_declared_lost": log.count("is lost"),
        "updates_dropped": log.count("its update"),
        "test_loss": summary["metrics"]["test"]["loss"],
    }


def worker_arguments(folder: Path, slot: int, address: str, *overrides: str) -> list[str]:
    """For `easgd.train`."""
    job = ["--config-dir", "benchmarks/configs", "+experiment=padded", f"easgd.tau={TAU}", *overrides]
    exchange = ["exchange=server", f"exchange.address={address}", f"exchange.worker_id=w{slot}"]
    return [*job, *exchange, f"run.dir={folder / 'workers'}", f"task.log={folder / f'steps-{slot}'}"]
