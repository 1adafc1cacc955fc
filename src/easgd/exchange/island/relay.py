"""Calls from the leader's background thread to the other ranks of its island, which answer while they train."""

import atexit
import pickle
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

from easgd.exchange.collective.group import RankGroup
from easgd.util.errors import ExchangeError
from easgd.util.memory import bytes_of, tensor_of

GOODBYE_SECONDS = 5.0


class Relay:
    """`ranks` is a group that nothing else uses."""

    def __init__(self, ranks: RankGroup) -> None:
        self._ranks = ranks
        self._calling = threading.Lock()
        self._targets: list[Any] = [None]
        if ranks.rank:
            thread = threading.Thread(target=_serve, args=(ranks, self._targets), name="easgd-relay", daemon=True)
            thread.start()
            # A Gloo wait that returns during interpreter shutdown aborts the process, so let it return before.
            atexit.register(thread.join, GOODBYE_SECONDS)
        else:
            weakref.finalize(self, _say_goodbye, ranks, self._calling)

    def answer_with(self, target: object) -> None:
        self._targets[0] = target

    def call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        """Runs that method of the target on each given rank, all at the same time."""
        with self._calling:
            others = [rank for rank in arguments if rank]
            for rank in others:
                _send(self._ranks, rank, (method, arguments[rank]))
            results = [_run(self._targets[0], method, arguments[0])] if 0 in arguments else []
            results += [_receive(self._ranks, rank) for rank in others]
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results


def _run(target: object, method: str, arguments: tuple[Any, ...]) -> Any:
    try:
        return getattr(target, method)(*arguments)
    except Exception as error:  # the caller raises it
        return ExchangeError(f"a rank of this island could not do its part of a transfer: {error!r}")


def _serve(ranks: RankGroup, targets: list[Any]) -> None:
    with suppress(ExchangeError):  # the leader has died, which the training thread reports
        while call := _receive(ranks, 0, patience=timedelta(days=365)):
            _send(ranks, 0, _run(targets[0], *call))
    targets[0] = None


def _say_goodbye(ranks: RankGroup, calling: threading.Lock) -> None:
    if calling.acquire(timeout=1.0):  # otherwise a rank is stuck in a call
        for rank in range(1, ranks.size):
            with suppress(ExchangeError):
                _send(ranks, rank, None, timedelta(seconds=1))
        calling.release()


def _send(ranks: RankGroup, rank: int, message: object, patience: timedelta | None = None) -> None:
    data = tensor_of(pickle.dumps(message))
    for tensor in (torch.tensor([len(data)], device="cpu"), data):
        ranks.send(tensor, rank, patience)


def _receive(ranks: RankGroup, rank: int, patience: timedelta | None = None) -> Any:
    ranks.receive_(length := torch.empty(1, dtype=torch.long, device="cpu"), rank, patience)
    ranks.receive_(data := torch.empty(int(length), dtype=torch.uint8, device="cpu"), rank)
    return pickle.loads(bytes_of(data))
