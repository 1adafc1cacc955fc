"""How the ranks of an all-reduce job come to hold the same weights and the same center."""

from collections.abc import Mapping
from dataclasses import asdict

import torch
from torch import Tensor

from easgd.core.identity import identity_difference
from easgd.core.layout import Manifest, describe_difference, manifest_of
from easgd.core.period import Pace
from easgd.core.state import ElasticState
from easgd.exchange.collective.group import RankGroup
from easgd.util.errors import UsageError
from easgd.util.memory import digest


def _require_same_shapes(ranks: RankGroup, manifests: list[Manifest], what: str) -> None:
    for rank, manifest in enumerate(manifests):
        if difference := describe_difference(manifests[0], manifest, ranks.name(0), ranks.name(rank)):
            raise UsageError(f"the ranks' {what} differ: {difference}")


def share_weights(ranks: RankGroup, tensors: Mapping[str, Tensor]) -> None:
    """Give every rank the first rank's values, sending only the tensors that differ."""
    if ranks.size == 1:
        return
    contents = [[str(tensor.dtype), digest(tensor)] for tensor in tensors.values()]
    reports = ranks.gather([manifest_of(tensors), contents], "comparing models")
    _require_same_shapes(ranks, [manifest for manifest, _ in reports], "models")
    for index, (name, tensor) in enumerate(tensors.items()):
        dtypes, digests = map(set, zip(*(contents[index] for _, contents in reports), strict=True))
        if len(dtypes) > 1:
            raise UsageError(f"the ranks' models differ: '{name}' is {' and '.join(sorted(dtypes))}")
        if len(digests) > 1:
            ranks.broadcast_(tensor, 0)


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


def share_center(ranks: RankGroup, manifest: Manifest, center: Tensor, state: ElasticState) -> bool:
    """Give every rank one center: the loaded one if any rank loaded state, or else the first rank's.

    Returns whether this rank is a newcomer, which loaded nothing and now has the others' step and pace.
    """
    if ranks.size == 1:
        return False
    own = {"step": state.step, "pace": asdict(state.pace)} if state.center is not None else None
    reports = ranks.gather([manifest, digest(center), own], "agreeing on the center")
    manifests, digests, states = zip(*reports, strict=True)
    _require_same_shapes(ranks, list(manifests), "trainable weights")
    loaded = [rank for rank in range(ranks.size) if states[rank]]
    source = loaded[0] if loaded else 0
    for rank in loaded:
        if digests[rank] != digests[source]:
            raise UsageError(
                f"{ranks.name(source)} and {ranks.name(rank)} loaded optimizer states with different centers, from "
                f"steps {states[source]['step']} and {states[rank]['step']}; load states saved at the same step"
            )
    if len(set(digests)) > 1:
        ranks.broadcast_(center, source)
    if loaded and not own:
        state.step, state.pace = states[source]["step"], Pace(**states[source]["pace"])
    return bool(loaded) and not own


def require_same_settings(ranks: RankGroup, settings: Mapping[str, object]) -> None:
    """Ranks that differ in these would send messages of different sizes, or come to hold different centers."""
    reports = ranks.gather({key: str(value) for key, value in settings.items()}, "comparing settings")
    for rank, theirs in enumerate(reports):
        if difference := identity_difference(
            {"settings": reports[0]}, {"settings": theirs}, ranks.name(0), ranks.name(rank)
        ):
            raise UsageError(f"the ranks' optimizers differ: {difference}")
