"""The streaming rule: the delayed rule, with fragments sent as fast as the link takes them and pulled on arrival."""

import logging
import statistics
from collections import deque
from collections.abc import Callable
from itertools import takewhile
from typing import Any, cast

from easgd.core.fragments import Fragment
from easgd.core.step_length import Length
from easgd.exchange.base import Exchange, ExchangeContext, Round, StreamingExchange, Update
from easgd.exchange.collective.streaming import StreamingAllReduce
from easgd.exchange.fragment_state import Phase
from easgd.optim.delayed import DelayedStepper
from easgd.optim.gain import can_take_gain
from easgd.optim.local import LocalStep
from easgd.reporting import gains
from easgd.rules.elastic import Rates
from easgd.rules.pacing import FlowControl, Throttle, Transit
from easgd.rules.streaming import Effort, alpha_after_absence, alpha_for

logger = logging.getLogger("easgd")

FIRST_REPORT_PERIODS = 8
RECENT_PERIODS = 5
GAIN_PERIODS = 2
"""A worker that hears nothing for so many periods goes back to its own rate, as nobody averages its steps."""


class StreamingStepper(DelayedStepper):
    exchange: StreamingExchange

    def __init__(self, context: ExchangeContext, exchange: Exchange, local: LocalStep) -> None:
        super().__init__(context, cast(StreamingExchange, exchange), local)
        count = len(context.fragments)
        codec = context.options.codec
        self._flow = FlowControl(count, codec.wire if codec else None)
        self._suits_gain = can_take_gain(local.optimizer) and context.streaming_coupling.is_adaptive
        self._heard_at = self.state.step
        self._read_clocks()
        self._throttle = Throttle(count, self._spent_seconds)
        for fragment, own in zip(context.fragments, context.states, strict=True):
            own.sent_at = self._last_turn(fragment)
            if fragment.start in self.state.delayed.pull_at:
                own.note("arrive")
        self._effort = Effort([min(own.sent_at, self.schedule.tau) for own in context.states])
        self._periods: deque[int] = deque(maxlen=RECENT_PERIODS)
        self._low_since = self.state.step
        """Since this step, there have been several workers, and the gain has been low."""
        self._report_at = FIRST_REPORT_PERIODS * count
        self._reported = ("", 0.0, 0)
        self._has_warned = False
        self._wire = self.exchange.wish = self._flow.wire

    def _read_clocks(self) -> None:
        """An island goes by its leader's."""
        seconds = self.context.stopwatch.step_seconds, self.context.counters.exchange_seconds
        takes_gain = self._suits_gain and not self.state.health.resets  # the gain may be why it diverged
        own = *seconds, takes_gain, *self.exchange.length
        decided = self.island.decide("reading the clock", lambda: own)
        self._step_seconds, self._spent_seconds, self._takes_gain, total, gain = decided
        self._length = Length(total, gain)

    def _rate_factor(self) -> float:
        is_fresh = self.state.step - self._heard_at <= GAIN_PERIODS * self.schedule.tau
        return self._length.gain if self._length.gain and self._takes_gain and is_fresh else 1.0

    def _last_turn(self, fragment: Fragment) -> int:
        """Before the state was loaded. If the clock decided that, it is unknown, but some progress may be unsent."""
        step = self.state.step
        if self.context.options.follows_link:
            return max(0, step - 1)
        return max(0, step + 1 + self.schedule.steps_left(fragment.index, step + 1) - self.schedule.tau)

    def exchange_all(self, last: bool = False) -> None:
        self.layout.refresh()
        while last:
            self._collect_and_pull(fragment := self.context.fragments[self.schedule.next], last=True)
            if self.exchange.begin_last_round(fragment):
                break
            self._exchange(fragment, last=False, leaving=False)
        super().exchange_all(last)

    def synchronize(self, sends_all: bool) -> None:
        """Go on exchanging, a fragment at a time, until one finds every rank here. So all end on the same one."""
        exchange = self.exchange
        assert isinstance(exchange, StreamingAllReduce)
        self.layout.refresh()
        self._wait_for_all()
        exchange.is_waiting = True
        exchange.were_all_waiting = False
        while not exchange.were_all_waiting:
            self._exchange(self.context.fragments[self.schedule.next], last=False, leaving=False)
            self._wait_for_all()
        exchange.is_waiting = False
        if sends_all:
            self.exchange_all()
            self._wait_for_all()
        self._watch.note_own_move()

    def _wait_for_all(self) -> None:
        for fragment in self._in_phase(Phase.IN_FLIGHT):
            self.context.states[fragment.index].note("arrive")  # no step waits for it, so it tells nothing of the link
            self._collect_and_pull(fragment)

    def _in_phase(self, phase: Phase) -> list[Fragment]:
        """In the order in which they were sent."""
        states = self.context.states
        return [self.context.fragments[index] for index in self.schedule.in_turn() if states[index].phase is phase]

    def _step(self, local_step: Callable[[], Any]) -> Any:
        def step_and_pull() -> Any:
            self._read_clocks()
            self.local.gain = self._rate_factor()
            loss = local_step()
            self._pull_what_is_back(self.state.step + 1)
            return loss

        if not self.context.options.follows_link:
            return super()._step(step_and_pull)
        loss = step_and_pull()
        self.state.step += 1
        self._throttle.note_step(self._step_seconds)
        while self._may_send():
            fragment = self.context.fragments[self.schedule.next]
            sent = self._effort.sent
            if not self.exchange.is_back(fragment):  # after a new join, each must be fetched again
                break
            self._throttle.note_sent()
            self._exchange(fragment, last=False, leaving=False)
            if self._effort.sent == sent:  # the center is out of reach
                break
        return loss

    def _may_send(self) -> bool:
        self._read_clocks()
        return self._throttle.allows(self._spent_seconds) and self._flow.has_room(len(self._in_phase(Phase.IN_FLIGHT)))

    def _pull_what_is_back(self, step: int) -> None:
        """With a fixed delay it only notes their arrival."""
        for fragment in takewhile(self.exchange.is_back, self._in_phase(Phase.IN_FLIGHT)):
            own = self.context.states[fragment.index]
            own.note("arrive")
            self._flow.note_back(own.sent_at, step, self.exchange.transit(fragment), self._step_seconds)
        self.exchange.wish = self._flow.wire
        if self.context.options.follows_link:  # with a fixed period, holding a fragment back could hold up a step
            self.exchange.patience = self._flow.patience
        for fragment in self._in_phase(Phase.BACK) if self._coupling.delay is None else ():
            self._collect_and_pull(fragment)

    def _collect(self, fragment: Fragment, last: bool) -> Round | None:
        own = self.context.states[fragment.index]
        is_late = own.phase is Phase.IN_FLIGHT
        collected = super()._collect(fragment, last)
        if collected and is_late:  # it has been waited for, and counts as having taken twice as long
            steps = 2 * (self.state.step - own.sent_at)
            seconds = self._step_seconds
            self._flow.note_back(own.sent_at, own.sent_at + steps, Transit(steps * seconds), seconds)
        if collected is None:
            return None
        self._heard_at = self.state.step
        # With a given delay, alpha must not depend on when a fragment happens to be back.
        delay = self._flow.delay if self._coupling.delay is None else self._coupling.delay
        alpha = alpha_after_absence(self._coupling.alpha or alpha_for(delay), collected.absence)
        return collected._replace(rates=Rates(alpha, collected.rates.beta, collected.rates.workers))

    def _send(self, update: Update, collected: Round, leaving: bool) -> None:
        fragment = update.fragment
        steps = self.state.step - self.context.states[fragment.index].sent_at
        follows_link = self.context.options.follows_link
        update.work = self._effort.note_update(fragment.index, steps, self._step_seconds, follows_link)
        update.period = self._effort.period
        update.lead_steps = self._effort.lead_steps
        update.takes_gain = self._takes_gain
        super()._send(update, collected, leaving)
        self.context.counters.step_length, self.context.counters.gain = self._length
        self._wire = update.codec.wire if update.codec else "float32"
        if fragment.index == 0 and steps and self._effort.sent > len(self.context.fragments):
            self._periods.append(steps)
            self.state.pace.tau = statistics.median_low(self._periods)
            if self.island.is_leader:
                self._warn_of_little_gain()
                self._report()

    def _advance(self) -> None:
        if self.context.options.follows_link:
            self.schedule.next = (self.schedule.next + 1) % len(self.context.fragments)
        else:
            super()._advance()

    def _send_zeros(self) -> None:
        """All ranks must go through the last rounds together, so this one does, as a worker that has done nothing."""
        self._forget_pulls()
        for own in self.context.states:
            own.sent_at = self.state.step
        self._effort.forget()
        with self.layout.holding(self.exchange.saved_center()):
            self.exchange_all(last=True)

    def _warn_of_little_gain(self) -> None:
        """Once. A slow link shows after two periods, and a low gain only when it has lasted."""
        is_alone = self.context.counters.rates.workers < 2
        gain = self._length.gain
        if is_alone or not gain or gain >= gains.LOW_GAIN:
            self._low_since = self.state.step
        if self._has_warned or is_alone:
            return
        follows_link = self.context.options.follows_link and len(self._periods) > 1
        advice = gains.link_advice(min(self._periods)) if follows_link else None
        if gain and self.state.step - self._low_since >= gains.SETTLED_STEPS:
            advice = advice or gains.gain_advice(gain)
        if advice:
            self._has_warned = True
            logger.warning("%s", advice)

    def _report(self) -> None:
        """Say what has been chosen, once it has settled, and again when it has changed much."""
        options = self.context.options
        rates = self.context.counters.rates
        tau = self.schedule.tau
        seconds = self.context.stopwatch.step_seconds
        count = len(self.context.fragments)
        wire, period, workers = self._reported
        is_same = (wire, workers) == (self._wire, rates.workers) and period / 2 <= tau <= 2 * period
        if self._effort.sent < self._report_at or is_same:
            return
        self._report_at = 2 * self._effort.sent
        self._reported = (self._wire, tau, rates.workers)

        def reason(is_given: object, why: str) -> str:
            return "as given" if is_given else why

        is_link_full = self._flow.window < count and self._flow.window * tau <= 1.25 * count * self._flow.delay
        limit = "what the link needs" if is_link_full else "as short as the arithmetic and the latency allow"
        has_momentum = self.context.streaming_coupling.momentum is not None
        sharing = f"for its part of the work of {rates.workers} worker(s)"
        if rates.workers > 1 and not self._length.gain and self.state.step < 2 * self._effort.lead_steps:
            sharing = f"as so long a period favours the fastest worker until step {2 * self._effort.lead_steps:,.0f}"
        choices = [
            f"{count} fragment(s), {reason(options.fragments != 'auto', 'by the size of the model')}",
            f"{self._wire}, {reason(options.codec, 'the finest that holds no pull up')}",
            f"a period of {tau} steps or {tau * seconds:.2g} s, {reason(options.period.fixed, limit)}",
            f"pulls after {self._coupling.delay} steps, as given"
            if self._coupling.delay is not None
            else f"pulls on arrival, after {self._flow.delay:.1f} steps",
            f"alpha={rates.alpha:.2f}, {reason(self._coupling.alpha, 'for that delay')}",
            f"a share of {self.exchange.share:.0%}, {sharing}",
            f"a center's step of {self._length.total:.1f} plain averages, {reason(has_momentum, 'for the run so far')}",
            f"{self._rate_factor():.1f} times the learning rate, which is part of that step",
        ]
        logger.info("Streaming at step %d: %s", self.state.step, "; ".join(choices))
