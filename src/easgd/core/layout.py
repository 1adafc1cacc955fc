"""Which tensors travel, and where each one lies in a flat vector."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import accumulate, chain, zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from easgd.core import sharding
from easgd.core.fragments import tiles
from easgd.core.manifest import describe_difference, manifest_of, split
from easgd.util.errors import UsageError

# Normalisation statistics describe the weights, so the center needs its own. Other buffers stay home unless named.
STATISTICS = ("running_mean", "running_var")
# A copy between devices that changes the type or the strides needs a temporary of its own size.
COPY_TILE = 2**24


def plain_name(name: str) -> str:
    """The name that a tensor has without `torch.compile` and activation checkpointing."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def named_parameters(groups: Sequence[Mapping[str, Any]], model: nn.Module | None) -> dict[str, Tensor]:
    """An optimizer's parameters in order, each once, under the best name there is for it."""
    sharding.reshard(model)
    in_model = {id(tensor): name for name, tensor in model.named_parameters()} if model is not None else {}
    named: dict[str, Tensor] = {}
    seen: set[int] = set()
    for group in groups:
        for tensor, given in zip_longest(group["params"], group.get("param_names", ())):
            if id(tensor) not in seen:
                seen.add(id(tensor))
                name = plain_name(in_model.get(id(tensor)) or given or f"parameter {len(named)}")
                named[f"{name} ({len(named)})" if name in named else name] = tensor
    return named


