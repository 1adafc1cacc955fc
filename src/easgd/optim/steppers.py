"""Where in a step each rule exchanges, and how the exchange moves the worker."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from easgd.core import rule
from easgd.core.layout import Layout
from easgd.core.period import Period
from easgd.core.state import DelayedState, ElasticState
from easgd.exchange.base import Counters, Exchange, Round
from easgd.optim.local import LocalStep
from easgd.util.errors import UsageError


@dataclass
class Stepper(ABC):
    """An optimizer from its first step until it finishes."""

    layout: Layout
    exchange: Exchange
    local: LocalStep
    period: Period
    state: ElasticState
    counters: Counters

    @abstractmethod
    def step(self, local_step: Callable[[], Any]) -> Any:
        """Take the local step, with whatever is due around it."""

    @abstractmethod
    def exchange_now(self, last: bool = False) -> None:
        """An exchange between two steps."""

    def restart(self) -> None:
        """Give the worker the center's weights, and nothing of its own past."""
        self.layout.assign(self.exchange.center)
        self.local.forget()
        self.state.delayed = DelayedState()

    def _steps_left(self) -> int:
        return self.period.steps_left(self.state.pace, self.state.step)

    def _collect(self, last: bool) -> Round | None:
        for name, parameter in self.layout.frozen.items():
            if parameter.requires_grad and parameter.grad is not None:
                raise UsageError(f"'{name}' was unfrozen after the first step; build a new optimizer to train it")
        turn = self.exchange.collect(last=last)
        if turn and turn.restart:
            self.restart()
        return turn

    def _take_gap(self) -> Tensor:
        """Returns its norm."""
        layout, exchange = self.layout, self.exchange
        gaps, centers = layout.views(exchange.gap), layout.views(exchange.center)
        rule.take_gaps_(gaps, layout.tensors, self.local.leads(layout.tensors), centers)
        return rule.measure_gap_(exchange.gap)

    def _send(self, rates: rule.Rates, distance: Tensor, transfer_steps: float | None, last: bool) -> None:
        self.exchange.send(distance, last=last)
        self.period.note_exchange(self.state.pace, self.state.step, transfer_steps)
        self.counters.exchanges += 1
        self.counters.rates = rates


class ElasticStepper(Stepper):
    """The paper's rule."""

    def step(self, local_step: Callable[[], Any]) -> Any:
        begun = self._begin(last=False) if self._steps_left() == 0 or self.exchange.is_urgent else None
        # Between the exchange's halves, so that both it and the gap see the weights from before the move.
        loss = local_step()
        if begun:
            self._end(*begun, last=False)
        self.state.step += 1
        self.exchange.note_step(self._steps_left())
        return loss

    def exchange_now(self, last: bool = False) -> None:
        if begun := self._begin(last):
            self._end(*begun, last)

    @torch.no_grad()
    def _begin(self, last: bool) -> tuple[Round, Tensor] | None:
        with self.counters.exchanging():
            if (turn := self._collect(last)) is None:
                return None
            distance = self._take_gap()
            self.exchange.round_gap()
            return turn, distance

    @torch.no_grad()
    def _end(self, turn: Round, distance: Tensor, last: bool) -> None:
        with self.counters.exchanging():
            rule.pull_worker_(self.layout.tensors, self.layout.views(self.exchange.gap), turn.rates.alpha)
            self._send(turn.rates, distance, turn.transfer_steps, last)


@dataclass
class DelayedStepper(Stepper):
    """Send a snapshot after the local step, and `delay` steps later pull the worker by its gap to the new center."""

    coupling: rule.DelayedCoupling
    _transfer_steps: float | None = None
    _missed_one = False

    def step(self, local_step: Callable[[], Any]) -> Any:
        if self.exchange.is_urgent:
            self._pull(last=False)
        loss = local_step()
        self.state.step += 1
        pull_at, steps_left = self.state.delayed.pull_at, self._steps_left()
        self.exchange.note_step(steps_left if pull_at is None else min(steps_left, pull_at - self.state.step))
        if steps_left == 0:
            self.exchange_now()
        self.pull_if_due()
        return loss

    def pull_if_due(self) -> None:
        if (pull_at := self.state.delayed.pull_at) is not None and self.state.step >= pull_at:
            self._pull(last=False)

    @torch.no_grad()
    def exchange_now(self, last: bool = False) -> None:
        if (turn := self._pull(last)) is None:
            self._missed_one = True
            return
        exchange, delayed = self.exchange, self.state.delayed
        with self.counters.exchanging():
            distance = self._take_gap()
            # A gap that is more than one period's progress, or that nothing follows, would overshoot.
            if last or ((self._missed_one or not turn.holds_last_gap) and delayed.snapshot is not None):
                delayed.trail, addition = None, None
            else:
                addition = self._add_momentum(turn.rates.beta)
            exchange.round_gap()
            # The snapshot is what the center is told, so that what an encoding drops stays in the weights.
            delayed.snapshot = torch.add(exchange.center, exchange.gap, out=delayed.snapshot)
            if addition is not None:
                delayed.snapshot[: len(addition)].sub_(addition)
            transfer_steps, self._transfer_steps, self._missed_one = self._transfer_steps, None, False
            self._send(turn.rates, distance, transfer_steps, last)
        delay = self.period.tau(self.state.pace) if self.coupling.delay is None else self.coupling.delay
        delayed.pull_at = None if last else self.state.step + delay

    def _add_momentum(self, beta: float) -> Tensor | None:
        """To the parameters alone: a variance that overshot would fall below zero."""
        if not self.coupling.center_momentum:
            self.state.delayed.trail = None
            return None
        delayed, size = self.state.delayed, self.layout.parameter_size
        gap, center = self.exchange.gap[:size], self.exchange.center[:size]
        delayed.trail = center.clone() if delayed.trail is None else delayed.trail
        return rule.add_center_momentum_(gap, center, delayed.trail, self.coupling.center_momentum, beta)

    @torch.no_grad()
    def _pull(self, last: bool) -> Round | None:
        """Wait for the new center, and make the pull that is owed, if any."""
        with self.counters.exchanging():
            if (turn := self._collect(last)) is None:
                return None
            self._transfer_steps = turn.transfer_steps or self._transfer_steps
            delayed = self.state.delayed
            # A center that has restarted from an older snapshot would pull the worker back to that.
            if delayed.pull_at is not None and delayed.snapshot is not None and turn.holds_last_gap:
                gaps = self.layout.views(delayed.snapshot.sub_(self.exchange.center))
                rule.pull_worker_(self.layout.tensors, gaps, turn.rates.alpha)
                self.layout.clamp_variances()
            delayed.pull_at = None
            return turn
