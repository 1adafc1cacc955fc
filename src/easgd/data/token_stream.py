"""A corpus as one run of byte-pair tokens for each split. It is tokenised once on each node, and memory-mapped."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from easgd.data.cache import cached_folder
from easgd.data.labels import Split
from easgd.data.readers.documents import find_files, notes_of, read_documents
from easgd.data.readers.source import Source
from easgd.data.readers.table import TableFormat
from easgd.util.errors import UsageError
from easgd.util.files import write_json

logger = logging.getLogger("easgd")

END_OF_TEXT = "<|endoftext|>"
CACHE_VERSION = 1
# These bound the memory of learning the vocabulary, and of tokenising.
VOCABULARY_CHARACTERS, PIECES_AT_ONCE = 2**25, 64


@dataclass
class Documents(TableFormat):
    """`configs/experiment/gpt.yaml` explains each field."""

    train: str | None = None
    val: str | None = None
    test: str | None = None
    text_column: Any = None


@dataclass(frozen=True)
class TokenStreams:
    tokenizer: Tokenizer
    tokens: dict[Split, NDArray[np.unsignedinteger]]
    """For the splits that were given files."""
    fingerprint: str
    notes: list[str]


def load_streams(data: Documents, vocab_size: int) -> TokenStreams:
    names: dict[Split, str | None] = {"train": data.train, "val": data.val, "test": data.test}
    sources = {split: Source(f"data.{split}", name) for split, name in names.items() if name}
    files = {split: find_files(source) for split, source in sources.items()}
    _refuse_overlap(files)
    # Hashing a large corpus would take minutes at every start. Any write changes a file's ctime.
    stats = ((split, str(file.path.resolve()), file.path.stat()) for split in files for file in files[split])
    stamps = [(split, name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for split, name, stat in stats]
    key = [CACHE_VERSION, stamps, asdict(data) | dict.fromkeys(names), vocab_size]
    folder = cached_folder("tokens", key, partial(_tokenise, files, data, vocab_size))
    about = json.loads((folder / "about.json").read_bytes())
    tokens = {split: np.memmap(folder / f"{split}.bin", about["dtype"], "r") for split in files}
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    notes = dict.fromkeys(chain(*(source.notes for source in sources.values()), about["notes"]))
    return TokenStreams(tokenizer, dict(tokens), about["fingerprint"], list(notes))


def _refuse_overlap(files: Mapping[Split, list[Source]]) -> None:
    training = {file.path.resolve() for file in files["train"]}
    for file in chain(files.get("val", ()), files.get("test", ())):
        if file.path.resolve() in training:
            raise file.error("is also part of data.train, so its loss would flatter the model; keep them apart")


def _tokenise(files: Mapping[Split, list[Source]], data: Documents, vocab_size: int, folder: Path) -> None:
    megabytes = sum(file.path.stat().st_size for file in chain(*files.values())) / 1e6
    logger.info("Tokenising %s MB of text, once, into %s", f"{megabytes:,.1f}", folder.parent)
    # Copies of the sources, or what is empty would be counted in both passes.
    tokenizer = learn_vocabulary(_even_sample(_pieces(deepcopy(files["train"]), data)), vocab_size)
    tokenizer.save(str(folder / "tokenizer.json"))
    dtype = "<u2" if tokenizer.get_vocab_size() <= 2**16 else "<u4"
    digest = hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode())
    for split, sources in files.items():
        pieces = _pieces(sources, data)
        with (folder / f"{split}.bin").open("wb") as out:
            while some := list(islice(pieces, PIECES_AT_ONCE)):
                ids = np.fromiter(chain.from_iterable(row.ids for row in tokenizer.encode_batch_fast(some)), dtype)
                out.write(ids.data)
                digest.update(ids.data)
            if not out.tell():
                raise UsageError(f"data.{split}={getattr(data, split)} holds no text")
            digest.update(f"{split}: {out.tell()}".encode())
    notes = [note for sources in files.values() for note in notes_of(sources)]
    write_json(folder / "about.json", {"dtype": dtype, "fingerprint": digest.hexdigest()[:16], "notes": notes})


def _pieces(files: list[Source], data: Documents) -> Iterator[str]:
    """Each document is followed by the mark of its end."""
    for file in files:
        for document in read_documents(file, data, data.text_column):
            last = None
            for piece in document:
                yield from () if last is None else (last,)
                last = piece
            if last is not None:
                yield last + END_OF_TEXT


def _even_sample(pieces: Iterator[str]) -> list[str]:
    """Every nth piece. The total is not known in advance, so n doubles whenever the sample grows too large."""
    sample: list[str] = []
    every, characters = 1, 0
    for number, piece in enumerate(pieces):
        if number % every == 0:
            sample.append(piece)
            if (characters := characters + len(piece)) > VOCABULARY_CHARACTERS:
                sample, every = sample[::2], 2 * every
                characters = sum(map(len, sample))
    return sample


def learn_vocabulary(texts: list[str], vocab_size: int) -> Tokenizer:
    """Pairs of bytes, as in GPT-2, so that any text in any script can be encoded and decoded exactly."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=[END_OF_TEXT],
        show_progress=False,
    )
    tokenizer.train_from_iterator((part for text in texts for part in text.split(END_OF_TEXT)), trainer)
    return tokenizer
