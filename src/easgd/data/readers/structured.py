"""JSON, JSON Lines, Parquet, Arrow and xlsx. Each reader gives the column names, if it has any, and the rows."""

import json
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing
from itertools import count
from typing import Any

from easgd.data.readers.delimited import Row
from easgd.data.readers.names import TEXT_NAMES, is_chat, plain
from easgd.data.readers.source import Source
from easgd.util.errors import UsageError
from easgd.util.extras import import_extra

Rows = tuple[list[str] | None, Iterator[Row]]
MAX_UNSTREAMED_BYTES = 200e6
MAX_COLUMNS = 10_000
BLOCK_CHARACTERS = 2**16
_DECODER = json.JSONDecoder(strict=False)
_FILLED = re.compile(r"\S")


def read_json(source: Source, encoding: str, expected_names: Collection[str]) -> Rows:
    """By content, since either kind is often saved under the other's name."""
    with source.open(encoding) as file:
        if re.match(r"\s*\[\s*\{", file.read(1000)):
            return _from_records(source, lambda: _json_list(source, encoding))
    with source.open(encoding) as file:
        filled = (line for line in file if line.strip())
        first, is_one_line = next(filled, ""), next(filled, None) is None
    try:
        is_lines = not is_one_line and isinstance(json.loads(first), dict | list | str)
    except (ValueError, RecursionError):
        is_lines = False
    if is_lines or not first:
        return _from_records(source, lambda: _json_lines(source, encoding))
    source.require_size(MAX_UNSTREAMED_BYTES, " for one JSON document; save it as JSON Lines")
    with source.open(encoding) as file:
        document = _parse(source, file.read(), first_line=1)
    # A file of one chat would otherwise pass for a table of its messages.
    is_one_record = isinstance(document, dict) and any(
        isinstance(cell := document.get(name), str) or is_chat(cell) for name in expected_names
    )
    records = [document] if is_one_record else _records_in(source, document)
    return _from_records(source, lambda: enumerate(records, 1))


def _json_lines(source: Source, encoding: str) -> Iterator[tuple[int, Any]]:
    with source.open(encoding) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield number, _parse(source, line.rstrip().removeprefix("\ufeff"), number)


def _json_list(source: Source, encoding: str) -> Iterator[tuple[int, Any]]:
    """One record at a time, since Alpaca's and ShareGPT's files are a single list however large they are."""
    with source.open(encoding) as file:
        text = file.read(1000)
        mark = text.index("[")  # the place of the bracket or comma before the next record
        line = 1 + text.count("\n", 0, mark)
        for number in count(1):
            while not (end := _end_of_record(text, mark + 1)):
                if len(text) > MAX_UNSTREAMED_BYTES or not (more := file.read(BLOCK_CHARACTERS + len(text) - mark)):
                    _parse(source, text[mark + 1 :], line)  # this names a fault within the record, or after it
                    raise source.error(f"is cut short: its list is not closed after row {number}")
                text = text[mark:] + more
                mark = 0
            yield number, _parse(source, text[mark + 1 : end], line)
            line += text.count("\n", mark, end)
            mark = end
            if text[mark] == "]":
                if (text[mark + 1 :] + file.read(BLOCK_CHARACTERS)).strip():
                    raise source.error(f"goes on after its list ends at line {line}; in JSON Lines, a line is a {{…}}")
                return


def _end_of_record(text: str, start: int) -> int | None:
    """The place of the comma or bracket that follows it, if the text has all that."""
    try:
        _, end = _DECODER.raw_decode(text, _after_space(text, start))
    except (ValueError, RecursionError):
        return None
    end = _after_space(text, end)
    return end if text.startswith((",", "]"), end) else None


def _after_space(text: str, start: int) -> int:
    return found.start() if (found := _FILLED.search(text, start)) else len(text)


def _parse(source: Source, text: str, first_line: int) -> Any:
    try:
        if re.search(r"\\u[dD][89a-fA-F]", text):  # half of a surrogate pair can be neither tokenised nor written
            whole = json.dumps(json.loads(text, strict=False), ensure_ascii=False)
            text = whole.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise source.error(f"is not valid JSON at line {line}: {getattr(error, 'msg', error)}") from None


