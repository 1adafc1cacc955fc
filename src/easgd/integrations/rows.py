"""Digests of a `Trainer`'s data sets, by which the machines of a job find out that their copies differ."""

import hashlib
import json
import logging
import os
from collections.abc import Iterable, Mapping, Sized
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import IterableDataset

from easgd.util.clock import Timer

logger = logging.getLogger("easgd")

SAMPLED_ROWS = 32
READING_SECONDS = 10.0
"""A data set that takes longer to read is compared by its sampled rows alone."""
ARROW_ROWS = 1000


class DataDigests(NamedTuple):
    """By a name for messages."""

    exact: dict[str, str]
    """Of integers, texts and bytes."""
    inexact: dict[str, str]
    """Of floating-point values and decoded images, which another machine may round otherwise."""


def data_digests(**datasets: Any) -> DataDigests:
    """A stream gives none, and nor do values that are augmented as they are read."""
    found = DataDigests({}, {})
    for name, dataset in datasets.items():
        if isinstance(dataset, Mapping):
            parts = data_digests(**{f"{name} ({key})": part for key, part in dataset.items()})
            found.exact.update(parts.exact)
            found.inexact.update(parts.inexact)
        elif isinstance(dataset, Sized) and len(dataset) and not isinstance(dataset, IterableDataset):
            try:
                _add_digests(found, name, dataset)
            except Exception as error:  # its own sampler may use other keys, or skip rows that cannot be read
                logger.warning("The %s rows are not fully compared with other machines': %r", name, error)
    return found


def _add_digests(found: DataDigests, name: str, dataset: Any) -> None:
    timer = Timer()
    sample = _sample_digest(dataset)
    seconds_for_all = timer.seconds * len(dataset) / SAMPLED_ROWS
    if sample != _sample_digest(dataset):
        logger.info("The %s rows change as they are read, so they are not compared with other machines'.", name)
        return
    found.exact[f"the digest of some {name} rows"] = sample
    # The sample overrates the time: a first read is slow, and a table is read much faster by its columns.
    if _is_table(dataset) or seconds_for_all < 10 * READING_SECONDS:
        with suppress(TimeoutError):
            first = _read_all(dataset)
            again = first if isinstance(dataset, list) or _is_table(dataset) else _read_all(dataset)
            if first.exact.digest() == again.exact.digest():
                found.exact[f"the digest of all {name} rows"] = first.exact.hexdigest()[:16]
            if first.inexact.digest() == again.inexact.digest():
                found.inexact[f"the digest of the {name} rows' floating-point values"] = first.inexact.hexdigest()[:16]
            return
    message = "The %s rows take over %g s to read, so only %d of them are compared with other machines'."
    logger.warning(message, name, READING_SECONDS, SAMPLED_ROWS)


class _Hashes:
    def __init__(self) -> None:
        self.exact = hashlib.sha256()
        self.inexact = hashlib.sha256()

    def add(self, value: Any) -> None:
        if isinstance(value, Mapping):
            for key in sorted(value):
                self.add(value[key])
        elif isinstance(value, list | tuple):
            self._add_list(value)
        elif isinstance(value, Tensor):
            self.add((value.float() if value.is_floating_point() else value).detach().to_dense().cpu().numpy())
        elif isinstance(value, np.ndarray) and value.dtype.kind in "OUS":
            self._add_list(value.tolist())
        elif isinstance(value, np.ndarray | np.number | np.bool_ | int | float):
            self._add_numbers(np.asarray(value))
        elif isinstance(value, str) and not _is_path(value):
            self.add(value.encode(errors="replace"))
        elif isinstance(value, bytes):
            self.exact.update(b"%d:%b" % (len(value), value))
        elif isinstance(value, Image):
            self.inexact.update(value.tobytes())
        elif hasattr(value, "__dataclass_fields__"):
            self.add(vars(value) if hasattr(value, "__dict__") else None)

    def add_column(self, column: Any) -> None:
        """An Arrow array."""
        if hasattr(column, "value_lengths"):
            self.add(column.value_lengths().fill_null(0).to_numpy())
            self.add_column(column.flatten())
        elif hasattr(column, "flatten"):
            for field in column.flatten():
                self.add_column(field)
        else:
            self.add(column.to_numpy(zero_copy_only=False))

    def _add_list(self, values: Any) -> None:
        if values and set(map(type, values)) in ({int}, {float}):  # tokens, for which a loop would be too slow
            return self._add_numbers(np.array(values))
        self.exact.update(b"%d:" % len(values))
        for value in values:
            self.add(value)
        return None

    def _add_numbers(self, values: np.ndarray[Any, Any]) -> None:
        self.exact.update(b"%d:" % values.size)
        if values.dtype.kind in "iub":
            self.exact.update(values.astype(np.int64).tobytes())
        elif values.dtype.kind == "f":
            self.inexact.update(values.astype(np.float32).tobytes())


def _is_table(dataset: Any) -> bool:
    """A `datasets.Dataset` whose rows are as they are stored."""
    return type(dataset).__module__ == "datasets.arrow_dataset" and dataset.format["type"] != "custom"


def _read_all(dataset: Any) -> _Hashes:
    hashes = _Hashes()
    timer = Timer()
    is_table = _is_table(dataset)
    parts: Iterable[Any] = (dataset[row] for row in range(len(dataset)))
    for part in dataset.with_format("arrow").iter(ARROW_ROWS) if is_table else parts:
        if is_table:
            for name in sorted(part.column_names):
                hashes.add_column(part[name].combine_chunks())
        else:
            hashes.add(part)
        if timer.seconds > READING_SECONDS:
            raise TimeoutError
    return hashes


def _sample_digest(dataset: Any) -> str:
    """The jobs of earlier releases have only this one, so it must not change."""
    rows = np.linspace(0, len(dataset) - 1, SAMPLED_ROWS).astype(int).tolist()
    return hashlib.sha256(json.dumps([_exact_parts(dataset[row]) for row in rows]).encode()).hexdigest()[:16]


def _exact_parts(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [_exact_parts(value[key]) for key in sorted(value)]
    if isinstance(value, list | tuple):
        return [_exact_parts(item) for item in value]
    if isinstance(value, Tensor):
        return None if torch.is_floating_point(value) else _exact_parts(value.tolist())
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist() if value.dtype.kind in "iub" else None
    if isinstance(value, str):
        return None if os.path.isfile(value) else value  # noqa: PTH113 (pathlib's raises for a long text)
    return value if isinstance(value, int) else None


def _is_path(text: str) -> bool:
    """Another machine may keep a file elsewhere. A plain word is text, even if a file here has that name."""
    return "/" in text and os.path.isfile(text)  # noqa: PTH113
