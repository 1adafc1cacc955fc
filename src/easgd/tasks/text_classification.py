"""`+experiment=lstm`: classify short texts."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import tokenizers
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from easgd.data.corpus import Corpus, TextData, prepare_once
from easgd.data.labels import Targets
from easgd.data.readers.source import Source
from easgd.data.tokens import PAD, TokenRows, count_words, train_tokenizer, word_tokenizer
from easgd.data.vectors import MAX_VECTOR_BYTES, read_vectors
from easgd.tasks.base import Split
from easgd.tasks.classification import Classification
from easgd.tasks.models.lstm import LSTMClassifier, LSTMConfig
from easgd.util.checks import require
from easgd.util.files import write_json, write_text
from easgd.util.memory import digest_all


@dataclass
class LSTMData(TextData):
    vectors: str | None = None


class TokenClassification(Classification):
    """A classifier of texts that `prepare_once` has tokenised into `rows`."""

    def __init__(self, prepared: dict[str, Any], balance: bool) -> None:
        super().__init__(Targets(**prepared["targets"]), balance, prepared["notes"])
        self._text_column = prepared["text_column"]
        self._rows = {split: TokenRows(**rows) for split, rows in prepared["rows"].items()}
        tensors = [tensor for rows in self._rows.values() for tensor in vars(rows).values()]
        self._fingerprint = digest_all([*tensors, *self._targets.values()], json.dumps(self._names))
        self._by_length = {split: rows.offsets.diff().argsort(stable=True) for split, rows in self._rows.items()}

    def batch(self, split: Split, rows: Tensor) -> tuple[Tensor, ...]:
        """Held-out rows are numbered by length, so that an evaluation's batches need little padding."""
        return super().batch(split, rows if split == "train" else self._by_length[split][rows])

    def inputs(self, split: Split, rows: Tensor) -> tuple[Tensor, ...]:
        return self._rows[split].padded(rows)

    def fingerprint(self) -> str:
        return self._fingerprint

    def epoch(self, batch_size: int, generator: torch.Generator) -> Sequence[Tensor]:
        return list(self._rows["train"].batches_by_length(self._draw_rows(generator), batch_size, generator))

    def export(self, model: nn.Module, folder: Path) -> None:
        super().export(model, folder)
        write_json(folder / "data.json", {"text_column": self._text_column, "multilabel": self._is_multilabel})


class TextClassification(TokenClassification):
    def __init__(self, model: LSTMConfig, data: LSTMData) -> None:
        require(
            bool(data.vectors) or not model.freeze_embedding,
            "model.freeze_embedding",
            "true",
            "given with data.vectors",
        )
        vectors = Source("data.vectors", data.vectors) if data.vectors else None
        if vectors:
            vectors.require_size(MAX_VECTOR_BYTES)
        key = [model.vocab_size, model.max_length, tokenizers.__version__, vectors and vectors.digest()]
        self._prepared = prepare_once(data, key, lambda corpus: _tokenise(corpus, model, vectors))
        super().__init__(self._prepared, data.balance)
        self._embedding: Tensor | None = self._prepared["embedding"]
        self._config = model if self._embedding is None else replace(model, embedding_size=self._embedding.shape[1])

    def build_model(self) -> nn.Module:
        model = LSTMClassifier(self._config, self._prepared["vocab_size"], len(self._names))
        with torch.no_grad():
            if self._embedding is not None:
                model.embedding.weight.copy_(self._embedding)
            if self._is_multilabel:  # or the first epoch goes to learning that most labels are absent
                bias: Tensor = model.linears[-1].get_parameter("bias")
                bias.copy_((self._counts / self.size("train")).logit(eps=1e-4))
        return model

    def export(self, model: nn.Module, folder: Path) -> None:
        super().export(model, folder)
        write_text(folder / "tokenizer.json", self._prepared["tokenizer"])
        write_json(folder / "config.json", asdict(self._config))


def load_scorer(folder: Path, classes: int) -> Callable[[Sequence[str]], Tensor]:
    """From an export: what gives the logits of some texts."""
    tokenizer = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
    config = LSTMConfig(**json.loads((folder / "config.json").read_bytes()))
    model = LSTMClassifier(config, tokenizer.get_vocab_size(), classes).eval()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return lambda texts: model(*TokenRows.encode(tokenizer, texts).padded(torch.arange(len(texts))))


def _tokenise(corpus: Corpus, config: LSTMConfig, vectors: Source | None) -> dict[str, Any]:
    """The vocabulary is learnt from the training split alone."""
    embedding = None
    if vectors is None:
        tokenizer = train_tokenizer(corpus.texts["train"], config.vocab_size, config.max_length)
    else:
        counts = count_words(corpus.texts["train"])
        known = read_vectors(vectors, counts, leading=config.vocab_size)
        others = [word for word, count in counts.most_common() if count > 1 and word not in known]
        tokenizer = word_tokenizer([*known, *others[: config.vocab_size]], config.max_length)
        pretrained = torch.stack(list(known.values()))
        shape, generator = (tokenizer.get_vocab_size(), pretrained.shape[1]), torch.Generator().manual_seed(0)
        embedding = torch.randn(shape, generator=generator) * pretrained.square().mean().sqrt()
        embedding[[tokenizer.token_to_id(word) for word in known]] = pretrained
        embedding[PAD] = 0
        corpus.notes += vectors.notes
        if (covered := sum(counts[word] for word in known) / counts.total()) < 0.8:
            corpus.notes.append(f"data.vectors covers only {covered:.0%} of the words in the training texts")
    return {
        "tokenizer": tokenizer.to_str(),
        "vocab_size": tokenizer.get_vocab_size(),
        "embedding": embedding,
        "rows": {split: vars(TokenRows.encode(tokenizer, texts)) for split, texts in corpus.texts.items()},
    }
