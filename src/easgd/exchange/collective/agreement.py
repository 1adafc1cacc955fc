"""How the ranks of an all-reduce job come to hold the same weights and the same center."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import partial

import torch
from torch import Tensor

from easgd.core import sharding
from easgd.core.constants import compare_constants, is_counter
from easgd.core.fingerprint import Fingerprint
from easgd.core.identity import identity_difference, local_difference
from easgd.core.manifest import Manifest, describe_difference, have_names, manifest_of, names_in
from easgd.exchange.base import ExchangeContext
from easgd.exchange.collective.group import RankGroup
from easgd.exchange.island.group import ALONE, Island
from easgd.rules.pacing import Pace
from easgd.util.errors import UsageError
from easgd.util.memory import digest, digest_all

logger = logging.getLogger("easgd")


def _require_same_manifests(ranks: RankGroup, manifests: list[Manifest], what: str) -> None:
    for rank, manifest in enumerate(manifests):
        if difference := describe_difference(manifests[0], manifest, ranks.name(0), ranks.name(rank)):
            raise UsageError(f"the ranks' {what} differ: {difference}")


def share_weights(ranks: RankGroup, tensors: Mapping[str, Tensor], island: Island = ALONE) -> None:
    """Give every worker the first one's values, sending only the tensors that differ. Leaders speak for islands."""
    if ranks.size == 1:
        return
    tensors = {name: tensor for name, tensor in tensors.items() if tensor.layout == torch.strided}
    contents = {name: [str(tensor.dtype), digest(sharding.whole(tensor))] for name, tensor in tensors.items()}
    for name in island.decide("comparing models", lambda: list(_differing(ranks, tensors, contents))):
        island.lead("sharing weights", partial(ranks.broadcast_, values := sharding.whole(tensors[name]), 0))
        island.ranks.broadcast_(values, 0)
        if sharding.is_sharded(tensors[name]):
            sharding.local(tensors[name]).copy_(values[sharding.rows_held(tensors[name])])


def _differing(ranks: RankGroup, tensors: Mapping[str, Tensor], contents: Mapping[str, list[str]]) -> Iterator[str]:
    manifests = require_same_tensors(ranks, tensors)
    names = names_in(manifests[0 if have_names(*manifests) else ranks.rank])
    reports = ranks.gather([contents[name] for name in names], "comparing models")
    for name, *found in zip(names, *reports, strict=True):
        dtypes, digests = map(set, zip(*found, strict=True))
        if len(dtypes) > 1:
            raise UsageError(f"the ranks' models differ: '{name}' is {' and '.join(sorted(dtypes))}")
        if len(digests) > 1 and not is_counter(tensors[name]):
            yield name


def require_same_tensors(ranks: RankGroup, tensors: Mapping[str, Tensor]) -> list[Manifest]:
    manifests = ranks.gather(manifest_of(tensors), "comparing models")
    _require_same_manifests(ranks, manifests, "models")
    return manifests


def agree_on_layout(ranks: RankGroup, context: ExchangeContext) -> None:
    """Put the tensors in one order: that of a loaded state if there is one. Also compare those that never travel."""
    if ranks.size == 1:
        return
    own = [context.layout.manifest, context.state.center is not None, context.constants, dict(context.local_settings)]
    reports = context.island.decide("comparing models", lambda: ranks.gather(own, "comparing models"))
    manifests, has_loaded, constants, settings = zip(*reports, strict=True)
    _require_same_manifests(ranks, list(manifests), "trainable weights")
    if have_names(*manifests):
        context.reorder(names_in(manifests[has_loaded.index(True) if any(has_loaded) else 0]))
    first, *others = ({name: Fingerprint(*fields) for name, fields in found.items()} for found in constants)
    for rank, theirs in enumerate(others, 1):
        refusal, warning = compare_constants(first, theirs, ranks.name(0), ranks.name(rank))
        if refusal:
            raise UsageError(f"the ranks' models differ: {refusal}")
        if rank == ranks.rank and context.island.is_leader:
            unlike = local_difference(settings[0], settings[rank], ranks.name(0), ranks.name(rank))
            for text in filter(None, (warning, unlike)):
                logger.warning("%s.", text)


def choose_device(ranks: RankGroup, own: torch.device, may_use_nccl: bool) -> torch.device:
    """Where the all-reduce works: on the weights' GPUs under NCCL, and otherwise in host memory."""
    if ranks.is_local:
        return own if own.type == "cuda" else torch.device("cpu")
    types = ranks.gather(own.type, "comparing devices")
    if may_use_nccl and set(types) == {"cuda"} and ranks.backends.get("cuda") == "nccl":
        return own
    if "cpu" not in ranks.backends:
        rank = next(rank for rank, kind in enumerate(types) if kind != "cuda")
        raise UsageError(
            f"the weights of {ranks.name(rank)} are on the {types[rank]}, but the process group has only NCCL, which "
            'needs them on a GPU; move the model there, or start the group with the backend "cpu:gloo,cuda:nccl"'
        )
    return torch.device("cpu")


def share_center(ranks: RankGroup, context: ExchangeContext, center: Tensor) -> bool:
    """Give every rank one center: the loaded one if any rank loaded state, or else the first rank's.

    Returns whether this rank must start from that center. One that loaded nothing also gets the others' step and pace.
    If the period `follows_link`, states saved at the same time may differ by the transfers that were under way. States
    saved at the same step may be many exchanges apart, and then the newest center holds the most work.
    """
    if ranks.size == 1:
        return False
    layout = context.layout
    state = context.state
    follows_link = context.options.follows_link
    own = (
        {
            "step": state.step,
            "pace": asdict(state.pace),
            "exchanges": state.health.exchanges,
            "may_adapt": state.may_adapt,
        }
        if state.center is not None
        else None
    )
    # A buffer that has only now been chosen to travel was not in the saved center, and may differ.
    kept = [state.center[name] for name in layout.named if name in state.center] if state.center else []
    saved = digest_all(kept if context.island.is_plain else [center])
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
        state.step = states[source]["step"]
        state.pace = Pace(**states[source]["pace"])
    state.may_adapt = all(states[rank]["may_adapt"] for rank in loaded)
    context.follow_loaded_state()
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
