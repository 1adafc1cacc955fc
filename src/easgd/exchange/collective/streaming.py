"""The streaming rule over the all-reduce. Ranks send the same fragments in the same order, each after steps of its own.

No rank waits for another in a step. So they cannot agree on anything as they send, and each fragment's notes settle its
next transfer: its encoding is the smallest that any rank wished for, and it is the last if all were finishing.
"""

import logging
import math
import statistics
from contextlib import suppress

from torch import Tensor

from easgd.core.codec import BLOCK, Codec
from easgd.core.fragments import Fragment
from easgd.core.staging import CPU
from easgd.core.step_length import Length
from easgd.core.wire import BITS, Wire
from easgd.exchange.base import Round, Update
from easgd.exchange.collective.allreduce import AllReduceExchange
from easgd.exchange.collective.reducers import (
    AGE,
    GAIN,
    IS_TRAINING,
    IS_WAITING,
    LEAD_STEPS,
    MOMENTUM,
    PERIOD,
    STREAMING_NOTES,
    TAKES_GAIN,
    WISH,
    WORK,
    Reducer,
    Shard,
    WeightedReducer,
    sampled_blocks,
    updates_of,
)
from easgd.exchange.state import GAUGE
from easgd.rules.pacing import WIRES, Transit
from easgd.rules.shares import parts_of
from easgd.rules.step_length import Gauge, leverage_of
from easgd.util.clock import Timer
from easgd.util.errors import ExchangeError

logger = logging.getLogger("easgd")

OVERDUE_SECONDS = 30.0
SYNCHRONIZE = "If ranks of unlike speed wait for each other in your own code, call optimizer.synchronize() before that"
_WIRE_OF = {bits: wire for wire, bits in BITS.items()}


