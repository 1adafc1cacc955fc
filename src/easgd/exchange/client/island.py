"""An island's exchange with a center. The leader has a plain worker's, and every rank acts on its answers."""

from collections.abc import Callable
from concurrent.futures import Future
from itertools import count
from typing import Any, TypeVar

import torch
from torch import Tensor

from easgd.core.codec import Codec, OffsetVector
from easgd.core.fragments import Fragment
from easgd.core.staging import CPU
from easgd.core.step_length import Length
from easgd.core.wire import Wire
from easgd.exchange.base import ExchangeContext, Parts, Restart, Round, Update
from easgd.exchange.client.exchange import Download, ServerExchange
from easgd.exchange.client.island_store import IslandDownload, IslandStore, StripeServer
from easgd.exchange.client.store import LocalStore, Store
from easgd.exchange.client.streaming import StreamingServerExchange
from easgd.exchange.client.transfer_lane import OtherOrderError
from easgd.protocol import messages as m
from easgd.rules.pacing import WIRES, Transit

T = TypeVar("T")


class IslandExchange:
    def __init__(self, context: ExchangeContext, store: LocalStore, build: Callable[[Store], ServerExchange]) -> None:
        """`build` makes the leader's exchange."""
        self._context = context
        self._island = context.island
        self._store = store
        assert self._island.relay
        self._server = StripeServer(store)
        self._spread_store = IslandStore(store, self._island.relay)
        self._pool = context.staging.pool(torch.uint8 if context.options.is_encoded else store.dtype, CPU)
        self._numbers = count(1)
        self.is_open = True
        self.wish: Wire = context.options.codec.wire if context.options.codec else WIRES[0]
        self.share = self.patience = 0.0
        self.length = Length()
        self.others_training = 0
        self._leader: Any = self._island.lead("joining the center", lambda: build(self._spread_store))
        self._island.relay.answer_with(self._server)  # only now has an earlier exchange surely ended

    def join(self, identity: m.Identity, offers_template: bool) -> bool:
        def join(leader: ServerExchange) -> bool | list[str]:
            try:
                return leader.join(identity, offers_template)
            except OtherOrderError as error:
                return error.names

        if isinstance(answer := self._hand_over("joining the center", join), list):
            raise OtherOrderError("the center", answer)
        return answer

    @property
    def is_urgent(self) -> bool:
        return self._ask("taking a step", lambda leader: leader.is_urgent)

    def collect(self, fragment: Fragment, *, last: bool = False) -> Round | None:
        return self._hand_over("exchanging", lambda leader: leader.collect(fragment, last=last))

    def center(self, fragment: Fragment) -> OffsetVector:
        return self._store.view(fragment)

    def new_update(self, fragment: Fragment) -> Update:
        own: list[Update] = []

        def begin(leader: ServerExchange) -> tuple[Wire | None, list[int]]:
            own.append(update := leader.new_update(fragment))
            return update.codec.wire if update.codec else None, leader.updates_in_flight()

        wire, in_flight = self._ask("exchanging", begin)
        for number in self._server.updates.keys() - in_flight:
            done = self._server.updates.pop(number)
            if not own:
                self._pool.give(done.data)
        if own:
            return own[0]
        codec = Codec(wire) if wire else None
        size = codec.bytes_for(len(fragment.own)) if codec else len(fragment.own)
        return Update(fragment, self._pool.take(size), self._context.empty(1, CPU), codec)

    def send(self, update: Update, *, leaving: bool = False) -> None:
        update.number = next(self._numbers)
        self._server.updates[update.number] = update
        self._hand_over("exchanging", lambda leader: leader.send(update, leaving=leaving))

    def note_step(self) -> None:
        counters = self._context.counters

        def note(leader: ServerExchange) -> tuple[int, dict[int, float]]:
            leader.note_step()
            return counters.bytes_sent, counters.distances

        sent, distances = self._ask("ending a step", note)
        if not self._island.is_leader:
            counters.bytes_sent = sent
            counters.distances = distances

    def prefetch(self, steps_left: Callable[[Fragment], int]) -> None:
        if self._leader:
            self._leader.prefetch(steps_left)

    def transfer_steps(self) -> float | None:
        return self._ask("choosing a period", lambda leader: leader.transfer_steps())

    def is_back(self, fragment: Fragment) -> bool:
        return self._ask("looking for arrivals", lambda leader: leader.is_back(fragment))

    def transit(self, fragment: Fragment) -> Transit:
        return self._ask("looking for arrivals", lambda leader: leader.transit(fragment))

    def begin_last_round(self, fragment: Fragment) -> bool:
        return self._ask("finishing", lambda leader: leader.begin_last_round(fragment))

    def start_download(self, source: m.Source) -> Download:
        stripes = self._context.empty(self._context.stripes.size, CPU)
        number = next(self._numbers)
        self._server.downloads[number] = stripes
        self._island.poll("fetching the center", lambda: None)
        future: Future[Any] = Future()
        if self._leader:
            future = self._leader.download(source, 0, IslandDownload(self._spread_store, number))

        def drop() -> None:
            future.cancel()
            self._server.downloads.pop(number, None)

        def center() -> Tensor:
            self._island.lead("fetching the center", lambda: self._leader.complete(future))
            drop()
            return self._context.stripes.to_flat(stripes)

        return Download(future, center, drop)

    def latest_center(self) -> Parts | Tensor:
        download = self.start_download("latest")
        if self._ask("fetching the center", lambda leader: leader.has_arrived(download.future)):
            return download.center()
        download.drop()
        return self.saved_center()

    def saved_center(self) -> Parts:
        return self._store.parts(self._context.stripes)

    def leave(self) -> tuple[Tensor, Restart | None] | None:
        def leave(leader: ServerExchange) -> tuple[Restart | None, int, int] | None:
            left = leader.leave()
            return left and (left[1], leader.others_training, self._context.counters.bytes_sent)

        if (left := self._hand_over("finishing", leave)) is None:
            return None
        restart, self.others_training, self._context.counters.bytes_sent = left
        self.close()
        return self._store.values, restart

    def close(self) -> None:
        self.is_open = False
        if self._leader:
            self._leader.close()

    def _hand_over(self, doing: str, action: Callable[[StreamingServerExchange], T]) -> T:
        """For what may start a transfer, which must follow all that any rank has so far done with its memory."""
        self._server.barrier = self._context.staging.barrier()
        self._island.poll(doing, lambda: None)
        return self._ask(doing, action)

    def _ask(self, doing: str, question: Callable[[StreamingServerExchange], T]) -> T:
        def ask() -> T:
            if not isinstance(leader := self._leader, StreamingServerExchange):
                return question(leader)
            leader.wish = self.wish
            leader.patience = self.patience
            answer = question(leader)
            self.share = leader.share
            self.length = leader.length
            return answer

        return self._island.decide(doing, ask)
