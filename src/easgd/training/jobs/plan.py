"""A job's budget and its evaluations, in batches."""

import json
import math

from easgd.protocol import messages as m
from easgd.training.worker import Worker
from easgd.util.errors import UsageError

# A later worker of a center takes these from the job.
JOB_SETTINGS = (
    "seed",
    "train.epochs",
    "train.steps",
    "train.tokens",
    "optimizer.lr",
    "schedule.name",
    "schedule.warmup",
    "schedule.floor",
    "eval.every_epochs",
    "eval.patience",
    "eval.metric",
    "eval.goal",
)
SHORT_JOB_EVALUATIONS = 10


def proposed_plan(worker: Worker) -> m.Plan:
    config, stream = worker.config, worker.stream
    budget, evaluate_every = budget_of(worker), stream.count(config.eval.every_epochs)
    if (config.train.steps or config.train.tokens) and evaluate_every >= budget:  # a small part of a large corpus
        evaluate_every = math.ceil(budget / SHORT_JOB_EVALUATIONS)
    tokens_per_epoch = worker.task.size("train") * (worker.task.tokens_per_row() or 0)
    return m.Plan(
        budget=budget,
        per_epoch=stream.per_epoch,
        evaluate_every=evaluate_every,
        metric=config.eval.metric,
        maximize=config.eval.maximize,
        patience=config.eval.patience,
        settings={key: json.dumps(config.flat()[key]) for key in JOB_SETTINGS},
        config=config.to_yaml(),
        untrained_loss=worker.untrained_loss,
        has_lazy_order=stream.is_lazy,
        batch_size=stream.batch_size,
        batches_per_step=worker.batches_per_step * config.train.batch_size / stream.batch_size,
        batches_per_token=stream.per_epoch / tokens_per_epoch if tokens_per_epoch else 0.0,
    )


def budget_of(worker: Worker) -> int:
    train, stream = worker.config.train, worker.stream
    if train.steps:
        return math.ceil(train.steps * worker.batches_per_step * train.batch_size / stream.batch_size)
    if not train.tokens:
        return stream.count(train.epochs)
    if not (tokens_per_row := worker.task.tokens_per_row()):
        raise UsageError("train.tokens needs a task that counts tokens, such as +experiment=gpt; use train.steps")
    return stream.count_for_rows(math.ceil(train.tokens / tokens_per_row))
