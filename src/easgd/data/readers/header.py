"""Where a table begins: below any title, and with or without a row of names."""

from collections import Counter
from collections.abc import Collection, Sequence

from easgd.data.readers.names import LABEL_NAMES, TEXT_NAMES, is_number, plain

MAX_TITLE_ROWS = 20

Sample = Sequence[Sequence[str]]
"""The first rows that are not empty, with their cells stripped."""


def find_header(sample: Sample, expected: Collection[str], is_certain: bool) -> tuple[int | None, bool]:
    """The header's index if there is one, and whether known or `expected` names vouch for it."""
    known = {*TEXT_NAMES, *LABEL_NAMES, *map(plain, expected)}
    filled = [sum(map(bool, cells)) for cells in sample]
    usual = Counter(reversed(filled)).most_common(1)[0][0]
    matches = [len(known.intersection(map(plain, cells))) for cells in sample[:MAX_TITLE_ROWS]]
    for index, count in enumerate(matches):
        if count >= 2 and not _recurs(sample, index):
            return index, True
    # A title such as "Exported,today" has several cells, but is narrower than the table. So is a header that
    # leaves a column of row numbers unnamed, but that still reaches the last column.
    for index, cells in enumerate(sample[:MAX_TITLE_ROWS]):
        if filled[index] >= usual or (filled[index] >= min(2, usual) and any(cells[usual - 1 :])):
            if is_certain or (matches[index] and _may_be_names(sample, index)):
                return index, True
            return (index if usual > 1 and _stands_out(sample, index) else None), False
    return None, False


def _below(sample: Sample, index: int, column: int) -> list[str]:
    """Files joined end to end repeat their header, which says nothing about the column."""
    return [cells[column] for cells in sample[index + 1 :] if column < len(cells) and cells != sample[index]]


def _recurs(sample: Sample, index: int) -> bool:
    """A label such as "question" comes again in its column, and a name does not."""
    return any(cell and _below(sample, index, column).count(cell) > 1 for column, cell in enumerate(sample[index]))


def _may_be_names(sample: Sample, index: int) -> bool:
    names = sample[index]
    if any(name and name in _below(sample, index, column) for column, name in enumerate(names)):
        return False
    # "what is it,question" is a text and its label, unless the column below that word holds texts.
    for column, name in enumerate(names):
        if plain(name) in TEXT_NAMES and len(names) > 1 and (cells := _below(sample, index, column)):
            is_longest = all(_length(cells) >= _length(_below(sample, index, other)) for other in range(len(names)))
            if not is_longest and any(len(other.split()) > 2 for other in names):
                return False
    return True


def _length(cells: list[str]) -> float:
    return sum(map(len, cells)) / max(1, len(cells))


def _stands_out(sample: Sample, index: int) -> bool:
    """Its cells are unlike those below: words above numbers, or new in a column whose values repeat."""
    names = sample[index]
    if list(names) == [str(column) for column in range(len(names))]:
        return True  # how pandas names columns that have no names
    columns = [_below(sample, index, column) for column in range(len(names))]
    if any(map(is_number, names)) or any(name and name in cells for name, cells in zip(names, columns, strict=True)):
        return False
    is_terse = not any(len(name) > 40 or len(name.split()) > 3 or name.endswith((".", "!", "?")) for name in names)
    for name, cells in zip(names, columns, strict=True):
        counts = Counter(cells).values()
        has_digits = [any(map(str.isdigit, cell)) and " " not in cell for cell in cells]
        if cells and all(has_digits) and not any(map(str.isdigit, name)) and (is_terse or all(map(is_number, cells))):
            return True
        # A long cell may be a survey's question. Then every value below must be common, or this may be a rare label.
        if len(cells) >= 6 and len(counts) <= len(cells) / 2 and (is_terse or min(counts) >= 20):
            return True
    return False
