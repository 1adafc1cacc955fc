"""A snapshot for a fragment so small that cutting the views of its weights would cost more than its arithmetic."""

import torch
from torch import Tensor

from easgd.core.codec import TILE
from easgd.core.fragments import Fragment
from easgd.exchange.base import ExchangeContext


class SmallSnapshot:
    """It keeps its memory and the views from one period to the next.

    A view keeps its tensor's memory alive when the user moves the model, which is why large fragments keep none.
    """

    def __init__(self, context: ExchangeContext, fragment: Fragment) -> None:
        self.values = context.empty(len(fragment), context.layout.device)
        self._layout = context.layout
        self._start = fragment.start
        self._tensors = context.layout.overlapping(fragment.start, fragment.stop)
        self._places: list[tuple[int, tuple[int, ...]]] = []
        self._views: list[list[Tensor]] = []

    @classmethod
    def if_suited(cls, context: ExchangeContext, fragment: Fragment) -> "SmallSnapshot | None":
        is_plain = context.island.is_plain and context.staging.state_device == context.layout.device
        return cls(context, fragment) if is_plain and len(fragment) <= TILE else None

    def take(self) -> None:
        weights, own = self.views()
        torch._foreach_copy_(own, weights)

    def views(self) -> list[list[Tensor]]:
        """The fragment's parts of the live weights, and the matching views of `values`."""
        tensors = self._layout.tensors
        places = [(tensors[index].data_ptr(), tensors[index].stride()) for index in self._tensors]
        if places != self._places:  # at first, or a tensor's memory has been replaced
            self._places = places
            self._views = self._layout.match(tensors, self._start, self.values)
        return self._views
