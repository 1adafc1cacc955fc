"""A fine-tune's files as rows of tokens for each split. They are tokenised once on each node, and memory-mapped."""

import hashlib
import json
import logging
from array import array
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from easgd.data.cache import cached_folder
from easgd.data.chats import ChatFormat, is_learned
from easgd.data.labels import Split
from easgd.data.readers.documents import find_files, notes_of
from easgd.data.readers.examples import Chat, ExampleFiles, read_examples
from easgd.data.readers.messages import ChatError
from easgd.data.readers.source import Source
from easgd.data.tokens import TokenRows
from easgd.util.errors import UsageError
from easgd.util.files import write_json

logger = logging.getLogger("easgd")

CACHE_VERSION = 5
HELD_OUT_SHARE = 0.05
MAX_HELD_OUT_ROWS = 1000

Row = list[int]
"""Token ids. One that is context, and is not learned, is stored as `~id`, which is negative."""


@dataclass(frozen=True)
class Examples:
    rows: TokenRows
    splits: dict[Split, Tensor]
    """The numbers of each split's rows."""
    is_chat: bool
    fingerprint: str
    notes: list[str]
    example: str
    """The first row, with what is learned in ⟦double brackets⟧."""
    question_at: int
    """Where the first question begins in it."""


def prepare(data: ExampleFiles, chats: ChatFormat, max_length: int) -> Examples:
    names: dict[Split, str | None] = {"train": data.train, "val": data.val, "test": data.test}
    sources = {split: Source(f"data.{split}", name) for split, name in names.items() if name}
    files = {split: find_files(source) for split, source in sources.items()}
    contents = {split: [(file.name, file.digest()) for file in found] for split, found in files.items()}
    model = chats.tokenizer.backend_tokenizer.to_str(), chats.tokenizer.chat_template, chats.special_tokens
    key = [CACHE_VERSION, contents, asdict(data), model, max_length]
    folder = cached_folder("finetuning", key, partial(_Tokeniser(data, chats, max_length).fill, files))
    about = json.loads((folder / "about.json").read_bytes())
    # Copy-on-write, because torch takes no read-only array.
    tokens = torch.from_numpy(np.memmap(folder / "tokens.bin", np.int32, "c"))
    arrays = {path.stem: torch.from_numpy(np.load(path, "c")) for path in folder.glob("*.npy")}
    about["notes"] += chain(*(source.notes for source in sources.values()))
    splits = {split: arrays[split] for split in names}
    return Examples(TokenRows(tokens, arrays["offsets"]), splits, **about)


def _show(row: Row, tokenizer: Any) -> str:
    runs = ((learned, [max(token, ~token) for token in run]) for learned, run in groupby(row, lambda token: token >= 0))
    return "".join(f"⟦{tokenizer.decode(ids)}⟧" if learned else tokenizer.decode(ids) for learned, ids in runs)


