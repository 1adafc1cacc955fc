"""An optimizer's way to its center: chosen at construction, and opened at the first step."""

import os
import warnings
from collections.abc import Mapping
from copy import copy
from typing import Any, Protocol, runtime_checkable

import torch
import torch.distributed as dist
from torch import Tensor

from easgd.core.layout import Layout
from easgd.core.rule import DelayedCoupling
from easgd.core.state import ElasticState
from easgd.exchange.base import Counters, Exchange, ExchangeOptions
from easgd.exchange.collective import agreement
from easgd.exchange.collective.allreduce import AllReduceExchange
from easgd.exchange.collective.group import RankGroup
from easgd.util.errors import UsageError


@runtime_checkable
class Connector(Protocol):
    def share_weights(self, tensors: Mapping[str, Tensor]) -> None:
        """Give workers that start together the same weights."""

    def open(
        self, options: ExchangeOptions, layout: Layout, center: Tensor, state: ElasticState, counters: Counters
    ) -> tuple[Exchange, bool]:
        """Offer `center`, which the exchange keeps. Also says if the worker must start from the job's center."""


def choose_connector(
    options: ExchangeOptions,
    process_group: dist.ProcessGroup | None,
    server: str | Connector | None,
    worker_id: str | None,
    device: torch.device,
) -> Connector:
    if server is None:
        return AllReduceConnector(options, process_group, device)
    if process_group is not None:
        raise UsageError("give process_group or server, not both: a server's workers need no process group")
    if isinstance(server, Connector):
        return server
    from easgd.exchange.client.connector import AddressConnector  # needs more than torch

    return AddressConnector(server, worker_id)


class AllReduceConnector:
    def __init__(self, options: ExchangeOptions, process_group: dist.ProcessGroup | None, device: torch.device) -> None:
        self._process_group, self._timeout, self._device = process_group, options.timeout, device
        self._ranks: RankGroup | None = None
        ranks = self._own_ranks()
        if ranks.group is None and os.environ.get("WORLD_SIZE", "1") != "1":
            warnings.warn(
                "this process is one of several, but has no process group, so it will train alone; "
                "call torch.distributed.init_process_group() before building the optimizer",
                stacklevel=4,
            )
        rule = "delayed" if isinstance(options.coupling, DelayedCoupling) else "elastic"
        settings = {"rule": rule, **vars(options.coupling), "wire": options.codec and options.codec.wire}
        agreement.require_same_settings(ranks, settings)
        options.coupling.synchronous_rates(ranks.size)

    def share_weights(self, tensors: Mapping[str, Tensor]) -> None:
        agreement.share_weights(self._own_ranks(), tensors)

    def open(
        self, options: ExchangeOptions, layout: Layout, center: Tensor, state: ElasticState, counters: Counters
    ) -> tuple[Exchange, bool]:
        ranks = self._own_ranks()
        is_newcomer = agreement.share_center(ranks, layout.manifest, center, state)
        rates = options.coupling.synchronous_rates(ranks.size)
        return AllReduceExchange(ranks, center, rates, options.codec, state, counters), is_newcomer

    def _own_ranks(self) -> RankGroup:
        if self._ranks is None or self._ranks.group is None:  # or it was released by `finish()`
            self._ranks = RankGroup(self._process_group, self._timeout, device=self._device)
        return self._ranks

    def __getstate__(self) -> dict[str, Any]:
        # A copy forms its own group at its first step, so that its messages never cross the original's.
        return vars(self) | {"_ranks": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "AllReduceConnector":
        return copy(self)
