"""Whether a worker trains the same model as the job, in the same way."""

from contextlib import suppress
from typing import Any

import msgspec
import yaml

from easgd.core.constants import compare_constants
from easgd.core.identity import identity_difference, local_difference
from easgd.core.layout import plain_name
from easgd.core.manifest import have_names, names_in
from easgd.protocol.messages import Identity, escaped
from easgd.rules import choose_coupling

SIDES = "this worker", "the job"


def model_difference(worker: Identity, job: Identity) -> str | None:
    if worker.dtype != job.dtype:
        return f"the weights are {worker.dtype} in this worker but {job.dtype} in the job"
    if difference := identity_difference(msgspec.structs.asdict(worker), msgspec.structs.asdict(job), *SIDES):
        return difference
    for path, kind in worker.architecture.items():
        if (theirs := job.architecture.get(path, kind)) != kind:
            name = path if path == "the model" else f"'{path}'"
            return (
                f"{name} is a {kind} in this worker but a {theirs} in the job; each network needs a center of its own"
            )
    return compare_constants(worker.constants, job.constants, *SIDES)[0]


def rule_difference(worker: Identity, job: Identity) -> str | None:
    differing = (key for key, value in worker.rule.items() if job.rule.get(key, value) != value)
    return next(
        (f"{key} is {worker.rule[key]} in this worker but {job.rule[key]} in the job" for key in differing), None
    )


def other_order(worker: Identity, job: Identity) -> list[str] | None:
    """The job's order of the tensors, if the worker has the same ones in another."""
    names = names_in(job.weights)
    return names if have_names(worker.weights, job.weights) and names_in(worker.weights) != names else None


def warning_for(worker: Identity, job: Identity) -> str | None:
    warnings = (
        compare_constants(worker.constants, job.constants, *SIDES)[1],
        local_difference(worker.local, job.local, *SIDES),
    )
    return escaped(". ".join(filter(None, warnings))) or None


def from_snapshot(identity: dict[str, Any], config_yaml: str) -> Identity:
    """The first release saved no rule, though a trainer's job has it in its settings."""
    saved = msgspec.convert(identity, Identity)
    rule = saved.rule
    with suppress(yaml.YAMLError, TypeError, KeyError, AttributeError, ValueError):
        settings = yaml.safe_load(config_yaml)["easgd"]
        rule = (
            rule
            or choose_coupling(
                settings.get("rule", "elastic"), 1, None, None, None, settings.get("center_momentum", 0)
            ).describe()
        )
    return msgspec.structs.replace(
        saved, rule=rule, weights=[(plain_name(name), shape) for name, shape in saved.weights]
    )


def completed(job: Identity, worker: Identity) -> Identity:
    """A snapshot from an earlier release lacks some of these, and so does a job whose first worker gave no `model`."""
    lacking = (name for name in ("architecture", "constants") if not getattr(job, name))
    job = msgspec.structs.replace(job, settings=worker.settings | job.settings, local=worker.local | job.local)
    return msgspec.structs.replace(job, **{name: getattr(worker, name) for name in lacking})
