"""An export, and its predictions for a stream of rows."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from easgd.data.readers.columns import describe_column, find_text_column
from easgd.data.readers.images import read_images
from easgd.data.readers.names import as_text
from easgd.data.readers.source import Source
from easgd.data.readers.table import TableFormat, open_table
from easgd.leasing.exports import WITHOUT_FROZEN_FORMAT, find_export
from easgd.tasks import image_classification, pretrained, text_classification
from easgd.util.errors import UsageError

T = TypeVar("T")

NEWEST_FORMAT = 2
ADDED_COLUMNS = ["prediction", "probability"]
FINE_TUNING = "easgd.tasks.pretrained.FineTuning"
# An export's own word for its task is never imported.
TEXT_SCORERS = {
    "easgd.tasks.text_classification.TextClassification": text_classification.load_scorer,
    FINE_TUNING: pretrained.load_scorer,
}
IMAGE_TASK = "easgd.tasks.image_classification.ImageClassification"


class Export:
    def __init__(self, folder: Path) -> None:
        self._folder = find_export(folder)
        if not (self._folder / "easgd.json").is_file():
            raise UsageError(f"{folder} holds no model; give the run.dir of a finished run, or its model/ folder")
        with self._loading():
            about = self._read("easgd.json")
            self._task = about["task"]
            if about["format_version"] > NEWEST_FORMAT:
                raise UsageError(f"{self._folder} has format {about['format_version']}; upgrade easgd")
            if self._task not in (*TEXT_SCORERS, IMAGE_TASK):
                raise UsageError(f"{self._folder} is from {self._task}, which is not one of easgd's own classifiers")
            if about["format_version"] == WITHOUT_FROZEN_FORMAT and self._task != FINE_TUNING:
                raise UsageError(f"{self._folder} lacks the frozen weights; each worker's model/ folder has them")
            self._labels: list[str] = self._read("labels.json")
            self._data = {} if self._task == IMAGE_TASK else self._read("data.json")

    def classify(
        self, source: Source, options: TableFormat, text_column: str | None, batch_size: int
    ) -> tuple[list[str], Iterator[list[Any]]]:
        """The names of the output's columns, and its rows as they are asked for."""
        if self._task == IMAGE_TASK:
            with self._loading():
                model, size = image_classification.load_model(self._folder, len(self._labels))
            images = (([str(path)], pixels) for path, pixels in read_images(source, size))
            return ["path", *ADDED_COLUMNS], self._rows(images, lambda some: model(torch.stack(some)), batch_size)
        source.require_size(math.inf)
        usual = self._data.get("text_column")
        table = open_table(source, options, [name for name in (text_column, usual) if name], unlabelled=True)
        column = find_text_column(table, text_column, usual)
        if text_column is None and table.width > 1 and not (table.names and table.names[column] in (usual, "text")):
            source.note(
                f"has its text in column {describe_column(table, column)}, it seems; --text-column chooses another"
            )
        names = table.names or ["text" if index == column else "" for index in range(table.width)]
        with self._loading():
            score = TEXT_SCORERS[self._task](self._folder, len(self._labels))

        def texts() -> Iterator[tuple[list[Any], str]]:
            empty = 0
            for _, cells in table.rows:
                text = as_text(cells[column]).strip()
                empty += not text
                yield cells, text
            if empty:
                source.note(f"has {empty:,} row(s) with no text, whose prediction rests on nothing")

        return [*_distinct(names), *ADDED_COLUMNS], self._rows(texts(), score, batch_size)

    def _rows(
        self, examples: Iterable[tuple[list[Any], T]], score: Callable[[list[T]], Tensor], batch_size: int
    ) -> Iterator[list[Any]]:
        remaining = iter(examples)
        while batch := list(islice(remaining, batch_size)):
            with torch.inference_mode():
                logits = score([inputs for _, inputs in batch]).float()
            for (cells, _), row in zip(batch, logits, strict=True):
                yield [*cells, *self._verdict(row)]

    def _verdict(self, logits: Tensor) -> tuple[Any, Any]:
        if not self._data.get("multilabel"):
            probability, best = logits.softmax(dim=0).max(dim=0)
            return self._labels[int(best)], round(float(probability), 4)
        chosen = logits.argsort(descending=True)[: int((logits > 0).sum())]
        return [self._labels[index] for index in chosen], [round(float(p), 4) for p in logits[chosen].sigmoid()]

    def _read(self, name: str) -> Any:
        return json.loads((self._folder / name).read_bytes())

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except Exception as error:  # `tokenizers` raises a bare Exception
            raise UsageError(f"the model in {self._folder} is damaged ({str(error).splitlines()[0]})") from None


def _distinct(names: list[str]) -> list[str]:
    """So that no column takes the place of another."""
    taken, distinct = set(ADDED_COLUMNS), []
    for index, name in enumerate(names):
        name = name or f"column_{index}"
        while name in taken:
            name = f"input_{name}"
        taken.add(name)
        distinct.append(name)
    return distinct