def _records_in(source: Source, document: Any) -> list[Any]:
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        raise source.error("holds one JSON value, not a list of records")
    values, names, rows = list(document.values()), document.get("columns"), document.get("data")
    if isinstance(names, list) and isinstance(rows, list) and all(isinstance(row, list) for row in rows):
        return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    tables = [
        key for key, value in document.items() if value and isinstance(value, list) and isinstance(value[0], dict)
    ]
    if len(tables) > 1:
        raise source.error(f"holds several lists of records ({', '.join(tables)}); save each as a file of its own")
    if tables:
        return list(document[tables[0]])
    columns = {key: value for key, value in document.items() if isinstance(value, list)}
    # Beside a text of its own, a list is one record's labels.
    if columns and not any(isinstance(document[key], str) and plain(key) in TEXT_NAMES for key in document):
        if len(set(map(len, columns.values()))) > 1:
            lengths = ", ".join(f"{key}: {len(value)}" for key, value in columns.items())
            raise source.error(f"has columns of different lengths ({lengths})")
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if values and all(isinstance(value, dict) for value in values):
        if not all(index.isdigit() for index in values[0]):
            return [{"key": key, **record} for key, record in document.items()]
        indices = dict.fromkeys(index for value in values for index in value)  # how pandas saves by default
        return [{key: column.get(index) for key, column in document.items()} for index in indices]
    return [document]


def _from_records(source: Source, records: Callable[[], Iterable[tuple[int, Any]]]) -> Rows:
    """Reads twice, since the last record may have a key that the others lack."""
    keys: dict[str, Any] = {}
    kind = None
    for number, record in records():
        if record in (None, "", [], {}):
            continue
        kind = kind or type(record)
        if type(record) is not kind or kind not in (dict, list, str):
            raise source.error(f"has {json.dumps(record)[:40]} at row {number}, which is not a record like the others")
        if kind is dict:
            keys |= record
            if len(keys) > MAX_COLUMNS:
                raise source.error(f"has more than {MAX_COLUMNS:,} different keys by row {number}")
    if kind is dict:
        return list(keys), ((number, [(record or {}).get(key) for key in keys]) for number, record in records())
    if kind is str:
        return ["text"], ((number, [text or ""]) for number, text in records())
    return None, ((number, cells or []) for number, cells in records())


def read_parquet(source: Source) -> Rows:
    parquet, arrow = (import_extra(module, "tables", "Parquet") for module in ("pyarrow.parquet", "pyarrow"))

    def values(column: Any) -> Any:
        """Python's own times hold neither nanoseconds nor every year."""
        return (column.cast(arrow.string()) if arrow.types.is_temporal(column.type) else column).to_pylist()

    def rows() -> Iterator[list[Any]]:
        try:
            with parquet.ParquetFile(source.path) as file:
                yield file.schema_arrow.names
                for batch in file.iter_batches(4096):
                    yield from map(list, zip(*(values(column) for column in batch.columns), strict=True))
        except (arrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise source.error(f"is a damaged Parquet file: {error}") from None

    cells = rows()
    return next(cells), enumerate(cells, 1)


def read_arrow(source: Source) -> Rows:
    """As `datasets` saves and caches a data set."""
    try:
        rows = import_extra("datasets", "hf", "An Arrow file").Dataset.from_file(str(source.path))
    except (OSError, ValueError) as error:
        raise source.error(f"is a damaged Arrow file: {error}") from None
    return rows.column_names, enumerate((list(row.values()) for row in rows), 1)


def read_xlsx(source: Source, sheet: str | None) -> Rows:
    openpyxl = import_extra("openpyxl", "tables", "xlsx")
    source.require_size(MAX_UNSTREAMED_BYTES, " for xlsx; save it as CSV")

    def rows() -> Iterator[Row]:
        with source.path.open("rb") as file:  # given a path, it would judge the file by its name
            with warnings.catch_warnings(action="ignore"):  # about styles, which do not matter here
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            with closing(book):
                for number, cells in enumerate(_choose_sheet(source, book, sheet).iter_rows(values_only=True), 1):
                    yield number, [_unescaped(cell) if isinstance(cell, str) else cell for cell in cells]

    def checked() -> Iterator[Row]:
        try:
            yield from rows()
        except Exception as error:  # a damaged workbook can fail in any of the layers that read it
            if isinstance(error, UsageError):
                raise
            raise source.error(f"is not a readable xlsx workbook ({error}); save it as xlsx or CSV") from None

    return None, checked()


def _unescaped(cell: str) -> str:
    return cell.replace("_x000D_", "\r")


def _choose_sheet(source: Source, book: Any, wanted: str | None) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets if wanted or sheet.sheet_state == "visible"}
    for sheet in sheets.values():
        sheet.reset_dimensions()  # some programs record a wrong size, which would cut the sheet short
    if wanted is not None:
        if wanted not in sheets:
            raise source.error(f"has no sheet named {wanted!r}, only {', '.join(map(repr, sheets))}")
        return sheets[wanted]
    if len(sheets) == 1:
        return next(iter(sheets.values()))
    sizes = {name: sum(any(cell is not None for cell in row) for row in sheet.values) for name, sheet in sheets.items()}
    longest = max(sizes, key=sizes.__getitem__)
    if others := [repr(name) for name, size in sizes.items() if size and name != longest]:
        advice = source.option("sheet", "NAME")
        source.note(f"is read from its longest sheet, {longest!r}, not {', '.join(others)}; {advice} chooses")
    return sheets[longest]
