"""What a new optimizer does with other processes: forming its island, and choosing its way to the center."""

from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from easgd.core import sharding
from easgd.core.devices import warn_of_unused_gpu
from easgd.exchange.base import Connector, ExchangeOptions
from easgd.exchange.collective import agreement
from easgd.exchange.collective.connector import AllReduceConnector
from easgd.exchange.island.formation import form_island
from easgd.exchange.island.membership import Claim
from easgd.exchange.island.replicas import share_shards
from easgd.util.errors import UsageError
from easgd.util.platforms import refuse_windows


def connect(
    options: ExchangeOptions,
    claim: Claim,
    process_group: dist.ProcessGroup | None,
    server: str | Connector | None,
    worker_id: str | None,
    tensors: Mapping[str, Tensor],
    device: torch.device,
) -> tuple[Connector, ExchangeOptions]:
    """Also returns the options with their island."""
    if server is None:
        among_ranks = AllReduceConnector(process_group, claim, options.timeout, device)
        options = replace(options, island=among_ranks.island)
        among_ranks.check(options)
        _make_one_worker(options, tensors)
        return among_ranks, options
    if process_group is not None:
        raise UsageError("give process_group or server, not both: a server's workers need no process group")
    refuse_windows()
    if isinstance(server, Connector):
        connector = server
    else:
        from easgd.exchange.client.connector import AddressConnector  # needs more than torch

        connector = AddressConnector(server, worker_id)
        warn_of_unused_gpu(device)
    options = replace(options, island=form_island(claim, options.timeout, device, has_server=True))
    _make_one_worker(options, tensors)
    return connector, options


def _make_one_worker(options: ExchangeOptions, tensors: Mapping[str, Tensor]) -> None:
    if (ranks := options.island.ranks).size > 1:
        own = {"tau": options.period.fixed or "auto", "buffers": options.buffers}
        agreement.require_same_settings(ranks, options.shared_settings() | own)
        agreement.require_same_tensors(ranks, tensors)
        agreement.share_weights(ranks, {name: t for name, t in tensors.items() if not sharding.is_sharded(t)})
        share_shards(tensors.values())
