"""Labelled texts, from a user's files or else the built-in ICD-10 set."""

import logging
import sys
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any

import torch
from msgspec import Meta

from easgd.data import icd10
from easgd.data.cache import cached
from easgd.data.labels import (
    HeldOutShare,
    Labels,
    Split,
    Targets,
    as_list,
    find_label_separator,
    split_labels,
    stratified_split,
)
from easgd.data.readers.columns import describe_column, find_columns
from easgd.data.readers.names import as_text, plain
from easgd.data.readers.source import Source
from easgd.data.readers.table import TableFormat, open_table
from easgd.util.checks import require
from easgd.util.errors import UsageError

logger = logging.getLogger("easgd")

MAX_FILE_BYTES = 2e9
MAX_ROWS = 10_000_000
MAX_CLASSES, MAX_MULTILABEL_CLASSES = 10_000, 1000


@dataclass
class TextData(TableFormat):
    """`configs/data/text.yaml` explains each field."""

    train: str | None = None
    val: str | None = None
    test: str | None = None
    text_column: Any = None
    label_column: Any = None
    multilabel: bool | None = None
    label_separator: Annotated[str, Meta(min_length=1, description="at least one character")] | None = None
    positive_label: str | None = None
    skip_unlabelled: bool = False
    balance: bool = False
    val_share: HeldOutShare = 0.1
    test_share: HeldOutShare = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        if self.train is None and (self.val or self.test):
            raise UsageError("data.val and data.test must be given together with data.train")

    def sources(self) -> dict[Split, Source]:
        names: dict[Split, str | None] = {"train": self.train, "val": self.val, "test": self.test}
        sources = {split: Source(f"data.{split}", name) for split, name in names.items() if name is not None}
        for source in sources.values():
            source.require_size(MAX_FILE_BYTES)
        return sources


@dataclass
class Corpus:
    texts: dict[Split, list[str]] = field(default_factory=dict)
    labels: dict[Split, list[Labels]] = field(default_factory=dict)
    is_multilabel: bool = False
    columns: list[Any] = field(default_factory=list)
    """The names of the training file's text and label columns, if it has names."""
    origin: str = "Data: ICD-10-CM"
    notes: list[str] = field(default_factory=list)


def prepare_once(data: TextData, key: Any, tokenise: Callable[[Corpus], dict[str, Any]]) -> dict[str, Any]:
    """The corpus's targets beside what `tokenise` makes of it, which must depend on nothing but it and `key`."""

    def build() -> dict[str, Any]:
        corpus = read_corpus(data)
        about = {"text_column": next(iter(corpus.columns), None), "origin": corpus.origin, "notes": corpus.notes}
        return {"targets": vars(_targets(corpus))} | about | tokenise(corpus)

    digests = [source.digest() for source in data.sources().values()]
    prepared = cached("texts-v3", [asdict(data) | {"balance": None}, digests, key], build)
    logger.info("%s", prepared["origin"])
    return prepared


def read_corpus(data: TextData) -> Corpus:
    corpus, sources = Corpus(), data.sources()
    cells: dict[Split, list[str]] = {}
    first_unlabelled: dict[Split, int] = {}
    if not sources:
        for split, rows in icd10.load().items():
            corpus.texts[split], cells[split] = [text for text, _ in rows], [label for _, label in rows]
    for split, source in sources.items():
        cells[split], first_unlabelled[split] = _read_file(corpus, split, source, data)

    distinct = {cell for column in cells.values() for cell in column}
    separator = None
    if data.multilabel is not False:
        separator = data.label_separator or find_label_separator(distinct, bool(data.multilabel))
    parsed = {cell: split_labels(cell, separator) for cell in distinct}
    has_several = any(len(labels) > 1 or as_list(cell) == [] for cell, labels in parsed.items())
    corpus.is_multilabel = has_several if data.multilabel is None else data.multilabel
    if has_several and not corpus.is_multilabel:
        parsed = {cell: (cell,) if cell else () for cell in distinct}
    corpus.labels = {split: [parsed[cell] for cell in column] for split, column in cells.items()}
    for split, source in sources.items():
        _see_to_unlabelled(corpus, split, source, first_unlabelled[split], data.skip_unlabelled)
        corpus.notes += source.notes
    if data.positive_label is not None:
        _keep_one_label(corpus, data.positive_label)
    _hold_out(corpus, data)
    return corpus


