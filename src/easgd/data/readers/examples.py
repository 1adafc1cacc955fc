"""A fine-tune's examples: texts, prompts with their completions, or chats."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from easgd.data.readers.documents import EMPTY_FILES, TABLE_SUFFIXES, read_documents
from easgd.data.readers.messages import (
    ChatError,
    Message,
    clean,
    parsed,
    read_legacy_messages,
    read_messages,
    read_tools,
)
from easgd.data.readers.names import as_text, is_chat, plain
from easgd.data.readers.source import Source
from easgd.data.readers.table import NoRowsError, Table, TableFormat, open_table

CHAT_NAMES = ("messages", "conversations", "conversation")
PROMPT_NAMES = ("prompt", "instruction", "question", "input")
COMPLETION_NAMES = ("completion", "response", "output", "answer")
SYSTEM_NAMES = ("system", "system_prompt")
TOOL_NAMES = ("tools", "functions")
CONTEXT_NAMES = ("input", "context")
"""Beside an instruction, as in Alpaca's and Dolly's files."""
# Some tokenizers join a line end to the mark before it, but none joins a space to the word before it.
UP_TO_LAST_SPACE = re.compile(r".*\S(?= )", re.DOTALL)
MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']""")

Record = dict[str | None, Any]
"""A row's filled cells by column. Each is taken out as it is used, so that those which remain can be named."""


@dataclass
class ExampleFiles(TableFormat):
    """`configs/experiment/lora.yaml` explains each field."""

    train: str | None = None
    val: str | None = None
    test: str | None = None
    text_column: Any = None
    prompt_column: str | None = None
    completion_column: str | None = None
    as_chat: bool | None = None
    legacy_chats: bool = False


@dataclass
class Chat:
    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)
    """What else the template is given, such as `tools`."""
    is_continuation: bool = False
    """The answer follows the prompt directly, with no template."""


def read_examples(file: Source, options: ExampleFiles) -> Iterator[tuple[int, Chat | Iterator[str]]]:
    """Each with its row's number. A text comes as its pieces."""
    named = [name for name in (options.prompt_column, options.completion_column) if name]
    if options.text_column is None and (named or file.suffix in TABLE_SUFFIXES):
        try:
            table = open_table(file, options, [*named, *CHAT_NAMES, *PROMPT_NAMES, *COMPLETION_NAMES], unlabelled=True)
        except NoRowsError:
            file.count(EMPTY_FILES)
            return iter(())
        columns = _Columns(table, options)
        if columns.messages or (columns.prompt and columns.completion):
            return _chats(table, columns)
        if named or (table.width > 1 and not columns.find("text")):
            raise file.error(
                f"has the columns {', '.join(table.names or ['without names'])}, which are not messages, prompt and "
                "completion, or text; set data.prompt_column and data.completion_column, or data.text_column"
            )
        if others := [name for name in table.names or () if table.width > 1 and name != columns.find("text")]:
            file.count(f"file(s) of texts whose other columns are not used: {', '.join(others)}")
    return enumerate(read_documents(file, options, options.text_column, UP_TO_LAST_SPACE), 1)


