"""Texts as token ids, and batches of them that need little padding."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from torch import Tensor

PAD, UNKNOWN = 0, 1
# Rows are sorted by length within pools of this many batches: little padding, yet new batches each epoch.
POOL_BATCHES = 50
# Bounds on the time and memory of learning a vocabulary, and of tokenising a text that is cut short anyway.
VOCABULARY_ROWS, CHUNK_ROWS, MAX_CHARACTERS = 200_000, 10_000, 20_000
SPECIAL_TOKENS = ["[PAD]", "[UNK]"]

_NORMALIZER = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
# Chinese is written without spaces, so each of its characters is a word.
_WORD_NORMALIZER = normalizers.Sequence([_NORMALIZER, normalizers.BertNormalizer(strip_accents=False)])


def normalise(word: str) -> str:
    return str(_NORMALIZER.normalize_str(word))


def in_chunks(texts: Sequence[str]) -> Iterator[list[str]]:
    for start in range(0, len(texts), CHUNK_ROWS):
        yield [text[:MAX_CHARACTERS] for text in texts[start : start + CHUNK_ROWS]]


def _spread(texts: Sequence[str]) -> Iterator[str]:
    return (text[:MAX_CHARACTERS] for text in texts[:: 1 + len(texts) // VOCABULARY_ROWS])


def train_tokenizer(texts: Sequence[str], vocab_size: int, max_length: int) -> Tokenizer:
    """Byte-pair encoding, so that a word never seen in training still has known parts, in any script."""
    tokenizer = Tokenizer(models.BPE(unk_token="[UNK]"))
    tokenizer.normalizer = _NORMALIZER
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Metaspace()])
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, min_frequency=2, special_tokens=SPECIAL_TOKENS, show_progress=False
    )
    tokenizer.train_from_iterator(_spread(texts), trainer)
    tokenizer.enable_truncation(max_length)
    return tokenizer


def count_words(texts: Sequence[str]) -> Counter[str]:
    split = pre_tokenizers.BertPreTokenizer().pre_tokenize_str
    return Counter(word for text in _spread(texts) for word, _ in split(_WORD_NORMALIZER.normalize_str(text)))


def word_tokenizer(words: Sequence[str], max_length: int) -> Tokenizer:
    """Whole words, for pretrained vectors."""
    vocabulary = {word: index for index, word in enumerate([*SPECIAL_TOKENS, *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = _WORD_NORMALIZER, pre_tokenizers.BertPreTokenizer()
    tokenizer.enable_truncation(max_length)
    return tokenizer


@dataclass(frozen=True)
class TokenRows:
    """Rows of different lengths, end to end."""

    tokens: Tensor
    offsets: Tensor

    @classmethod
    def encode(cls, tokenizer: Tokenizer, texts: Sequence[str]) -> "TokenRows":
        chunks = ([encoding.ids for encoding in tokenizer.encode_batch_fast(chunk)] for chunk in in_chunks(texts))
        return cls.join(chunks, empty=UNKNOWN)

    @classmethod
    def join(cls, chunks: Iterable[list[list[int]]], empty: int) -> "TokenRows":
        """A row with no token gets the token `empty`."""
        tokens, lengths = array("i"), array("q", [0])
        for row in chain.from_iterable(chunks):
            tokens.extend(row or [empty])
            lengths.append(len(row) or 1)
        return cls(torch.from_numpy(np.array(tokens)), torch.from_numpy(np.array(lengths)).cumsum(0))

    def padded(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Token ids (rows, longest) and lengths (rows,)."""
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        positions = torch.arange(int(lengths.max()))
        real = positions < lengths[:, None]
        return torch.where(real, self.tokens[(starts[:, None] + positions) * real].long(), PAD), lengths

    def batches_by_length(
        self, rows: Tensor, batch_size: int, generator: torch.Generator, subset: Tensor | None = None
    ) -> "Batches":
        """`rows`, which come shuffled, as batches of similar lengths in random order. They count within `subset`."""
        lengths = self.offsets.diff() if subset is None else self.offsets.diff()[subset]
        pools = rows.split(POOL_BATCHES * batch_size)
        ordered = torch.cat([pool[lengths[pool].argsort(stable=True)] for pool in pools])
        return Batches(ordered, batch_size, torch.randperm(math.ceil(len(rows) / batch_size), generator=generator))


@dataclass(frozen=True)
class Batches(Sequence[Tensor]):
    """Each is cut when it is asked for, since a tensor takes some hundred bytes however few rows it has."""

    rows: Tensor
    size: int
    order: Tensor

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        start = int(self.order[index]) * self.size
        return self.rows[start : start + self.size]
