"""The synchronous exchange: one all-reduce, running behind the next tau steps.

A worker's move needs only the old center, and nobody needs the new one until the next exchange. So the center
moves in the background too, and the result is bit for bit that of a blocking exchange.
"""

import logging
import math
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from easgd.core import rule
from easgd.core.codec import Codec
from easgd.core.state import ElasticState
from easgd.exchange.base import Counters, Round
from easgd.exchange.collective.group import RankGroup
from easgd.exchange.collective.reducers import EncodedReducer, PlainReducer, Reducer
from easgd.exchange.collective.runner import BackgroundRunner, Mark, seconds_between
from easgd.util.errors import ExchangeError

logger = logging.getLogger("easgd")

# What each rank tells the others with its gap.
DISTANCE, IS_TRAINING, STEP_SECONDS, TRANSFER_SECONDS = range(NOTES := 4)


class AllReduceExchange:
    is_urgent = False

    def __init__(
        self,
        ranks: RankGroup,
        center: Tensor,
        rates: rule.Rates,
        codec: Codec | None,
        state: ElasticState,
        counters: Counters,
    ) -> None:
        self._ranks, self._rates, self._health, self._counters = ranks, rates, state.health, counters
        self._reducer: Reducer
        if codec is None:
            self._reducer, state.remainders = PlainReducer(ranks, center, NOTES), {}
        else:
            shard = f"{ranks.rank} of {ranks.size}"  # under another worker count, a saved one fits no shard
            self._reducer = encoded = EncodedReducer(ranks, center, NOTES, codec, state.remainders.get(shard))
            state.remainders = {shard: encoded.remainder}
        self.center, self.gap = center, self._reducer.gap
        self._runner = BackgroundRunner[Tensor](
            center.device, blocks_host=not (center.is_cuda and ranks.device.type == "cuda")
        )
        self._host_notes = torch.empty(
            ranks.size, NOTES, dtype=self._reducer.own_notes.dtype, device="cpu", pin_memory=center.is_cuda
        )
        self._in_flight: Callable[[], tuple[Tensor, float]] | None = None
        self._failure: ExchangeError | None = None
        self._ranks_training = ranks.size
        self._identical_rounds = 0
        self._transfer_steps: float | None = None
        self._step_seconds = self._transfer_seconds = 0.0
        self._steps = 0
        self._sent_at: Mark | None = self._runner.mark()
        self._last_period: tuple[Mark, Mark, int] | None = None

    def collect(self, *, last: bool = False) -> Round:
        if self._failure:
            raise self._failure
        now = self._runner.mark()
        self._complete()
        if self._sent_at is not None and not self._steps:  # with no delay, the steps are still to come
            self._sent_at = self._runner.mark()
        elif self._sent_at is not None:
            if self._last_period:  # a device has yet to reach the end of this one
                self._step_seconds = seconds_between(*self._last_period[:2]) / self._last_period[2]
            self._last_period, self._sent_at = (self._sent_at, now, self._steps), None
        restart = self._ranks.name(self._ranks.rank) in self._health.workers_to_reset()
        transfer_steps, self._transfer_steps = self._transfer_steps, None
        return Round(self._rates, restart, transfer_steps)

    def round_gap(self) -> None:
        self._reducer.round_gap()

    def send(self, distance: Tensor, *, last: bool = False) -> None:
        notes = self._reducer.own_notes
        notes[DISTANCE].copy_(distance)
        notes[IS_TRAINING].fill_(not last)
        notes[STEP_SECONDS].fill_(self._step_seconds)
        notes[TRANSFER_SECONDS].fill_(self._transfer_seconds)
        self._steps, self._sent_at = 0, self._runner.mark()
        self._in_flight = self._runner.start(self._move_center)
        self._counters.bytes_sent += self._reducer.bytes_sent

    def note_step(self, steps_left: int) -> None:
        self._steps += 1

    def latest_center(self) -> Tensor:
        self._complete()
        return self.center

    def leave(self) -> Round | None:
        turn, distance = self.collect(), self._counters.distance
        while self._ranks_training:
            self.gap.zero_()
            self.round_gap()
            self.send(self.gap.new_zeros(()), last=True)
            self.collect()
        self._counters.distance = distance
        self._ranks.release()
        return turn if turn.restart else None

    def close(self) -> None:
        with suppress(ExchangeError):
            self._complete()

    def _move_center(self) -> Tensor:
        return self._host_notes.copy_(self._reducer.move(self.center, self._rates.center_rate), non_blocking=True)

    def _complete(self) -> None:
        """Wait for the exchange in flight, if there is one, and read its notes."""
        if self._in_flight is None:
            return
        try:
            with self._counters.waiting(), self._ranks.failures("exchanging"):
                notes, self._transfer_seconds = self._in_flight()
        except ExchangeError as error:
            self._failure, self._in_flight = error, None
            raise
        self._in_flight = None
        distances, is_training, step_seconds, transfer_seconds = notes.T.tolist()
        self._ranks_training = int(sum(is_training))
        self._counters.distance = distances[self._ranks.rank]
        self._health.record([self._ranks.name(rank) for rank, d in enumerate(distances) if not math.isfinite(d)])
        self._warn_if_identical(distances)
        # The slowest rank sets the pace. It also joins each transfer last, so its time holds no waiting for others.
        self._transfer_steps = min(transfer_seconds) / max(step_seconds) if max(step_seconds) else None

    def _warn_if_identical(self, distances: list[float]) -> None:
        if len(distances) > 1 and len(set(distances)) == 1 and 0 < distances[0] < math.inf:
            self._identical_rounds += 1
            if self._identical_rounds == 3 and self._health.exchanges <= 4:
                logger.warning(
                    "All ranks hold the same weights. Either something still averages their gradients, such as a "
                    "framework's DistributedDataParallel, or they are given the same data."
                )
