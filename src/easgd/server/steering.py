"""Which settings of a running job its owner may change, and the plan that follows from them."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
import yaml
from msgspec import Meta

from easgd.protocol.messages import Plan
from easgd.util.errors import UsageError
from easgd.util.limits import Count, Positive, ScheduleName, Share, Warmup, parse_value

BUDGETS = "train.epochs", "train.steps", "train.tokens"
MAX_BATCHES = 2**53
KEYS: dict[str, Any] = {
    "train.epochs": Positive,
    "train.steps": Count,
    "train.tokens": Positive,
    "optimizer.lr": Positive,
    "schedule.name": ScheduleName,
    "schedule.warmup": Warmup,
    "schedule.floor": Share,
    "eval.every_epochs": Positive,
    "eval.patience": Annotated[int, Meta(ge=1, le=MAX_BATCHES, description="at least 1, or null")] | None,
}
_OF_A_SAMPLER = {"train.epochs": "epochs", "train.steps": "steps"}
# For each kind of job, the keys that its workers follow, with the names that they know them by.
_NAMES = {
    "trainer": {key: key for key in KEYS},
    "hf": _OF_A_SAMPLER | {"optimizer.lr": "learning_rate"},
    "sampler": _OF_A_SAMPLER,
}

Changes = dict[str, tuple[Any, Any]]
"""By key, the value before and the value after."""


def kind_of(plan: Plan) -> Literal["trainer", "hf", "sampler"]:
    return "trainer" if "train.epochs" in plan.settings else "hf" if "lr_scheduler_type" in plan.settings else "sampler"


def is_hosted(plan: Plan) -> bool:
    """Such a job takes its settings from its command at every start."""
    with suppress(yaml.YAMLError, TypeError, KeyError):
        return yaml.safe_load(plan.config)["exchange"]["address"] is None
    return False


def revise(plan: Plan, texts: Mapping[str, str]) -> tuple[Plan, Changes]:
    """Raises UsageError unless every one of the settings can be followed."""
    names = _NAMES[kind_of(plan)]
    if unknown := [key for key in texts if key not in names]:
        raise UsageError(f"{unknown[0]} cannot be changed in this job; these can: {', '.join(names)}")
    values = {key: parse_value(key, text, KEYS[key]) for key, text in texts.items()}
    if len(budgets := [key for key in BUDGETS if key in values]) > 1:
        raise UsageError(f"give one budget, not {' and '.join(budgets)}")
    fields: dict[str, Any] = {"revision": plan.revision + 1}
    settings = {names[key]: value for key, value in values.items()}
    if budgets:
        fields["budget"] = _batches(plan, budgets[0], values[budgets[0]])
        # The trainer's epochs are never null; the other two take precedence.
        others = [names[key] for key in BUDGETS if key in names and names[key] != "train.epochs"]
        settings = dict.fromkeys(others) | settings
    if "eval.every_epochs" in values:
        fields["evaluate_every"] = _batches(plan, "eval.every_epochs", values["eval.every_epochs"])
    if "eval.patience" in values:
        fields["patience"] = values["eval.patience"]
    fields["settings"] = plan.settings | {name: json.dumps(value) for name, value in settings.items()}
    changes = {key: (json.loads(plan.settings.get(names[key], "null")), value) for key, value in values.items()}
    return msgspec.structs.replace(plan, config=_with_settings(plan.config, settings), **fields), changes


def _batches(plan: Plan, key: str, value: float) -> int:
    """As the workers count them."""
    per_unit = {"train.steps": plan.batches_per_step, "train.tokens": plan.batches_per_token}.get(key, plan.per_epoch)
    if not per_unit or (key == "train.epochs" and not plan.has_epochs):
        unit = key.removeprefix("train.")
        other = "train.epochs" if plan.has_epochs else "train.steps"
        raise UsageError(f"this job does not count {unit}; use {other}")
    if value > MAX_BATCHES / per_unit:
        raise UsageError(f"{key} is too large")
    is_rounded = key.endswith("epochs") and kind_of(plan) == "trainer"
    return max(1, round(value * per_unit) if is_rounded else math.ceil(value * per_unit))


def _with_settings(config_yaml: str, settings: Mapping[str, Any]) -> str:
    with suppress(yaml.YAMLError, TypeError, KeyError):  # a center takes its first worker's word for it
        config = yaml.safe_load(config_yaml)
        for key, value in settings.items():
            section, _, name = key.rpartition(".")
            config[section or "train"][name] = value
        return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
    return config_yaml
