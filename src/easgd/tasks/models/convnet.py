"""A small convolutional network that augments its own input, so that this too runs on the device."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional

from easgd.util.checks import require
from easgd.util.limits import BelowOne, Count

Channels = Annotated[list[Count], Meta(min_length=1, description="positive numbers")]


@dataclass
class ConvNetConfig:
    """`configs/experiment/cifar.yaml` explains each field."""

    image_size: int = 32
    channels: Channels = field(default_factory=lambda: [32, 64, 128])
    dropout: BelowOne = 0.0
    shift: int = 2
    flip: bool = True

    def __post_init__(self) -> None:
        smallest = 2 ** len(self.channels)
        require(self.image_size >= smallest, "model.image_size", self.image_size, f"at least {smallest}")
        require(0 <= self.shift < self.image_size, "model.shift", self.shift, "at least 0 and below model.image_size")


def augment(images: Tensor, shift: int, flip: bool) -> Tensor:
    """Moves each image (batch, height, width, 3) by up to `shift` pixels, repeating its edge, and mirrors half."""
    count, size, device = len(images), images.shape[1], images.device
    offsets = torch.randint(-shift, shift + 1, (2, count, 1), device=device)
    rows, columns = (torch.arange(size, device=device) + offsets).clamp(0, size - 1)
    if flip:
        columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    return images[torch.arange(count, device=device)[:, None, None], rows[:, :, None], columns[:, None, :]]


class ConvNet(nn.Module):
    def __init__(self, config: ConvNetConfig, classes: int) -> None:
        super().__init__()
        self.shift, self.flip = config.shift, config.flip
        self.blocks = nn.Sequential()
        for inputs, outputs in pairwise([3, *config.channels]):
            # Pooling first leaves a quarter of the work for what follows.
            layers = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(outputs)
            self.blocks.append(nn.Sequential(*layers, nn.ReLU()))
        self.grid = min(4, config.image_size >> len(config.channels))
        self.dropout = nn.Dropout(config.dropout)
        self.output = nn.Linear(config.channels[-1] * self.grid**2, classes)

    def forward(self, images: Tensor) -> Tensor:
        """Logits (batch, classes) from bytes (batch, height, width, 3)."""
        if self.training:
            images = augment(images, self.shift, self.flip)
        features = self.blocks(images.permute(0, 3, 1, 2) / 64 - 2)
        if features.shape[-1] != self.grid:
            features = functional.adaptive_avg_pool2d(features, self.grid)
        logits: Tensor = self.output(self.dropout(features.flatten(1)))
        return logits