class _Columns:
    """Which columns of a table mean what."""

    def __init__(self, table: Table, options: ExampleFiles) -> None:
        self._table = table
        self._options = options
        self._names = {plain(name): name for name in reversed(table.names or ())}
        is_named = options.prompt_column or options.completion_column
        self.messages = None if is_named else self.find(*CHAT_NAMES)
        self.prompt = self._choose(options.prompt_column, PROMPT_NAMES)
        self.completion = self._choose(options.completion_column, COMPLETION_NAMES)
        if not (is_named or self.messages or options.legacy_chats or (self.prompt and self.completion)):
            first = dict(zip(table.names or (), next(iter(table.sample), ()), strict=False))
            found = [name for name, cell in first.items() if MESSAGES_AS_TEXT.match(cell)]
            self.messages = found[0] if len(found) == 1 else None
        self._continues = options.as_chat is False or (options.as_chat is None and self._have_seams())

    def find(self, *wanted: str) -> str | None:
        return next((self._names[name] for name in map(plain, wanted) if name in self._names), None)

    def chat(self, record: Record) -> Chat:
        # A completion alone may be any JSON that the model should learn to write.
        for name in () if self._options.legacy_chats or self.messages in record else (self.prompt, self.completion):
            if not MESSAGES_AS_TEXT.match(as_text(record.get(name))):
                break
            record[name] = parsed(record[name], f"the messages of its {name}", list)
        if self.messages in record:
            parts = [record.pop(self.messages)]
        elif any(is_chat(record.get(name)) for name in (self.prompt, self.completion)):
            roles = {self.prompt: "user", self.completion: "assistant"}
            cells = {role: record.pop(name, []) for name, role in roles.items()}
            parts = [
                cell if isinstance(cell, list) else [{"role": role, "content": cell}] for role, cell in cells.items()
            ]
        elif self._continues:
            return Chat(_turns(_text(record, self.prompt), _text(record, self.completion)), is_continuation=True)
        else:
            parts = [self._alpaca(record)]
        if self._options.legacy_chats:
            messages, fields = read_legacy_messages(parts[0] if len(parts) == 1 else parts[0] + parts[1])
            record.update(dict.fromkeys(sorted(fields)))
            return Chat(messages)
        # TRL learns only the completion, so the answers within a prompt are context.
        context = read_messages(parts[0]) if len(parts) > 1 else []
        messages = [message | {"weight": 0} if message["role"] == "assistant" else message for message in context]
        messages += read_messages(parts[-1])
        if messages and messages[0]["role"] != "system" and (system := self._take(record, *SYSTEM_NAMES)):
            messages = read_messages([{"role": "system", "content": system}]) + messages
        variables = dict(parsed(self._take(record, "chat_template_kwargs") or {}, "its chat_template_kwargs", dict))
        if tools := read_tools(self._take(record, *TOOL_NAMES) or []):
            variables["tools"] = tools
        return Chat(messages, variables)

    def _alpaca(self, record: Record) -> list[Message]:
        answer = _trimmed(_text(record, self.completion))
        parts = [_text(record, name) for name in (self.prompt, self.find(*CONTEXT_NAMES))]
        trim = str.strip if self._options.legacy_chats else _trimmed
        system = _text(record, self.find("system")).strip()
        messages = [{"role": "system", "content": system}] if system else []
        if not self._options.legacy_chats:
            for pair in parsed(self._take(record, "history") or [], "the turns of its history", list):
                if not isinstance(pair, list) or len(pair) != 2:
                    raise ChatError("its history is not a list of pairs, each a question and its answer")
                messages += _turns(*map(clean, pair))
        return messages + _turns("\n\n".join(filter(None, map(trim, parts))), answer)

    def _take(self, record: Record, *wanted: str) -> Any:
        return record.pop(self.find(*wanted), None)

    def _choose(self, given: str | None, usual: tuple[str, ...]) -> str | None:
        if given and not self.find(given):
            names = ", ".join(self._table.names or ["unnamed ones"])
            raise self._table.source.error(f"has no column {given!r}, only {names}")
        return self.find(given) if given else self.find(*usual)

    def _have_seams(self) -> bool:
        """TRL joins a `prompt` and its `completion` directly, so files made for that have space between the two.

        Without it they are a question and its answer, whose words would run together.
        """
        is_trl = plain(f"{self.prompt} {self.completion}") == "prompt completion"
        if self._options.legacy_chats or not is_trl or self.find(*SYSTEM_NAMES, *TOOL_NAMES):
            return False
        table = self._table
        top = list(islice(table.rows, 100))
        table.rows = chain(top, table.rows)
        records: list[Record] = [dict(zip(table.names or (), map(as_text, cells), strict=True)) for _, cells in top]
        seams = [record[self.prompt][-1:] + record[self.completion][:1] for record in records]
        if found := 2 * sum(any(map(str.isspace, seam)) for seam in seams) > len(seams):
            table.source.count(
                "file(s) whose completions seem to continue their prompts, and get no chat template; "
                "data.as_chat=true or false decides"
            )
        return found


def _chats(table: Table, columns: _Columns) -> Iterator[tuple[int, Chat]]:
    file = table.source
    given = table.names or []
    names = [name if given.index(name) == place else f"{name} (again)" for place, name in enumerate(given)]
    for number, cells in table.rows:
        record: Record = {name: cell for name, cell in zip(names, cells, strict=True) if _is_filled(cell)}
        try:
            chat = columns.chat(_without_nulls(record) if file.suffix in (".parquet", ".arrow") else record)
        except ChatError as error:
            raise file.error(f"has a malformed chat at row {number}: {error}") from None
        for name in record:
            file.count(f"row(s) with the column or field {name!r}, which is not used", number)
        yield number, chat


def _is_filled(cell: Any) -> bool:
    return bool(cell if isinstance(cell, list | dict) else as_text(cell).strip())


def _without_nulls(value: Any) -> Any:
    """Arrow gives each tool and call the fields of all the others, as nulls. This takes them out, in place."""
    if isinstance(value, dict):
        for key in [key for key in value if _without_nulls(value[key]) is None]:
            del value[key]
    elif isinstance(value, list):
        for item in value:
            _without_nulls(item)
    return value


def _text(record: Record, name: str | None) -> str:
    if isinstance(cell := record.pop(name, ""), list | dict):
        raise ChatError(f"its {name} is neither a text nor a list of messages")
    return clean(cell)


def _trimmed(text: str) -> str:
    """Without the stray space that cells gather. Indentation stays, since it is a part of code."""
    return re.sub(r"\A\s*\n|\A (?=\S)", "", text).rstrip()


def _turns(question: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
