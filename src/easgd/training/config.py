"""The trainer's settings: their types and limits. `configs/` has their defaults and meanings."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from easgd.core.codec import Codec
from easgd.core.period import Period
from easgd.core.rule import choose_coupling
from easgd.exchange.client.connector import check_worker_id
from easgd.protocol.security import Address
from easgd.server.members import Limits
from easgd.util.checks import require, require_one_of
from easgd.util.errors import UsageError


def _positive(section: str, config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        require(value is None or 0 < value < math.inf, f"{section}.{name}", value, "above 0")


def _not_negative(section: str, config: object, *names: str) -> None:
    for name in names:
        require(0 <= getattr(config, name) < math.inf, f"{section}.{name}", getattr(config, name), "at least 0")


@dataclass
class RunConfig:
    name: str
    dir: str | None


@dataclass
class ExchangeConfig:
    kind: str
    timeout: float
    address: str | None = None
    worker_id: str | None = None
    lost_after: float = Limits.lost_after
    absence: float = Limits.absence

    def __post_init__(self) -> None:
        require_one_of("exchange.kind", self.kind, ["allreduce", "server"])
        _positive("exchange", self, "timeout", "lost_after", "absence")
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
    center_momentum: float

    def __post_init__(self) -> None:
        self.check(workers=None)

    def check(self, workers: int | None) -> None:
        try:
            Period(self.tau)
            if self.wire is not None:
                Codec(self.wire)
            coupling = choose_coupling(self.rule, self.tau, self.alpha, self.beta, self.delay, self.center_momentum)
            if workers:
                coupling.synchronous_rates(workers)
        except UsageError as error:
            raise UsageError(f"easgd.{error}") from None


@dataclass
class OptimizerConfig:
    name: str
    lr: float
    momentum: float
    beta2: float
    weight_decay: float

    def __post_init__(self) -> None:
        require_one_of("optimizer.name", self.name, ["sgd", "eamsgd", "adamw"])
        _positive("optimizer", self, "lr")
        _not_negative("optimizer", self, "weight_decay")
        for name in ("momentum", "beta2"):
            require(0 <= getattr(self, name) < 1, f"optimizer.{name}", getattr(self, name), "at least 0 and below 1")


@dataclass
class ScheduleConfig:
    name: str
    warmup: float
    floor: float

    def __post_init__(self) -> None:
        require_one_of("schedule.name", self.name, ["constant", "linear", "cosine"])
        require(0 <= self.warmup < 1, "schedule.warmup", self.warmup, "a share of the run, from 0 to below 1")
        require(0 <= self.floor <= 1, "schedule.floor", self.floor, "a share of the rate, from 0 to 1")


@dataclass
class GradientConfig:
    clip: str
    max_norm: float
    noise: float
    noise_decay: float

    def __post_init__(self) -> None:
        require_one_of("gradient.clip", self.clip, ["none", "fixed", "previous"])
        _positive("gradient", self, "max_norm")
        _not_negative("gradient", self, "noise", "noise_decay")


@dataclass
class TrainConfig:
    epochs: float
    batch_size: int
    accumulate: int
    precision: str

    def __post_init__(self) -> None:
        _positive("train", self, "epochs", "batch_size", "accumulate")
        require_one_of("train.precision", self.precision, ["fp32", "bf16", "fp16"])


@dataclass
class EvalConfig:
    every_epochs: float
    batch_size: int
    metric: str
    goal: str
    patience: int | None

    def __post_init__(self) -> None:
        _positive("eval", self, "every_epochs", "batch_size", "patience")
        require_one_of("eval.goal", self.goal, ["auto", "min", "max"])

    @property
    def maximize(self) -> bool:
        is_a_cost = any(word in self.metric for word in ("loss", "error", "perplexity"))
        return self.goal == "max" or (self.goal == "auto" and not is_a_cost)


@dataclass
class CheckpointConfig:
    every_steps: int | None
    every_seconds: float | None
    keep: int

    def __post_init__(self) -> None:
        _positive("checkpoint", self, "every_steps", "every_seconds")
        require(self.keep >= 2, "checkpoint.keep", self.keep, "at least 2, so that a damaged one has a stand-in")


@dataclass
class LogConfig:
    every_steps: int
    paths_every_steps: int | None

    def __post_init__(self) -> None:
        _positive("log", self, "every_steps", "paths_every_steps")


# These say where and how a run happens, and leave its result alone.
_CIRCUMSTANCES = ("run.", "backend", "checkpoint.", "log.", "eval.batch_size", "exchange.")
# A checkpoint makes no sense under another value of these.
_IDENTITY = ("model.", "optimizer.name", "train.batch_size", "exchange.kind")


@dataclass
class Config:
    seed: int
    backend: str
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
        require_one_of("backend", self.backend, ["auto", "cpu", "cuda"])
        require(0 <= self.seed < 2**63, "seed", self.seed, "at least 0 and below 2**63")

    def flat(self) -> dict[str, Any]:
        return dict(_flatten(asdict(self)))

    def result_settings(self) -> dict[str, Any]:
        return {k: v for k, v in self.flat().items() if k in _IDENTITY or not k.startswith(_CIRCUMSTANCES)}

    def identity_settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.flat().items() if key.startswith(_IDENTITY)}

    def to_yaml(self) -> str:
        return OmegaConf.to_yaml(asdict(self))

    def run_dir(self) -> Path:
        """By default the same on every rank and after every restart, and new when the result would be."""
        if self.run.dir:
            return Path(self.run.dir).expanduser()
        digest = hashlib.sha256(json.dumps(self.result_settings(), sort_keys=True).encode()).hexdigest()
        return Path("outputs") / f"{self.run.name}-{digest[:8]}"


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
