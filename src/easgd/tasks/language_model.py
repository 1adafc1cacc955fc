"""`+experiment=lm`: predict the next character of any text file."""

import hashlib
import math
import unicodedata
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from easgd.data.readers.encoding import find_encoding
from easgd.data.readers.source import Source
from easgd.tasks.base import Split, Task
from easgd.tasks.models.char_lstm import CharLSTM, CharLSTMConfig, encode
from easgd.util.errors import UsageError
from easgd.util.files import write_json
from easgd.util.logs import warn_of_data

HELD_OUT_SHARE = 0.05
MAX_FILE_BYTES = 500e6


@dataclass
class TextFiles:
    train: str | None = None
    val: str | None = None
    test: str | None = None
    encoding: str | None = None


class LanguageModel(Task):
    """A row is a window of `model.context` characters, and the one that follows."""

    def __init__(self, model: CharLSTMConfig, data: TextFiles) -> None:
        if data.train is None:
            raise UsageError("this experiment needs a text file: add data.train=FILE")
        self._config = model
        whole = train = _read("data.train", data.train, data.encoding)
        texts: dict[Split, str] = {}
        held_out: dict[Split, str | None] = {"test": data.test, "val": data.val}
        for split, name in held_out.items():
            # From the end and not at random: neighbouring windows have too much in common.
            cut = len(train) - (0 if name else int(HELD_OUT_SHARE * len(whole)))
            train, texts[split] = train[:cut], _read(f"data.{split}", name, data.encoding) if name else train[cut:]
        texts["train"] = train
        for split, text in texts.items():
            if len(text) <= model.context:
                raise UsageError(
                    f"the {split} text has {len(text)} characters, too few for model.context={model.context}; "
                    "give a longer file, or lower that"
                )
        self._alphabet = "".join(sorted(set(train)))
        self._ids = {split: encode(text, self._alphabet) for split, text in texts.items()}
        self._fingerprint = hashlib.sha256("\0".join(texts.values()).encode(errors="replace")).hexdigest()[:16]

    def build_model(self) -> nn.Module:
        return CharLSTM(self._config, self._alphabet)

    def size(self, split: Split) -> int:
        return (len(self._ids[split]) - 1) // self._config.context

    def tokens_per_row(self) -> int:
        return self._config.context

    def batch(self, split: Split, rows: Tensor) -> Tensor:
        """Ids (context + 1, rows)."""
        context = self._config.context
        return self._ids[split][torch.arange(context + 1)[:, None] + rows * context].long()

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        return functional.cross_entropy(model(batch[:-1]).flatten(0, 1), batch[1:].flatten())

    def fingerprint(self) -> str:
        return self._fingerprint

    def metrics(self, totals: Mapping[str, Tensor], rows: int) -> dict[str, float]:
        return loss_and_perplexity(totals, rows)

    def export(self, model: nn.Module, folder: Path) -> None:
        write_json(folder / "config.json", asdict(self._config))
        write_json(folder / "alphabet.json", self._alphabet)


def loss_and_perplexity(totals: Mapping[str, Tensor], rows: int) -> dict[str, float]:
    loss = float(totals["loss"]) / rows
    return {"loss": loss, "perplexity": math.exp(min(loss, 700))}


def _read(key: str, name: str, encoding: str | None) -> str:
    source = Source(key, name)
    source.require_size(MAX_FILE_BYTES)
    with source.open(find_encoding(source, encoding)) as file:
        text = unicodedata.normalize("NFC", file.read())
    warn_of_data(source.notes)
    return text
