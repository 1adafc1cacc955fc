"""`+experiment=quadratic`: two weights in a bowl, with noisy gradients."""

from dataclasses import dataclass, field
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor, nn

from easgd.tasks.base import Split, Task
from easgd.util.checks import require

TRAINING_ROWS = 1000
Curvatures = Annotated[list[Annotated[float, Meta(gt=0)]], Meta(min_length=1, description="positive numbers")]


@dataclass
class BowlConfig:
    """`configs/experiment/quadratic.yaml` explains each field."""

    curvatures: Curvatures = field(default_factory=lambda: [1.0, 4.0])
    start: list[float] = field(default_factory=lambda: [-4.0, 2.0])
    noise: float = 3.0

    def __post_init__(self) -> None:
        require(len(self.start) == len(self.curvatures), "model.start", self.start, "as long as model.curvatures")


class Bowl(nn.Module):
    curvatures: Tensor

    def __init__(self, config: BowlConfig) -> None:
        super().__init__()
        self.point = nn.Parameter(torch.tensor(config.start))
        self.register_buffer("curvatures", torch.tensor(config.curvatures), persistent=False)

    def forward(self, noise: Tensor) -> Tensor:
        """A loss for each row of `noise`, which is what that row adds to the gradient."""
        return (self.curvatures * self.point.square() / 2 + noise * self.point).sum(dim=1)


class Quadratic(Task):
    """Validation and test are one row without noise, and so give the true loss."""

    def __init__(self, model: BowlConfig) -> None:
        self._config = model
        noise = torch.randn(TRAINING_ROWS, len(model.start), generator=torch.Generator().manual_seed(0))
        self._noise = model.noise * (noise - noise.mean(dim=0))

    def build_model(self) -> nn.Module:
        return Bowl(self._config)

    def size(self, split: Split) -> int:
        return TRAINING_ROWS if split == "train" else 1

    def batch(self, split: Split, rows: Tensor) -> Tensor:
        return self._noise[rows] * (split == "train")

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        losses: Tensor = model(batch)
        return losses.mean()

    def fingerprint(self) -> str:
        return "quadratic"
