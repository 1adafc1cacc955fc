"""Forming an island, and over the all-reduce, the lanes between islands.

A lane has one rank from each island: the first from each, the second from each, and so on. Each lane exchanges its
own stripe of the weights, so a weight leaves an island once.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import count

import torch
import torch.distributed as dist

from easgd.exchange.collective.group import RankGroup
from easgd.exchange.collective.rendezvous import fresh_prefix
from easgd.exchange.island.group import ALONE, Island
from easgd.exchange.island.membership import Claim
from easgd.exchange.island.relay import Relay
from easgd.util.clock import Timer
from easgd.util.errors import ExchangeError, UsageError

# A rank that has built more optimizers than the others may be about to claim this island too.
DISPUTE_SECONDS = 5.0
NOTHING_TO_EXCHANGE = (
    "all ranks are one island, as under DistributedDataParallel or FSDP2 over the whole job, so there is nothing to "
    "exchange. Unwrap the model, wrap it over each machine's ranks only, or give a server"
)

_claims_made = count()


def form_island(claim: Claim, timeout: float, device: torch.device, has_server: bool) -> Island:
    """A collective of the claim's members only, since a server's other workers may never come."""
    number = _publish(claim)
    if claim.problem:
        raise UsageError(claim.problem)
    if claim.members is None:
        return ALONE
    members = claim.members
    timer = Timer()

    def look_for_disputes() -> None:
        for other in members if timer.seconds > DISPUTE_SECONDS else ():
            their_number, theirs = _published(other)
            if their_number >= number and (dispute := _dispute(dist.get_rank(), claim, other, theirs)):
                raise UsageError(dispute)

    ranks = _meet(members, timeout, device if claim.has_nccl else None, look_for_disputes)
    return Island(ranks, Relay(_meet(members, timeout)) if has_server and len(members) > 1 else None)


def check_claims(everyone: RankGroup, claim: Claim) -> dict[int, Claim]:
    """A collective of all who take part in an all-reduce. They all raise, or none does."""
    gathered = everyone.gather(claim, "comparing islands")
    claims = {rank: Claim(*fields) for rank, fields in zip(everyone.members, gathered, strict=True)}
    for rank, theirs in claims.items():
        for other in (rank, *(other for other in theirs.members or () if other in claims)):
            if dispute := _dispute(rank, theirs, other, claims[other]):
                raise UsageError(claim.problem or dispute)
    sizes = {len(theirs.members or [rank]): rank for rank, theirs in claims.items()}
    if len(sizes) > 1:
        (size, rank), (other_size, other), *_ = sizes.items()
        raise UsageError(
            f"the island of rank {rank} has {size} rank(s), but that of rank {other} has {other_size}. The all-reduce "
            "needs islands of one size; with a server they may differ"
        )
    if claim.members and all(theirs.members == claim.members for theirs in claims.values()):
        raise UsageError(NOTHING_TO_EXCHANGE)
    return claims


class Lane:
    """This rank's."""

    def __init__(
        self, island: Island, claims: dict[int, Claim], backends: Mapping[str, str], device: torch.device
    ) -> None:
        """It has only the job's `backends`: Gloo may not find its way between machines that NCCL connects."""
        islands = sorted({tuple(claim.members or ()) for claim in claims.values()})
        if any(theirs != islands for theirs in island.poll("comparing islands", lambda: islands)):
            raise UsageError("the ranks of one island were given process groups that reach different islands")
        self._members = [members[island.rank] for members in islands]
        self._names = [f"the island of rank {members[0]}" for members in islands]
        self._timeout = island.ranks.timeout
        self._has_gloo = "cpu" in backends
        self._device = device if backends.get("cuda") == "nccl" else None

    def form(self) -> RankGroup:
        ranks = _meet(self._members, self._timeout, self._device, has_gloo=self._has_gloo)
        ranks.names = self._names
        return ranks


def _dispute(rank: int, claim: Claim, other: int, theirs: Claim) -> str | None:
    if theirs.problem:
        return f"on rank {other}: {theirs.problem}"
    if theirs.members == claim.members:
        return None
    their_view = f"takes {theirs.members}" if theirs.members else "is in none"
    return f"the ranks disagree about their islands: rank {rank} takes {claim.members}, but rank {other} {their_view}"


def _meet(
    members: list[int],
    timeout: float,
    gpu: torch.device | None = None,
    on_wait: Callable[[], None] = lambda: None,
    has_gloo: bool = True,
) -> RankGroup:
    store = dist.PrefixStore(f"easgd/{members}", _store())
    timer = Timer()

    def wait(absent: set[int]) -> None:
        on_wait()
        if timer.seconds > timeout:
            raise ExchangeError(
                f"rank(s) {[members[place] for place in sorted(absent)]} did not come to form the group {members} "
                f"within {timeout:g} s (the timeout). Every rank of an island must build its optimizer"
            )

    prefix = fresh_prefix(store, members.index(dist.get_rank()), len(members), wait)
    return RankGroup.in_store(dist.PrefixStore(prefix, store), members, timeout, gpu, has_gloo)


def _publish(claim: Claim) -> int:
    number = next(_claims_made)
    if dist.is_available() and dist.is_initialized():
        with suppress(dist.DistError):  # a plain worker of a server outlives the store's host
            _store().set(f"easgd/claim/{dist.get_rank()}", json.dumps([number, claim]))
    return number


def _published(rank: int) -> tuple[int, Claim]:
    if not _store().check([key := f"easgd/claim/{rank}"]):
        return -1, Claim()
    number, fields = json.loads(_store().get(key))
    return number, Claim(*fields)


def _store() -> dist.Store:
    assert dist.group.WORLD is not None
    return dist.group.WORLD.get_group_store()
