"""Which tensors travel, and where each one lies in a flat vector."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain, zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from easgd.core.fragments import tiles
from easgd.util.errors import UsageError

# Normalisation statistics describe the weights, so the center needs its own. Other buffers stay home.
STATISTICS = ("running_mean", "running_var")
# A copy between devices that changes the type or the strides needs a temporary of its own size.
COPY_TILE = 2**24

Manifest = list[list[Any]]
"""[name, shape] for each tensor in order: all that two processes need to compare their models."""


def plain_name(name: str) -> str:
    """The name that a tensor has without `torch.compile`."""
    return name.replace("_orig_mod.", "")


def named_parameters(groups: Sequence[Mapping[str, Any]], model: nn.Module | None) -> dict[str, Tensor]:
    """An optimizer's parameters in order, each once, under the best name there is for it."""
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
    """The model's floating-point parameters and buffers that are not among `known`."""
    if model is not None:
        skip = {id(tensor) for tensor in known}
        for name, tensor in chain(model.named_parameters(), model.named_buffers()):
            if id(tensor) not in skip and tensor.is_floating_point() and tensor.layout == torch.strided:
                yield plain_name(name), tensor


def manifest_of(tensors: Mapping[str, Tensor]) -> Manifest:
    return [[name, list(tensor.shape)] for name, tensor in tensors.items()]


def describe_difference(ours: Manifest, theirs: Manifest, here: str, there: str) -> str | None:
    """The first place where two models' shapes differ, in words."""
    for mine, other in zip_longest(ours, theirs):
        if mine is None:
            return f"'{other[0]}' of shape {tuple(other[1])} is in {there} but not in {here}"
        if other is None:
            return f"'{mine[0]}' of shape {tuple(mine[1])} is in {here} but not in {there}"
        if mine[1] != other[1]:
            renamed = "" if mine[0] == other[0] else f" (as '{other[0]}')"
            return f"'{mine[0]}' has shape {tuple(mine[1])} in {here} but {tuple(other[1])}{renamed} in {there}"
    return None


def split(flat: Tensor, manifest: Manifest) -> list[Tensor]:
    """Views of a flat vector, shaped like the tensors of a manifest."""
    shapes = [torch.Size(shape) for _, shape in manifest]
    pieces = flat.split([shape.numel() for shape in shapes])
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def flat_slices(tensor: Tensor, start: int, stop: int) -> list[Tensor]:
    """Views that together are `tensor.flatten()[start:stop]`, whatever the tensor's strides."""
    if start >= stop:
        return []
    if stop - start == tensor.numel():
        return [tensor]
    if tensor.is_contiguous():
        return [tensor.view(-1)[start:stop]]
    row = tensor.numel() // len(tensor)
    (first, head), (last, tail) = divmod(start, row), divmod(stop, row)
    if first == last:
        return flat_slices(tensor[first], head, tail)
    before = flat_slices(tensor[first], head, row) if head else []
    whole = [tensor[first + bool(head) : last]] if first + bool(head) < last else []
    return before + whole + (flat_slices(tensor[last], 0, tail) if tail else [])


