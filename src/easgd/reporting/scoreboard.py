"""A job's bookkeeping: when to evaluate the center, which one is the best, when to stop, and the summary."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from easgd.protocol.messages import Plan, Totals
from easgd.reporting.summary import Status, Summary, format_metrics, headline

logger = logging.getLogger("easgd")

# A center is ruined if its loss is this many times the untrained model's, or the best one's.
TIMES_UNTRAINED, TIMES_BEST = 1000.0, 100.0
RUINED = (
    "the center is ruined, and no earlier one was evaluated and found good, so there is no model to export. "
    "Start a new run with a lower learning rate, or with gradient.clip=fixed."
)


def warn_if_missing(metric: str, metrics: Mapping[str, float]) -> None:
    if metric and metric not in metrics:
        logger.warning(
            "The best center is chosen by %r, but the evaluation has no such figure, or no finite one (it has: %s). "
            "If no evaluation has it, the last center is exported, and not the best.",
            metric,
            ", ".join(list(metrics)[:20]) or "none",
        )


@dataclass
class Best:
    """The best center so far. It is saved with every checkpoint, so it is there whichever one a run resumes from."""

    metrics: dict[str, float] = field(default_factory=dict)
    step: int = 0
    evaluations_since: int = 0
    center: Tensor | None = None

    def consider(self, metrics: Mapping[str, float], step: int, center: Tensor, plan: Plan) -> bool:
        """Record an evaluation, and say if it is the new best. With nothing to compare, the newest is."""
        new, old = metrics.get(plan.metric, math.nan), self.metrics.get(plan.metric, math.nan)
        is_gain = math.isnan(old) or (new > old if plan.maximize else new < old)
        self.evaluations_since = 0 if is_gain else self.evaluations_since + 1
        # Accuracy often ties on few rows. The lower loss is then the better model, though no gain.
        if is_gain or (new == old and metrics.get("loss", math.inf) < self.metrics.get("loss", math.inf)):
            self.metrics, self.step, self.center = dict(metrics), step, center
            return True
        return False

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Scoreboard:
    """Both kinds of job keep one. `plot` adds the center's figures to the curves."""

    def __init__(self, plan: Plan, plot: Callable[[Totals, dict[str, float]], None]) -> None:
        self.plan, self._plot = plan, plot
        self.best = Best()
        self._test: dict[str, float] = {}
        self._has_warned = False

    def is_evaluation_due(self, last: int, now: int) -> bool:
        """Both count the job's batches."""
        return now // self.plan.evaluate_every > last // self.plan.evaluate_every

    def ending(self, batches: int) -> Status | None:
        """Why training is over after that many batches, if it is."""
        if batches >= self.plan.budget:
            return "completed"
        is_stale = self.plan.patience is not None and self.best.evaluations_since >= self.plan.patience
        return "stopped_early" if is_stale else None

    def record_validation(self, metrics: dict[str, float], center: Tensor, at: Totals) -> bool:
        """Returns whether `center` is the new best, which is then kept."""
        is_ruined = self._is_ruined(metrics)
        if is_ruined:
            kept = "" if self.best.center is None else f" The good one from step {self.best.step:,} is kept."
            logger.warning(
                "The center is ruined at step %s: its loss is %.3g.%s", f"{at.steps:,}", metrics["loss"], kept
            )
            self.best.evaluations_since += 1
        improved = not is_ruined and self.best.consider(metrics, at.steps, center, self.plan)
        if metrics:
            lacks_metric = bool(self.plan.metric) and self.plan.metric not in metrics
            if lacks_metric and not self._has_warned:
                self._has_warned = True
                warn_if_missing(self.plan.metric, metrics)
            epoch = at.batches / self.plan.per_epoch
            shown = f"{epoch:.1f}" if epoch >= 0.05 else f"{epoch:.2g}"  # a run may cover little of a large corpus
            is_best = improved and self.plan.metric in metrics
            logger.info("epoch %s  center: %s%s", shown, format_metrics(metrics), "  (best)" * is_best)
            self._plot(at, {f"center/val_{name}": value for name, value in headline(metrics)})
        return improved

    def record_test(self, metrics: dict[str, float], at: Totals) -> None:
        self._test = metrics
        if metrics:
            self._plot(at, {f"center/test_{name}": value for name, value in headline(metrics)})

    def is_export_ruined(self) -> bool:
        """Without a validation split, only the test tells."""
        return not self.best.metrics and self._is_ruined(self._test)

    def _is_ruined(self, metrics: Mapping[str, float]) -> bool:
        limits = [(TIMES_UNTRAINED, self.plan.untrained_loss), (TIMES_BEST, self.best.metrics.get("loss"))]
        limit = min((times * max(1.0, abs(loss)) for times, loss in limits if loss is not None), default=1e30)
        return not metrics.get("loss", 0.0) <= limit

    def summary(self, status: Status, at: Totals, **costs: Any) -> Summary:
        summary = Summary(status, steps=at.steps, samples=at.samples, best_step=self.best.step, **costs)
        if summary.succeeded:
            splits = {"val": self.best.metrics, "test": self._test}
            summary.metrics = {split: metrics for split, metrics in splits.items() if metrics}
        return summary
