"""The paper's rule: worker and center move towards each other by the same gap."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from easgd.core.fragments import Fragment
from easgd.exchange.base import Round, Update
from easgd.optim.stepper import Stepper


@dataclass(frozen=True)
class _Gap:
    """A gap that has been taken, and has not yet moved the worker."""

    collected: Round
    update: Update
    data: Tensor
    """The update's data, on the device."""
    staged: ExitStack
    """Closing it copies `data` into the update."""


class ElasticStepper(Stepper):
    def _step(self, local_step: Callable[[], Any]) -> Any:
        gaps = self._begin(self._fragments(due), last=False) if (due := self.schedule.due(self.state.step)) else []
        # Between the exchange's halves, so that both it and the gap see the weights from before the move.
        loss = local_step()
        for gap in gaps:
            self._end(gap, leaving=False)
        self.state.step += 1
        return loss

    def _exchange(self, fragment: Fragment, *, last: bool, leaving: bool) -> None:
        self._end(self._begin([fragment], last)[0], leaving)

    def _steps_until_collected(self, fragment: Fragment) -> int:
        return self.schedule.steps_left(fragment.index, self.state.step)

    def _begin(self, fragments: list[Fragment], last: bool) -> list[_Gap | None]:
        with self._exchanging():
            # All are collected first, since any of them may ask for a restart, which would outdate the others' gaps.
            rounds = {fragment: self._collect(fragment, last) for fragment in fragments}
            return [
                self._take_gap(fragment, collected) if collected else None for fragment, collected in rounds.items()
            ]

    def _take_gap(self, fragment: Fragment, collected: Round) -> _Gap:
        update = self.exchange.new_update(fragment)
        staged = ExitStack()
        data = staged.enter_context(self.staging.on_device(update.data, read=False, write=True))
        scratch = self._scratch(fragment)
        center_scratch = self._scratch(fragment)
        squares = []
        leads = self._leads()
        codec = update.codec
        (limit, judges_buffers) = self._limit(fragment, collected)
        with self._center_on_device(fragment) as center:
            for span in self.stripes.tiles(fragment):
                start = fragment.own.start + span.start
                gap = scratch[: span.stop - span.start] if codec else data[span]
                center_tile = center.read(span, center_scratch)
                self.stripes.take_gap_(gap, fragment, span, center_tile)
                self.stripes.subtract_(gap, fragment, span, leads)
                squares.append(self._squares(gap, center_tile, start, judges_buffers))
                if codec:
                    codec.encode_(gap, codec.part(data, span))
        update.distance.copy_(self._screen_(data, squares, limit), non_blocking=data.is_cuda)
        return _Gap(collected, update, data, staged)

    def _end(self, taken: _Gap | None, leaving: bool) -> None:
        if taken:
            fragment = taken.update.fragment
            codec = taken.update.codec
            with self._exchanging():
                scratch = self._scratch(fragment)

                # The worker moves by what the center will decode, so what rounding drops stays in its weights.
                def gap_at(span: slice) -> Tensor:
                    if codec is None:
                        return taken.data[span]
                    return codec.decode(codec.part(taken.data, span), scratch[: span.stop - span.start])

                self._pull_(fragment, gap_at, taken.collected)
                taken.staged.close()
                self._send(taken.update, taken.collected, leaving)
        self._advance()