def other_tensors(model: nn.Module | None, known: Iterable[Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The model's parameters and buffers that are not among `known`."""
    if model is not None:
        skip = {id(tensor) for tensor in known}
        for name, tensor in chain(model.named_parameters(), model.named_buffers()):
            if id(tensor) not in skip:
                yield plain_name(name), tensor


def variances_among(names: Iterable[str]) -> list[str]:
    """A center that overshoots the workers' mean, or a delayed pull, can take these below zero."""
    return [name for name in names if name.endswith("running_var")]


def buffer_slots(model: nn.Module | None) -> Iterator[tuple[str, nn.Module, str]]:
    """Each buffer's name, and the module and attribute that hold it. The tensor there may be replaced at any time."""
    for path, module in model.named_modules() if model is not None else ():
        for attribute, _ in module.named_buffers(recurse=False):
            yield plain_name(f"{path}.{attribute}" if path else attribute), module, attribute


def flat_slices(tensor: Tensor, start: int, stop: int) -> list[Tensor]:
    """Views that together are `tensor.flatten()[start:stop]`, whatever the tensor's strides."""
    if start >= stop:
        return []
    if stop - start == tensor.numel():
        return [tensor]
    if tensor.is_contiguous():
        return [tensor.view(-1)[start:stop]]
    row = tensor.numel() // len(tensor)
    (first, head) = divmod(start, row)
    (last, tail) = divmod(stop, row)
    if first == last:
        return flat_slices(tensor[first], head, tail)
    before = flat_slices(tensor[first], head, row) if head else []
    whole = [tensor[first + bool(head) : last]] if first + bool(head) < last else []
    return before + whole + (flat_slices(tensor[last], 0, tail) if tail else [])


def some_values(tensor: Tensor, count: int = 64) -> Tensor:
    """A view along its longest side. It picks the same values from a copy with other strides."""
    line = sharding.local(tensor)
    line = line.view(1) if line.dim() == 0 else line
    if not line.numel():  # a rank may hold no row of a sharded tensor
        return line.flatten()
    while line.dim() > 1:
        shortest = min(range(line.dim()), key=line.size)
        line = line.select(shortest, line.size(shortest) // 2)
    return line[:: -(-len(line) // count)]


class Layout:
    """The trainable parameters, then the buffers that travel: normalisation statistics, and those named in `buffers`.

    The flat order is each tensor's logical one, so workers may differ in memory format and precision.

    Offsets always count in the whole model. Under FSDP2 a rank reads and writes only its own shards, and its flat
    vectors, as `empty` makes them, hold only those.
    """

    def __init__(self, parameters: Mapping[str, Tensor], model: nn.Module | None, buffers: Sequence[str] = ()) -> None:
        self.model = model
        self.named = {name: tensor for name, tensor in parameters.items() if tensor.requires_grad}
        self.frozen = {name: tensor for name, tensor in parameters.items() if not tensor.requires_grad}
        if not self.named:
            raise UsageError("none of the optimizer's parameters requires a gradient")
        self.is_sharded = any(map(sharding.is_sharded, self.named.values()))
        self.parameter_size = sum(tensor.numel() for tensor in self.named.values())
        in_model = {id(tensor) for tensor in model.parameters()} if model is not None else set()
        self._from_model = [name for name, tensor in self.named.items() if id(tensor) in in_model]
        others = dict(other_tensors(model, parameters.values()))
        everything = sum(tensor.numel() for tensor in (parameters.values() if model is None else model.parameters()))
        self.frozen_size = max(0, everything - self.parameter_size)
        for name, tensor in others.items():
            if name.rpartition(".")[2] in STATISTICS and tensor.is_floating_point():
                self.named[name] = tensor
        self.chosen_buffers = [name for name in _matching(others, buffers) if name not in self.named]
        self.named |= {name: others[name] for name in self.chosen_buffers}
        self.buffer_names = self.named.keys() & others.keys()
        self._slots = [slot for slot in buffer_slots(model) if slot[0] in self.named]
        self.device = next(iter(self.named.values())).device
        self.dtype = torch.float64 if any(t.dtype == torch.float64 for t in self.named.values()) else torch.float32
        for name, tensor in self.named.items():
            if not tensor.is_floating_point():
                raise UsageError(f"'{name}' is {tensor.dtype}; only real floating-point weights can be averaged")
            if tensor.device != self.device:
                raise UsageError(
                    f"'{name}' is on {tensor.device} but other weights are on {self.device}; "
                    "use one elastic optimizer for each device"
                )
        self.reorder(list(self.named))

    def reorder(self, names: Sequence[str]) -> None:
        """Take the order of a saved center, or of other workers, who have the same tensors."""
        self.named = {name: self.named[name] for name in names}
        self.tensors = list(self.named.values())
        self.manifest = manifest_of(self.named)
        self._shapes = [tensor.shape for tensor in self.tensors]
        self._offsets = [0, *accumulate(tensor.numel() for tensor in self.tensors)]
        self._variances = variances_among(self.named)
        self.size = self._offsets[-1]
        self._rows = [sharding.rows_held(t) if sharding.is_sharded(t) else None for t in self.tensors]
        self._held = manifest_of({name: sharding.local(tensor) for name, tensor in self.named.items()})

    def refresh(self) -> None:
        """Follow buffers that were replaced, and refuse a tensor whose shape has changed."""
        if self.is_sharded:
            sharding.reshard(self.model)
        for name, module, attribute in self._slots:
            if (buffer := getattr(module, attribute)) is not self.named[name]:
                if buffer is None:
                    raise UsageError(f"'{name}' was removed after the first step; build a new optimizer")
                self.named[name] = buffer
                self.tensors = list(self.named.values())
        if [tensor.shape for tensor in self.tensors] != self._shapes:
            difference = describe_difference(manifest_of(self.named), self.manifest, "the model", "the center")
            raise UsageError(f"{difference}. A tensor cannot be resized after the first step; build a new optimizer")

    def check(self) -> None:
        """Refuse other changes to the model, which would leave a part of it untrained or out of the center."""
        for name, parameter in self.frozen.items():
            if parameter.requires_grad and parameter.grad is not None:
                raise UsageError(f"'{name}' was unfrozen after the first step; build a new optimizer to train it")
        in_model = {id(tensor) for tensor in self.model.parameters()} if self.model is not None else set()
        for name in self._from_model:
            if id(self.named[name]) not in in_model:
                raise UsageError(f"'{name}' was replaced after the first step; build a new optimizer to train it")
        for name, tensor in self.named.items():
            if tensor.device != self.device:
                raise UsageError(
                    f"'{name}' has moved from {self.device} to {tensor.device}; move it back before a step"
                )

    def empty(self) -> Tensor:
        """In host memory."""
        return torch.empty(sum(math.prod(shape) for _, shape in self._held), dtype=self.dtype, device="cpu")

    def views(self, flat: Tensor) -> list[Tensor]:
        return split(flat, self._held)

    def shard(self, index: int, tensor: Tensor) -> Tensor:
        """What this rank holds of a tensor that stands for that one of the layout's. It may be whole, or sharded."""
        if (rows := self._rows[index]) is None:
            return tensor.detach()
        shard = sharding.local(tensor)
        return shard[rows] if shard.shape == self._shapes[index] else shard

    def shaped(self, values: Tensor | Iterable[tuple[int, Tensor]], device: torch.device) -> list[Tensor]:
        """A flat vector, given whole or as parts, as new tensors that are shaped and sharded like the layout's."""
        tensors = [sharding.empty_like(tensor, self.dtype, device) for tensor in self.tensors]
        self._fill(tensors, values)
        return tensors

    def collect(self, parts: Iterable[tuple[int, Tensor]]) -> Tensor:
        """Parts with their offsets, as one flat vector."""
        self._fill(self.views(flat := self.empty()), parts)
        return flat

    def overlapping(self, start: int, stop: int) -> range:
        """The indices of the tensors that have values in that part of the flat order."""
        return range(bisect_right(self._offsets, start) - 1, bisect_left(self._offsets, stop))

    def has_variance_in(self, span: slice) -> bool:
        names = list(self.named)
        return bool(variances_among(names[index] for index in self.overlapping(span.start, span.stop)))

    def match(self, tensors: Sequence[Tensor | None], start: int, *flats: Tensor) -> list[list[Tensor]]:
        """The parts of `tensors` that the flat vectors stand for from `start` on, then the matching views of each.

        `tensors` has one entry for each of this layout's, of the same shape. An entry that is None is left out.
        """
        size = len(flats[0])
        stop = start + size
        lists = [list[Tensor]() for _ in range(1 + len(flats))]
        for index in self.overlapping(start, stop):
            if (tensor := tensors[index]) is None:
                continue
            shard = self.shard(index, tensor)
            rows = self._rows[index]
            offset = self._offsets[index] + (rows.start * math.prod(shard.shape[1:]) if rows else 0)
            at = max(0, offset - start)
            for part in flat_slices(shard, max(0, start - offset), min(shard.numel(), stop - offset)):
                lists[0].append(part)
                for views, flat in zip(lists[1:], flats, strict=True):
                    view = flat if part.numel() == size else flat[at : at + part.numel()]
                    views.append(view if part.dim() == 1 else view.view(part.shape))
                at += part.numel()
        return lists

    def read_(self, flat: Tensor, start: int = 0, tensors: Sequence[Tensor | None] | None = None) -> Tensor:
        """Fill `flat` from the live tensors, or from others of their shapes."""
        for tile in tiles(len(flat), COPY_TILE):
            parts, views = self.match(tensors or self.tensors, start + tile.start, flat[tile])
            if parts:
                torch._foreach_copy_(views, parts)
        return flat

    def write_(self, flat: Tensor, start: int = 0, tensors: Sequence[Tensor] | None = None) -> None:
        """The reverse of `read_`."""
        for tile in tiles(len(flat), COPY_TILE):
            parts, views = self.match(tensors or self.tensors, start + tile.start, flat[tile])
            if parts:
                torch._foreach_copy_(parts, views)

    def flatten(self, tensors: Iterable[Tensor] | None = None) -> Tensor:
        flat = self.empty()
        sources = self.tensors if tensors is None else list(tensors)
        if not self.is_sharded:
            return self.read_(flat, tensors=sources)
        for index, view in enumerate(self.views(flat)):
            view.copy_(self.shard(index, sources[index]))
        return flat

    def assign(self, parts: Tensor | Iterable[tuple[int, Tensor]]) -> None:
        """Make the live tensors hold a flat vector, given whole or as parts with their offsets."""
        self._fill(self.tensors, parts)
        self.clamp_variances()

    def _fill(self, tensors: Sequence[Tensor], values: Tensor | Iterable[tuple[int, Tensor]]) -> None:
        if isinstance(values, Tensor) and self.is_sharded:
            for tensor, view in zip(tensors, self.views(values), strict=True):
                sharding.local(tensor).copy_(view)
            return
        for start, flat in [(0, values)] if isinstance(values, Tensor) else values:
            self.write_(flat, start, tensors)

    def clamp_variances(self) -> None:
        for name in self._variances:
            self.named[name].detach().clamp_(min=0)

    @contextmanager
    def holding(self, parts: Tensor | Iterable[tuple[int, Tensor]]) -> Iterator[None]:
        """`assign` for a while. The worker's own values wait in host memory. Afterwards all buffers are back, too."""
        self.refresh()
        own = self.flatten()
        buffers = [(*slot, getattr(*slot[1:])) for slot in buffer_slots(self.model)]
        others = [(b, b._version, b.detach().to("cpu", copy=True)) for *_, b in buffers if not b.is_inference()]
        try:
            self.assign(parts)
            torch.clear_autocast_cache()  # or a block around this one would go on using the former weights' casts
            yield
        finally:
            for _, module, attribute, buffer in buffers:
                # One of another shape is a cache that has grown, and its module may have noted the new size.
                if (now := getattr(module, attribute)) is not buffer and now is not None and now.shape == buffer.shape:
                    setattr(module, attribute, buffer)
            self.refresh()
            self._fill(self.tensors, own)
            for buffer, version, value in others:
                if buffer._version != version:  # a constant one may be a view that cannot be written
                    buffer.detach().copy_(value)
            torch.clear_autocast_cache()


def _matching(tensors: Mapping[str, Tensor], patterns: Sequence[str]) -> Iterator[str]:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in tensors):
            raise UsageError(f"buffers has {pattern!r}, but no buffer of `model` has such a name")
    return (name for name in tensors if any(fnmatchcase(name, pattern) for pattern in patterns))
