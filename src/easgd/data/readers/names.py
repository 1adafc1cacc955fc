"""The names that people give to columns, and cells as text."""

import json
import math
import re
import unicodedata
from typing import Any

# The first of each is the usual one, and wins over the others.
TEXT_NAMES = (
    *("text", "texts", "sentence", "message", "content", "body", "review", "comment", "description", "utterance"),
    *("query", "question", "tweet", "document", "input", "sms", "review text", "comment text", "feedback"),
)
LABEL_NAMES = (
    *("label", "labels", "category", "categories", "class", "classes", "target", "intent", "tag", "tags"),
    *("sentiment", "topic", "topics", "emotion"),
)


def plain(name: str) -> str:
    """A column's name without regard to case or spacing."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def as_text(cell: Any) -> str:
    """As a CSV file would have it, whatever type a spreadsheet or JSON gave it."""
    if isinstance(cell, str):
        return cell
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    if isinstance(cell, bool | list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return str(cell)


def is_chat(cell: Any) -> bool:
    """A list of messages, in OpenAI's form or ShareGPT's."""
    return isinstance(cell, list) and any(isinstance(item, dict) and {"role", "from"} & item.keys() for item in cell)


def is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?", text.strip()))
