"""One worker's figures over the steps since they were last read."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from easgd.optim.optimizer import ElasticOptimizer
from easgd.util.clock import SYSTEM_CLOCK, Clock, Timer


class Meter:
    """Reading waits for the device, so it is done only every few steps."""

    steps: int
    _samples: int
    _seconds: float

    def __init__(self, optimizer: ElasticOptimizer, clock: Clock = SYSTEM_CLOCK) -> None:
        self._optimizer = optimizer
        self._timer = Timer(clock)
        self._restart(job_wait_seconds=0.0)

    def add_step(self, samples: int, seconds: float) -> None:
        self.steps = self.steps + 1
        self._samples = self._samples + samples
        self._seconds = self._seconds + seconds
        self._learning_rate = self._optimizer.param_groups[0].get("lr", 0.0)

    def add_figures(self, figures: Mapping[str, Tensor | float]) -> None:
        """Such as the loss. Each is read as its mean, and kept as a copy: a CUDA graph overwrites its outputs."""
        for name, value in figures.items():
            self._figures[name].append(torch.as_tensor(value).detach().clone())

    def read(self, job_wait_seconds: float) -> dict[str, float]:
        """`job_wait_seconds` is all the time so far that the job has kept this worker waiting between steps."""
        before = self._stats
        stats = self._optimizer.stats()
        began = self._timer.seconds
        means = {f"worker/{name}": float(torch.stack(values).float().mean()) for name, values in self._figures.items()}
        now = self._timer.seconds
        exchanging = stats.exchange_seconds - before.exchange_seconds
        waiting = stats.wait_seconds - before.wait_seconds
        computing = max(0.0, self._seconds + now - began - exchanging - waiting)
        figures = means | {
            "worker/distance_from_center": stats.distance,
            "worker/learning_rate": float(self._learning_rate),
            "speed/samples_per_second": self._samples / now if now else 0.0,
            "speed/bytes_sent": stats.bytes_sent,
            "speed/tau": stats.tau,
            "ms_per_step/computing": 1e3 * computing / self.steps,
            "ms_per_step/exchanging": 1e3 * exchanging / self.steps,
            "ms_per_step/waiting": 1e3 * (waiting + job_wait_seconds - self._job_wait_seconds) / self.steps,
        }
        self._restart(job_wait_seconds)
        return figures

    def _restart(self, job_wait_seconds: float) -> None:
        self._figures: defaultdict[str, list[Tensor]] = defaultdict(list)
        self.steps = 0
        self._samples = 0
        self._seconds = 0.0
        self._job_wait_seconds = job_wait_seconds
        self._stats = self._optimizer.stats()
        self._timer.restart()
