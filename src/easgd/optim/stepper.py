"""What all rules share: taking the fragments in turn, restarting from the center, and leaving."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from easgd.core.codec import OffsetVector
from easgd.core.fragments import Fragment
from easgd.exchange.base import Exchange, ExchangeContext, Parts, Restart, Round, Update
from easgd.exchange.fragment_state import Phase
from easgd.exchange.island.replicas import ReplicaCheck, share_learnt_buffers
from easgd.optim.local import LocalStep
from easgd.optim.watch import WeightWatch
from easgd.rules.elastic import pull_worker_
from easgd.rules.guard import RUINOUS_MULTIPLE, buffer_squares, screen_gap_
from easgd.util.errors import ExchangeError

logger = logging.getLogger("easgd")

MAX_LAST_EXCHANGES = 5


class Stepper(ABC):
    """An optimizer from its first step until it finishes."""

    def __init__(self, context: ExchangeContext, exchange: Exchange, local: LocalStep) -> None:
        self.context = context
        self.exchange = exchange
        self.local = local
        self.schedule = context.schedule
        self.layout = context.layout
        self.state = context.state
        self.staging = context.staging
        self.island = context.island
        self.stripes = context.stripes
        self._watch = WeightWatch(self.layout)
        has_replicas = self.island.size > 1 and not self.layout.is_sharded
        self._replicas = ReplicaCheck(self.island, self._watch.sample) if has_replicas else None
        guard = self.state.guard
        guard.latest = {f.start: guard.latest[f.start] for f in context.fragments if f.start in guard.latest}
        guard.begin(sum(float(part.dot(part)) for _, part in self._collected_center()), self.layout.size)

    def step(self, local_step: Callable[[], Any]) -> Any:
        """Take the local step, with whatever is due around it."""
        self.layout.refresh()
        self.restart_if_urgent()
        share_learnt_buffers(self.island, self.layout)
        loss = self._step(lambda: self._watch.around(local_step))
        self._watch.note_own_move()
        self.context.stopwatch.note_step()
        self.exchange.prefetch(self._steps_until_collected)
        self.exchange.note_step()
        return loss

    def exchange_all(self, last: bool = False) -> None:
        """Exchange every fragment now, between two steps."""
        self.layout.refresh()
        self.exchange.prefetch(lambda _: 0)
        fragments = self._fragments(self.schedule.in_turn())
        for fragment in fragments:
            self._exchange(fragment, last=last, leaving=last and fragment is fragments[-1])
        self._watch.note_own_move()

    def finish(self) -> Tensor:
        """Make the last exchange and leave. Returns the flat center."""
        self.layout.refresh()
        were_replaced = any(self.island.poll("finishing", self._watch.were_replaced)) and not self.local.is_evaluating
        if were_replaced:
            logger.warning("Other weights were loaded after the last step, so finish() sends nothing to the center.")
        for _ in range(MAX_LAST_EXCHANGES):
            # A center that restarts may hold any part of the last update. A fresh gap is right whatever it holds.
            self._send_zeros() if were_replaced else self.exchange_all(last=True)
            if (left := self.exchange.leave()) is not None:
                center, restart = left
                if restart and not were_replaced:
                    self.restart(restart)
                return self.stripes.to_flat(center)
        raise ExchangeError(f"the center lost this worker's last exchange {MAX_LAST_EXCHANGES} times; see its log")

    def restart_if_urgent(self) -> None:
        if self.exchange.is_urgent:
            self.layout.refresh()
            with self._exchanging():
                self._collect(self.context.fragments[self.schedule.next], last=False)

    def restart(self, reason: Restart) -> None:
        """Give the worker the center's weights, and if it diverged, nothing of its own past."""
        self.layout.assign(self._collected_center())
        self._watch.note_own_move()
        if reason == "diverged":
            self.local.forget()

    def settle(self) -> None:
        """Finish whatever is still being written to the state, so that it can be saved."""
        self.staging.synchronize()

    @abstractmethod
    def _step(self, local_step: Callable[[], Any]) -> Any: ...

    @abstractmethod
    def _exchange(self, fragment: Fragment, *, last: bool, leaving: bool) -> None:
        """One fragment's whole exchange. In `finish`, all are `last`, and the final one is also `leaving`."""

    @abstractmethod
    def _steps_until_collected(self, fragment: Fragment) -> int: ...

    def _fragments(self, indices: list[int]) -> list[Fragment]:
        return [self.context.fragments[index] for index in indices]

    @contextmanager
    def _exchanging(self) -> Iterator[None]:
        with torch.no_grad(), self.context.stopwatch.exchanging():
            yield

    def _collect(self, fragment: Fragment, last: bool) -> Round | None:
        own = self.context.states[fragment.index]
        if last or (fragment.index == 0 and own.phase is not Phase.COLLECTED):
            self.layout.check()
            self._watch.renew()
        collected = self.exchange.collect(fragment, last=last)
        if collected:
            own.note("collect")
        if collected and collected.restart:
            self.restart(collected.restart)
        return collected

    def _send_zeros(self) -> None:
        """The other ranks of an all-reduce still need this one's messages."""
        fragments = self._fragments(self.schedule.in_turn())
        for fragment in fragments:
            self.exchange.collect(fragment, last=True)
            update = self.exchange.new_update(fragment)
            update.data.zero_()
            update.distance.zero_()
            self.exchange.send(update, leaving=fragment is fragments[-1])

    def _limit(self, fragment: Fragment, collected: Round) -> tuple[float, bool]:
        """The largest gap that may be sent, and whether buffers are judged too."""
        guard = self.state.guard
        yardstick = collected.yardstick
        limit = guard.limit(self.context.options.outlier_ratio or math.inf, yardstick, fragment.span, self.layout.size)
        if not collected.holds_last_gap:
            # This center may be an older one. Giving back what it has lost is no ruin, and spans two peaks at most.
            guard.scale = max(guard.scale, 2 * guard.peak / RUINOUS_MULTIPLE)
        # A variance that explodes again after a reset is following the data.
        judges_buffers = yardstick.has_settled and not self.state.health.resets
        return self.island.decide("judging a gap", lambda: (limit, judges_buffers))

    def _screen_(self, gap: Tensor, squares: list[Tensor], limit: float) -> Tensor:
        """By the whole fragment's norm, so that an island drops all its stripes or none."""
        return screen_gap_(gap, [self.island.sum(torch.stack(squares).sum())], limit)

    def _squares(self, gap: Tensor, center: Tensor, start: int, judges_buffers: bool) -> Tensor:
        """A tile's share of its fragment's squared distance."""
        if (parameters := max(0, self.layout.parameter_size - start)) >= len(gap):
            return gap.dot(gap)
        own = gap[:parameters].dot(gap[:parameters])
        return own + buffer_squares(gap[parameters:], center[parameters:], judges_buffers)

    def _pull_(self, fragment: Fragment, gap_at: Callable[[slice], Tensor], collected: Round) -> None:
        """`gap_at` gives each tile of this rank's stripe. All replicas get the same values, and so stay the same."""
        for start, gap in self.stripes.spread(fragment, gap_at):
            weights, gaps = self.layout.match(self.layout.tensors, start, gap)
            pull_worker_(weights, gaps, collected.rates.alpha, self.state.step // self.schedule.tau)

    def _collected_center(self) -> Parts:
        for fragment in self.context.fragments:
            yield from self.stripes.spread(fragment, self.exchange.center(fragment).read)

    def _center_on_device(self, fragment: Fragment) -> AbstractContextManager[OffsetVector]:
        center = self.exchange.center(fragment)
        return nullcontext(center) if center.base.device == self.layout.device else self._staged(center)

    @contextmanager
    def _staged(self, center: OffsetVector) -> Iterator[OffsetVector]:
        with self.staging.on_device(center.base) as base:
            if center.offset is None:
                yield OffsetVector(base)
            else:
                with self.staging.on_device(center.offset) as offset:
                    yield replace(center, base=base, offset=offset)

    def _scratch(self, fragment: Fragment) -> Tensor:
        """Room for one tile, on the device."""
        return torch.empty(
            min(len(fragment.own), self.stripes.tile), dtype=self.layout.dtype, device=self.layout.device
        )

    def _leads(self) -> list[Tensor | None]:
        """Under EAMSGD, how far momentum has moved each tensor ahead of the rule's x. Otherwise empty."""
        leads = self.local.leads(self.layout.tensors)
        return leads if any(lead is not None for lead in leads) else []

    def _send(self, update: Update, collected: Round, leaving: bool) -> None:
        own = self.context.states[update.fragment.index]
        own.note("send")
        own.sent_at = self.state.step
        self.exchange.send(update, leaving=leaving)
        self.context.counters.exchanges += update.fragment is self.context.fragments[-1]
        self.context.counters.rates = collected.rates
        if update.fragment.index == 0 and self._replicas and not leaving:
            self._replicas.note_period()

    def _advance(self) -> None:
        self.schedule.advance(self.state.step, self.exchange.transfer_steps, self.context.stopwatch.seconds)
