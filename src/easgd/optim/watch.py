"""Noticing that other weights were loaded into the model after its last step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from easgd.core.layout import Layout, some_values

TENSORS = 8
# Loops that clamp or renormalise their weights after each step move them, too, but by about as much as a step does.
STEPS_MULTIPLE = 3.0


class WeightWatch:
    """Keeps a few of the weights' values from around the last step. It waits for the device only when asked."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        names = [name for name, tensor in layout.named.items() if tensor.requires_grad and tensor.numel()]
        self._names = names[:: -(-len(names) // TENSORS) or 1]
        self.renew()
        self._last = self.sample()
        self._moves: list[tuple[Tensor, Tensor]] = []
        """Before and after whatever the user did ahead of the last step, and before and after its local step."""

    def renew(self) -> None:
        """Once a period, since the weights' memory may have been replaced."""
        self._views = [some_values(self._layout.named[name]) for name in self._names]

    def around(self, local_step: Callable[[], Any]) -> Any:
        before = self.sample()
        result = local_step()
        self._moves = [(self._last, before), (before, self.sample())]
        return result

    def note_own_move(self) -> None:
        """The optimizer has finished moving the weights, for now."""
        self._last = self.sample()

    def were_replaced(self) -> bool:
        self.renew()
        usual = max(map(_distance, self._moves), default=None)
        return usual is not None and _distance((self._last, self.sample())) > STEPS_MULTIPLE * usual

    def sample(self) -> Tensor:
        return torch.cat(self._views) if self._views else torch.zeros(1)


def _distance(move: tuple[Tensor, Tensor]) -> float:
    before, after = (sample.cpu().double() for sample in move)
    return float((after - before).norm())
