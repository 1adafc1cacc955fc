"""How the ranks of an all-reduce job come to hold the same weights and the same center."""

import logging
from collections.abc import Mapping
from dataclasses import asdict

import torch
from torch import Tensor

from easgd.core.constants import Fingerprint, compare_constants, is_counter
from easgd.core.identity import identity_difference
from easgd.core.layout import Layout
from easgd.core.manifest import Manifest, describe_difference, have_names, manifest_of, names_in
from easgd.core.period import Pace
from easgd.core.state import ElasticState
from easgd.exchange.base import ExchangeContext
from easgd.exchange.collective.group import RankGroup
from easgd.util.errors import UsageError
from easgd.util.memory import digest, digest_all

logger = logging.getLogger("easgd")


def _require_same_tensors(ranks: RankGroup, manifests: list[Manifest], what: str) -> None:
    for rank, manifest in enumerate(manifests):
        if difference := describe_difference(manifests[0], manifest, ranks.name(0), ranks.name(rank)):
            raise UsageError(f"the ranks' {what} differ: {difference}")


def _first_ranks_order(ranks: RankGroup, manifests: list[Manifest]) -> list[str]:
    return names_in(manifests[0 if have_names(*manifests) else ranks.rank])


def share_weights(ranks: RankGroup, tensors: Mapping[str, Tensor]) -> None:
    """Give every rank the first rank's values, sending only the tensors that differ."""
    if ranks.size == 1:
        return
    tensors = {name: tensor for name, tensor in tensors.items() if tensor.layout == torch.strided}
    manifests = ranks.gather(manifest_of(tensors), "comparing models")
    _require_same_tensors(ranks, manifests, "models")
    names = _first_ranks_order(ranks, manifests)
    reports = ranks.gather([[str(tensors[name].dtype), digest(tensors[name])] for name in names], "comparing models")
    for name, *contents in zip(names, *reports, strict=True):
        dtypes, digests = map(set, zip(*contents, strict=True))
        if len(dtypes) > 1:
            raise UsageError(f"the ranks' models differ: '{name}' is {' and '.join(sorted(dtypes))}")
        if len(digests) > 1 and not is_counter(tensors[name]):
            ranks.broadcast_(tensors[name], 0)


def agree_on_layout(ranks: RankGroup, context: ExchangeContext) -> None:
    """Put the tensors in one order: that of a loaded state if there is one. Also compare those that never travel."""
    if ranks.size == 1:
        return
    own = [context.layout.manifest, context.state.center is not None, context.constants]
    manifests, has_loaded, constants = zip(*ranks.gather(own, "comparing models"), strict=True)
    _require_same_tensors(ranks, list(manifests), "trainable weights")
    if have_names(*manifests):
        context.reorder(names_in(manifests[has_loaded.index(True) if any(has_loaded) else 0]))
    first, *others = ({name: Fingerprint(*fields) for name, fields in found.items()} for found in constants)
    for rank, theirs in enumerate(others, 1):
        refusal, warning = compare_constants(first, theirs, ranks.name(0), ranks.name(rank))
        if refusal:
            raise UsageError(f"the ranks' models differ: {refusal}")
        if warning and rank == ranks.rank:
            logger.warning("%s.", warning)


def choose_device(ranks: RankGroup, own: torch.device) -> torch.device:
    """Where the all-reduce works: on the weights' GPUs under NCCL, and otherwise in host memory."""
    if ranks.is_local:
        return own
    types = ranks.gather(own.type, "comparing devices")
    if set(types) == {"cuda"} and ranks.backends.get("cuda") == "nccl":
        return own
    if "cpu" not in ranks.backends:
        rank = next(rank for rank, kind in enumerate(types) if kind != "cuda")
        raise UsageError(
            f"the weights of {ranks.name(rank)} are on the {types[rank]}, but the process group has only NCCL, which "
            'needs them on a GPU; move the model there, or start the group with the backend "cpu:gloo,cuda:nccl"'
        )
    return torch.device("cpu")


def share_center(ranks: RankGroup, layout: Layout, center: Tensor, state: ElasticState, follows_link: bool) -> bool:
    """Give every rank one center: the loaded one if any rank loaded state, or else the first rank's.

    Returns whether this rank must start from that center. One that loaded nothing also gets the others' step and pace.
    If the period `follows_link`, states saved at the same time may differ by the transfers that were under way. States
    saved at the same step may be many exchanges apart, and then the newest center holds the most work.
    """
    if ranks.size == 1:
        return False
    own = (
        {"step": state.step, "pace": asdict(state.pace), "exchanges": state.health.exchanges}
        if state.center is not None
        else None
    )
    # A buffer that has only now been chosen to travel was not in the saved center, and may differ.
    saved = state.center and digest_all(state.center[name] for name in layout.named if name in state.center)
    digests, saved_digests, states = zip(
        *ranks.gather([digest(center), saved, own], "agreeing on the center"), strict=True
    )
    loaded = [rank for rank in range(ranks.size) if states[rank]]
    source = max(loaded, key=lambda rank: follows_link and states[rank]["exchanges"], default=0)
    behind = [rank for rank in loaded if follows_link and states[rank]["exchanges"] + 2 < states[source]["exchanges"]]
    for rank in loaded:
        may_differ = follows_link and (rank not in behind or states[rank]["step"] == states[source]["step"])
        if saved_digests[rank] != saved_digests[source] and not may_differ:
            raise UsageError(
                f"{ranks.name(source)} and {ranks.name(rank)} loaded optimizer states with different centers, from "
                f"steps {states[source]['step']} and {states[rank]['step']}; load states saved at the same step"
            )
    if len(set(digests)) > 1:
        ranks.broadcast_(center, source)
    if loaded and not own:
        state.step, state.pace = states[source]["step"], Pace(**states[source]["pace"])
    if ranks.rank in behind:
        state.health.exchanges = states[source]["exchanges"]
    return bool(loaded) and (not own or ranks.rank in behind)


def require_same_settings(ranks: RankGroup, settings: Mapping[str, object]) -> None:
    """Ranks that differ in these would send messages of different sizes, or come to hold different centers."""
    reports = ranks.gather({key: str(value) for key, value in settings.items()}, "comparing settings")
    for rank, theirs in enumerate(reports):
        if difference := identity_difference(
            {"settings": reports[0]}, {"settings": theirs}, ranks.name(0), ranks.name(rank)
        ):
            raise UsageError(f"the ranks' optimizers differ: {difference}")
