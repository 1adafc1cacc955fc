"""The one training loop."""

from collections.abc import Iterator
from contextlib import closing
from typing import Protocol

from easgd.leasing.dispatcher import Assignment
from easgd.optim.meter import Meter
from easgd.training.progress import Progress
from easgd.training.worker import Worker
from easgd.util.clock import Timer


class Job(Protocol):
    """What the workers do together: share out the data, evaluate the center, save, and stop."""

    @property
    def wait_seconds(self) -> float:
        """How long the job has kept this worker waiting between steps."""

    def assignments(self) -> Iterator[Assignment]:
        """Between two steps it does whatever else is due."""

    def record(self, figures: dict[str, float]) -> float:
        """Keep this worker's figures. Returns the samples a second of all workers together."""


def train(worker: Worker, job: Job, progress: Progress) -> None:
    meter = Meter(worker.optimizer)

    def report(done: float) -> None:
        figures = meter.read(job.wait_seconds)
        progress.show(done, worker.counts.steps, figures["worker/loss"], job.record(figures))

    with closing(progress):
        for assignment in job.assignments():
            timer = Timer()
            loss, gradient_norm = worker.step_on(assignment.batches, assignment.progress)
            meter.add_step(sum(map(len, assignment.batches)), timer.seconds)
            meter.add_figures({"loss": loss, "gradient_norm": gradient_norm})
            if worker.counts.steps % worker.config.log.every_steps == 0:
                report(assignment.progress)
        if meter.steps:
            report(assignment.progress)