class Layout:
    """The trainable parameters, then the model's normalisation statistics.

    The flat order is each tensor's logical one, so workers may differ in memory format and precision.
    """

    def __init__(self, parameters: Mapping[str, Tensor], model: nn.Module | None) -> None:
        self.named = {name: tensor for name, tensor in parameters.items() if tensor.requires_grad}
        self.frozen = {name: tensor for name, tensor in parameters.items() if not tensor.requires_grad}
        if not self.named:
            raise UsageError("none of the optimizer's parameters requires a gradient")
        self.parameter_size = sum(tensor.numel() for tensor in self.named.values())
        for name, tensor in other_tensors(model, parameters.values()):
            if name.rpartition(".")[2] in STATISTICS:
                self.named[name] = tensor
        self.tensors = list(self.named.values())
        self._model = model
        self.manifest = manifest_of(self.named)
        self._offsets = [0, *accumulate(tensor.numel() for tensor in self.tensors)]
        self._variances = [name for name in self.named if name.endswith("running_var")]
        self.size = self._offsets[-1]
        self.device = self.tensors[0].device
        self.dtype = torch.float64 if any(t.dtype == torch.float64 for t in self.tensors) else torch.float32
        for name, tensor in self.named.items():
            if not tensor.is_floating_point():
                raise UsageError(f"'{name}' is {tensor.dtype}; only real floating-point weights can be averaged")
            if tensor.device != self.device:
                raise UsageError(
                    f"'{name}' is on {tensor.device} but other weights are on {self.device}; "
                    "use one elastic optimizer for each device"
                )

    def empty(self) -> Tensor:
        """In host memory."""
        return torch.empty(self.size, dtype=self.dtype, device="cpu")

    def views(self, flat: Tensor) -> list[Tensor]:
        return split(flat, self.manifest)

    def match(self, tensors: Sequence[Tensor | None], start: int, *flats: Tensor) -> list[list[Tensor]]:
        """The parts of `tensors` that the flat vectors stand for from `start` on, then the matching views of each.

        `tensors` has one entry for each of this layout's, of the same shape. An entry that is None is left out.
        """
        stop, lists = start + len(flats[0]), [list[Tensor]() for _ in range(1 + len(flats))]
        for index in range(bisect_right(self._offsets, start) - 1, bisect_left(self._offsets, stop)):
            if (tensor := tensors[index]) is None:
                continue
            offset = self._offsets[index]
            at = max(0, offset - start)
            for part in flat_slices(tensor.detach(), max(0, start - offset), min(tensor.numel(), stop - offset)):
                lists[0].append(part)
                for views, flat in zip(lists[1:], flats, strict=True):
                    views.append(flat[at : at + part.numel()].view(part.shape))
                at += part.numel()
        return lists

    def read_(self, flat: Tensor, start: int = 0, tensors: Sequence[Tensor] | None = None) -> Tensor:
        """Fill `flat` from the live tensors, or from others of their shapes."""
        for tile in tiles(len(flat), COPY_TILE):
            parts, views = self.match(tensors or self.tensors, start + tile.start, flat[tile])
            torch._foreach_copy_(views, parts)
        return flat

    def write_(self, flat: Tensor, start: int = 0, tensors: Sequence[Tensor] | None = None) -> None:
        """The reverse of `read_`."""
        for tile in tiles(len(flat), COPY_TILE):
            parts, views = self.match(tensors or self.tensors, start + tile.start, flat[tile])
            torch._foreach_copy_(parts, views)

    def flatten(self, tensors: Iterable[Tensor] | None = None) -> Tensor:
        return self.read_(self.empty(), tensors=None if tensors is None else list(tensors))

    def assign(self, parts: Tensor | Iterable[tuple[int, Tensor]]) -> None:
        """Make the live tensors hold a flat vector, given whole or as parts with their offsets."""
        for start, flat in [(0, parts)] if isinstance(parts, Tensor) else parts:
            self.write_(flat, start)
        self.clamp_variances()

    def clamp_variances(self) -> None:
        """A center that overshoots the workers' mean, or a delayed pull, can take one below zero."""
        for name in self._variances:
            self.named[name].detach().clamp_(min=0)

    @contextmanager
    def holding(self, parts: Tensor | Iterable[tuple[int, Tensor]]) -> Iterator[None]:
        """`assign` for a while. The worker's own values wait in host memory. Afterwards all buffers are back, too."""
        buffers = list(self._model.buffers()) if self._model is not None else []
        own = self.flatten()
        others = [(buffer, buffer._version, buffer.detach().to("cpu", copy=True)) for buffer in buffers]
        try:
            self.assign(parts)
            yield
        finally:
            self.write_(own)
            for buffer, version, value in others:
                if buffer._version != version:  # a constant one may be a view that cannot be written
                    buffer.detach().copy_(value)
