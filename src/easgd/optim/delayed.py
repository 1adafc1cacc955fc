"""The delayed rule: send a snapshot after the local step, and later pull the worker by its gap to the new center."""

import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from easgd.core.codec import Codec, OffsetVector
from easgd.core.fragments import Fragment, tiles
from easgd.exchange.base import Exchange, ExchangeContext, Restart, Round, Update
from easgd.exchange.state import DelayedState, NamedRuns
from easgd.optim.local import LocalStep
from easgd.optim.small_snapshot import SmallSnapshot
from easgd.optim.stepper import Stepper
from easgd.rules.delayed import DelayedCoupling, add_center_momentum_
from easgd.rules.elastic import pull_worker_


class DelayedStepper(Stepper):
    def __init__(self, context: ExchangeContext, exchange: Exchange, local: LocalStep) -> None:
        super().__init__(context, exchange, local)
        assert isinstance(context.options.coupling, DelayedCoupling)
        self._coupling = context.options.coupling
        self._pool = self.staging.pool(self.layout.dtype, self.staging.state_device)
        self._small = [SmallSnapshot.if_suited(context, fragment) for fragment in context.fragments]
        saved = self.state.delayed
        named = {kind: runs for kind, runs in self.state.named.items() if kind in vars(saved)}
        self.state.delayed = DelayedState()
        self.state.named = {}
        for fragment in context.fragments:
            context.states[fragment.index].was_sent = bool(saved.snapshots or saved.trails or named)
            self._load(fragment, saved, named)

    def restart(self, reason: Restart) -> None:
        self._forget_pulls()
        super().restart(reason)

    def settle(self) -> None:
        for own in self.context.states:
            own.finish_preparing()
        super().settle()

    def exchange_all(self, last: bool = False) -> None:
        # With a short delay only a few pulls are owed. Making them first frees their snapshots' memory.
        if last and self._coupling.delay is not None:
            self.state.delayed.pull_at = dict.fromkeys(self.state.delayed.pull_at, self.state.step)
            self.pull_if_due()
        super().exchange_all(last)

    def pull_if_due(self, before: list[Fragment] | None = None) -> None:
        """With `before`, only the pulls that are not part of those fragments' exchanges."""
        for fragment in self._fragments(self.schedule.in_turn()):
            is_due = self.state.delayed.pull_at.get(fragment.start, self.state.step + 1) <= self.state.step
            if is_due and fragment not in (before or ()):
                self._collect_and_pull(fragment)

    def _collect_and_pull(self, fragment: Fragment, last: bool = False) -> None:
        with self._exchanging():
            if collected := self._collect(fragment, last):
                with self._center_on_device(fragment) as center:
                    self._pull(fragment, center, collected)

    def _forget_pulls(self) -> None:
        for own in self.context.states:
            own.finish_preparing()
            own.was_sent = False
        for fragment in self.context.fragments:
            if (snapshot := self.state.delayed.snapshots.get(fragment.start)) is not None:
                self._release(fragment, snapshot)
        self.state.delayed = DelayedState()

    def _step(self, local_step: Callable[[], Any]) -> Any:
        loss = local_step()
        self.state.step += 1
        due = self._fragments(self.schedule.due(self.state.step))
        self.pull_if_due(before=due)  # which frees their snapshots' memory for the new ones
        for fragment in due:
            self._exchange(fragment, last=False, leaving=False)
        if self._coupling.delay == 0:
            self.pull_if_due()
        return loss

    def _steps_until_collected(self, fragment: Fragment) -> int:
        step = self.state.step + 1  # this rule collects after the local step
        steps = self.schedule.steps_left(fragment.index, step)
        return max(0, min(steps, self.state.delayed.pull_at.get(fragment.start, step + steps) - step))

    def _exchange(self, fragment: Fragment, *, last: bool, leaving: bool) -> None:
        with self._exchanging():
            if (collected := self._collect(fragment, last)) is None:
                self.context.states[fragment.index].has_missed_turn = True
                return self._advance()
            with self._center_on_device(fragment) as center:
                self._pull(fragment, center, collected)
                update = self._take_snapshot(fragment, center, collected, last)
            self._send(update, collected, leaving)
            self._advance()
        if not last:
            delay = self.schedule.tau if self._coupling.delay is None else self._coupling.delay
            self.state.delayed.pull_at[fragment.start] = self.state.step + delay
        return None

    def _pull(self, fragment: Fragment, center: OffsetVector, collected: Round) -> None:
        """x -= alpha (snapshot - center), if this fragment is owed a pull."""
        self.context.states[fragment.index].finish_preparing()
        if (snapshot := self.state.delayed.snapshots.pop(fragment.start, None)) is None:
            return
        del self.state.delayed.pull_at[fragment.start]
        # A center that has restarted from an older snapshot would pull the worker back to that.
        if collected.holds_last_gap and (small := self._small[fragment.index]):
            snapshot.sub_(center.read(slice(0, len(fragment))))
            weights, gaps = small.views()
            pull_worker_(weights, gaps, collected.rates.alpha, self.state.step // self.schedule.tau)
        elif collected.holds_last_gap:
            scratch = self._scratch(fragment)
            with self.staging.on_device(snapshot) as staged:

                def gap_at(span: slice) -> Tensor:
                    return torch.sub(staged[span], center.read(span, scratch), out=scratch[: span.stop - span.start])

                self._pull_(fragment, gap_at, collected)
        if collected.holds_last_gap:
            self.layout.clamp_variances()
        self._release(fragment, snapshot)

    def _new_snapshot(self, fragment: Fragment) -> Tensor:
        small = self._small[fragment.index]
        return small.values if small else self._pool.take(len(fragment.own))

    def _release(self, fragment: Fragment, snapshot: Tensor) -> None:
        if not self._small[fragment.index]:
            self._pool.give(snapshot)

    def _take_snapshot(self, fragment: Fragment, center: OffsetVector, collected: Round, last: bool) -> Update:
        update = self.exchange.new_update(fragment)
        snapshot = self._new_snapshot(fragment)
        trail, is_new_trail = self._trail_for(fragment, collected, last)
        with ExitStack() as stack:
            staged = stack.enter_context(self.staging.on_device(snapshot, read=False, write=not last))
            data = stack.enter_context(self.staging.on_device(update.data, read=False, write=True))
            if trail is not None:
                trail = stack.enter_context(self.staging.on_device(trail, read=not is_new_trail, write=True))
            if small := self._small[fragment.index]:
                small.take()
            else:
                self.stripes.read_(staged, fragment)
            distance = update.distance
            leads = self._leads()
            codec = update.codec
            limit, judges_buffers = self._limit(fragment, collected)

            def prepare() -> None:
                distance.copy_(
                    self._to_gap_(staged, fragment, center, leads, limit, judges_buffers), non_blocking=staged.is_cuda
                )
                self._to_update_(staged, fragment, center, data, codec, trail, is_new_trail, collected.rates.beta)

            # Only the copy and the leads need live tensors. On a CPU the rest is slow, so it runs in the background,
            # unless it has an island's collectives in it.
            if staged.is_cpu and not (last or leads or self.island.size > 1):
                update.prepare = self.context.states[fragment.index].prepare = _Once(prepare)
            else:
                prepare()
        if last:
            self._release(fragment, snapshot)
        else:
            self.state.delayed.snapshots[fragment.start] = snapshot
        return update

    def _trail_for(self, fragment: Fragment, collected: Round, last: bool) -> tuple[Tensor | None, bool]:
        """The fragment's trail if this update gets center momentum, and whether that trail has no values yet."""
        trails = self.state.delayed.trails
        # After a skipped exchange or a new join, the gap holds several periods' progress. Momentum on top of that would
        # overshoot, and so would momentum on the last update, which no later one corrects.
        own = self.context.states[fragment.index]
        is_unusual = own.was_sent and (own.has_missed_turn or not collected.holds_last_gap)
        own.was_sent = True
        own.has_missed_turn = False
        if last or is_unusual or not self._has_momentum(fragment):
            trails.pop(fragment.start, None)
            return None, False
        if is_new := fragment.start not in trails:
            trails[fragment.start] = self._new_trail(fragment)
        return trails[fragment.start], is_new

    def _has_momentum(self, fragment: Fragment) -> bool:
        """Only parameters get momentum, and they come first. A variance that overshot would fall below zero."""
        return bool(self._coupling.center_momentum) and fragment.start < self.layout.parameter_size

    def _new_trail(self, fragment: Fragment) -> Tensor:
        size = max(0, min(fragment.own.stop, self.layout.parameter_size) - fragment.own.start)
        return self.context.empty(size, self.staging.state_device)

    def _to_gap_(
        self,
        values: Tensor,
        fragment: Fragment,
        center: OffsetVector,
        leads: list[Tensor | None],
        limit: float,
        judges_buffers: bool,
    ) -> Tensor:
        """Turns a copy of the weights into their gap, and returns its norm."""
        scratch = self._scratch(fragment)
        squares = []
        for span in self.stripes.tiles(fragment):
            gap = values[span].sub_(center_tile := center.read(span, scratch))
            self.stripes.subtract_(gap, fragment, span, leads)
            squares.append(self._squares(gap, center_tile, fragment.own.start + span.start, judges_buffers))
        return self._screen_(values, squares, limit)

    def _to_update_(
        self,
        values: Tensor,
        fragment: Fragment,
        center: OffsetVector,
        data: Tensor,
        codec: Codec | None,
        trail: Tensor | None,
        is_new_trail: bool,
        beta: float,
    ) -> None:
        """Writes the gap in `values` to `data`, and leaves in `values` the snapshot as the center will understand it.

        The pull uses that one, so what an encoding drops stays in the weights.
        """
        scratch = self._scratch(fragment)
        for span in tiles(len(fragment.own), self.stripes.tile):
            gap = values[span]
            center_tile = center.read(span, scratch)
            addition = None
            if trail is not None and (size := len(trail[span])):
                if is_new_trail:
                    trail[span].copy_(center_tile[:size])
                momentum = self._coupling.center_momentum
                addition = add_center_momentum_(gap[:size], center_tile[:size], trail[span], momentum, beta)
            if codec:
                codec.decode(codec.encode_(gap, codec.part(data, span)), gap)
            else:
                data[span].copy_(gap)
            gap.add_(center_tile)
            if addition is not None:
                gap[: len(addition)].sub_(addition)

    def _load(self, fragment: Fragment, saved: DelayedState, named: Mapping[str, NamedRuns]) -> None:
        """Cuts this fragment's state from the saved one, whose fragments may be others.

        Where nothing was saved it takes the center's values: such a snapshot pulls by zero, and such a trail rests.
        """

        def cut(kind: str, offsets: list[int], out: Tensor) -> Tensor:
            if kind in named:
                return self.stripes.read_(out, fragment, named[kind].for_layout(self.layout))
            out.copy_(self.exchange.center(fragment).read(slice(0, len(out))))
            first = fragment.own.start
            runs = getattr(saved, kind)
            for offset in offsets:
                if (start := max(offset, first)) < (stop := min(offset + len(runs[offset]), first + len(out))):
                    out[start - first : stop - first].copy_(runs[offset][start - offset : stop - offset])
            return out

        def overlapping(kind: str) -> list[int]:
            runs = getattr(saved, kind)
            lengths = named[kind].lengths if kind in named else {at: len(run) for at, run in runs.items()}
            return [at for at, length in lengths.items() if at < fragment.stop and at + length > fragment.start]

        delayed = self.state.delayed
        if offsets := overlapping("snapshots"):
            delayed.snapshots[fragment.start] = cut("snapshots", offsets, self._new_snapshot(fragment))
            delayed.pull_at[fragment.start] = min(saved.pull_at[offset] for offset in offsets)
        if (offsets := overlapping("trails")) and self._has_momentum(fragment):
            delayed.trails[fragment.start] = cut("trails", offsets, self._new_trail(fragment))


class _Once:
    """An action that runs once, on whichever thread needs it first. Others wait for it."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action: Callable[[], None] | None = action
        self._lock = threading.Lock()

    def __call__(self) -> None:
        with self._lock:
            action = self._action
            self._action = None
            if action:
                action()
