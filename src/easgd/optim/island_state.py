"""An island's saved elastic state: format 7.

A rank's stripes would fit no island of another size. So all that is large is saved by name, in tensors that are shaped
and sharded like the weights, and `torch.distributed.checkpoint` can cut them anew. It loads in place, so a fresh
optimizer gives the same keys as a trained one.

| Key                      | Holds                                                                         |
|--------------------------|-------------------------------------------------------------------------------|
| `center`                 | The center. Before the first step it is only room for one.                    |
| `snapshots`, `trails`    | If the rule has them. Where there is none just now, the center's values.      |
| `residuals`, `averages`  | Of an encoded all-reduce. Where another island adds the updates up, zeros.    |
| `packed`                 | All else, as bytes: format 6's entries, the tensors' order, and runs' lengths |
"""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from easgd.core import sharding
from easgd.core.layout import Layout
from easgd.core.staging import CPU
from easgd.exchange.base import ExchangeContext, ExchangeOptions
from easgd.exchange.state import GAUGE, ISLAND_FORMAT, ISLAND_FORMATS, DelayedState, ElasticState
from easgd.optim.saving import pack, unpack
from easgd.rules.delayed import DelayedCoupling
from easgd.util.errors import UsageError

RUNS = ("snapshots", "trails")
SUMS = ("residuals", "averages")


def to_dict(
    state: ElasticState,
    center: list[Tensor] | None,
    layout: Layout,
    options: ExchangeOptions,
    running: ExchangeContext | None,
    parameters: list[str],
) -> dict[str, Any]:
    """A collective while the island is `running`."""
    room = center or layout.shaped(layout.flatten(), CPU)
    named = {"center": room}
    lengths = {}
    for kind in _kinds(state, options):
        named[kind] = [torch.zeros_like(tensor) if kind in SUMS else tensor.clone() for tensor in room]
        parts: Iterable[tuple[int, Tensor]] = ()
        if loaded := state.named.get(kind):
            lengths[kind] = loaded.lengths
            named[kind][: len(loaded.tensors)] = [tensor.to(CPU, copy=True) for tensor in loaded.tensors]
        elif kind in SUMS:
            lengths[kind] = {0: layout.size} if running else {}
            parts = _spread_sums(kind, running) if running else ()
        else:
            runs = getattr(state.delayed, kind)
            lengths[kind] = {at: len(run) for at, run in runs.items()}
            parts = _spread(runs, lengths[kind], running) if running else runs.items()
        for start, part in parts:
            layout.write_(part, start, named[kind])
    gauges = {key: values.cpu() for key, values in state.remainders.items() if key.startswith(GAUGE)}
    if running:
        packed = options.island.poll("saving", lambda: pack(gauges))
        gauges = {key: values for some in packed for key, values in unpack(some).items()}
    rest = replace(state, remainders=gauges, delayed=DelayedState(pull_at=state.delayed.pull_at)).to_dict(None)
    rest["delayed"]["lengths"] = lengths
    rest |= {"order": list(layout.named), "has_center": center is not None, "parameters": parameters}
    if running:  # with a server, only the leader hears how the updates fared
        rest |= options.island.decide("saving", lambda: {"health": asdict(state.health), "guard": asdict(state.guard)})
    tensors = {kind: dict(zip(layout.named, values, strict=True)) for kind, values in named.items()}
    return {"format_version": ISLAND_FORMAT, "step": state.step, **tensors, "packed": pack(rest)}


def opened(saved: dict[str, Any] | None) -> dict[str, Any] | None:
    """With the packed entries beside the others, and the tensors in the order in which they were saved."""
    if saved is None or saved["format_version"] not in ISLAND_FORMATS:
        return saved
    saved = unpack(saved["packed"]) | saved
    for kind in saved.keys() & {"center", *RUNS, *SUMS}:
        saved[kind] = {name: saved[kind][name] for name in saved["order"]}
    # A load in place leaves out what the loading optimizer's rule lacks.
    lengths = {kind: runs for kind, runs in saved["delayed"].get("lengths", {}).items() if kind in saved}
    saved["delayed"] = saved["delayed"] | {"lengths": lengths}
    return saved if saved["has_center"] else saved | {"center": None}


def check_shards(state: ElasticState, layout: Layout) -> None:
    for name, saved in (state.center or {}).items():
        if sharding.is_sharded(saved) and not sharding.is_cut_alike(saved, layout.named[name]):
            raise UsageError(
                f"this state holds another rank's shard of '{name}', or one from an island of another size; "
                "save and load it with torch.distributed.checkpoint, which cuts it anew"
            )


def _kinds(state: ElasticState, options: ExchangeOptions) -> list[str]:
    coupling = options.coupling
    used = [*RUNS[: 1 + bool(coupling.center_momentum)]] if isinstance(coupling, DelayedCoupling) else []
    used += SUMS[: 1 + options.is_streaming] if options.is_encoded and not options.has_server else ()
    return [kind for kind in RUNS + SUMS if kind in used or kind in state.named or getattr(state.delayed, kind, None)]


def _spread_sums(kind: str, running: ExchangeContext) -> Iterator[tuple[int, Tensor]]:
    for fragment, (offset, values) in running.sums[kind].items():
        stripe = values.new_zeros(len(fragment.own))
        own = stripe[offset:][: len(values)]
        own.copy_(values[: len(own)])
        yield from running.stripes.spread(fragment, stripe.__getitem__)


def _spread(runs: dict[int, Tensor], lengths: dict[int, int], running: ExchangeContext) -> Iterator[tuple[int, Tensor]]:
    """Every rank's stripes of the runs. It also sets `lengths` to those of the whole runs."""
    for fragment in running.fragments:
        if (stripe := runs.get(fragment.start)) is not None:
            lengths[fragment.start] = length = sum(running.island.poll("saving", stripe.__len__))
            for start, part in running.stripes.spread(fragment, stripe.__getitem__):
                yield start, part[: max(0, fragment.start + length - start)]  # a trail ends where the buffers begin
