"""Rows as CSV or JSON Lines."""

import codecs
import csv
import json
import re
import sys
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import msgspec

from easgd.data.readers.names import as_text, is_number
from easgd.util.files import atomic_file

SIGNS = "=+-@\uff1d\uff0b\uff0d\uff20"  # the last four are their full-width forms
# A spreadsheet that splits at semicolons or tabs would start a cell there. A smiley such as ;-) is no formula.
INNER_FORMULA = re.compile(rf"([;\t])(?=[{re.escape(SIGNS)}](?!\)))")


def write_rows(path: Path | None, names: list[str], rows: Iterable[list[Any]]) -> int:
    """To standard output without `path`. A file appears only once it is complete. Returns the number of rows."""
    count = 0
    with atomic_file(path) if path else nullcontext(sys.stdout.buffer) as file:
        text = codecs.getwriter("utf-8")(file)
        table = None if path and path.suffix.lower() == ".jsonl" else csv.writer(text)
        if table:
            table.writerow(map(inert, names))
        for row in rows:
            if table:
                table.writerow(map(inert, row))
            else:
                # Dates and bytes become text first, as in CSV: msgspec would respell them. It writes NaN as null.
                record = json.loads(json.dumps(dict(zip(names, row, strict=True)), default=as_text))
                file.write(msgspec.json.format(msgspec.json.encode(record), indent=0) + b"\n")
            count += 1
        file.flush()
    return count


def inert(cell: Any) -> str:
    """A spreadsheet shows a cell that begins with an apostrophe as text, and would run some others as formulas."""
    text = as_text(cell)
    if is_number(text):
        return text
    guarded = INNER_FORMULA.sub(r"\1'", text)
    return f"'{guarded}" if text.lstrip().startswith(tuple(SIGNS)) or text.startswith(("\t", "\r")) else guarded
