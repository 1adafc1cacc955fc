"""The streaming rule over the all-reduce. Ranks send the same fragments in the same order, each after steps of its own.

No rank waits for another in a step. So they cannot agree on anything as they send, and each fragment's notes settle its
next transfer: its encoding is the smallest that any rank wished for, and it is the last if all were finishing.
"""

import time
from contextlib import suppress

from torch import Tensor

from easgd.core.codec import BITS, Codec, Wire
from easgd.core.flow import WIRES
from easgd.core.fragments import Fragment
from easgd.exchange.base import Update
from easgd.exchange.collective.allreduce import AllReduceExchange
from easgd.exchange.collective.reducers import AGE, IS_TRAINING, WISH, WORK, Reducer, Shard, WeightedReducer, weigh
from easgd.util.errors import ExchangeError

_WIRE_OF = {bits: wire for wire, bits in BITS.items()}


class StreamingAllReduce(AllReduceExchange):
    wish: Wire
    share = momentum = 0.0
    patience = 0.0
    _is_finishing, _note_count = False, AGE + 1

    def _build_reducers(self) -> list[Reducer]:
        state, codec = self._context.state, self._context.options.codec
        saved, state.remainders = state.remainders, {}
        self._shards = list(map(Shard, self._remainders(saved), self._remainders(saved, "average ")))
        self._ending: set[Fragment] = set()
        self._sent_at: dict[Fragment, float] = {}
        first = codec.wire if codec else WIRES[0 if self._ranks.size > 1 else -1]
        return [self._reducer(fragment, first) for fragment in self._fragments]

    def _reducer(self, fragment: Fragment, wire: Wire) -> Reducer:
        center, shard = self._center[fragment.span], self._shards[fragment.index]
        return WeightedReducer(self._ranks, center, self._context.streaming_coupling, self._tile, Codec(wire), shard)

    def is_back(self, fragment: Fragment) -> bool:
        if (entry := self._in_flight.get(fragment)) is None or entry.running.done():
            return True
        if time.monotonic() - self._sent_at[fragment] > self._ranks.timeout:  # NCCL would never report it
            with self._ranks.failures("exchanging"):
                raise TimeoutError("the transfer has not ended")
        return False

    def held_seconds(self, fragment: Fragment) -> float:
        return 0.0

    def begin_last_round(self, fragment: Fragment) -> bool:
        self._is_finishing = True
        return fragment in self._ending

    def close(self) -> None:
        """Ranks have sent different numbers of fragments, so they go through the last rounds, with nothing in them."""
        count, last_ones = len(self._fragments), 0
        with suppress(ExchangeError):
            while last_ones < count:
                self.collect(fragment := self._fragments[self._context.schedule.next])
                last_ones += self.begin_last_round(fragment)
                self._send_zeros(fragment)
                self._context.schedule.next = (fragment.index + 1) % count
        super().close()

    def _figures(self, update: Update, leaving: bool) -> dict[int, float]:
        self._sent_at[update.fragment] = time.monotonic()
        age = self._context.state.step
        return {IS_TRAINING: not self._is_finishing, WORK: update.work, WISH: BITS[self.wish], AGE: age}

    def _read_notes(self, fragment: Fragment, notes: Tensor) -> None:
        is_given = self._context.options.codec or self._ranks.size > 1
        bits = int(notes[:, WISH].min()) if is_given else 32
        if not notes[:, IS_TRAINING].any():
            self._ending.add(fragment)
            bits = max(bits, 8)
        else:
            shares, momentum, _ = weigh(notes, self._context.streaming_coupling)
            self.share, self.momentum = float(shares[self._ranks.rank]), float(momentum)
        self._reducers[fragment.index] = self._reducer(fragment, _WIRE_OF[bits])

    def _settle(self) -> None:
        """Another rank may not have sent its part yet, and may itself be waiting for this one in the user's code.

        So each of the center's values is from before or after the transfer that is under way.
        """
        if not self._context.options.follows_link:
            self._complete_all()
