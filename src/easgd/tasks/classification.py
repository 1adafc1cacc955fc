"""What all classifiers share: their targets, loss, metrics and sampling."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from easgd.data.labels import Targets
from easgd.tasks.base import Split, Task
from easgd.util.files import write_json
from easgd.util.logs import warn_of_data

logger = logging.getLogger("easgd")

MAX_CONFUSION_CLASSES = 200


def classification_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """With several labels to a row, each is judged against the rest, and a row's losses add up."""
    if targets.dim() == 1:
        return functional.cross_entropy(logits.float(), targets)
    return functional.binary_cross_entropy_with_logits(logits.float(), targets.float()) * logits.shape[1]


def classification_totals(logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
    totals, classes = {"loss": classification_loss(logits, targets) * len(targets)}, logits.shape[1]
    if targets.dim() == 1:
        guesses = logits.argmax(dim=1)
        true, predicted = (functional.one_hot(labels, classes).bool() for labels in (targets, guesses))
        if classes <= MAX_CONFUSION_CLASSES:  # (true, predicted)
            totals["confusion"] = torch.bincount(targets * classes + guesses, minlength=classes**2).view(classes, -1)
    else:
        true, predicted = targets, logits > 0
    counts = {"true": true, "predicted": predicted, "hits": true & predicted, "exact": (true == predicted).all(dim=1)}
    return totals | {name: flags.sum(dim=0) for name, flags in counts.items()}


def classification_metrics(totals: Mapping[str, Tensor], rows: int, majority_class: int | None) -> dict[str, float]:
    """Macro-F1 is over the classes that occur or are predicted. The baseline always says `majority_class`."""
    hits, both = totals["hits"], totals["true"] + totals["predicted"]
    metrics = {
        "loss": float(totals["loss"]) / rows,
        "accuracy": float(totals["exact"]) / rows,
        "macro_f1": float((2 * hits / both).nanmean()),
    }
    if majority_class is None:
        return metrics | {"micro_f1": float(2 * hits.sum() / both.sum())}
    return metrics | {"majority_baseline": float(totals["true"][majority_class]) / rows}


def per_label_metrics(totals: Mapping[str, Tensor], names: Sequence[str]) -> dict[str, float]:
    hits, true, predicted = totals["hits"], totals["true"], totals["predicted"]
    ratios = {"precision": hits / predicted, "recall": hits / true, "f1": 2 * hits / (true + predicted)}
    printable = ["".join(c if c.isprintable() else " " for c in name[:200]) for name in names]
    return {
        f"{figure}/{name}": value
        for figure, values in ratios.items()
        for name, value in zip(printable, values.nan_to_num().tolist(), strict=True)
    }


class Classification(Task):
    """A subclass gives `inputs`: the model's arguments for some rows."""

    def __init__(self, targets: Targets, balance: bool, notes: Sequence[str] = ()) -> None:
        self._names, self._targets, self._balance = targets.names, targets.values, balance
        self._is_multilabel = self._targets["train"].dim() == 2
        warn_of_data(notes)
        sizes = ", ".join(f"{self.size(split):,} {split}" for split in ("train", "val", "test"))
        logger.info("Rows: %s; %d labels%s", sizes, len(self._names), ", several to a row" * self._is_multilabel)

    def inputs(self, split: Split, rows: Tensor) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def logits(self, model: nn.Module, *inputs: Tensor) -> Tensor:
        logits: Tensor = model(*inputs)
        return logits

    def size(self, split: Split) -> int:
        return len(self._targets[split])

    def batch(self, split: Split, rows: Tensor) -> tuple[Tensor, ...]:
        return *self.inputs(split, rows), self._targets[split][rows]

    def loss(self, model: nn.Module, batch: tuple[Tensor, ...]) -> Tensor:
        return classification_loss(self.logits(model, *batch[:-1]), batch[-1])

    def measure(self, model: nn.Module, batch: tuple[Tensor, ...], rows: int) -> dict[str, Tensor]:
        return classification_totals(self.logits(model, *batch[:-1]), batch[-1])

    def metrics(self, totals: Mapping[str, Tensor], rows: int) -> dict[str, float]:
        metrics = classification_metrics(totals, rows, None if self._is_multilabel else int(self._counts.argmax()))
        has_few = self._is_multilabel or len(self._names) == 2
        return metrics | (per_label_metrics(totals, self._names) if has_few else {})

    def epoch(self, batch_size: int, generator: torch.Generator) -> Sequence[Tensor]:
        return list(self._draw_rows(generator).split(batch_size))

    def export(self, model: nn.Module, folder: Path) -> None:
        write_json(folder / "labels.json", self._names)

    def pictures(self, totals: Mapping[str, Tensor]) -> Mapping[str, Any]:
        if "confusion" not in totals:
            return {}
        from easgd.reporting.pictures import confusion_figure  # matplotlib is slow to import

        return {"confusion": confusion_figure(totals["confusion"], self._names)}

    @cached_property
    def _counts(self) -> Tensor:
        train = self._targets["train"]
        return train.sum(dim=0) if self._is_multilabel else train.bincount(minlength=len(self._names))

    def _draw_rows(self, generator: torch.Generator) -> Tensor:
        """One epoch's rows in random order. Balanced, each class is as likely as another, so rare rows repeat."""
        train = self._targets["train"]
        if not self._balance:
            return torch.randperm(len(train), generator=generator)
        shares = 1 / self._counts.clamp(min=1).double()
        if not self._is_multilabel:
            return torch.multinomial(shares[train], len(train), replacement=True, generator=generator)
        weights = torch.cat([(part * shares).amax(dim=1) for part in train.split(2**14)])
        weights[weights == 0] = 1 / max(1, int((weights == 0).sum()))  # rows with no label are one more class
        return torch.multinomial(weights, len(train), replacement=True, generator=generator)
