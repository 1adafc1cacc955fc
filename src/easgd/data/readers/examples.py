"""A fine-tune's examples: texts, prompts with their completions, or chats."""

import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from easgd.data.readers.columns import Choice
from easgd.data.readers.documents import TABLE_SUFFIXES, read_documents
from easgd.data.readers.names import as_text, plain
from easgd.data.readers.source import Source
from easgd.data.readers.table import Table, TableFormat, open_table

CHAT_NAMES = ("messages", "conversations", "conversation")
PROMPT_NAMES = ("prompt", "instruction", "question", "input")
COMPLETION_NAMES = ("completion", "response", "output", "answer")
CONTEXT_NAMES = ("input", "context")
"""Beside an instruction, as in Alpaca's and Dolly's files."""
ROLES = {"system": "system", "user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant"}

Chat = list[dict[str, str]]


@dataclass
class ExampleFiles(TableFormat):
    """`configs/experiment/lora.yaml` explains each field."""

    train: str | None = None
    val: str | None = None
    test: str | None = None
    text_column: Any = None
    prompt_column: str | None = None
    completion_column: str | None = None


def read_examples(file: Source, options: ExampleFiles) -> Iterator[tuple[int, str | Chat]]:
    """Each with its row's number. A prompt and its completion are a chat of two messages."""
    named = [name for name in (options.prompt_column, options.completion_column) if name]
    if options.text_column is None and (named or file.path.suffix.lower() in TABLE_SUFFIXES):
        table = open_table(file, options, [*named, *CHAT_NAMES, *PROMPT_NAMES, *COMPLETION_NAMES], unlabelled=True)
        if not named and (column := _find(table, CHAT_NAMES)) is not None:
            return ((number, _chat(file, number, cells[column])) for number, cells in table.rows)
        prompt = _choose(table, options.prompt_column, PROMPT_NAMES)
        completion = _choose(table, options.completion_column, COMPLETION_NAMES)
        if prompt is not None and completion is not None:
            return _pairs(table, prompt, completion)
        if named or (table.width > 1 and _find(table, ("text",)) is None):
            raise file.error(
                f"has the columns {', '.join(table.names or ['without names'])}, which are not messages, prompt and "
                "completion, or text; set data.prompt_column and data.completion_column, or data.text_column"
            )
    return _texts(file, options, options.text_column)


def _texts(file: Source, options: TableFormat, column: Choice) -> Iterator[tuple[int, str]]:
    return enumerate(map("".join, read_documents(file, options, column)), 1)


def _find(table: Table, wanted: tuple[str, ...]) -> int | None:
    names = [plain(name) for name in table.names or ()]
    return next((names.index(plain(name)) for name in wanted if plain(name) in names), None)


def _choose(table: Table, given: str | None, usual: tuple[str, ...]) -> int | None:
    column = _find(table, (given,) if given else usual)
    if given and column is None:
        raise table.source.error(f"has no column {given!r}, only {', '.join(table.names or ['unnamed ones'])}")
    return column


def _pairs(table: Table, prompt: int, completion: int) -> Iterator[tuple[int, Chat]]:
    file, context, system = table.source, _find(table, CONTEXT_NAMES), _find(table, ("system",))
    for number, cells in table.rows:
        asked, answer = cells[prompt], cells[completion]
        if isinstance(asked, list) and isinstance(answer, list):  # each is a part of a chat
            yield number, _chat(file, number, asked + answer)
            continue
        for name, cell in (("prompt", asked), ("completion", answer)):
            if isinstance(cell, list | dict) or not _clean(cell):
                raise file.error(f"has no text for the {name} at row {number}")
        parts = [asked, cells[context] if context is not None and context not in (prompt, completion) else None]
        turns = {
            "system": "" if system is None else _clean(cells[system]),
            "user": "\n\n".join(filter(None, map(_clean, parts))),
            "assistant": _clean(answer),
        }
        yield number, [{"role": role, "content": content} for role, content in turns.items() if content]


def _chat(file: Source, number: int, messages: Any) -> Chat:
    def fault(problem: str) -> Exception:
        return file.error(f"has a malformed chat at row {number}: {problem}")

    if isinstance(messages, str):  # in a cell of a spreadsheet
        try:
            messages = json.loads(messages)
        except (ValueError, RecursionError):
            raise fault("its messages are a text, and not a list") from None
    if not isinstance(messages, list):
        raise fault("it has no list of messages")
    chat = []
    for place, message in enumerate(messages, 1):
        if not isinstance(message, dict):
            raise fault(f"message {place} is not a record with a role and a content")
        role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
        if (known := ROLES.get(str(role).strip().lower())) is None:
            raise fault(f"message {place} has the role {role!r}, and not system, user or assistant")
        if not isinstance(content, str) or (known != "system" and not content.strip()):
            raise fault(f"message {place} has no text as its content")
        chat.append({"role": known, "content": _clean(content)})
    if not any(message["role"] == "assistant" for message in chat[1:]):
        raise fault("no answer of the assistant follows another message")
    return chat


def _clean(cell: Any) -> str:
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", as_text(cell))).strip()
