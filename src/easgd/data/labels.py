"""From label cells to classes and targets, and the seeded, stratified split."""

import json
import random
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta
from torch import Tensor

from easgd.data.readers.names import as_text

Split = Literal["train", "val", "test"]
Labels = tuple[str, ...]
HeldOutShare = Annotated[float, Meta(ge=0, lt=0.5, description="at least 0 and below 0.5")]


@dataclass
class Targets:
    names: list[str]
    values: dict[Split, Tensor]
    """Class numbers (rows,), or for multi-label data, flags (rows, classes)."""


def find_label_separator(cells: Collection[str], is_multilabel: bool) -> str | None:
    """Cells hold several labels if their parts also occur in other cells. "Bed, bath" alone is one."""
    for separator in ",;|":
        joined = [cell.split(separator) for cell in cells if separator in cell and as_list(cell) is None]
        counts = Counter(part.strip() for cell in cells for part in cell.split(separator))
        parts = [part.strip() for some in joined for part in some]
        # Ratings such as 1,5 and 2,5 have one ending, where numbered labels have many.
        are_decimals = separator == "," and all(
            len(some) == 2 and some[0].isdigit() and some[1] == "5" for some in joined
        )
        if parts and (
            is_multilabel or (not are_decimals and sum(counts[part] > 1 for part in parts) >= 0.8 * len(parts))
        ):
            return separator
    return None


def as_list(cell: str) -> list[Any] | None:
    """A list as JSON writes it, or as Python or NumPy prints it."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    with suppress(ValueError, RecursionError):
        return list(json.loads(cell))
    item = r"""'([^']*)'|"([^"]*)"|(-?\d+)"""
    return None if re.sub(item, "", cell[1:-1]).strip(", \n") else ["".join(found) for found in re.findall(item, cell)]


def split_labels(cell: str, separator: str | None) -> Labels:
    parts = as_list(cell)
    if parts is None:
        parts = cell.split(separator) if separator else [cell]
    return tuple(sorted({as_text(part).strip() for part in parts} - {""}))


def stratified_split(labels: Sequence[Labels], shares: Mapping[Split, float], seed: int) -> dict[Split, list[int]]:
    """Row numbers for training and for each held-out split. A row with several labels counts under its rarest."""
    counts = Counter(label for row in labels for label in row)
    strata: defaultdict[str, list[int]] = defaultdict(list)
    for number, row in enumerate(labels):
        strata[min(row, key=counts.__getitem__, default="")].append(number)
    generator, owed = random.Random(seed), dict.fromkeys(shares, 0.0)
    splits: dict[Split, list[int]] = {split: [] for split in ("train", *shares)}
    for _, rows in sorted(strata.items()):
        generator.shuffle(rows)
        size = len(rows)
        for split, share in shares.items():
            # Fractions of a row carry over to the next class, and each class keeps a row for training.
            owed[split] += share * size
            taken = max(0, min(round(owed[split]), len(rows) - 1))
            splits[split] += [rows.pop() for _ in range(taken)]
            owed[split] = min(owed[split] - taken, 1.0)
        splits["train"] += rows
    return {split: sorted(rows) for split, rows in splits.items()}
