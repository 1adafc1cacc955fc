"""OpenAI's and ShareGPT's messages and tools, in the form that transformers' chat templates take."""

import json
import re
import unicodedata
from typing import Any

from easgd.data.readers.names import as_text
from easgd.util.extras import import_extra

Message = dict[str, Any]
"""It has a `role`, and a text as its `content`. An answer that is only context has a `weight` of 0."""

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
}
TEXT_PARTS = ("text", "input_text", "output_text")
REASONING_PARTS = ("thinking", "reasoning")
PARTS = (*TEXT_PARTS, "image", "image_url")


class ChatError(Exception):
    """Whoever catches it adds the file and the row."""


def read_messages(cell: Any) -> list[Message]:
    records = parsed(cell, "its messages", list)
    for place, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise ChatError(f"message {place} is not a record with a role and a content")
    filled = list(map(_filled, records))
    renamed = import_extra("trl.data_utils", "hf", "A chat").maybe_convert_to_chatml({"messages": filled})
    return [_message(record, f"message {place}") for place, record in enumerate(renamed["messages"], 1)]


def read_legacy_messages(cell: Any) -> tuple[list[Message], set[str]]:
    """As release 0.1 did: only each role and its trimmed text. Also returns the names of the other fields."""
    records = [parsed(record, "the fields of a message", dict) for record in parsed(cell, "its messages", list)]
    known = {"role", "from", "content", "value"}
    messages = read_messages([{key: record[key] for key in record.keys() & known} for record in records])
    others = {key for record in records for key in record.keys() - known if record[key] is not None}
    return [message | {"content": message["content"].strip()} for message in messages], others


def read_tools(cell: Any) -> list[Any]:
    return [_as_function(tool, "a tool") for tool in parsed(cell, "its tools", list)]


def parsed(cell: Any, what: str, kind: Any) -> Any:
    """Spreadsheets, and data sets whose rows differ in shape, hold lists and records as JSON text."""
    try:
        value = json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        raise ChatError(f"{what} are a text that is not JSON") from None
    if not isinstance(value, kind):
        raise ChatError(f"{what} are not a {'record' if kind is dict else 'list'}")
    return value


def clean(cell: Any) -> str:
    """With one spelling of line ends and of accents."""
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", as_text(cell)))


def _message(record: dict[str, Any], what: str) -> Message:
    """Fields that are not known here stay, since the model's template may know them."""
    role = str(record.pop("role", None)).strip().lower()
    if role not in ROLES:
        raise ChatError(f"{what} has the role {role!r}, and not system, user, assistant or tool")
    content = record.pop(next(filter(record.__contains__, ("content", "parts", "text")), ""), "")
    if role == "function_call":  # ShareGPT writes a call as the message's text
        record["tool_calls"] = content
        content = ""
    if isinstance(content, list | dict) and (ROLES[role] != "tool" or _are_parts(content)):
        content, fields = _joined(content if isinstance(content, list) else [content], what)
        record |= fields
    if calls := record.pop("tool_calls", None) or record.pop("function_call", None):
        calls = parsed(calls, f"the tool_calls of {what}", list | dict)
        record["tool_calls"] = [_call(call, what) for call in (calls if isinstance(calls, list) else [calls])]
    if ROLES[role] == "assistant" and record.get("weight", 1) not in (0, 1):
        raise ChatError(f"{what} has the weight {record['weight']!r}, and not 0 or 1")
    if record.get("weight") == (ROLES[role] == "assistant"):  # the role's usual weight
        del record["weight"]
    return {"role": ROLES[role], "content": clean(content), **record}


def _are_parts(content: Any) -> bool:
    """A tool's result may be any JSON instead."""
    return isinstance(content, list) and all(isinstance(p, dict) and p.get("type") in PARTS for p in content)


def _joined(parts: list[Any], what: str) -> tuple[str, dict[str, Any]]:
    """The parts' text, and all else that they hold as fields of the message, which a warning names if unused."""
    content = ""
    fields: dict[str, Any] = {}
    for part in parts:
        rest = _filled(part) if isinstance(part, dict) else {"text": part}
        kind = str(rest.pop("type", "text"))
        text = rest.pop("text" if "text" in rest else kind, None)
        if kind not in (*TEXT_PARTS, *REASONING_PARTS) or not isinstance(text, str):
            raise ChatError(f"{what} has the part {as_text(part)[:60]} of type {kind!r}, and only text can be learned")
        if kind in TEXT_PARTS:
            content += text
        else:
            fields["reasoning_content"] = fields.get("reasoning_content", "") + clean(text)
        fields |= {f"content.{key}": value for key, value in rest.items()}
    return content, fields


def _filled(record: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each message and part the fields of all the others, as nulls."""
    return {key: value for key, value in record.items() if value not in (None, [])}


def _call(record: Any, what: str) -> dict[str, Any]:
    """OpenAI writes the arguments as JSON text, which a template would quote a second time."""
    call = _as_function(record, f"a call in the tool_calls of {what}")
    arguments = parsed(call["function"].get("arguments") or {}, f"the arguments in the tool_calls of {what}", dict)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _as_function(record: Any, what: str) -> dict[str, Any]:
    """ShareGPT and OpenAI's older form leave out the wrapper around a function."""
    record = parsed(record, f"the fields of {what}", dict)
    wrapped = record if "function" in record else {"type": "function", "function": record}
    if not isinstance(wrapped["function"], dict) or not wrapped["function"].get("name"):
        raise ChatError(f"{what} has no function's name")
    return dict(wrapped)
