"""The ranks of an island, and how they take each decision together.

All ranks run the same code. Whatever depends on a clock or on the center, only the first of them, the leader, finds
out, and it tells the others. So they go through the same steps, and an error on one is raised on all.
"""

import logging
import pickle
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor

from easgd.exchange.collective.group import RankGroup
from easgd.exchange.island.relay import Relay
from easgd.util.clock import SYSTEM_CLOCK, Timer
from easgd.util.errors import DivergedError, ExchangeError, UsageError
from easgd.util.memory import bytes_of, tensor_of

logger = logging.getLogger("easgd")
T = TypeVar("T")

FRAME_BYTES = 512
"""Nearly every message fits in one, and then takes a single collective."""
LONELY_SECONDS = 30.0
_STILL_BUSY = "still busy"


class Island:
    """Without `ranks` it is a plain worker, for which nothing here costs anything."""

    def __init__(self, ranks: RankGroup | None = None, relay: Relay | None = None) -> None:
        self.ranks = ranks or RankGroup(None, 0.0, alone=True)
        self.relay = relay
        self.rank = self.ranks.rank
        self.size = self.ranks.size
        self.is_leader = self.ranks.rank == 0
        self.is_plain = ranks is None
        """Unlike an island of one rank, which saves its state in a form that larger ones can load."""
        self._sending = threading.Lock()
        self._busy: Timer | None = None
        if self.size > 1 and self.is_leader:
            arguments = weakref.ref(self), self.ranks.timeout / 4
            threading.Thread(target=_reassure, args=arguments, name="easgd-island", daemon=True).start()

    def decide(self, doing: str, choose: Callable[[], T]) -> T:
        """The leader's result, on every rank. `doing` must be the same on all, and completes any error."""
        if self.size == 1:
            return choose()
        result: T = self.poll(doing, choose if self.is_leader else _nothing)[0]  # type: ignore[assignment]
        return result

    def lead(self, doing: str, action: Callable[[], T]) -> T | None:
        """Like `decide`, but the result stays with the leader."""
        return self.each(doing, action if self.is_leader else _nothing)

    def each(self, doing: str, action: Callable[[], T]) -> T:
        """Every rank gets its own result. If one fails, all do."""
        kept: list[T] = []
        self.poll(doing, lambda: kept.append(action()))
        return kept[0]

    def meet(self, call: str) -> None:
        """At the start of a public method, which a user might call on one rank only."""
        if self.size > 1:
            message = "%s has waited %g s in %s for the rest of its island. Every rank of an island must call it."
            arguments = message, self.ranks.name(self.rank), LONELY_SECONDS, call
            warning = threading.Timer(LONELY_SECONDS, logger.warning, arguments)
            warning.start()
            try:
                self.poll(f"in {call}, which every rank of an island must call", _nothing)
            finally:
                warning.cancel()

    def poll(self, doing: str, find: Callable[[], T]) -> list[T]:
        """Every rank's result, in rank order."""
        if self.size == 1:
            return [find()]
        self._busy = Timer()
        value = failure = None
        try:
            value = find()
        except Exception as error:  # raised below, once the others know
            failure = error
        with self._sending:
            self._busy = None
            try:
                while (messages := self._swap((doing, value, failure and _portable(failure))))[0][0] == _STILL_BUSY:
                    pass
            except ExchangeError as lost:
                raise failure or lost from None
        if failure:
            raise failure
        for rank, (theirs, _, their_failure) in enumerate(messages):
            if theirs != doing:
                here = self.ranks.name(self.rank)
                there = self.ranks.name(rank)
                raise UsageError(f"an island's ranks must go in step, but {here} is {doing}, and {there} is {theirs}")
            if their_failure:
                raise their_failure
        return [value for _, value, _ in messages]

    def sum(self, tensor: Tensor) -> Tensor:
        """Added up in one order, so that it is the same on every rank to the last bit."""
        return self.all_gather(tensor.reshape(-1)).sum(0).view(tensor.shape) if self.size > 1 else tensor

    def all_gather(self, row: Tensor) -> Tensor:
        return self.ranks.all_gather(row.to(self._device_for(row)), "sharing weights in its island").to(row.device)

    def all_to_all(self, rows: Tensor) -> Tensor:
        return self.ranks.all_to_all(rows.to(self._device_for(rows)), "sharing weights in its island").to(rows.device)

    def _device_for(self, tensor: Tensor) -> torch.device:
        return tensor.device if self.ranks.backends.get(tensor.device.type) == "nccl" else torch.device("cpu")

    def _swap(self, message: tuple[str, Any, Exception | None]) -> list[Any]:
        """Pickled, as in torch's own `all_gather_object`: these are the processes of one job."""
        data = pickle.dumps(message)
        room = FRAME_BYTES - 8
        frame = tensor_of(len(data).to_bytes(8) + data[:room].ljust(room)).repeat(self.size, 1)
        messages = []
        for rank, row in enumerate(self.ranks.all_to_all(frame, message[0])):
            theirs = bytes_of(row)[8:]
            if (length := int.from_bytes(bytes_of(row)[:8])) > room:
                whole = tensor_of(data) if rank == self.rank else torch.empty(length, dtype=torch.uint8, device="cpu")
                self.ranks.broadcast_(whole, rank)
                theirs = bytes_of(whole)
            messages.append(pickle.loads(theirs))
        return messages

    def __reduce__(self) -> str:
        assert self.is_plain
        return "ALONE"


ALONE = Island()


def _nothing() -> None:
    pass


def _portable(error: Exception) -> Exception:
    for kind in (UsageError, DivergedError, ExchangeError):
        if isinstance(error, kind):
            return kind(str(error))
    return ExchangeError(f"another rank of this island failed with {type(error).__name__}: {error}")


def _reassure(reference: weakref.ref[Island], seconds: float) -> None:
    """A download may rightly outlast the timeout, while its bytes move. The ranks that wait for it must not give up."""
    with suppress(ExchangeError):  # the training thread meets it too
        while True:
            SYSTEM_CLOCK.sleep(seconds)
            if (island := reference()) is None:
                return
            with island._sending:
                if island._busy and island._busy.seconds > seconds:
                    island._swap((_STILL_BUSY, None, None))
            del island
