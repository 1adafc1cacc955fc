"""Any supported file as a stream of rows of equal width."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from easgd.data.readers import structured
from easgd.data.readers.delimited import SAMPLE_ROWS, Row, read_delimited, read_lines
from easgd.data.readers.encoding import find_encoding
from easgd.data.readers.header import find_header
from easgd.data.readers.names import as_text, plain
from easgd.data.readers.source import Source
from easgd.util.errors import UsageError

UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "is an old or encrypted Excel file; save it as xlsx or CSV",
    b"%PDF": "is a PDF, not a table or a text file",
}


class NoRowsError(UsageError):
    """Among several files, such a one is skipped."""


@dataclass
class TableFormat:
    """Each is found from the file if it is None."""

    encoding: str | None = None
    separator: str | None = None
    header: bool | None = None
    sheet: str | None = None


@dataclass
class Table:
    source: Source
    names: list[str] | None
    width: int
    sample: list[list[str]]
    """The first rows, as stripped text."""
    rows: Iterator[Row]


def open_table(
    source: Source, options: TableFormat, expected_names: Collection[str] = (), unlabelled: bool = False
) -> Table:
    """An `unlabelled` file may be a single column, in which an empty line is an empty text."""
    names, rows = _read(source, options, expected_names, unlabelled)
    if names is None:
        rows = _without_spacing(rows, unlabelled)
    top = list(islice(rows, SAMPLE_ROWS))
    if names is not None:
        width = len(names)
    else:
        names, top = _split_header(source, top, options.header, expected_names)
        usual = Counter(len(cells) for _, cells in top).most_common(1)[0][0] if top else 0
        width = len(names) if names else usual
        if source.suffix in (".xlsx", ".xlsm"):  # its rows end at their last filled cell
            width = max([width, *(len(cells) for _, cells in top)])
            names = names and names + [""] * (width - len(names))
    if not top or not width:
        raise NoRowsError(*source.error("has no rows").args)
    sample = [_stripped(cells) for _, cells in _fitted(source, iter(top), names, width)]
    return Table(source, names, width, sample, _fitted(source, chain(top, rows), names, width))


def _without_spacing(rows: Iterator[Row], unlabelled: bool) -> Iterator[Row]:
    gap: list[Row] = []
    is_one_column = False
    for count, (number, cells) in enumerate(rows):
        if any(as_text(cell).strip() for cell in cells) or cells == [""]:
            is_one_column = len(cells) == 1 and (is_one_column or count == len(gap))
            yield from gap if unlabelled and is_one_column and count > len(gap) else ()
            yield number, cells
            gap.clear()
        else:
            gap.append((number, [""]))


def refuse_unreadable(source: Source) -> bytes:
    """Returns the file's first bytes, which tell its kind."""
    with source.open() as file:
        magic: bytes = file.read(4)
    for start, problem in UNREADABLE.items():
        if magic.startswith(start):
            raise source.error(problem)
    return magic


def _read(source: Source, options: TableFormat, expected_names: Collection[str], unlabelled: bool) -> structured.Rows:
    magic = refuse_unreadable(source)
    if magic == b"PAR1":
        return structured.read_parquet(source)
    if magic == b"\xff\xff\xff\xff":
        return structured.read_arrow(source)
    if magic == b"PK\x03\x04":
        return structured.read_xlsx(source, options.sheet)
    encoding = find_encoding(source, options.encoding)
    with source.open(encoding) as file:
        start_of_text = "".join(file.read(1000).split())
    if source.suffix in (".json", ".jsonl", ".ndjson") or start_of_text.startswith(('{"', '[{"')):
        return structured.read_json(source, encoding, expected_names)
    if unlabelled and source.suffix == ".txt" and options.separator is None:
        with source.open(encoding) as file:
            if not all("\t" in line for line in islice(file, 20)):  # as a spreadsheet saves text
                return None, read_lines(source, encoding)
    return None, read_delimited(source, encoding, options.separator)


def _stripped(cells: list[Any]) -> list[str]:
    return [as_text(cell).strip() for cell in cells]


def _split_header(
    source: Source, top: list[Row], has_header: bool | None, expected: Collection[str]
) -> tuple[list[str] | None, list[Row]]:
    filled = [index for index, (_, cells) in enumerate(top) if cells != [""]]
    if has_header is False or not filled:
        return None, top
    found, is_known = find_header([_stripped(top[index][1]) for index in filled], expected, bool(has_header))
    if found is None:
        return None, top
    number, cells = top[filled[found]]
    if found:
        source.note(f"has its header at row {number}; the {found} row(s) above are left out as a title")
    if not is_known:
        advice = source.option("header", "false")
        source.note(
            f"seems to have a header at row {number} ({', '.join(_stripped(cells))}); if that is data, set {advice}"
        )
    return _stripped(cells), top[filled[found] + 1 :]


def _fitted(source: Source, rows: Iterator[Row], names: list[str] | None, width: int) -> Iterator[Row]:
    header = [plain(name) for name in names or ()]
    # Empty names at the end come from trailing separators, under which nothing belongs.
    unnamed = next((count for count, name in enumerate(reversed(header)) if name), 0)
    for number, cells in rows:
        if unnamed and any(_stripped(cells[width - unnamed :])):
            source.note(f"has a cell under no name at row {number}; a text with an unquoted separator would do that")
            unnamed = 0
        if len(cells) != width:
            if cells == [""]:
                continue
            if any(_stripped(cells[width:])):
                raise source.error(
                    f"has {len(cells)} cells at row {number}, but {width} column(s); put quotes around a text that "
                    f"holds the separator, or name the separator with {source.option('separator', 'CHARACTER')}"
                )
            cells = cells[:width] + [None] * (width - len(cells))
        is_short = isinstance(cells[0], str) and names and len(cells[0]) <= len(names[0]) + 2
        if width > 1 and is_short and [plain(cell) for cell in _stripped(cells)] == header:
            source.note("repeats its header further down, where it is left out")
        else:
            yield number, cells
