"""A fine-tune's files as rows of tokens for each split."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from easgd.data import chats
from easgd.data.cache import cached
from easgd.data.labels import Split
from easgd.data.readers.documents import find_files
from easgd.data.readers.examples import ExampleFiles, read_examples
from easgd.data.readers.source import Source
from easgd.data.tokens import TokenRows

CACHE_VERSION = 1
HELD_OUT_SHARE, MAX_HELD_OUT_ROWS = 0.05, 1000
MAX_FILE_BYTES = 2e9

Row = list[int]
"""Token ids. One that is context, and is not learned, is stored as `~id`, which is negative."""


def prepare(data: ExampleFiles, tokenizer: Any, max_length: int) -> dict[str, Any]:
    """`rows` by split, `is_chat`, a `fingerprint`, and `notes` for the user."""
    names: dict[Split, str | None] = {"train": data.train, "val": data.val, "test": data.test}
    sources = {split: Source(f"data.{split}", name) for split, name in names.items() if name}
    files = {split: find_files(source) for split, source in sources.items()}
    for file in (every_file := [file for found in files.values() for file in found]):
        file.require_size(MAX_FILE_BYTES, " for a fine-tune, which holds its data in memory")

    def build() -> dict[str, Any]:
        # Of the examples and not of their tokens, since some templates write today's date.
        digest, kinds = hashlib.sha256(), set()
        rows: dict[Split, list[tuple[bytes, Row]]] = {}
        for split, found in files.items():
            examples = [(file, number, example) for file in found for number, example in read_examples(file, data)]
            digest.update(json.dumps([split, [example for *_, example in examples]]).encode())
            kinds |= {isinstance(example, list) for *_, example in examples}
            if len(kinds) > 1:
                raise sources[split].error("mixes plain texts with prompts or chats; all files must be of one kind")
            rows[split] = (_chat_rows if True in kinds else _text_rows)(examples, tokenizer, max_length)
            if not rows[split]:
                raise sources[split].error(f"has nothing to learn within model.max_length={max_length} tokens")
        return {
            "rows": {split: vars(TokenRows.join([own], empty=0)) for split, own in _hold_out(rows).items()},
            "is_chat": True in kinds,
            "fingerprint": digest.hexdigest()[:16],
            "notes": list(dict.fromkeys(note for file in (*sources.values(), *every_file) for note in file.notes)),
        }

    contents = {split: [(file.name, file.digest()) for file in found] for split, found in files.items()}
    model = tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.eos_token
    return cached("finetuning", [CACHE_VERSION, contents, asdict(data), model, max_length], build)


def _text_rows(examples: Sequence[tuple[Source, int, Any]], tokenizer: Any, length: int) -> list[tuple[bytes, Row]]:
    """The texts end to end, in windows. Those at the end are held out, since neighbours have too much in common."""
    texts = [text for *_, text in examples if text.strip()]
    encoded = tokenizer(texts, verbose=False)["input_ids"] if texts else []
    ids = [token for text in encoded for token in (*text, tokenizer.eos_token_id)]
    starts = range(0, len(ids) - 1, length - 1)
    return [((len(ids) - start).to_bytes(8), ids[start : start + length]) for start in starts]


def _chat_rows(examples: Sequence[tuple[Source, int, Any]], tokenizer: Any, length: int) -> list[tuple[bytes, Row]]:
    """Each with a hash of its first question, by which rows that ask the same are held out together."""
    rows, cut, dropped = [], [], []
    for file, number, chat in examples:
        try:
            ids, learned = chats.tokenise(tokenizer, chat)
        except chats.ChatError as error:
            raise file.error(f"has a chat at row {number} that cannot be used: {error}") from None
        if not any(learned[1:length]):
            dropped.append((file, number))
            continue
        if any(learned[length:]):
            cut.append((file, number))
        question = next((message["content"] for message in chat if message["role"] == "user"), "")
        row = [token if is_learned else ~token for token, is_learned in zip(ids, learned, strict=True)]
        rows.append((hashlib.sha256(question.encode()).digest(), row[:length]))
    for found, fate in ((cut, "are cut short"), (dropped, "have no answer within that, and are left out")):
        if found:
            file, number = found[0]
            file.note(f"has rows beyond model.max_length={length}: {len(found):,}, such as row {number}, {fate}")
    return rows


def _hold_out(rows: dict[Split, list[tuple[bytes, Row]]]) -> dict[Split, list[Row]]:
    """A split that has no file takes the training rows with the lowest keys."""
    keys = sorted({key for key, _ in rows["train"]})
    count = min(MAX_HELD_OUT_ROWS, int(HELD_OUT_SHARE * len(keys)))
    lacking: list[Split] = [split for split in ("test", "val") if split not in rows]
    homes = {key: split for n, split in enumerate(lacking) for key in keys[n * count : (n + 1) * count]}
    splits = {split: [row for _, row in rows.get(split, [])] if split != "train" else [] for split in (*rows, *lacking)}
    for key, row in rows["train"]:
        splits[homes.get(key, "train")].append(row)
    return splits
