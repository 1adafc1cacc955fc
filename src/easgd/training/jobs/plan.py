"""A job's budget and its evaluations, in batches."""

import json

from easgd.protocol import messages as m
from easgd.training.worker import Worker

# A later worker of a center takes these from the job.
JOB_SETTINGS = ("seed", "train.epochs", "optimizer.lr", "schedule.name", "schedule.warmup", "schedule.floor")


def proposed_plan(worker: Worker) -> m.Plan:
    config, stream = worker.config, worker.stream
    return m.Plan(
        budget=stream.count(config.train.epochs),
        per_epoch=stream.per_epoch,
        evaluate_every=stream.count(config.eval.every_epochs),
        metric=config.eval.metric,
        maximize=config.eval.maximize,
        patience=config.eval.patience,
        settings={key: json.dumps(config.flat()[key]) for key in JOB_SETTINGS},
        config=config.to_yaml(),
        untrained_loss=worker.untrained_loss,
    )