class _Tokeniser:
    """One pass over the files, which holds one example at a time."""

    def __init__(self, data: ExampleFiles, chats: ChatFormat, length: int) -> None:
        self._data = data
        self._chats = chats
        self._length = length
        self._kinds: dict[str, str] = {}  # each with the first file that has it
        self._question = ""
        # Of the examples and not of their tokens, since some templates write today's date. It is fed the JSON of
        # [split, examples] for each split, on which the fingerprints in released checkpoints depend.
        self._digest = hashlib.sha256()

    def fill(self, files: dict[Split, list[Source]], folder: Path) -> None:
        logger.info("Tokenising the examples, once, into %s", folder.parent)
        offsets = array("q", [0])
        keys = array("Q")
        splits: dict[str, Any] = {}
        with (folder / "tokens.bin").open("wb") as out:
            for split, found in files.items():
                first = len(keys)
                self._digest.update(f'["{split}", ['.encode())
                for key, row in self._rows(found):
                    if not keys:
                        example = _show(row, self._chats.tokenizer)
                        about = {"example": example, "question_at": max(0, example.find(self._question))}
                    array("i", row).tofile(out)
                    offsets.append(offsets[-1] + len(row))
                    keys.append(key)
                self._digest.update(b"]]")
                if len(keys) == first:
                    problem = f"data.{split}={getattr(self._data, split)} has nothing to learn"
                    raise UsageError("; ".join([problem, *notes_of(found)]))
                splits[split] = np.arange(first, len(keys))
        for name, numbers in (_hold_out(splits, np.asarray(keys)) | {"offsets": np.asarray(offsets)}).items():
            np.save(folder / f"{name}.npy", numbers)
        notes = [note for found in files.values() for note in notes_of(found)]
        about |= {"is_chat": "chat" in self._kinds, "fingerprint": self._digest.hexdigest()[:16], "notes": notes}
        write_json(folder / "about.json", about)

    def _rows(self, files: list[Source]) -> Iterator[tuple[int, Row]]:
        """Each with a key. The rows with the lowest keys are held out, and rows with the same key stay together."""
        held: Row = []
        windows = 0
        examples = ((file, *example) for file in files for example in read_examples(file, self._data))
        for count, (file, number, example) in enumerate(examples):
            self._digest.update(b", " if count else b"")
            if isinstance(example, Chat):
                yield from self._chat_row(file, number, example)
            else:
                # Texts lie end to end, in windows. The last are held out, since neighbours have too much in common.
                for ids in self._text_ids(example):
                    self._kinds.setdefault("text", file.name)
                    held += ids
                    while len(held) >= self._length:
                        yield 2**63 - (windows := windows + 1), held[: self._length]
                        del held[: self._length - 1]
            if "text" in self._kinds and len(self._kinds) > 1:
                kinds = ", ".join(f"{name} has {kind}s" for kind, name in self._kinds.items())
                raise UsageError(f"{file.key} mixes plain texts with prompts or chats: {kinds}; choose with a pattern")
        if len(held) > 1:
            yield 2**63 - windows - 1, held

    def _text_ids(self, pieces: Iterator[str]) -> Iterator[Row]:
        chats = self._chats
        ids: Row = []
        self._digest.update(b'"')
        for piece in pieces:
            self._digest.update(json.dumps(piece)[1:-1].encode())
            if ids:
                # Behind a word, or some tokenizers would mark the piece as the start of a text.
                word = "a" if piece.startswith(" ") else ""
                yield (ids := chats.encode(word + piece)[len(chats.encode(word)) :])
            elif piece.strip():
                yield (ids := chats.opened(chats.encode(piece)))
        self._digest.update(b'"')
        if ids and not piece.rstrip().endswith(chats.tokenizer.eos_token):
            yield [chats.tokenizer.eos_token_id]

    def _chat_row(self, file: Source, number: int, chat: Chat) -> Iterator[tuple[int, Row]]:
        is_plain = not (chat.variables or chat.is_continuation)
        self._digest.update(json.dumps(chat.messages if is_plain else vars(chat), default=str).encode())
        first = next((place for place, message in enumerate(chat.messages) if message["content"].strip()), 0)
        if not any(map(is_learned, chat.messages[first + 1 :])):
            file.count("row(s) with an empty prompt or no answer to learn, which are skipped", number)
            return
        self._kinds.setdefault("prompt" if chat.is_continuation else "chat", file.name)
        try:
            ids, answers, left_out = self._chats.tokenise(chat)
        except ChatError as error:
            raise file.error(f"has a chat at row {number} that cannot be used: {error}") from None
        for what in dict.fromkeys(left_out):
            file.count(f"row(s) with {what}, which the model's chat template leaves out", number)
        # Without its end, an answer would teach the model never to stop.
        kept = [span for span in answers if (span.start + 1 if self._data.legacy_chats else span.stop) <= self._length]
        beyond = f"row(s) beyond model.max_length={self._length}"
        if not kept:
            file.count(f"{beyond} that have no whole answer within it, and are skipped", number)
            return
        if answers[-1].stop > self._length:
            file.count(f"{beyond} that are cut short", number)
        row = [~token for token in ids]
        for span in kept:
            row[span.start : span.stop] = ids[span.start : span.stop]
        self._question = next((m["content"].strip() for m in chat.messages if m["role"] == "user"), "")
        yield int.from_bytes(hashlib.sha256(self._question.encode()).digest()[:8]), row[: self._length]


def _hold_out(splits: dict[str, Any], keys: Any) -> dict[str, Any]:
    """A split that has no file takes the training rows with the lowest keys."""
    training = splits["train"]
    distinct, ranks = np.unique(keys[training], return_inverse=True)
    count = min(MAX_HELD_OUT_ROWS, int(HELD_OUT_SHARE * len(distinct)))
    lacking = [split for split in ("test", "val") if split not in splits]
    held = {split: training[(n * count <= ranks) & (ranks < (n + 1) * count)] for n, split in enumerate(lacking)}
    return {**splits, **held, "train": training[ranks >= len(lacking) * count]}