class StreamingAllReduce(AllReduceExchange):
    wish: Wire
    length: Length
    share = patience = 0.0
    _momentum = 0.0
    _takes_gain = True
    is_waiting = were_all_waiting = False
    _is_finishing = False
    _has_warned = False
    _note_count = STREAMING_NOTES

    def _build_reducers(self) -> list[Reducer]:
        state = self._context.state
        codec = self._context.options.codec
        saved = state.remainders
        state.remainders = {}
        sums = zip(self._fragments, self._remainders(saved), self._remainders(saved, "averages"), strict=True)
        self._shards = [self._shard(fragment, remainder, average, saved) for fragment, remainder, average in sums]
        self._gains = [self._gain_of(fragment, saved) for fragment in self._fragments] if self._is_gauged else []
        self._update_length()
        self._ending: set[Fragment] = set()
        self._since_sending: dict[Fragment, Timer] = {}
        first = codec.wire if codec else WIRES[0 if self._ranks.size > 1 else -1]
        return [self._reducer(fragment, first) for fragment in self._fragments]

    @property
    def _is_gauged(self) -> bool:
        return self._context.streaming_coupling.is_adaptive and self._ranks.size > 1

    def _gain_of(self, fragment: Fragment, saved: dict[str, Tensor]) -> Tensor:
        """The gain from the fragment's last transfer, and from the last that was collected. Only that one is in force,
        since a transfer may end at any step."""
        key = f"{GAUGE}s' gain of {len(fragment.own)} values from {fragment.own.start}"
        gain = self._context.state.remainders[key] = self._context.empty(2, CPU)
        return gain.copy_(saved[key]) if key in saved else gain.fill_(1)

    def _update_length(self) -> None:
        gain = statistics.fmean(float(gain[1]) for gain in self._gains) if self._gains else None
        self.length = Length.of(self._momentum, gain, self._takes_gain)

    def collect(self, fragment: Fragment, *, last: bool = False) -> Round:
        collected = super().collect(fragment, last=last)
        if self._gains:
            gain = self._gains[fragment.index]
            gain[1] = gain[0]
        self._update_length()
        return collected

    def _shard(self, fragment: Fragment, remainder: Tensor, average: Tensor, saved: dict[str, Tensor]) -> Shard:
        context = self._context
        ranks = self._ranks
        layout = self._context.layout
        start = fragment.own.start + ranks.rank * len(average)
        parameters = max(0, min(start + len(average), fragment.own.stop, layout.parameter_size) - start)
        gauge = None
        if self._is_gauged and parameters:
            key = f"{GAUGE} of {parameters} values from {start}"
            gauge = context.empty(Gauge.size_for(BLOCK * len(sampled_blocks(parameters))), average.device)
            context.state.remainders[key] = gauge.zero_()
            if key in saved:
                gauge[: len(saved[key])] = saved[key]  # formats 4 and 5 end before the trend
        elif fragment.own.stop <= layout.parameter_size:
            parameters = len(average)  # the padding bears on a block's encoding, and has always had momentum
        return Shard(remainder, average, parameters, gauge, leverage_of(layout.parameter_size, layout.frozen_size))

    def _reducer(self, fragment: Fragment, wire: Wire) -> Reducer:
        center = self._center[fragment.kept]
        shard = self._shards[fragment.index]
        return WeightedReducer(
            self._ranks,
            center,
            self._context.streaming_coupling,
            self._tile,
            Codec(self._context.streaming_wire(fragment, wire)),
            shard,
        )

    def is_back(self, fragment: Fragment) -> bool:
        return all(self._context.island.poll("looking for arrivals", lambda: self._is_stripe_back(fragment)))

    def _is_stripe_back(self, fragment: Fragment) -> bool:
        if (entry := self._in_flight.get(fragment)) is None or entry.running.done():
            return True
        seconds = self._since_sending[fragment].seconds
        if seconds > self._ranks.timeout:  # NCCL would never report it
            with self._ranks.failures("exchanging"):
                raise TimeoutError(f"the transfer has not ended. {SYNCHRONIZE}")
        if seconds > OVERDUE_SECONDS + 10 * sum(self._seconds) and not self._has_warned:
            self._has_warned = True
            logger.warning("No exchange has ended for %.0f s, as a rank takes no steps. %s.", seconds, SYNCHRONIZE)
        return False

    def transit(self, fragment: Fragment) -> Transit:
        """Up to now, which is less than a step too long."""
        return Transit(self._context.island.decide("reading the clock", lambda: self._since_sending[fragment].seconds))

    def begin_last_round(self, fragment: Fragment) -> bool:
        self._is_finishing = True
        return fragment in self._ending

    def close(self) -> None:
        """Ranks have sent different numbers of fragments, so they go through the last rounds, with nothing in them."""
        count = len(self._fragments)
        last_ones = 0
        with suppress(ExchangeError):
            while last_ones < count:
                self.collect(fragment := self._fragments[self._context.schedule.next])
                last_ones += self.begin_last_round(fragment)
                self._send_zeros(fragment)
                self._context.schedule.next = (fragment.index + 1) % count
        super().close()

    def _figures(self, update: Update, leaving: bool) -> dict[int, float]:
        self._since_sending[update.fragment] = Timer()
        self._takes_gain = update.takes_gain
        return {
            IS_TRAINING: not self._is_finishing,
            WORK: update.work,
            PERIOD: update.period,
            WISH: BITS[self.wish],
            AGE: self._context.state.step,
            LEAD_STEPS: update.lead_steps,
            TAKES_GAIN: update.takes_gain,
            GAIN: math.nan,  # the reducer fills these two in if this rank's shard has a gauge
            MOMENTUM: math.nan,
            IS_WAITING: self.is_waiting or self._is_finishing,
        }

    def _read_notes(self, fragment: Fragment, notes: Tensor) -> None:
        self.were_all_waiting = bool(notes[:, IS_WAITING].all())
        is_given = self._context.options.codec or self._ranks.size > 1
        bits = int(notes[:, WISH].min()) if is_given else 32
        if not notes[:, IS_TRAINING].any():
            self._ending.add(fragment)
            bits = max(bits, 8)
        else:
            self._read_length(fragment, notes)
        self._reducers[fragment.index] = self._reducer(fragment, _WIRE_OF[bits])

    def _read_length(self, fragment: Fragment, notes: Tensor) -> None:
        updates = updates_of(notes)
        rank = self._ranks.rank
        if not self._gains:
            merge = updates.merge_by_age(self._context.streaming_coupling.momentum)
            self.share = float(merge.shares[rank])
            self._momentum = float(merge.momentum)
            return
        self.share = float(parts_of(updates.work)[rank])  # whether a leader gets more is decided for each shard
        self._gains[fragment.index][0] = notes[:, GAIN].nanmean().nan_to_num(self.length.gain)
        if not math.isnan(momentum := float(notes[:, MOMENTUM].nanmean())):
            self._momentum = momentum

    def _settle(self) -> None:
        """Another rank may not have sent its part yet, and may itself be waiting for this one in the user's code.

        So each of the center's values is from before or after the transfer that is under way.
        """
        if not self._context.options.follows_link:
            self._complete_all()
