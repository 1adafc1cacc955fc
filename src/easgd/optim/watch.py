"""Noticing that other weights were loaded into the model after its last step."""

from collections import deque

import torch
from torch import Tensor

from easgd.core.layout import Layout

TENSORS, VALUES = 8, 64
# Loops that clamp or renormalise their weights after each step move them, too, but by no more than a step does.
STEPS_MULTIPLE = 3.0


class WeightWatch:
    """Keeps a few of the weights' values from the last two steps. It never waits for the device."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._samples: deque[Tensor] = deque(maxlen=2)
        self.renew()

    def renew(self) -> None:
        """Once a period, since the weights' memory may have been replaced."""
        tensors = [tensor for tensor in self._layout.tensors if tensor.requires_grad and tensor.numel()]
        self._views = [_some_values(tensor.detach()) for tensor in tensors[:: -(-len(tensors) // TENSORS) or 1]]

    def note_step(self) -> None:
        if self._views:
            self._samples.append(torch.cat(self._views))

    def were_replaced(self) -> bool:
        self.renew()
        if len(self._samples) < 2 or len(now := torch.cat(self._views)) != len(self._samples[0]):
            return False
        before, last = (sample.float() if sample.itemsize < 4 else sample for sample in self._samples)
        return bool((now - last).norm() > STEPS_MULTIPLE * (last - before).norm())


def _some_values(tensor: Tensor) -> Tensor:
    while not tensor.is_contiguous() and tensor.dim() > 1:
        tensor = tensor[0]
    line = tensor.view(-1) if tensor.is_contiguous() else tensor
    return line[:: -(-len(line) // VALUES)]
