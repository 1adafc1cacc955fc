"""The streaming rule without one of its parts, on the jobs that the part is meant for."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple
from unittest.mock import patch


class Ablation(NamedTuple):
    title: str
    target: str
    stand_in: object
    rows: tuple[tuple[str, str], ...]
    """Each is a job and a scenario."""


WHOLE = "whole"
"""The rule as it is, in the same simulation."""

_CHURN = ("full", "churn"), ("full-best", "churn")
ABLATIONS = {
    "no-gauge": Ablation(
        "A gain that follows the updates' direction; here it is always 1",
        "step_length.Gauge.gain",
        lambda gauge: gauge.cosine.new_ones(()),
        (("lora", "helpers"), ("full-best", "uneven")),
    ),
    "no-damping": Ablation(
        "No addition while the weights drift fast", "step_length.FAST_DRIFT", math.inf, (("adamw", "uneven"),)
    ),
    "no-hold": Ablation(
        "Holding a reply for the other workers' updates",
        "pacing.SLOWER_PERIOD",
        0.0,
        (("lora", "helpers"), ("full-best", "uneven")),
    ),
    "no-leader": Ablation(
        "A leader while the period is long",
        "streaming.MAX_LEAD_PERIODS",
        0.0,
        (("full", "crawl"), ("muon", "crawl"), ("full-best", "slow")),
    ),
    "no-settling": Ablation("A small share for a latecomer", "arrivals.History.trust", lambda history: 1.0, _CHURN),
    "no-slack": Ablation("A smaller share for a worker that stood still", "arrivals.SLACK", 1e9, _CHURN),
    "no-claim": Ablation("A smaller share for a late update", "arrivals._claim", lambda share, *_: share, _CHURN),
}


def applied(method: str) -> AbstractContextManager[object]:
    ablation = ABLATIONS.get(method)
    return patch(f"easgd.rules.{ablation.target}", ablation.stand_in) if ablation else nullcontext()
