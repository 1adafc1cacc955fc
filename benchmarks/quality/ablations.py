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
_ABSENCES = ("full-best", "churn"), ("full-best", "pauses")
ABLATIONS = {
    "no-gain": Ablation(
        "The gain", "step_length.MAX_GAIN", 1.0, (("lora", "uneven"), ("full-best", "uneven"), ("sgd", "uneven"))
    ),
    "no-gauge": Ablation(
        "A gain that follows the updates' direction; here they always count as agreeing",
        "step_length.Gauge.agreement",
        1.0,
        (("lora", "uneven"), ("full-best", "uneven"), ("full-best", "slow")),
    ),
    "no-momentum": Ablation(
        "The center's momentum", "step_length.MOMENTUM", 0.0, (("lora", "uneven"), ("full-best", "uneven"))
    ),
    "no-calm": Ablation(
        "No longer steps while the weights drift fast", "step_length.FAST_DRIFT", math.inf, (("adamw", "uneven"),)
    ),
    "no-hold": Ablation(
        "Holding a reply for the other workers' updates",
        "pacing.SLOWER_PERIOD",
        0.0,
        (("full-best", "uneven"), ("full-best", "slow"), ("muon", "eight")),
    ),
    "no-leader": Ablation(
        "A leader while the weights drift far in a period",
        "shares.FAR",
        math.inf,
        (("muon", "crawl"), ("muon", "narrow-slow"), ("full-best", "slow-helpers")),
    ),
    "no-settling": Ablation("A small share for a latecomer", "arrivals.History.trust", lambda history: 1.0, _CHURN),
    "no-slack": Ablation("A smaller share for a worker that stood still", "arrivals.SLACK", 1e9, _ABSENCES),
    "no-claim": Ablation("A smaller share for a late update", "arrivals._claim", lambda share, *_: share, _ABSENCES),
}


def applied(method: str) -> AbstractContextManager[object]:
    ablation = ABLATIONS.get(method)
    return patch(f"easgd.rules.{ablation.target}", ablation.stand_in) if ablation else nullcontext()
