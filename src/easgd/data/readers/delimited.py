"""CSV and TSV: which separator a file has, and whether its quotes are syntax or text."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from easgd.data.readers.names import TEXT_NAMES, plain
from easgd.data.readers.source import Source

Row = tuple[int, list[Any]]
"""The line or row at which it begins, from 1, and its cells."""

SEPARATORS = "\t;|,"  # in a tie the earlier wins, as the less likely in a sentence
SAMPLE_ROWS = 2000
csv.field_size_limit(2**26)


@dataclass(frozen=True)
class _Dialect:
    source: Source
    encoding: str
    separator: str
    quoted: bool = True
    spaced: bool = False

    def rows(self, strict: bool = True) -> Iterator[Row]:
        with self.source.open(self.encoding, newline="") as file:
            lines = (line.removeprefix("\ufeff") if line.startswith('\ufeff"') else line for line in file)
            first = next(lines, "").removeprefix("\ufeff")
            reader = csv.reader(
                chain(["\n" if _declared_separator(first) else first], lines),
                delimiter=self.separator,
                quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
                skipinitialspace=self.spaced,
                strict=strict,
            )
            line = 1
            try:
                for cells in reader:
                    yield line, cells
                    line = reader.line_num + 1
            except csv.Error as error:
                raise _QuoteError(line, str(error)) from None

    def sample(self) -> list[list[str]]:
        rows: list[list[str]] = []
        with suppress(_QuoteError):
            rows.extend(islice((cells for _, cells in self.rows(strict=False) if "".join(cells).strip()), SAMPLE_ROWS))
        return rows

    def regularity(self) -> float:
        """The share of rows that it splits into the same number of cells, if that is several."""
        widths = [len(cells) for cells in self.sample()]
        counts = Counter(width for width in widths if width > 1)
        return max(counts.values()) / len(widths) if counts else 0.0


class _QuoteError(Exception):
    pass


def read_delimited(source: Source, encoding: str, separator: str | None) -> Iterator[Row]:
    dialect = _Dialect(source, encoding, _separator(source, encoding, separator))
    later_cells = [cell for cells in dialect.sample() for cell in cells[1:]]
    if later_cells and sum(cell.startswith(" ") for cell in later_cells) > 0.6 * len(later_cells):
        dialect = replace(dialect, spaced=True)
    literal = replace(dialect, quoted=False)
    try:
        spanning = next((line for line, cells in dialect.rows() if _swallows_rows(cells, dialect.separator)), None) or 0
        deque(dialect.rows() if spanning else (), maxlen=0)  # a fault further on is raised now
    except _QuoteError as error:
        line, cause = error.args
        if not _has_literal_quotes(literal):
            raise source.error(
                f"has a quote that is unclosed or out of place in the row at line {line} ({cause}); "
                'write a quote within a quoted cell as ""'
            ) from None
    else:
        if not (line := spanning) or not _has_literal_quotes(literal):
            return dialect.rows()
        if dialect.separator != "\t":  # valid CSV is taken at its word
            source.note(f"has a quoted cell from line {line} that may hold whole rows; if so, double its quotes")
            return dialect.rows()
    source.note(f"has a stray quote at line {line}, so all its quotes are read as text")
    return literal.rows()


def read_lines(source: Source, encoding: str) -> Iterator[Row]:
    with source.open(encoding) as file:
        yield from ((number, [line.removesuffix("\n")]) for number, line in enumerate(file, 1))


def _swallows_rows(cells: list[str], separator: str) -> bool:
    """Two stray quotes make one cell of the rows between them, with their line ends and separators."""
    return any(separator in cell and ("\n" in cell or "\r" in cell) for cell in cells)


def _has_literal_quotes(literal: _Dialect) -> bool:
    """The rows are even if quotes are text, and few cells are wrapped in them."""
    sample = literal.sample()
    wrapped = sum(any(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in cells) for cells in sample)
    return wrapped <= len(sample) / 4 and _is_rectangular(literal)


def _separator(source: Source, encoding: str, given: str | None) -> str:
    if given is not None:
        given = "\t" if given in ("tab", "\\t") else given
        if len(given) != 1 or given in '"\r\n':
            raise source.error(f"cannot be read: {source.option('separator', given)} must be one character, or tab")
        return given
    with source.open(encoding) as file:
        first = file.readline(1000)
    usual = "\t" if source.suffix in (".tsv", ".tab", ".txt") else ","
    if plain(first.strip().strip('"')) in TEXT_NAMES:
        return usual
    scores = {
        separator: max(
            _Dialect(source, encoding, separator, quoted, True).regularity() for quoted in (True, separator != "\t")
        )
        for separator in SEPARATORS
    }
    best = max(scores, key=scores.__getitem__)
    return _declared_separator(first) or (best if scores[best] >= 0.3 else usual)


def _declared_separator(line: str) -> str | None:
    """Excel's `sep=;` line."""
    return found[1] if (found := re.fullmatch(r'"?sep=([^"\r\n])"?\s*', line)) else None


def _is_rectangular(dialect: _Dialect) -> bool:
    """Apart from titles at the top, every row has the same number of cells."""
    widths = (len(cells) for _, cells in dialect.rows() if "".join(cells).strip())
    try:
        top = list(islice(widths, 20))
        table = top[next((index for index, width in enumerate(top) if width > 1), 0) :]
        return all(width == table[0] for width in chain(table, widths))
    except _QuoteError:
        return False
