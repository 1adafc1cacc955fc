"""Lists of tensors' names and shapes, and how two of them differ."""

import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

Manifest = Sequence[Sequence[Any]]
"""[name, shape] for each tensor in order: all that two processes need to compare their models."""


def manifest_of(tensors: Mapping[str, Tensor]) -> Manifest:
    return [[name, list(tensor.shape)] for name, tensor in tensors.items()]


def names_in(manifest: Manifest) -> list[str]:
    return [name for name, _ in manifest]


def have_names(*manifests: Manifest) -> bool:
    """A tensor that neither a model nor its optimizer names is called by its position."""
    return all(any(not re.fullmatch(r"parameter \d+", name) for name, _ in manifest) for manifest in manifests)


def describe_difference(ours: Manifest, theirs: Manifest, here: str, there: str) -> str | None:
    """The first difference in words. Tensors are matched by name, in any order, or by position if they have none."""
    if not have_names(ours, theirs):
        return describe_difference_in_order(ours, theirs, here, there)
    mine, others = ({name: [name, shape] for name, shape in manifest} for manifest in (ours, theirs))
    pairs = ((mine.get(name), others.get(name)) for name in mine | others)
    return next(filter(None, (_describe(*pair, here, there) for pair in pairs)), None)


def describe_difference_in_order(ours: Manifest, theirs: Manifest, here: str, there: str) -> str | None:
    return next(filter(None, (_describe(mine, other, here, there) for mine, other in zip_longest(ours, theirs))), None)


def _describe(mine: Any, other: Any, here: str, there: str) -> str | None:
    if mine is None:
        return f"'{other[0]}' of shape {tuple(other[1])} is in {there} but not in {here}"
    if other is None:
        return f"'{mine[0]}' of shape {tuple(mine[1])} is in {here} but not in {there}"
    if tuple(mine[1]) != tuple(other[1]):
        renamed = "" if mine[0] == other[0] else f" (as '{other[0]}')"
        return f"'{mine[0]}' has shape {tuple(mine[1])} in {here} but {tuple(other[1])}{renamed} in {there}"
    return None


def split(flat: Tensor, manifest: Manifest) -> list[Tensor]:
    """Views of a flat vector, shaped like the tensors of a manifest."""
    shapes = [torch.Size(shape) for _, shape in manifest]
    pieces = flat.split([shape.numel() for shape in shapes])
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]