def _read_file(corpus: Corpus, split: Split, source: Source, data: TextData) -> tuple[list[str], int]:
    """Adds the file's texts. Returns its label cells, and the first row at which one is empty."""
    chosen = [data.text_column, data.label_column]
    table = open_table(source, data, [name for name in (*chosen, *corpus.columns) if isinstance(name, str)])
    if corpus.columns and all(plain(name) in map(plain, table.names or ()) for name in corpus.columns):
        chosen = corpus.columns
    text_at, label_at = find_columns(table, *chosen)
    if split == "train" and table.names and table.names[text_at] and table.names[label_at]:
        corpus.columns = [table.names[text_at], table.names[label_at]]
    texts, labels, first_empty = corpus.texts.setdefault(split, []), [], 0
    first_rows: dict[str, int] = {}
    for number, cells in table.rows:
        texts.append(as_text(cells[text_at]).strip())
        labels.append(sys.intern(unicodedata.normalize("NFC", as_text(cells[label_at]).strip())))
        first_rows.setdefault(labels[-1], number)
        first_empty = first_empty or (0 if texts[-1] else number)
        if len(texts) > MAX_ROWS:
            raise source.error(f"has more than the limit of {MAX_ROWS:,} rows")
    if first_empty:
        source.note(f"has {texts.count(''):,} row(s) with no text, the first at row {first_empty}; they are kept")
    if split == "train":
        corpus.origin = (
            f"Text: column {describe_column(table, text_at)}; label: column {describe_column(table, label_at)}"
        )
        _check_labels(source, labels, first_rows, is_guess=data.label_column is None)
    return labels, first_rows.get("", 0)


def _check_labels(source: Source, labels: list[str], first_rows: dict[str, int], is_guess: bool) -> None:
    if is_guess and len(first_rows) > max(50, 0.9 * len(labels)):
        raise source.error("has a new label in nearly every row; set data.label_column")
    lone = [label for label, count in Counter(labels).items() if count == 1 and label]
    # Among many, as with combinations of labels, a lone one is no sign of a slip.
    if 0 < len(lone) <= 10 and len(labels) >= 5 * len(first_rows):
        listed = ", ".join(f"{label[:40]!r} at row {first_rows[label]}" for label in lone)
        source.note(f"has labels that occur only once, and may be slips or totals: {listed}")


def _see_to_unlabelled(corpus: Corpus, split: Split, source: Source, first: int, skip: bool) -> None:
    if not first:
        return
    kept = [row for row, labels in enumerate(corpus.labels[split]) if labels]
    missing = f"has {len(corpus.labels[split]) - len(kept):,} row(s) with no label, the first at row {first}"
    if skip:
        source.note(f"{missing}; they are left out")
        corpus.texts[split] = [corpus.texts[split][row] for row in kept]
        corpus.labels[split] = [corpus.labels[split][row] for row in kept]
    elif corpus.is_multilabel:
        source.note(f"{missing}; they count as having none of the labels")
    else:
        raise source.error(f"{missing}; label them, or leave them out with data.skip_unlabelled=true")


def _keep_one_label(corpus: Corpus, positive: str) -> None:
    found = sorted({label for labels in corpus.labels["train"] for label in labels})
    require(positive in found, "data.positive_label", positive, f"one of the labels, such as {', '.join(found[:10])}")
    answers = {True: (positive,), False: (f"not {positive}",)}
    corpus.labels = {split: [answers[positive in row] for row in rows] for split, rows in corpus.labels.items()}
    corpus.is_multilabel = False


def _hold_out(corpus: Corpus, data: TextData) -> None:
    shares: dict[Split, float] = {"val": data.val_share, "test": data.test_share}
    if missing := {split: share for split, share in shares.items() if split not in corpus.texts}:
        texts, labels = corpus.texts["train"], corpus.labels["train"]
        for split, rows in stratified_split(labels, missing, data.seed).items():
            corpus.texts[split], corpus.labels[split] = [texts[row] for row in rows], [labels[row] for row in rows]


def _targets(corpus: Corpus) -> Targets:
    trained = {label for labels in corpus.labels["train"] for label in labels}
    names = sorted({label for rows in corpus.labels.values() for labels in rows for label in labels})
    limit = MAX_MULTILABEL_CLASSES if corpus.is_multilabel else MAX_CLASSES
    if not (1 if corpus.is_multilabel else 2) <= len(trained) <= len(names) <= limit:
        raise UsageError(
            f"the data has {len(names):,} different label(s), {len(trained):,} of them in training, and needs from 2 "
            f"to {limit:,}; check that data.label_column is the right one"
        )
    for split, rows in corpus.labels.items():
        if len(rows) > 1 and (own := {label for labels in rows for label in labels}) and not own & trained:
            raise UsageError(
                f"the {split} data has labels such as {min(own)!r}, but training has such as {min(trained)!r}"
            )
    if unseen := [name for name in names if name not in trained]:
        corpus.notes.append(f"{len(unseen)} label(s) are not in the training data, such as {unseen[0]!r}")
    spellings = Counter(map(plain, names))
    if alike := [name for name in names if spellings[plain(name)] > 1]:
        pairs = ", ".join(map(repr, sorted(alike, key=plain)[:8]))
        corpus.notes.append(
            f"Labels that differ only in case or spacing are kept apart: {pairs}. Correct them in the file."
        )
    ids = {name: index for index, name in enumerate(names)}
    values = {}
    for split, rows in corpus.labels.items():
        flat = torch.tensor([ids[label] for labels in rows for label in labels], dtype=torch.long)
        if corpus.is_multilabel:
            owners = torch.arange(len(rows)).repeat_interleave(torch.tensor(list(map(len, rows)), dtype=torch.long))
            values[split] = torch.zeros(len(rows), len(names), dtype=torch.bool)
            values[split][owners, flat] = True
        else:
            values[split] = flat
    return Targets(names, values)
