"""The synchronous exchange: one all-reduce for each fragment, running behind the steps until its next turn.

A worker's move needs only the old center, and nobody needs the new one until that fragment is next collected. So the
center moves in the background too, and the result is bit for bit that of a blocking exchange.
"""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from easgd.core.codec import TILE, OffsetVector
from easgd.core.fragments import Fragment
from easgd.core.staging import CPU
from easgd.exchange.base import ExchangeContext, Parts, Restart, Round, Update
from easgd.exchange.collective.group import RankGroup
from easgd.exchange.collective.reducers import (
    DISTANCE,
    IS_TRAINING,
    NOTES,
    STEP_SECONDS,
    TRANSFER_SECONDS,
    EncodedReducer,
    PlainReducer,
    Reducer,
)
from easgd.exchange.collective.runner import BackgroundRunner, Running, StreamRunner, ThreadRunner
from easgd.rules.guard import Yardstick, is_dropped, root_mean_square
from easgd.util.errors import ExchangeError

logger = logging.getLogger("easgd")


@dataclass(frozen=True)
class _InFlight:
    running: Running
    buffer: Tensor
    notes: Tensor
    is_filler: bool


class AllReduceExchange:
    """`device` is where the collectives work. Ranks act on a transfer's notes only when they collect its fragment,
    and not when it happens to end, so they all take the same decisions at the same steps."""

    is_urgent = False
    others_training = 0
    _note_count = NOTES

    def __init__(self, context: ExchangeContext, ranks: RankGroup, center: Tensor, device: torch.device) -> None:
        self._context = context
        self._ranks = ranks
        self._center = center
        self._device = device
        self._fragments = context.fragments
        self._health = context.state.health
        options = context.options
        self._rates = options.coupling.synchronous_rates(ranks.size)
        self._tile = TILE if device == CPU else context.stripes.tile
        self._reducers = self._build_reducers()
        self._pool = context.staging.pool(torch.uint8 if self._reducers[0].codec else center.dtype, center.device)
        self._runner: BackgroundRunner
        self._runner = (
            StreamRunner(context.staging, options.timeout) if device.type == "cuda" else ThreadRunner(context.staging)
        )
        self._buffers: dict[int, Tensor] = {}
        self._in_flight: dict[Fragment, _InFlight] = {}
        self._failure: ExchangeError | None = None
        self._last_sent = self._fragments[0]
        self._ranks_training = ranks.size
        self._identical_rounds = 0
        self._seconds = [0.0] * len(self._fragments)
        """How long each fragment's last transfer ran."""
        self._center_sizes = context.empty(len(self._fragments), CPU).zero_()
        """The root mean square of each fragment of the center."""
        self._unread_transfer_steps: dict[Fragment, float] = {}
        self._transfer_steps: float | None = None

    def _build_reducers(self) -> list[Reducer]:
        context = self._context
        ranks = self._ranks
        rate = self._rates.center_rate
        codec = self._context.options.codec
        centers = self._centers()
        saved = context.state.remainders
        context.state.remainders = {}
        if codec is None:
            return [PlainReducer(ranks, center, rate, self._tile) for center in centers]
        pairs = zip(centers, self._remainders(saved), strict=True)
        return [EncodedReducer(ranks, center, rate, self._tile, codec, remainder) for center, remainder in pairs]

    def _centers(self) -> list[Tensor]:
        return [self._center[fragment.kept] for fragment in self._fragments]

    def _remainders(self, saved: dict[str, Tensor], kind: str = "residuals") -> list[Tensor]:
        """For the part of each fragment that this rank adds up. An island saved them by name, a plain worker by key."""
        context = self._context
        ranks = self._ranks
        count = len(self._fragments)
        named = context.state.named.pop(kind, None)
        sums = context.sums.setdefault(kind, {})
        for fragment in self._fragments:
            # Under another count of ranks or fragments, a saved remainder fits no shard.
            key = "average " * (kind == "averages") + f"{ranks.rank} of {ranks.size}"
            key += f", fragment {fragment.index} of {count}" * (count > 1)
            key += f", stripe {fragment.rank} of {fragment.ranks}" * (fragment.ranks > 1)
            remainder = context.empty(EncodedReducer.shard_size(len(fragment.own), ranks.size), self._center.device)
            context.state.remainders[key] = remainder.copy_(saved[key]) if key in saved else remainder.zero_()
            sums[fragment] = (offset := ranks.rank * len(remainder)), remainder
            if named:
                stripe = remainder.new_zeros(len(fragment.own))
                own = context.stripes.read_(stripe, fragment, named.or_zeros(context.layout))[offset:][: len(remainder)]
                remainder[: len(own)] = own
        return [remainder for _, remainder in sums.values()]

    def collect(self, fragment: Fragment, *, last: bool = False) -> Round:
        if self._failure:
            raise self._failure
        self._complete(fragment)
        self._transfer_steps = self._unread_transfer_steps.pop(fragment, self._transfer_steps)
        workers = []
        unread = self._health.unread
        for offset in sorted(offset for offset in unread if fragment.start <= offset < fragment.stop):
            self._health.exchanges += offset == 0
            self._warn_if_identical(list(unread[offset].values()))
            workers += self._judge(fragment, unread.pop(offset))
        if self._center.is_cpu:
            self._measure_center(fragment)
        yardstick = Yardstick(float(self._center_sizes[fragment.index]), self._health.exchanges)
        if self._ranks.name(self._ranks.rank) not in workers:
            return Round(self._rates, yardstick=yardstick)
        self._settle()
        return Round(self._rates, "diverged", yardstick=yardstick)

    def _measure_center(self, fragment: Fragment) -> None:
        size = root_mean_square(self._context.parameters_in(fragment, self._center[fragment.kept]))
        self._center_sizes[fragment.index].copy_(size, non_blocking=size.is_cuda)

    def _judge(self, fragment: Fragment, distances: dict[str, float]) -> list[str]:
        """Returns the workers to reset."""
        guard = self._context.state.guard
        accepted = [name for name, d in distances.items() if not is_dropped(d)]
        # The largest, because the center's moves, and so every rank's next gap, are at most about that.
        if accepted:
            worker = max(accepted, key=distances.__getitem__)
            guard.note_accepted(worker, fragment.start, distances[worker], fragment is self._fragments[-1])
        workers = self._health.workers_to_reset(distances, later_in_flight=len(self._fragments) - 1)
        if workers and all(distance <= 0 for distance in distances.values()):
            guard.note_everyone_jumped()
        return workers

    def center(self, fragment: Fragment) -> OffsetVector:
        return OffsetVector(self._center[fragment.kept])

    def new_update(self, fragment: Fragment) -> Update:
        for other in [other for other, entry in self._in_flight.items() if entry.running.done()]:
            self._complete(other)  # which frees its buffer
        reducer = self._reducers[fragment.index]
        buffer = self._buffers[fragment.index] = self._pool.take(reducer.buffer_size)
        return Update(fragment, buffer[: reducer.data_size], self._context.empty(1, buffer.device), reducer.codec)

    def send(self, update: Update, *, leaving: bool = False, is_filler: bool = False) -> None:
        fragment = update.fragment
        device = self._device
        reducer = self._reducers[fragment.index]
        buffer = self._buffers.pop(fragment.index)
        notes = self._context.empty(self._ranks.size * self._note_count, CPU).view(-1, self._note_count)
        figures = self._figures(update, leaving)

        def move_center() -> None:
            update.prepare()
            own = torch.empty(self._note_count, dtype=notes.dtype, device=device)
            own[DISTANCE : DISTANCE + 1].copy_(update.distance, non_blocking=True)
            for column, figure in figures.items():  # a tensor made from a list would wait for the device
                own[column].fill_(figure)
            notes.copy_(
                reducer.move_center(buffer.to(device, non_blocking=True), own), non_blocking=device.type == "cuda"
            )
            if not self._center.is_cpu:  # reading it in `collect` would wait for the device
                self._measure_center(fragment)

        uses = [buffer, update.distance, self._center, *self._context.state.remainders.values()]
        self._in_flight[fragment] = _InFlight(self._runner.start(move_center, uses), buffer, notes, is_filler)
        self._last_sent = fragment
        self._context.counters.bytes_sent += reducer.bytes_sent * fragment.ranks

    def _figures(self, update: Update, leaving: bool) -> dict[int, float]:
        return {
            IS_TRAINING: not leaving,
            STEP_SECONDS: self._context.stopwatch.step_seconds,
            TRANSFER_SECONDS: sum(self._seconds) if all(self._seconds) else 0.0,
        }

    def note_step(self) -> None:
        pass

    def prefetch(self, steps_left: Callable[[Fragment], int]) -> None:
        pass

    def transfer_steps(self) -> float | None:
        steps = self._transfer_steps
        self._transfer_steps = None
        return self._context.island.decide("choosing a period", lambda: steps)

    def latest_center(self) -> Parts:
        self._settle()
        yield from self._context.stripes.spread_all(self._center)

    saved_center = latest_center

    def leave(self) -> tuple[Tensor, Restart | None]:
        """Other ranks may still be training. Until they have all left, this one joins their all-reduces with zeros."""
        first = self._last_sent.index + 1
        restarts = [self.collect(fragment).restart for fragment in self._fragments[first:] + self._fragments[:first]]
        while self._ranks_training:
            self._send_zeros(fragment := self._fragments[(self._last_sent.index + 1) % len(self._fragments)])
            self.collect(fragment)
        self._ranks.release()
        return self._center, next(filter(None, restarts), None)

    def close(self) -> None:
        with suppress(ExchangeError):
            self._complete_all()

    def _send_zeros(self, fragment: Fragment) -> None:
        filler = self.new_update(fragment)
        filler.data.zero_()
        filler.distance.zero_()
        self.send(filler, leaving=True, is_filler=True)

    def _settle(self) -> None:
        """Before the whole center is read."""
        self._complete_all()

    def _complete_all(self) -> None:
        for fragment in list(self._in_flight):
            self._complete(fragment)

    def _complete(self, fragment: Fragment) -> None:
        """Wait for the fragment's transfer, if there is one, and keep its notes until it is collected."""
        if (entry := self._in_flight.get(fragment)) is None:
            return
        try:
            with self._context.stopwatch.waiting(), self._ranks.failures("exchanging", only=TimeoutError):
                self._seconds[fragment.index] = entry.running.result()
        except ExchangeError as error:
            self._failure = error
            self._in_flight = {}
            raise
        del self._in_flight[fragment]
        self._pool.give(entry.buffer)
        distances, is_training, *_ = entry.notes.T.tolist()
        self._health.unread[fragment.start] = {self._ranks.name(rank): d for rank, d in enumerate(distances)}
        if fragment == self._last_sent:
            self._ranks_training = int(sum(is_training))
        if not entry.is_filler:
            self._context.counters.distances[fragment.index] = abs(distances[self._ranks.rank])
        self._read_notes(fragment, entry.notes)

    def _read_notes(self, fragment: Fragment, notes: Tensor) -> None:
        step_seconds = notes[:, STEP_SECONDS].tolist()
        transfer_seconds = notes[:, TRANSFER_SECONDS].tolist()
        # The slowest rank sets the pace. It also joins each transfer last, so its time holds no waiting for others.
        if min(transfer_seconds) and max(step_seconds):
            self._unread_transfer_steps[fragment] = min(transfer_seconds) / max(step_seconds)

    def _warn_if_identical(self, distances: list[float]) -> None:
        if len(distances) > 1 and len(set(distances)) == 1 and 0 < distances[0] < math.inf:
            self._identical_rounds += 1
            if self._identical_rounds == 3 * len(self._fragments) and self._health.exchanges <= 4:
                logger.warning(
                    "All ranks hold the same weights. Either something still averages their gradients, such as a "
                    "framework's DistributedDataParallel, or they are given the same data."
                )
