"""Setting up the exchange among the ranks of a process group."""

import os
import warnings
from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from easgd.core.fingerprint import Fingerprint
from easgd.core.layout import Layout
from easgd.core.staging import CPU
from easgd.exchange.base import ExchangeContext, ExchangeOptions
from easgd.exchange.collective import agreement
from easgd.exchange.collective.allreduce import AllReduceExchange
from easgd.exchange.collective.group import RankGroup
from easgd.exchange.collective.streaming import StreamingAllReduce
from easgd.exchange.island.formation import Lane, check_claims, form_island
from easgd.exchange.island.group import ALONE, Island
from easgd.exchange.island.membership import Claim


class AllReduceConnector:
    _lane: Lane | None = None
    _island = ALONE

    def __init__(
        self, process_group: dist.ProcessGroup | None, claim: Claim, timeout: float, device: torch.device
    ) -> None:
        self._process_group = process_group
        self._timeout = timeout
        self._device = device
        self._ranks: RankGroup | None = None
        ranks = self._own_ranks()
        claims = check_claims(ranks, claim)
        self._island = form_island(claim, timeout, device, has_server=False)
        if self._island.size > 1:
            self._lane = Lane(self._island, claims, ranks.backends, device)
            self._ranks = self._lane.form()
            ranks.release()
            return
        if ranks.is_local and os.environ.get("WORLD_SIZE", "1") != "1":
            warnings.warn(
                "this process is one of several, but has no process group, so it will train alone; "
                "call torch.distributed.init_process_group() before building the optimizer",
                stacklevel=4,
            )

    @property
    def island(self) -> Island:
        return self._island

    def check(self, options: ExchangeOptions) -> None:
        ranks = self._own_ranks()
        settings = options.shared_settings()
        self._island.each("comparing settings", lambda: agreement.require_same_settings(ranks, settings))
        options.coupling.synchronous_rates(ranks.size)

    def share_weights(self, tensors: Mapping[str, Tensor]) -> None:
        agreement.share_weights(self._own_ranks(), tensors, self._island)

    def look(self, layout: Layout, options: ExchangeOptions, constants: Mapping[str, Fingerprint]) -> None:
        pass

    def open(self, context: ExchangeContext, offer: Callable[[Tensor], Tensor]) -> tuple[AllReduceExchange, bool]:
        ranks = self._own_ranks()
        layout = context.layout
        # NCCL deadlocks unless all ranks call it in one order, across all their groups. Ranks that follow the link
        # send at steps of their own, between the script's collectives, so their transfers must go through Gloo.
        may_use_nccl = not context.options.follows_link or ranks.size == 1
        if not (may_use_nccl or "cpu" in ranks.backends):
            ranks = self._ranks = ranks.replaced_by_gloo()
        device = agreement.choose_device(ranks, layout.device, may_use_nccl)
        agreement.agree_on_layout(ranks, context)
        center = offer(context.empty(context.stripes.size, CPU if device == CPU else context.staging.state_device))
        is_newcomer = self._island.each("starting", lambda: agreement.share_center(ranks, context, center))
        # Ranks may differ in their steps or in tau, and must still send the same fragment at the same time.
        context.schedule = context.new_schedule()
        context.schedule.next = ranks.gather(context.schedule.next, "agreeing on the first fragment")[0]
        kind = StreamingAllReduce if context.options.is_streaming else AllReduceExchange
        return kind(context, ranks, center, device), is_newcomer

    def _own_ranks(self) -> RankGroup:
        if self._ranks is None or self._ranks.is_local:  # as it is too once `finish()` has released it
            self._ranks = (
                self._lane.form() if self._lane else RankGroup(self._process_group, self._timeout, device=self._device)
            )
        return self._ranks

    def __getstate__(self) -> dict[str, Any]:
        # A copy forms its own group at its first step, so that its messages never cross the original's.
        return vars(self) | {"_ranks": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "AllReduceConnector":
        return copy(self)
