"""The trainer's settings: their types and limits. `configs/` has their defaults and meanings."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta
from omegaconf import OmegaConf

from easgd.exchange.base import choose_codec
from easgd.exchange.client.connector import check_worker_id
from easgd.protocol.security import Address
from easgd.rules import choose_coupling
from easgd.rules.pacing import Period
from easgd.server.members import Limits
from easgd.training.history import ADDED_KEYS
from easgd.util.checks import require
from easgd.util.errors import UsageError
from easgd.util.limits import BelowOne, Count, NotNegative, Positive, ScheduleName, Share, Warmup, one_of

logger = logging.getLogger("easgd")

Fragments = Annotated[Count | Annotated[str, one_of("auto")], Meta(description="a whole number of at least 1, or auto")]


@dataclass
class RunConfig:
    name: str
    dir: str | None


@dataclass
class ExchangeConfig:
    kind: Annotated[str, one_of("allreduce", "server")]
    timeout: Positive
    address: str | None = None
    worker_id: str | None = None
    lost_after: Positive = Limits.lost_after
    absence: Positive = Limits.absence

    def __post_init__(self) -> None:
        if self.address is not None:
            require(self.kind == "server", "exchange.address", self.address, "given together with exchange=server")
            Address.parse(self.address)
        check_worker_id("exchange.worker_id", self.worker_id)


@dataclass
class ElasticConfig:
    tau: Any
    alpha: float | None
    beta: float | None
    wire: Any
    rule: str
    delay: int | None
    center_momentum: Any
    fragments: Fragments
    offload: bool | None
    island: Annotated[str, one_of("ddp", "fsdp2")] | None
    buffers: Annotated[list[str], Meta(description="a list of patterns")]
    outlier_ratio: Annotated[float, Meta(gt=1, description="above 1, or null")] | None

    def __post_init__(self) -> None:
        with suppress(ValueError, TypeError):  # it may also be auto; run.dir's hash tells 0 from 0.0
            self.center_momentum = float(self.center_momentum)
        self.check(workers=None)

    def check(self, workers: int | None) -> None:
        try:
            Period(self.tau)
            choose_codec(self.rule, self.wire)
            coupling = choose_coupling(self.rule, self.tau, self.alpha, self.beta, self.delay, self.center_momentum)
            if workers:
                coupling.synchronous_rates(workers)
        except UsageError as error:
            raise UsageError(f"easgd.{error}") from None


@dataclass
class OptimizerConfig:
    name: Annotated[str, one_of("sgd", "eamsgd", "adamw", "muon")]
    lr: Positive
    momentum: BelowOne
    beta2: BelowOne
    weight_decay: NotNegative


@dataclass
class ScheduleConfig:
    name: ScheduleName
    warmup: Warmup
    floor: Share


@dataclass
class GradientConfig:
    clip: Annotated[str, one_of("none", "fixed", "previous")]
    max_norm: Positive
    noise: NotNegative
    noise_decay: NotNegative


@dataclass
class TrainConfig:
    epochs: Positive
    batch_size: Count
    accumulate: Count
    precision: Annotated[str, one_of("fp32", "bf16", "fp16")]
    steps: Count | None = None
    tokens: Positive | None = None

    def __post_init__(self) -> None:
        require(None in (self.steps, self.tokens), "train.tokens", self.tokens, "null when train.steps is set")


@dataclass
class EvalConfig:
    every_epochs: Positive
    batch_size: Count
    metric: str
    goal: Annotated[str, one_of("auto", "min", "max")]
    patience: Count | None

    @property
    def maximize(self) -> bool:
        is_a_cost = any(word in self.metric for word in ("loss", "error", "perplexity"))
        return self.goal == "max" or (self.goal == "auto" and not is_a_cost)


@dataclass
class CheckpointConfig:
    every_steps: Count | None
    every_seconds: Positive | None
    keep: Annotated[int, Meta(ge=2, description="at least 2, so that a damaged one has a stand-in")]


@dataclass
class LogConfig:
    every_steps: Count
    paths_every_steps: Count | None


# These say where and how a run happens, and leave its result alone.
_CIRCUMSTANCES = ("run.", "backend", "checkpoint.", "log.", "eval.batch_size", "exchange.", "easgd.offload")
# A checkpoint makes no sense under another value of these.
_IDENTITY = ("model.", "optimizer.name", "train.batch_size", "exchange.kind")


@dataclass
class Config:
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1, description="at least 0 and below 2**63")]
    backend: Annotated[str, one_of("auto", "cpu", "cuda", "mps")]
    run: RunConfig
    exchange: ExchangeConfig
    easgd: ElasticConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    gradient: GradientConfig
    train: TrainConfig
    eval: EvalConfig
    checkpoint: CheckpointConfig
    log: LogConfig
    task: dict[str, Any]
    model: dict[str, Any]
    data: dict[str, Any]

    def __post_init__(self) -> None:
        # These are no settings. They tell which release's defaults are in force; see history.py.
        self.generation = 0
        self.kept_defaults: dict[str, Any] = {}
        every = self.log.paths_every_steps
        require(not (every and self.easgd.island), "log.paths_every_steps", every, "null with easgd.island")

    def flat(self) -> dict[str, Any]:
        return dict(flatten(asdict(self)))

    def result_settings(self) -> dict[str, Any]:
        return {k: v for k, v in self.flat().items() if k in _IDENTITY or not k.startswith(_CIRCUMSTANCES)}

    def identity_settings(self) -> dict[str, Any]:
        """A center's job has a batch size of its own, so its workers may differ in theirs, as in their precision."""
        settings = {key: value for key, value in self.flat().items() if key.startswith(_IDENTITY)}
        if self.exchange.kind == "server":
            return {key: value for key, value in settings.items() if key not in ("train.batch_size", "model.dtype")}
        return settings

    def added_keys(self) -> dict[str, Any]:
        return ADDED_KEYS["every task"] | ADDED_KEYS.get(self.task["_target_"], {})

    def log_kept_defaults(self) -> None:
        for key, value in self.kept_defaults.items():
            logger.info("This run keeps %s=%s, the default when it began", key, json.dumps(value).strip('"'))

    def to_yaml(self) -> str:
        return OmegaConf.to_yaml(asdict(self))

    def run_dir(self) -> Path:
        """By default the same on every rank and after every restart, and new when the result would be."""
        if self.run.dir:
            return Path(self.run.dir).expanduser()
        added = self.added_keys()
        hashed = {key: value for key, value in self.result_settings().items() if (key, value) not in added.items()}
        if self.generation:  # or a new run that asks for an earlier default would pass for that release's plain run
            hashed["generation"] = self.generation
        digest = hashlib.sha256(json.dumps(hashed, sort_keys=True).encode()).hexdigest()
        return Path("outputs") / f"{self.run.name}-{digest[:8]}"


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
